"""`fit`: from a sweep or a CSV of runs to its laws, and to the model for a budget."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t5x_lite.errors import InputError, suggest
from t5x_lite.scaling.fitting.analysis import Analysis, analyse
from t5x_lite.scaling.fitting.budget import Budget, read_budget
from t5x_lite.scaling.fitting.budget_config import check_out, write_config
from t5x_lite.scaling.fitting.estimate import NoFit
from t5x_lite.scaling.fitting.forecast import METHODS, Forecast, forecast
from t5x_lite.scaling.fitting.groups import Group, chosen_group, read_groups
from t5x_lite.scaling.fitting.law import CONSTANTS
from t5x_lite.scaling.fitting.summary import FORMAT, Summary, summarize, summarize_forecast
from t5x_lite.scaling.notation import scientific
from t5x_lite.storage.paths import is_url


class FitOptions(NamedTuple):
    drop_highest: int = 0
    budget: Budget | None = None
    method: str | None = None


class GroupFit(NamedTuple):
    analysis: Analysis
    summary: Summary
    forecast: Forecast | None = None
    failure: str = ""  # why it lacks what was asked for


def fit(
    source: str | Path,
    *,
    budget: float | str | None = None,
    target: str | None = None,
    mfu: float | None = None,
    method: str | None = None,
    drop_highest: int = 0,
    columns: Mapping[str, str] | None = None,
    group_by: Sequence[str] = (),
    group: str | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Summary:
    """Fits scaling laws to a sweep's directory or a CSV, and returns what `t5x-lite fit --json` prints.

    The arguments are that command's flags. `columns` maps parameters, tokens, flops or loss to a column's name.
    With a `budget` and a sweep, it writes a config that `train` runs. If the sweep uses a `module:Class`,
    `overrides` must name it again.
    """
    if is_url(source):
        raise InputError(f"{source} is a URL. Download it, and name the local sweep or CSV.")
    path, spending = Path(source).expanduser(), read_budget(budget, target, mfu)
    if method not in (None, *METHODS):
        raise InputError(f"--method cannot be {method!r}. {suggest(str(method), METHODS)}")
    if spending is None and (method or out or overrides):
        raise InputError("--method, --out and --config.KEY shape a recommendation, so they need --budget.")
    if plain := [name for name, value in (overrides or {}).items() if ":" not in str(value)]:
        raise InputError(
            f"Here --config.KEY only names a module:Class that the sweep uses. Give {plain[0]} to `train` instead."
        )
    groups, notes = read_groups(path, columns or {}, [group_by] if isinstance(group_by, str) else group_by)
    labels = list(groups) if group is None else [chosen_group(groups, group)]
    if out:
        check_out(Path(out).expanduser(), {label: groups[label] for label in labels})

    summaries, failures = {}, []
    for label in labels:
        _, summary, _, failure = fit_group(groups[label], FitOptions(drop_highest, spending, method))
        summaries[label] = summary
        if failure:
            failures.append(f"{label}: {failure}" if label else failure)
        elif spending and (case := groups[label].case):
            number = f"-group{list(groups).index(label) + 1}" if len(groups) > 1 else ""
            file = (
                Path(out).expanduser() if out else path / f"budget-{scientific(spending.flops)}{number}.json"
            )
            write_config(path, case, spending.target, file, overrides, summary)
    if len(failures) == len(labels):
        aim = "size a model from" if spending else "fit"
        raise InputError(f"Cannot {aim} {path}. " + "\n".join(failures + notes))
    if len(labels) == 1:
        return {"format": FORMAT, **summary, "notes": notes + summary["notes"]}
    notes.append(
        f"The runs fall into {len(groups)} groups, each fitted alone. Losses of different objectives, tokenizers "
        "or held-out texts do not compare."
    )
    return {"format": FORMAT, **dict.fromkeys(CONSTANTS), "groups": summaries, "notes": notes}


def fit_group(group: Group, options: FitOptions) -> GroupFit:
    analysis = analyse(group.points, options.drop_highest)
    summary = summarize(analysis)
    notes = summary["notes"] = [*group.notes, *summary["notes"]]
    if analysis.is_empty:
        return GroupFit(analysis, summary, failure=" ".join(notes))
    if options.budget is None:
        return GroupFit(analysis, summary)
    try:
        predicted = forecast(analysis, options.budget.flops, options.method)
    except NoFit as reason:
        notes.append(f"There is no forecast. {reason}")
        edges = [curve.problem for curve in analysis.curves if curve.problem]
        return GroupFit(analysis, summary, failure=" ".join([str(reason), *edges, *group.notes]))
    summary["budget"] = summarize_forecast(predicted, options.budget)
    notes += predicted.notes
    return GroupFit(analysis, summary, predicted)
