"""The store's files, as docs/formats.md describes them. Changing anything here needs a new `FORMAT`."""

import numpy as np

from t5x_lite.storage.paths import AnyPath, as_path

FORMAT = 1

MANIFEST = "store.json"  # written last: a folder that has it is a whole store
TOKENIZER = "tokenizer"
PAGES = "pages.bin"
CANDIDATES = "candidates.bin"
PAGE_DOCUMENTS = 256

OFFSET = np.dtype("<i8")
DOCUMENT = np.dtype([("length", "<u4"), ("file", "<u4"), ("line", "<u8")])
HASH = np.dtype([("high", "<u8"), ("low", "<u8")])
CANDIDATE = np.dtype(
    [
        ("key", "<u8"),
        ("document", "<i8"),
        ("start", "<i8"),
        ("length", "<u4"),
        ("opens_document", "?"),
        ("closes_document", "?"),
    ]
)


def token_dtype(vocabulary_size: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def is_store(source: str | AnyPath) -> bool:
    """Also true of a store that lacks its manifest, so that it is refused rather than read as text."""
    folder = as_path(source)
    try:
        return (folder / PAGES).is_file() or (folder / f"{shard_name(0)}.tokens").is_file()
    except OSError:  # a long glob is no file name
        return False
