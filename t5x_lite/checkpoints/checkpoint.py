"""Checkpoints: plain arrays under our own names, written and read by Orbax.

<step>/weights/     name → array
<step>/optimizer/   "<weight's name>.<slot>" → array
<step>/manifest/    JSON: the format, the progress, whether it is kept for good, each array's shape and checksum,
                    and a checksum of all that
frozen/             name → array, for weights that no step changes. Each step's manifest lists them
"""

import contextlib
import functools
import json
import os
import re
import sys
import threading
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import jax
import orbax.checkpoint as ocp
from etils import epath

from t5x_lite.checkpoints.checksums import checksums
from t5x_lite.checkpoints.orbax_folders import FROZEN, is_outage, orbax_path
from t5x_lite.checkpoints.retention import Retention
from t5x_lite.checkpoints.run_directory import FORMAT, RunDirectory
from t5x_lite.checkpoints.settings import CheckpointSettings
from t5x_lite.errors import InputError, RunError
from t5x_lite.models.weights import Arrays
from t5x_lite.parallel import hosts
from t5x_lite.storage.client import AccessError
from t5x_lite.storage.paths import AnyPath, in_bucket

Group = Literal["weights", "optimizer"]

_FORMAT_WITH_FROZEN = 2  # which a reader of format 1 would open with weights missing


class DamagedCheckpointError(InputError):
    pass


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `examples` is the whole state of its data."""

    step: int = 0
    examples: int = 0
    tokens: int = 0
    skipped: int = 0  # steps whose gradient was not finite, and so changed nothing
    skipped_in_a_row: int = 0  # of those, how many lead up to this step
    rollbacks: int = 0  # lines of spikes.jsonl that it was trained with
    usual_losses: list[float] = field(default_factory=list)  # this and the next are the spike guard's memory
    high_in_a_row: int = 0
    best: dict[str, Any] | None = None  # the best evaluation so far


class Checkpoint:
    def __init__(self, checkpoints: AnyPath, step: int) -> None:
        self.folder, self._frozen_folder = checkpoints / str(step), checkpoints / FROZEN

    @property
    def progress(self) -> Progress:
        return Progress(**self._manifest["progress"])

    @property
    def is_kept_for_good(self) -> bool:
        with contextlib.suppress(DamagedCheckpointError):
            return bool(self._manifest.get("kept_for_good"))
        # A damaged manifest may hide whole arrays. With none at all, a kill cut its deletion short.
        return (self.folder / "manifest" / "metadata").exists()

    def shapes(self, group: Group) -> dict[str, tuple[int, ...]]:
        listed = self._manifest[group] | (self.frozen if group == "weights" else {})
        return {name: tuple(entry["shape"]) for name, entry in listed.items()}

    @property
    def frozen(self) -> dict[str, Any]:
        """The manifest's entries for the weights that are stored once for the whole run."""
        return dict(self._manifest.get(FROZEN, {}))

    def read(self, group: Group, shardings: Mapping[str, jax.sharding.Sharding]) -> Arrays:
        """The named arrays, each read straight onto its shards."""
        frozen = self.frozen if group == "weights" else {}
        own = {name: sharding for name, sharding in shardings.items() if name not in frozen}
        shared = {name: sharding for name, sharding in shardings.items() if name in frozen}
        arrays = self._read(self.folder / group, own, self._manifest[group], f"its {group}")
        return arrays | self._read(self._frozen_folder, shared, frozen, str(self._frozen_folder))

    def _read(
        self, path: AnyPath, shardings: Mapping[str, jax.sharding.Sharding], listed: dict[str, Any], what: str
    ) -> Arrays:
        if not shardings:
            return {}
        wanted = {name: ocp.ArrayRestoreArgs(sharding=sharding) for name, sharding in shardings.items()}
        request = ocp.args.PyTreeRestore(
            item=dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True
        )
        try:
            # Orbax's Checkpointer would end with a barrier, which a host that fails never reaches.
            folder = epath.Path(orbax_path(path))
            arrays: Arrays = ocp.PyTreeCheckpointHandler().restore(folder, args=request)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise nothing narrower
            if is_outage(error):
                raise RunError(
                    f"Cannot read {self.folder}: {_cause(error)}. Run the same command again."
                ) from error
            self._pool_verdicts(f"{what} cannot be read ({_cause(error)})")
        else:
            self._pool_verdicts(None)
        wrong = [name for name, checksum in checksums(arrays).items() if checksum != listed[name]["checksum"]]
        self._pool_verdicts(f"{wrong[0]} does not match its checksum" if wrong else None)
        return arrays

    def _pool_verdicts(self, damage: str | None) -> None:
        """A host reads only its own shards, and what one finds damaged all must give up."""
        if found := next(filter(None, hosts.gather(damage)), None):
            raise self._damaged(found)

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads((self.folder / "manifest" / "metadata").read_bytes())
            version = manifest["format"]
        except AccessError:  # an outage is not damage
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged("its manifest cannot be read") from error
        if manifest.pop("checksum", None) not in (None, _manifest_checksum(manifest)):
            raise self._damaged("its manifest does not match its checksum")
        if version not in (FORMAT, _FORMAT_WITH_FROZEN):
            raise InputError(
                f"{self.folder} has format {version}, and this t5x-lite reads up to format "
                f"{_FORMAT_WITH_FROZEN}. Upgrade it."
            )
        parts = [manifest.get(name) for name in ("progress", "weights", "optimizer")]
        if not all(isinstance(part, dict) for part in parts):
            raise self._damaged("its manifest is not whole")
        if str(step := manifest["progress"].get("step")) != self.folder.name:
            raise self._damaged(f"its manifest is that of step {step}")
        return manifest

    def _damaged(self, cause: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"The checkpoint {self.folder} is damaged: {cause}.")


