"""Windows in training order, and in held-out order. Window `i` is a pure function of `i`."""

import functools
import operator
from collections.abc import Sequence
from typing import overload

from t5x_lite.data.joined_text import JoinedText
from t5x_lite.data.mixture import Mixture
from t5x_lite.data.permutation import Permutation
from t5x_lite.data.window import Window, WindowSpec

# Raise this whenever the same store, settings and seed would give another window at any index.
STREAM_VERSION = 1


class Stream:
    """An endless mixture of sources, each shuffled over its whole length and anew in each epoch."""

    def __init__(self, texts: Sequence[JoinedText], mixture: Mixture, spec: WindowSpec, key: str) -> None:
        self._texts, self._mixture, self._spec, self._key = texts, mixture, spec, key
        self._length, self._stride = spec.length, _stride(spec)

    def __getitem__(self, index: int) -> Window:
        if index < 0:
            raise IndexError("A stream has no end to count from.")
        component, index = self._mixture.locate(index)
        text = self._texts[component]
        windows = windows_per_epoch(text, self._spec)
        epoch, index = divmod(index, windows)
        order, shift = _epoch(self._key, component, epoch, windows, self._stride)
        return text.window(order[index] * self._stride + shift, self._length)


def windows_per_epoch(text: JoinedText, spec: WindowSpec) -> int:
    return -(-text.size // _stride(spec))


@functools.lru_cache(maxsize=4096)
def _epoch(key: str, component: int, epoch: int, windows: int, stride: int) -> tuple[Permutation, int]:
    """An epoch's order, and a shift that makes later epochs cut the text in other places."""
    key = f"{key}/{component}/{epoch}"
    return Permutation(windows, key), Permutation(stride, f"{key}/shift")[0] if epoch else 0


class HeldOutWindows(Sequence[Window]):
    """Each token once. Full windows come in a fixed shuffled order, so any first few are a fair sample."""

    def __init__(self, text: JoinedText, spec: WindowSpec) -> None:
        self._text, self._length, self._stride = text, spec.length, _stride(spec)
        full, rest = divmod(max(text.size - spec.overlap, 0), self._stride)
        self._order = Permutation(full, "held out")
        self._count = full + bool(rest)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Window: ...
    @overload
    def __getitem__(self, index: slice) -> list[Window]: ...
    def __getitem__(self, index: int | slice) -> Window | list[Window]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        index = range(self._count)[operator.index(index)]
        position = (self._order[index] if index < self._order.size else index) * self._stride
        return self._text.window(position, min(self._length, self._text.size - position))


def _stride(spec: WindowSpec) -> int:
    if not 0 <= spec.overlap < spec.length:
        raise ValueError(f"A window must be longer than its overlap: {spec}")
    return spec.length - spec.overlap
