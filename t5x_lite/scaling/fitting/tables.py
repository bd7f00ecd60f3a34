"""A summary as tables of text, which the terminal and the report both show."""

import math
from collections.abc import Callable
from typing import NamedTuple

from t5x_lite.scaling.fitting.forecast import METHODS
from t5x_lite.scaling.fitting.law import CONSTANTS
from t5x_lite.scaling.fitting.power_laws import AXES, NOUNS
from t5x_lite.scaling.fitting.summary import Summary
from t5x_lite.scaling.notation import compact, duration, scientific, times
from t5x_lite.wording import counted

_INTERVAL = "95% interval"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    remarks: list[str]


def tables_of(summary: Summary) -> dict[str, Table]:
    """Of "law", "power_laws", "isoflop" and "budget", those that the summary has."""
    tables = {}
    if summary["E"] is not None:
        tables["law"] = _law(summary)
    if any(summary["power_laws"].values()):
        tables["power_laws"] = _power_laws(summary)
    if summary["isoflop"]:
        tables["isoflop"] = _isoflop(summary)
    if summary.get("budget"):
        tables["budget"] = _budget(summary["budget"])
    return tables


def _law(summary: Summary) -> Table:
    rows = []
    for name in CONSTANTS:
        style = "{:.4g}".format if name in ("A", "B") else _decimal
        error = summary["standard_errors"][name]
        rows.append([name, style(summary[name]), _range(summary["intervals"][name], style), style(error)])
    remarks = [
        f"It is off by {summary['mean_error']:.2%} on average.",
        _growth(summary["size_exponent"]["law"]),
    ]
    if held := summary["holdout"]:
        remarks.append(
            f"Fitted without the {counted(held['runs'], 'largest run')} (up to {times(held['reach'])} the "
            f"compute of the rest), it is off there by {held['mean_error']:.2%} on average and "
            f"{held['largest_error']:.2%} at most."
        )
    title = f"The law L = E + A/N^alpha + B/D^beta, from {summary['runs']} runs"
    return Table(title, ["constant", "value", _INTERVAL, "standard error"], rows, remarks)


def _power_laws(summary: Summary) -> Table:
    rows = [
        [
            f"{AXES[axis]}, {NOUNS[axis]}",
            *_cells(law, "exponent", "{:.4f}".format),
            scientific(law["scale"] or float("inf")),
            str(law["runs"]),
        ]
        for axis, law in summary["power_laws"].items()
        if law
    ]
    title = "Power laws L = (scale/X)^exponent, through the best runs"
    remark = (
        "Those in N and in D mean little if the other held the runs back, as it does in an IsoFLOP sweep."
    )
    return Table(
        title, ["X", "exponent", _INTERVAL, "scale", "runs"], rows, [remark] * bool(summary["isoflop"])
    )


def _isoflop(summary: Summary) -> Table:
    rows = [
        [scientific(curve["flops"]), str(curve["runs"])]
        + (
            [*_best_size(curve), compact(curve["tokens"]), _decimal(curve["loss"])]
            if curve["inside"]
            else ["none", "", "", ""]
        )
        for curve in summary["isoflop"]
    ]
    trend = summary["size_exponent"]["isoflop"]
    header = ["FLOPs", "runs", "best size", _INTERVAL, "tokens", "loss"]
    return Table("IsoFLOP minima", header, rows, [_growth(trend)] if trend else [])


def _best_size(curve: Summary) -> tuple[str, str]:
    """An interval of no width means that no run was left over to show the noise."""
    size, interval = _cells(curve, "parameters", compact)
    return size, "–" if math.isclose(*curve["parameters_interval"]) else interval


def _budget(budget: Summary) -> Table:
    title = f"For {scientific(budget['flops'])} FLOPs"
    if budget["target"]:
        title += f" ({duration(budget['hours'] * 3600)} on {budget['target']} at {budget['mfu']:.0%} MFU)"
    reach = {axis: times(multiple) for axis, multiple in budget["extrapolation"].items()}
    rows = [
        ["size", *_cells(budget, "parameters", compact), reach["parameters"]],
        ["tokens", *_cells(budget, "tokens", compact), reach["tokens"]],
        ["FLOPs", scientific(budget["flops"]), "", reach["flops"]],
        ["loss", *_cells(budget, "loss", _decimal), ""],
    ]
    remarks = [f"This comes from {METHODS[budget['method']]}. {budget['reason']}"]
    if config := budget.get("config"):
        remarks.append(
            f"The config has depth {config['num_layers']}, width {config['d_model']} and size "
            f"{compact(config['size'])}. Its {config['steps']:,} steps take {compact(config['tokens'])} tokens, "
            f"or {times(config['epochs'])} the data."
        )
    return Table(title, ["", "forecast", _INTERVAL, "against the most in any run"], rows, remarks)


def _growth(trend: Summary) -> str:
    value, interval = _cells(trend, "exponent", "{:.2f}".format)
    return f"The best size grows as compute to the power {value} ({interval})."


def _cells(summary: Summary, name: str, style: Callable[[float], str]) -> tuple[str, str]:
    return style(summary[name]), _range(summary[f"{name}_interval"], style)


def _range(interval: list[float], style: Callable[[float], str]) -> str:
    return " to ".join(map(style, interval))


def _decimal(value: float) -> str:
    return f"{value:.3f}"
