"""The runs of a sweep or a CSV, in the groups that are fitted apart."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from t5x_lite.errors import InputError
from t5x_lite.scaling.fitting.csv_runs import read_csv_runs
from t5x_lite.scaling.fitting.points import Point, Points
from t5x_lite.scaling.sweeps.settings import SCALE_KEYS
from t5x_lite.scaling.sweeps.table import SweepRow, is_sweep, read_table


class Group(NamedTuple):
    points: Points
    notes: Sequence[str] = ()
    case: str | None = None  # of a sweep's costliest run, from which a config can be derived


def read_groups(
    path: Path, columns: Mapping[str, str], group_by: Sequence[str]
) -> tuple[dict[str, Group], list[str]]:
    """The groups by label, and notes on them all."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a sweep's directory or a CSV of runs.")
    if not path.is_dir():
        tables, notes = read_csv_runs(path, columns, group_by)
        return {label: Group(points) for label, points in tables.items()}, notes
    if not is_sweep(path):
        raise InputError(
            f"{path} is not a sweep's directory. Give the --workdir of a sweep, or a CSV of runs."
        )
    if columns or group_by:
        raise InputError(f"Columns can be named only for a CSV, and {path} is a sweep.")
    rows = read_table(path)
    if not varies_scale(rows):
        raise InputError(
            f"{path} varies neither model size nor tokens, so it has no law to fit. "
            "`t5x-lite report` compares its runs."
        )
    return {label: group_of(runs) for label, runs in sweep_groups(rows).items()}, []


def chosen_group(groups: dict[str, Group], wanted: str) -> str:
    labels = [wanted] if wanted in groups else [label for label in groups if wanted in label]
    if len(labels) != 1:
        known = (
            f"The groups are: {'; '.join(groups)}." if len(groups) > 1 else "These runs are all one group."
        )
        raise InputError(
            f"--group {wanted} is part of {len(labels) or 'no'} groups' names, and should be of one. {known}"
        )
    return labels[0]


def sweep_groups(rows: Sequence[SweepRow]) -> dict[str, list[SweepRow]]:
    """By a label that says what sets each apart, which is empty if there is only one."""
    groups = defaultdict(list)
    several_losses = len({row.group for row in rows}) > 1
    for row in rows:
        grid_sets_size = row.kind == "grid" or "model.d_model" in row.varied
        pooled = ("seed", *SCALE_KEYS) if grid_sets_size else ("seed",)
        recipe = [f"{name}={value}" for name, value in row.varied.items() if name not in pooled]
        groups[", ".join([row.group] * several_losses + recipe)].append(row)
    return dict(groups)


def varies_scale(rows: Sequence[SweepRow]) -> bool:
    """Whether any group has runs of several sizes or lengths. If not, the sweep is a plain grid."""
    return any(
        len({(row.size, row.planned_tokens) for row in group}) > 1 for group in sweep_groups(rows).values()
    )


def group_of(rows: Sequence[SweepRow]) -> Group:
    points = Points.of(
        Point(row.name, row.size, row.tokens, row.flops, row.loss, row.budget)
        for row in rows
        if row.loss and not row.is_scored_early
    )
    reasons = Counter(filter(None, map(_why_left_out, rows)))
    counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    notes = [f"Runs left out: {counts}."] if reasons else []
    return Group(points, notes, max(rows, key=lambda row: row.flops).case)


def _why_left_out(row: SweepRow) -> str | None:
    if not row.loss:
        return "with no held-out loss" if row.status == "finished" else row.status
    return (
        "scored before the planned last step, by eval.best or eval.patience" if row.is_scored_early else None
    )
