"""Compares a sweep's settings on one task: by score, time and memory."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes

from t5x_lite.reports import markup
from t5x_lite.reports.canvas import Scale, colors, finish, new_axes, shortened
from t5x_lite.reports.grid_sections import varied_keys
from t5x_lite.reports.markup import Html, tag
from t5x_lite.reports.page import Page
from t5x_lite.scaling.notation import compact, scientific
from t5x_lite.scaling.sweeps.table import SweepRow

Settings = dict[tuple[str, ...], list[SweepRow]]  # the seeds of each choice of the other keys, at each scale

_NO_SCORES = ("score", "loss", "examples")


def task_comparison(page: Page, rows: Sequence[SweepRow]) -> list[Html]:
    keys = [key for key in varied_keys(rows) if key != "seed"]
    has_scales = len(set(map(_scale, rows))) > 1
    settings: Settings = defaultdict(list)
    for row in rows:
        if row.status != "pending":
            settings[(*(str(row.varied.get(key)) for key in keys), *[_scale(row)] * has_scales)].append(row)
    settings = dict(sorted(settings.items(), key=lambda setting: _rank(setting[1])))
    names = dict.fromkeys(name.removeprefix("eval_") for row in rows for name in row.metrics)
    metrics = ["score", *(name for name in names if not name.partition("/")[0].endswith(_NO_SCORES))]
    header = [
        *keys,
        *["scale"] * has_scales,
        *metrics,
        "parameters",
        "seconds in steps",
        "seconds in all",
        "peak memory",
        "runs",
    ]
    table = markup.table(
        header, [[*values, *_cells(runs, metrics)] for values, runs in settings.items()], marked=[0]
    )
    remark = (
        "Means over seeds, ± their standard deviation. A run that keeps its best checkpoint is scored there, "
        "on the examples that chose it. Memory is the fullest accelerator's, or on a CPU the process's."
    )
    return [
        markup.panel("Settings, best first", table, tag("p", remark)),
        markup.side_by_side(
            [page.plot(_score_plot(settings), "Score by training time", "A dot for each run.")]
        ),
    ]


def _scale(row: SweepRow) -> str:
    """What the sweep derived, unrounded, so that no two sizes or lengths pass for seeds."""
    if row.kind == "grid":
        return ""
    budget = f"{scientific(row.budget)} FLOPs, " if row.budget else ""
    return f"{budget}{row.num_layers} × {row.d_model}, {row.planned_steps:,} steps of {row.batch_size:,}"


def _rank(runs: Sequence[SweepRow]) -> tuple[bool, float]:
    """One that sometimes fails does not win on the seeds that got through."""
    scores = [run.score for run in runs if run.score is not None]
    return len(scores) < len(runs), -statistics.fmean(scores or [0])


def _cells(runs: Sequence[SweepRow], metrics: Sequence[str]) -> list[str]:
    scored = [run for run in runs if run.score is not None]
    memory = max((run.peak_memory_bytes or 0 for run in scored), default=0)
    return [
        *(_mean([run.metrics.get(f"eval_{name}") for run in scored], ".4f") for name in metrics),
        compact(runs[0].parameters),
        _mean([run.train_seconds for run in scored], ",.1f"),
        _mean([run.seconds for run in scored], ",.1f"),
        f"{memory / 1e9:.2f} GB" if memory else "–",
        str(len(runs)) if len(scored) == len(runs) else f"{len(scored)} of {len(runs)}",
    ]


def _mean(values: Sequence[float | None], style: str) -> str:
    if not (known := [value for value in values if value is not None]):
        return "–"
    spread = f" ± {statistics.stdev(known):{style}}" if len(known) > 1 else ""
    return f"{statistics.fmean(known):{style}}{spread}"


def _score_plot(settings: Settings) -> Axes:
    axes = new_axes()
    for (values, runs), color in zip(settings.items(), colors(len(settings)), strict=True):
        scored = [run for run in runs if run.score is not None]
        seconds, scores = [run.train_seconds or 0 for run in scored], [run.score or 0 for run in scored]
        axes.plot(seconds, scores, "o", color=color, label=shortened(", ".join(values)) or None)
    finish(axes, Scale("seconds in steps"), Scale("score"))
    return axes
