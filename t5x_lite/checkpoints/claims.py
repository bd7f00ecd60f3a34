"""Keeps a second process out of a run's or a sweep's directory: with a lock on a disk, and with a lease in a bucket."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from t5x_lite.errors import InputError
from t5x_lite.storage import lease
from t5x_lite.storage.bucket_path import BucketPath


@contextlib.contextmanager
def locked(folder: Path, record: Path) -> Iterator[None]:
    """The system drops the lock when its process dies. A new folder is removed if it gets no `record`."""
    is_new = not folder.exists()
    lock = filelock.FileLock(folder / ".t5x_lite.lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise _taken(folder) from None
    except FileExistsError:
        raise InputError(f"Cannot use {folder} as --workdir: it is a file.") from None
    except OSError as error:
        raise InputError(f"Cannot use {folder} as --workdir: {error.strerror}.") from error
    try:
        yield
    finally:
        if is_new and not record.exists():
            Path(lock.lock_file).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()
        lock.release()


@contextlib.contextmanager
def leased(folder: BucketPath) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once the lease is lost."""
    if mark := re.search(r"[#?*[]", str(folder)):
        raise InputError(
            f"Cannot use {folder} as --workdir: Orbax reads {mark[0]} in a URL as a pattern or its end. "
            "Choose a name without it."
        )
    held = lease.Lease(folder / ".t5x_lite.lease")
    waiting = (
        f"Waiting up to {lease.TERM_SECONDS:.0f} seconds to see if the last trainer in {folder} is alive."
    )
    if not held.take(waiting, outwait=False):
        raise _taken(folder)
    try:
        yield held.check
    finally:
        held.release()


def _taken(folder: Path | BucketPath) -> InputError:
    return InputError(f"Another process is using {folder}. Stop it, or choose another --workdir.")