class Saver:
    """Saves in the background. A failure surfaces at the next `save` or at `close`, and deletes nothing."""

    def __init__(self, run: RunDirectory, settings: CheckpointSettings, reach: int = 0) -> None:
        """A checkpoint from `reach` steps before the latest, or earlier, is kept too."""
        self._folder, self._settings, self._owner = run.checkpoints, settings, threading.current_thread()
        kept = [step for step in run.steps() if Checkpoint(run.checkpoints, step).is_kept_for_good]
        self._run = run
        self._frozen: dict[str, Any] = {}
        self._retention = Retention(settings, kept, reach)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            cleanup_tmp_directories=not in_bucket(run.checkpoints),  # there, `claim` does it
            async_options=ocp.AsyncOptions(barrier_sync_fn=self._barrier),
        )
        self._manager = ocp.CheckpointManager(orbax_path(run.checkpoints), options=options)

    def save(
        self, progress: Progress, weights: Arrays, optimizer: Arrays, frozen: Arrays | None = None
    ) -> None:
        """Returns once the arrays are copied off the devices, so the next step may donate them."""
        self._retention.follow(progress.best)
        if frozen and not self._frozen:
            self._frozen = self._save_frozen(frozen)
        groups = {"weights": weights, "optimizer": optimizer}
        manifest: dict[str, Any] = {
            "format": FORMAT,
            "progress": asdict(progress),
            "kept_for_good": self._settings.keeps_for_good(progress.step),
            **{group: _listed(arrays) for group, arrays in groups.items()},
        }
        if frozen:
            manifest |= {"format": _FORMAT_WITH_FROZEN, FROZEN: self._frozen}
        manifest["checksum"] = _manifest_checksum(manifest)
        items = {group: ocp.args.PyTreeSave(arrays) for group, arrays in groups.items() if arrays}
        try:
            contents = ocp.args.Composite(manifest=ocp.args.JsonSave(manifest), **items)
            self._manager.save(progress.step, args=contents, force=True)
        except Exception as error:
            raise self._failed(error) from error

    def _save_frozen(self, frozen: Arrays) -> dict[str, Any]:
        """Whole before any checkpoint lists it. One that none lists is left from a killed start, and replaced."""
        listed = _listed(frozen)
        if hosts.on_first(lambda: _is_listed(self._run)):
            return listed
        options = ocp.AsyncOptions(barrier_sync_fn=self._barrier)
        try:
            with ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), async_options=options) as writer:
                writer.save(orbax_path(self._folder / FROZEN), args=ocp.args.PyTreeSave(frozen), force=True)
        except Exception as error:
            raise self._failed(error) from error
        return listed

    def close(self) -> None:
        try:
            self._manager.close()
        except Exception as error:
            raise self._failed(error) from error

    def _barrier(self, *, key: str, timeout_ms: int) -> None:
        """Orbax comes here on its way out of a failed write too, and would wait 20 minutes for the other hosts."""
        error = sys.exception()
        if error and hosts.count() > 1 and threading.current_thread() is not self._owner:
            hosts.report_failure(self._failed(error))
            raise error
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)

    def _failed(self, error: BaseException) -> RunError:
        return RunError(
            f"Saving a checkpoint in {self._folder} failed: {_cause(error)}. "
            "The earlier ones are whole, and the same command resumes from the latest."
        )


def _listed(arrays: Arrays) -> dict[str, Any]:
    sums = checksums(arrays)
    return {name: {"shape": array.shape, "checksum": sums[name]} for name, array in arrays.items()}


def _is_listed(run: RunDirectory) -> bool:
    """Whether a checkpoint relies on the stored frozen weights. If so, the run was resumed from those."""
    for step in reversed(run.steps()):
        with contextlib.suppress(DamagedCheckpointError):
            if Checkpoint(run.checkpoints, step).frozen:
                return True
    return False


def _manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """A flipped bit in a count would be sound JSON, and move the run to other data."""
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _cause(error: BaseException) -> str:
    """Less the pages of detail that TensorStore appends. The system's own words come last there, and say most."""
    if system := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(system[1]))
    return re.split(r" \[|\. See full|\n", str(error))[0][:300]
