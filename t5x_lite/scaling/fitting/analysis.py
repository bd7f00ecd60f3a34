"""Every fit that one group of runs allows, and the reason for each that it does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from t5x_lite.errors import InputError
from t5x_lite.scaling.fitting.checks import Backtest, Holdout, backtest, hold_out_largest
from t5x_lite.scaling.fitting.estimate import NoFit
from t5x_lite.scaling.fitting.frontier import Frontier, fit_frontier
from t5x_lite.scaling.fitting.isoflop import Curve, isoflop_curves, scatter, with_budgets
from t5x_lite.scaling.fitting.law import Law, fit_law
from t5x_lite.scaling.fitting.points import Points
from t5x_lite.scaling.fitting.power_laws import AXES, PowerLaw, fit_power_law
from t5x_lite.wording import counted, listed

T = TypeVar("T")

_SEED_NOISE = 0.03  # runs of one size and length whose losses differ by more than this share differ otherwise
_OUTLIER = 0.1
_MOSTLY = 0.8
_MOST_NAMES = 8


@dataclass(frozen=True)
class Analysis:
    points: Points
    dropped: Points
    law: Law | None
    holdout: Holdout | None
    power_laws: dict[str, PowerLaw]
    curves: list[Curve]
    frontier: Frontier | None
    backtests: dict[str, Backtest]
    reasons: dict[str, str]  # why there is no "law", "isoflop" trend, "holdout" or power law in an axis

    @property
    def is_empty(self) -> bool:
        return not (self.law or self.power_laws or any(curve.minimum for curve in self.curves))

    @property
    def is_isoflop_sweep(self) -> bool:
        return sum(len(curve.points) for curve in self.curves) > _MOSTLY * len(self.points)

    def notes(self) -> list[str]:
        notes = [curve.problem for curve in self.curves if curve.problem]
        notes += [reason for name, reason in self.reasons.items() if self.curves or name != "isoflop"]
        if any(curve.minimum for curve in self.curves) and not scatter(self.curves):
            notes.append(
                "Each parabola passes through its 3 runs, so the intervals that come from the minima leave out "
                "their noise. More sizes or seeds would show it."
            )
        if self.law and (loose := self.law.loose_exponents()):
            notes.append(
                f"These runs hardly fix {' or '.join(loose)}: do not rely on the law's constants. "
                "More runs, over a wider range, would help."
            )
        if self.law and (far := np.abs(self.law.errors(self.points)) > _OUTLIER).any():
            notes.append(
                f"More than {_OUTLIER:.0%} off the law: {listed(self.points.names[far], _MOST_NAMES)}."
            )
        if len(self.dropped):
            notes.append(f"Left out for the highest loss: {listed(self.dropped.names, _MOST_NAMES)}.")
        settings = self.points.settings()
        repeats = [self.points.loss[settings == setting] for setting in set(settings)]
        if (spread := max((losses.max() / losses.min() - 1 for losses in repeats), default=0)) > _SEED_NOISE:
            notes.append(
                f"Runs of one size and token count differ in loss by up to {spread:.0%}, and all were fitted. "
                "If they are not just other seeds, keep the best of each or fit them apart."
            )
        return notes


def analyse(points: Points, drop_highest: int = 0) -> Analysis:
    if drop_highest < 0 or drop_highest >= len(points) > 0:
        raise InputError(
            f"--drop-highest cannot be {drop_highest}, with {counted(len(points), 'run')} to fit."
        )
    is_dropped = np.isin(np.arange(len(points)), np.argsort(-points.loss, kind="stable")[:drop_highest])
    kept = with_budgets(points[~is_dropped])
    reasons: dict[str, str] = {}

    def attempt(name: str, fit: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return fit(*arguments)
        except NoFit as reason:
            reasons[name] = str(reason)
            return None

    law, curves = attempt("law", fit_law, kept), isoflop_curves(kept)
    holdout = attempt("holdout", hold_out_largest, kept) if law else None
    frontier = attempt("isoflop", fit_frontier, curves)
    power_laws = {axis: fitted for axis in AXES if (fitted := attempt(axis, fit_power_law, kept, axis))}
    backtests = backtest(kept, curves)
    return Analysis(kept, points[is_dropped], law, holdout, power_laws, curves, frontier, backtests, reasons)
