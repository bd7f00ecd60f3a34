"""Writes that a kill cannot leave half done. An object is always replaced whole; a file takes some care."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from t5x_lite.storage.bucket_path import BucketPath
from t5x_lite.storage.paths import AnyPath


@contextmanager
def durable(path: AnyPath) -> Iterator[BinaryIO]:
    """A new file that is stored when the block ends, before any record says that it is."""
    if isinstance(path, BucketPath):
        with tempfile.TemporaryFile() as spool:
            yield spool
            path.upload(spool)
        return
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_whole(file: AnyPath, text: str, *, draft_name: str | None = None) -> None:
    """A kill or a power cut at any moment leaves the old content or the new.

    Writers that hold no lock each need a `draft_name` of their own.
    """
    # A file name that is not UTF-8 comes out as JSON's own \udcXX escapes.
    content = text.encode("utf-8", errors="backslashreplace")
    if isinstance(file, BucketPath):
        file.write_bytes(content)
        return
    draft = file.with_name(draft_name or f".{file.name}.t5x_lite.tmp")
    try:
        with durable(draft) as stream:
            stream.write(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Waits until all that another library wrote in it is on the disk."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, for a folder
                raise
        finally:
            os.close(descriptor)


@contextmanager
def local_folder(
    folder: AnyPath, guard: Callable[[], None] = lambda: None, *, last: str | None = None
) -> Iterator[Path]:
    """`folder`, or a stand-in on the disk that is uploaded when the block ends well and `guard` lets it.

    The file at `last` within it is the one that tells readers that the rest is there.
    """
    if not isinstance(folder, BucketPath):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="t5x_lite-") as name:
        yield Path(name)
        guard()
        files = [file.relative_to(name).as_posix() for file in Path(name).rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file == last):
            with Path(name, file).open("rb") as content:
                (folder / file).upload(content)
