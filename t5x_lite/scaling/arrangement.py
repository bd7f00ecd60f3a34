"""The keys that decide how a step is spread over devices and memory, and never what it computes."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from t5x_lite.training.experiment import Experiment

KEYS = ("mesh.data", "mesh.fsdp", "mesh.tensor", "model.remat", "train.microbatches")


@dataclass(frozen=True)
class Arrangement:
    data: int
    fsdp: int
    tensor: int
    remat: Any
    microbatches: int

    @classmethod
    def of(cls, experiment: Experiment, chips: int, slices: int = 1) -> "Arrangement":
        """As `train` would run on these devices, or the error with which it would refuse to."""
        sizes = experiment.mesh.sizes(chips, slices)
        experiment.check_split(sizes)
        return cls(**sizes, remat=experiment.model.remat, microbatches=experiment.train.microbatches)

    @property
    def chips(self) -> int:
        return self.data * self.fsdp * self.tensor

    @property
    def keys(self) -> dict[str, Any]:
        return {name: getattr(self, name.partition(".")[2]) for name in KEYS}

    def rows(self, batch_size: int) -> int:
        """The sequences that one device works on at once."""
        return batch_size // (self.data * self.fsdp * self.microbatches)

    def applied_to(self, experiment: Experiment) -> Experiment:
        return replace(
            experiment,
            mesh=replace(experiment.mesh, data=self.data, fsdp=self.fsdp, tensor=self.tensor),
            model=replace(experiment.model, remat=self.remat),
            train=replace(experiment.train, microbatches=self.microbatches),
        )


def configured_keys(experiment: Experiment) -> dict[str, Any]:
    """The same keys as the config has them, with open axes still open."""
    return {name: functools.reduce(getattr, name.split("."), experiment) for name in KEYS}
