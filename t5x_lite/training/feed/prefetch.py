"""Builds batches ahead of the step that needs them, and puts them on the devices."""

import collections
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from t5x_lite.data.workers import WorkerPool
from t5x_lite.training.feed.batches import Batches, HostBatch

Placed = TypeVar("Placed")

_AHEAD = 2
_AHEAD_IN_A_BUCKET = 8  # a batch takes two round trips, which may be several steps


def prefetched(
    batches: Batches,
    rows: Iterable[Sequence[int]],
    place: Callable[[HostBatch], Placed],
    workers: int,
) -> Generator[Placed, None, None]:
    """`place(batches.batch(numbers))` for each of `rows`, in order. Close it to stop its workers."""
    threads = _AHEAD_IN_A_BUCKET if batches.is_remote else 1
    with WorkerPool(batches, workers, threads=threads) as pool, ThreadPoolExecutor(1, "batches") as thread:
        built = pool.map(Batches.batch, rows)

        def advance() -> Placed | None:
            batch = next(built, None)
            return None if batch is None else place(batch)

        queue = collections.deque(thread.submit(advance) for _ in range(_AHEAD))
        while (placed := queue.popleft().result()) is not None:
            queue.append(thread.submit(advance))
            yield placed
