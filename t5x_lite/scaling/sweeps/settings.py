"""The `sweep` section of a config."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from t5x_lite.config.keys import key
from t5x_lite.errors import InputError

Kind = Literal["grid", "ladder", "isoflop"]

WIDTH_KEYS = ("model.d_model", "model.num_heads")
LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs")
# A grid over these may be a ladder made by hand. Any other key makes another recipe, with another law.
SCALE_KEYS = (*WIDTH_KEYS, "model.num_layers", "model.mlp_dim", *LENGTH_KEYS)

_AXES = ("budgets", "sizes", "tokens", "tokens_per_parameter")


class Point(NamedTuple):
    """What is asked of one run. Any two of these fix the others."""

    budget: float | None = None
    size: float | None = None
    tokens: float | None = None
    tokens_per_parameter: float | None = None

    @property
    def kind(self) -> Kind:
        return "isoflop" if self.budget else "ladder" if any(self) else "grid"

    @property
    def sets_shape(self) -> bool:
        return self.size is not None or sum(value is not None for value in self) == 2


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How a run follows from the config's own shape and length. They hold for the life of a sweep."""

    depth_exponent: float = key(0.75, "Depth grows as this power of width. 0 keeps it.", ge=0, le=2)
    batch_exponent: float = key(0.5, "Batch size grows as this power of tokens. 0 keeps it.", ge=0, le=1)
    batch_multiple: int = key(8, "A derived batch size is a multiple of this, to split over devices.", ge=1)
    rate_exponent: float = key(
        0.5, "The learning rate falls as this power of width. Under µP it is kept.", ge=0, le=2
    )
    warmup_share: float | None = key(0.05, "Share of a run that warms up. None keeps the steps.", ge=0, lt=1)
    branch: bool = key(False, "Runs that differ only in length are cooldowns forked from one trunk.")


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Rules):
    presets: tuple[str, ...] = key((), "Configs to compare. Each goes under the sweep's own keys.")
    grid: dict[str, list[Any]] | None = key(None, "Config keys, each with the values to try.")
    budgets: tuple[float, ...] = key((), "Training FLOPs of a run.")
    sizes: tuple[float, ...] = key((), "Parameters, without embeddings and with the output layer.")
    tokens: tuple[float, ...] = key((), "Input tokens of a run.")
    tokens_per_parameter: tuple[float, ...] = key((), "Tokens over size.")

    launcher: Literal["serial", "gpus", "cores", "slurm"] = key(
        "serial",
        "One run at a time on all devices, one to each local GPU, several on the CPU's cores, or Slurm jobs.",
        execution=True,
    )
    at_once: int | None = key(None, "The most runs at a time, if not all that fit.", execution=True, ge=1)
    slurm: dict[str, Any] | None = key(None, "Parameters of submitit's AutoExecutor.", execution=True)

    def __post_init__(self) -> None:
        given = [name for name in _AXES if getattr(self, name)]
        for name in given:
            if bad := [value for value in getattr(self, name) if not 0 < value < math.inf]:
                raise InputError(f"sweep.{name} cannot hold {bad[0]}. Each value should be above 0.")
        if len(given) > 2:
            raise InputError(
                f"Two of {', '.join(f'sweep.{name}' for name in given)} fix the rest. "
                f"Clear one, as in --config.sweep.{given[-1]}=[]"
            )
        if self.branch and not given:
            raise InputError(
                "sweep.branch needs runs of several lengths: give sweep.tokens or sweep.budgets."
            )
        if self.launcher == "serial" and (self.at_once or 1) > 1:
            raise InputError(
                "sweep.at_once needs a sweep.launcher that shares the work: gpus, cores or slurm."
            )

    @property
    def points(self) -> list[Point]:
        axes = (sorted(set(getattr(self, name))) or [None] for name in _AXES)
        return [Point(*values) for values in itertools.product(*axes)]
