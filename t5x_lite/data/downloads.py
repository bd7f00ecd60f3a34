"""Finds a model's files in a folder, in a bucket or on the Hugging Face hub."""

import contextlib
import re
from pathlib import Path

from t5x_lite.config.cache import cache_folder
from t5x_lite.data.hashing import digest_of
from t5x_lite.errors import InputError
from t5x_lite.storage.bucket_path import BucketPath
from t5x_lite.storage.downloading import download
from t5x_lite.storage.paths import AnyPath, as_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".json", ".model", ".txt", ".safetensors")
_TIMEOUT_SECONDS = 10
# Any model or tokenizer has one of these, so they tell a missing file from a missing repository.
_LANDMARKS = ("config.json", "tokenizer_config.json", "tokenizer.json")


def fetch(name_or_folder: str | Path, filename: str) -> Path | None:
    """The file's local path, or None if the folder or hub model has no such file.

    A file that was downloaded before is used as it is, without asking the hub.
    """
    name = str(name_or_folder)
    folder = as_path(name)
    if folder.is_dir():
        return on_disk(folder / filename) if (folder / filename).is_file() else None
    if folder.exists():
        raise InputError(f"{name} is a file. Give the folder that holds it.")
    if not _HUB_NAME.fullmatch(name) or name.endswith(_FILE_SUFFIXES):
        raise InputError(f"There is no file or folder {name}.")
    return _fetch_from_hub(name, filename)


def on_disk(file: AnyPath) -> Path:
    """The file itself, or the cache's copy of this generation of an object."""
    if not isinstance(file, BucketPath):
        return file
    file = file.pinned()
    copy = cache_folder("downloads") / digest_of(str(file), file.stat().generation) / file.name
    if not copy.is_file():
        download(file, copy)
    return copy


def _fetch_from_hub(name: str, filename: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = hub.try_to_load_from_cache(name, filename)
    if cached is not None:  # a path, or a note that the hub has no such file
        return Path(cached) if isinstance(cached, str) else None
    problem = _look_up(name, filename)
    if problem is None or isinstance(problem, errors.EntryNotFoundError):
        try:
            # Also for a missing file, so that the cache notes it for the days without a network.
            return Path(hub.hf_hub_download(name, filename))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise InputError(f"Cannot download {filename} of {name}: {_first_line(error)}") from error
    refused = _status(problem) in (401, 403, 404)
    if isinstance(problem, errors.GatedRepoError):
        raise InputError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.")
    # A mirror refuses what it lacks, of which the hub's cache keeps no note for the days without a network.
    note = cache_folder("downloads") / f"{digest_of(name, filename)}.absent"
    is_cached = any(isinstance(hub.try_to_load_from_cache(name, file), str) for file in _LANDMARKS)
    if refused and (
        is_cached or any(_look_up(name, file) is None for file in _LANDMARKS if file != filename)
    ):
        with contextlib.suppress(OSError):
            note.touch()
        return None
    # In offline mode, the cache is all that there is.
    if not refused and (note.exists() or (is_cached and isinstance(problem, errors.OfflineModeIsEnabled))):
        return None
    if refused:
        raise InputError(
            f"{name} is neither a folder nor a model that the Hugging Face hub serves. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    raise InputError(
        f"{name} is not a folder, and the Hugging Face hub cannot be reached for its {filename} "
        f"({_first_line(problem)}). Give a folder with the files, or set HF_HUB_OFFLINE=1 if they are cached."
    )


def _look_up(name: str, filename: str) -> Exception | None:
    """What goes wrong in asking for the file once. A download would retry for half a minute."""
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, filename), timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the HTTP client, and with it the classes, differs between hub versions
        return error
    return None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
