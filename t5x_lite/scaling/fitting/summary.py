"""Fits and forecasts as plain values: what `fit` returns, and `--json` prints."""

from typing import Any

import numpy as np

from t5x_lite.scaling.fitting.analysis import Analysis
from t5x_lite.scaling.fitting.budget import Budget
from t5x_lite.scaling.fitting.checks import Holdout
from t5x_lite.scaling.fitting.estimate import Estimate
from t5x_lite.scaling.fitting.forecast import Forecast
from t5x_lite.scaling.fitting.isoflop import Curve
from t5x_lite.scaling.fitting.law import CONSTANTS
from t5x_lite.scaling.fitting.power_laws import AXES, PowerLaw

Summary = dict[str, Any]

FORMAT = 1


def summarize(analysis: Analysis) -> Summary:
    """Whatever could not be fitted is None, and `notes` says why."""
    law, frontier = analysis.law, analysis.frontier
    constants = law.estimates() if law else {}
    return {
        **{name: constants[name].value if law else None for name in CONSTANTS},
        "standard_errors": {name: constant.standard_error for name, constant in constants.items()},
        "intervals": {name: [constant.low, constant.high] for name, constant in constants.items()},
        "runs": len(analysis.points),
        "dropped": list(analysis.dropped.names),
        "mean_error": law and float(np.abs(law.errors(analysis.points)).mean()),
        "holdout": analysis.holdout and _holdout(analysis.holdout),
        "power_laws": {axis: _power_law(analysis.power_laws.get(axis)) for axis in AXES},
        "isoflop": [_curve(curve, analysis) for curve in analysis.curves],
        "size_exponent": {
            method: fitted and _with_interval("exponent", fitted.size_exponent())
            for method, fitted in (("law", law), ("isoflop", frontier))
        },
        "backtests": {
            method: test._asdict() | {"miss": test.miss} for method, test in analysis.backtests.items()
        },
        "budget": None,
        "notes": analysis.notes(),
    }


def summarize_forecast(forecast: Forecast, budget: Budget) -> Summary:
    target = budget.target
    return {
        "flops": forecast.flops,
        "target": target and target.name,
        "hours": target and target.hours_for(budget.flops, budget.mfu),
        "mfu": target and budget.mfu,
        "method": forecast.method,
        "reason": forecast.reason,
        **_with_interval("parameters", forecast.parameters),
        **_with_interval("tokens", forecast.tokens),
        **_with_interval("loss", forecast.loss),
        "extrapolation": forecast.extrapolation,
    }


def _with_interval(name: str, estimate: Estimate) -> Summary:
    return {name: estimate.value, f"{name}_interval": [estimate.low, estimate.high]}


def _holdout(holdout: Holdout) -> Summary:
    return {
        "runs": len(holdout.points),
        "reach": holdout.reach,
        "mean_error": float(np.abs(holdout.errors).mean()),
        "largest_error": float(np.abs(holdout.errors).max()),
        "bias": float(holdout.errors.mean()),
    }


def _power_law(law: PowerLaw | None) -> Summary | None:
    if law is None:
        return None
    scale = law.scale if np.isfinite(law.scale) else None
    return {**_with_interval("exponent", law.exponent), "scale": scale, "runs": len(law.frontier)}


def _curve(curve: Curve, analysis: Analysis) -> Summary:
    summary = {"flops": curve.flops, "runs": len(curve.points), "inside": curve.minimum is not None}
    if curve.minimum is None:
        return summary | dict.fromkeys(("parameters", "tokens", "loss"))
    sizes = curve.minimum.parameters
    return {
        **summary,
        **_with_interval("parameters", Estimate.of(sizes)),
        **_with_interval("tokens", Estimate.of(curve.flops / analysis.points.flops_per_token(sizes))),
        **_with_interval("loss", Estimate.of(curve.minimum.loss)),
    }
