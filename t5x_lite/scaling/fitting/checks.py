"""How well a fit predicts the largest runs when it is made without them."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t5x_lite.scaling.fitting.estimate import NoFit
from t5x_lite.scaling.fitting.frontier import FEWEST_MINIMA, Frontier, fit_frontier
from t5x_lite.scaling.fitting.isoflop import BUDGET_WIDTH, Curve
from t5x_lite.scaling.fitting.law import Law, fit_law
from t5x_lite.scaling.fitting.points import Points
from t5x_lite.wording import counted

_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Holdout:
    points: Points
    errors: np.ndarray  # by what share each loss exceeds its prediction
    reach: float  # the largest run's compute, as a multiple of the largest that was fitted


def hold_out_largest(points: Points) -> Holdout:
    """Holds out the costliest tenth of the runs, and any others of the same budget."""
    is_held = points.flops > np.quantile(points.flops, 1 - _HELD_OUT_SHARE, method="higher") / BUDGET_WIDTH
    held, rest = points[is_held], points[~is_held]
    try:
        law = fit_law(rest, resamples=0)
    except NoFit:
        raise NoFit(
            f"The law is unchecked: without the {counted(len(held), 'largest run')}, the rest do not give one."
        ) from None
    return Holdout(held, law.errors(held), float(held.flops.max() / rest.flops.max()))


class Backtest(NamedTuple):
    flops: float
    reach: float  # `flops` as a multiple of the most that the method was shown
    predicted_loss: float
    loss: float  # of the size that it recommended, read off that budget's curve
    best_loss: float  # the lowest on that curve

    @property
    def miss(self) -> float:
        """The prediction's error plus what the choice of size cost, as a share of the loss."""
        return (abs(self.loss - self.predicted_loss) + self.loss - self.best_loss) / self.best_loss


def backtest(points: Points, curves: list[Curve]) -> dict[str, Backtest]:
    """Each method's recommendation for the largest IsoFLOP budget, if the smaller ones give one."""
    found = [(curve, curve.minimum) for curve in curves if curve.minimum]
    if len(found) < FEWEST_MINIMA:
        return {}
    (top, minimum), smaller = found[-1], [curve for curve, _ in found[:-1]]

    def score(fitted: Law | Frontier, seen: float) -> Backtest:
        sizes, losses = fitted.optimum(top.flops)
        loss = float(np.exp(minimum.parabola(np.log(sizes[0]))))
        return Backtest(top.flops, top.flops / seen, float(losses[0]), loss, float(minimum.loss[0]))

    results = {}
    with contextlib.suppress(NoFit):
        rest = points[(points.flops < top.flops / BUDGET_WIDTH) & (points.budget != top.flops)]
        results["law"] = score(fit_law(rest, resamples=0), float(rest.flops.max()))
    with contextlib.suppress(NoFit):
        results["isoflop"] = score(fit_frontier(smaller, fewest=2), smaller[-1].flops)
    return results
