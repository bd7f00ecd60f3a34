"""A task's rows, as a pure function of its examples, the seed and the count of rows seen."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from t5x_lite.data.mixture import Mixture
from t5x_lite.objectives.base import Setup
from t5x_lite.objectives.example import Example
from t5x_lite.objectives.tasks.base import Task
from t5x_lite.objectives.tasks.packing import Packing
from t5x_lite.objectives.tasks.pieces import packed
from t5x_lite.training.experiment import Experiment
from t5x_lite.training.feed.batches import Batches, example_shapes
from t5x_lite.training.feed.records import Encoded


class TaskBatches(Batches):
    """A row holds pieces of one source."""

    def __init__(
        self, task: Task[Any], setup: Setup, experiment: Experiment, sources: Mapping[str, Encoded]
    ) -> None:
        self.shapes, self.is_remote = example_shapes(task, setup), False
        self._room, self._pad, self._seed = task.room(setup), setup.vocabulary.pad, experiment.seed
        self._pieces = [
            [
                (piece, record.where)
                for record, encoding in zip(*source, strict=True)
                for piece in encoding.pieces
            ]
            for source in sources.values()
        ]
        self._packings = [
            Packing([piece.size for piece, _ in pieces], self._room, f"{self._seed}/{name}")
            for name, pieces in zip(sources, self._pieces, strict=True)
        ]
        self.rows = {
            name: packing.rows_per_epoch for name, packing in zip(sources, self._packings, strict=True)
        }
        self.shares = experiment.data.shares(self.rows)
        self.mixture = Mixture(list(self.shares.values()))

    def example(self, number: int) -> Example:
        source, index = self.mixture.locate(number)
        pieces = [self._pieces[source][piece][0] for piece in self._packings[source][index]]
        seed = np.random.default_rng([self._seed, number]).integers(2**32)
        return packed(pieces, self._room, self._pad) | {"seed": np.array(seed, np.uint32)}

    def origins(self, number: int) -> list[tuple[str, int]]:
        source, index = self.mixture.locate(number)
        return [_file_and_line(self._pieces[source][piece][1]) for piece in self._packings[source][index]]


def _file_and_line(where: str) -> tuple[str, int]:
    file, _, line = where.rpartition(", line ")
    return (file, int(line)) if file and line.isdecimal() else (where, 0)
