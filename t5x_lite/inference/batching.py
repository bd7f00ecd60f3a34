"""Puts rows of uneven length into batches of a few shapes, and runs a function of them on the mesh."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_lite.models.attention import ATTENTIONS
from t5x_lite.models.settings import ModelSettings
from t5x_lite.parallel.mesh import batch_ways
from t5x_lite.parallel.rows import HostRows
from t5x_lite.parallel.sharding import RULES
from t5x_lite.parallel.watchdog import note_progress

Ids = Sequence[int] | np.ndarray


def last_position(settings: ModelSettings) -> int | None:
    """The most tokens that a stack can read, or None where its positions go on for ever."""
    is_bounded = settings.positions == "learned" or ATTENTIONS.find(settings.attention).has_last_position
    if not is_bounded or settings.max_positions is None:
        return None
    return settings.max_positions - (settings.prompt_tokens or 0)


def last_written(settings: ModelSettings) -> int | None:
    """The same for the stack that writes. Behind an encoder, its attention is never one that has a last position."""
    is_free = settings.layout == "encoder_decoder" and settings.positions != "learned"
    return None if is_free else last_position(settings)


def bucket(length: int, limit: int | None = None) -> int:
    """The first of 16, 32, 48, 64, 96, 128, 192... that holds `length`, so that few shapes are compiled."""
    step = max(16, _power_of_two(length) // 4)
    size = max(1, -(-length // step)) * step
    return size if limit is None else min(size, limit)


def by_length(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """Each batch's row numbers, longest first. A short batch repeats its last row up to a power of two."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    for first in range(0, len(order), batch_size):
        rows = order[first : first + batch_size]
        yield rows + rows[-1:] * (min(_power_of_two(len(rows)), batch_size) - len(rows))


def padded_rows(rows: Sequence[Ids], limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows with zeros after them, and their lengths."""
    lengths = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros((len(rows), bucket(int(lengths.max()), limit)), np.int32)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row)] = row
    return ids, lengths


def prefixes(lengths: np.ndarray, both_ways: Sequence[bool] | None, numbers: Sequence[int]) -> np.ndarray:
    """`Inputs.prefix` for the rows with these numbers. As in a mixture's batch, a causal row has 0."""
    return lengths if both_ways is None else lengths * np.array([both_ways[number] for number in numbers])


def on_mesh(function: Callable[..., Any], mesh: Mesh, static: Sequence[str] = ()) -> Callable[..., Any]:
    """Compiles `function(weights, batch, **static)`, whose results all have a row for each of the batch's.

    Every host gives the whole batch, and gets the whole result, in NumPy arrays.
    """
    jitted = jax.jit(function, out_shardings=NamedSharding(mesh, PartitionSpec()), static_argnames=static)
    sharding, ways = NamedSharding(mesh, PartitionSpec(RULES["batch"])), batch_ways(mesh)

    def run(weights: Any, batch: Mapping[str, np.ndarray], **options: Any) -> Any:
        count = len(next(iter(batch.values())))
        own = HostRows(sharding, -(-count // ways) * ways)
        rows = np.minimum(own.rows, count - 1)
        placed = own.place({name: array[rows] for name, array in batch.items()})
        with jax.set_mesh(mesh):
            results = jax.device_get(jitted(weights, placed, **options))
        note_progress()
        return jax.tree.map(lambda array: array[:count], results)

    return run


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
