"""An opened token store."""

import functools
from collections.abc import Mapping

import numpy as np

from t5x_lite.data.store import layout
from t5x_lite.data.store.files import ShardedArray, damaged, file_sizes, read_json
from t5x_lite.storage.manifests import check_format
from t5x_lite.storage.paths import AnyPath


class TokenStore:
    """Every document's tokens, end to end, with no special token between them."""

    def __init__(self, folder: AnyPath, moved_files: Mapping[str, str] | None = None) -> None:
        self.folder = folder.absolute()
        self._moved_files = dict(moved_files or {})
        path = self.folder / layout.MANIFEST
        manifest = read_json(path)
        try:
            check_format(f"The token store {folder}", manifest["format"], layout.FORMAT)
            self.fingerprint: str = manifest["fingerprint"]
            self.tokenizer_fingerprint: str = manifest["tokenizer"]
            self.vocabulary_size: int = manifest["vocabulary_size"]
            self.counts: dict[str, int] = manifest["counts"]
            self._shards: list[str] = [shard["name"] for shard in manifest["shards"]]
            self._tokens = self._sharded("tokens", manifest["shards"], np.dtype(manifest["dtype"]))
            self._documents = self._sharded("documents", manifest["shards"], layout.DOCUMENT)
            self.tokens, self.documents = len(self._tokens), len(self._documents)
            pages = -(-self.documents // layout.PAGE_DOCUMENTS)
            self._pages = ShardedArray([self.folder / layout.PAGES], [pages], layout.OFFSET)
            self._candidates = ShardedArray(
                [self.folder / layout.CANDIDATES], [manifest["candidates"]], layout.CANDIDATE
            )
        except (KeyError, TypeError) as error:
            raise damaged(path, "is no store's manifest") from error
        sizes = file_sizes(self.folder)
        for array in (self._tokens, self._documents, self._pages, self._candidates):
            array.check_sizes(sizes)

    def _sharded(self, kind: str, shards: list[dict], dtype: np.dtype) -> ShardedArray:
        paths = [self.folder / f"{shard['name']}.{kind}" for shard in shards]
        return ShardedArray(paths, [shard[kind] for shard in shards], dtype)

    def read(self, offset: int, count: int) -> np.ndarray:
        tokens = self._tokens.read(offset, count)
        # JAX clamps an index that is out of range, and would train on it without a word.
        if count and (largest := tokens.max()) >= self.vocabulary_size:
            shard = self._shards[self._tokens.shard_of(offset + int(tokens.argmax()))]
            raise damaged(
                self.folder / f"{shard}.tokens",
                f"holds the id {largest}, but the vocabulary has {self.vocabulary_size} ids",
            )
        return tokens

    def page_starts(self) -> np.ndarray:
        """The token offset of every `PAGE_DOCUMENTS`th document."""
        return self._pages.read(0, len(self._pages))

    def page_lengths(self, page: int) -> np.ndarray:
        first = page * layout.PAGE_DOCUMENTS
        return self._documents.read(first, min(layout.PAGE_DOCUMENTS, self.documents - first))["length"]

    def candidates(self) -> np.ndarray:
        """The documents and blocks that may be held out, in the order in which they are taken."""
        return self._candidates.read(0, len(self._candidates))

    def origin(self, document: int) -> tuple[str, int]:
        """The file and line that a document came from."""
        record = self._documents.read(document, 1)[0]
        file = _files_of(self, self._shards[self._documents.shard_of(document)])[record["file"]]
        return self._moved_files.get(file, file), int(record["line"])


@functools.lru_cache(maxsize=1024)
def _files_of(store: TokenStore, shard: str) -> list[str]:
    return read_json(store.folder / f"{shard}.json")["files"]
