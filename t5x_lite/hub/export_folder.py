"""The folder that an export fills: whole, or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from t5x_lite.errors import InputError
from t5x_lite.storage.bucket_path import BucketPath
from t5x_lite.storage.paths import AnyPath
from t5x_lite.storage.writing import local_folder

_DRAFT = ".unfinished_export"
_LAST = "config.json"  # so a folder that has it is complete


def require_empty(out: AnyPath) -> None:
    if (out / _DRAFT).exists():  # hidden, so the folder may look empty
        raise InputError(
            f"Another export is writing {out / _DRAFT}, or was killed. If killed, delete that and any "
            "files beside it."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} is not an empty folder, and an export overwrites nothing. Choose another --out."
        )


def filled_whole(out: AnyPath) -> contextlib.AbstractContextManager[Path]:
    """Yields a draft folder, whose files move to `out` if the block ends well."""
    return _uploaded(out) if isinstance(out, BucketPath) else _moved(out)


@contextlib.contextmanager
def _moved(out: Path) -> Iterator[Path]:
    """The draft lies inside `out`, which may be a mount or the current folder."""
    is_new, draft = not out.exists(), out / _DRAFT
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot use {out} as --out: {error.strerror}.") from error
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft)
        if is_new:
            with contextlib.suppress(OSError):
                out.rmdir()
        raise
    for file in sorted(draft.iterdir(), key=lambda file: file.name == _LAST):
        file.rename(out / file.name)
    draft.rmdir()


@contextlib.contextmanager
def _uploaded(out: BucketPath) -> Iterator[Path]:
    """A bucket cannot move a folder, so an empty object marks the upload as unfinished."""
    mark, names = out / _DRAFT, []
    mark.write_bytes(b"")  # also finds a bucket that cannot be written, before the wait
    try:
        with local_folder(out, last=_LAST) as draft:
            yield draft
            names = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
    except BaseException:
        with contextlib.suppress(Exception):  # if the bucket is out of reach, the mark stays
            for name in [*names, _DRAFT]:
                (out / name).unlink()
        raise
    mark.unlink()
