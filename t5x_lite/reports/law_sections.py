"""The part of a report that shows one group's scaling laws."""

from collections.abc import Iterator

from t5x_lite.reports import law_plots, markup
from t5x_lite.reports.markup import Html, tag
from t5x_lite.reports.page import Page
from t5x_lite.scaling.fitting.analysis import Analysis
from t5x_lite.scaling.fitting.fit import FitOptions, fit_group
from t5x_lite.scaling.fitting.forecast import Forecast
from t5x_lite.scaling.fitting.groups import Group
from t5x_lite.scaling.fitting.tables import tables_of


def law_section(page: Page, label: str, group: Group, options: FitOptions) -> Html:
    analysis, summary, predicted, _ = fit_group(group, options)
    tables = {
        name: markup.panel(
            table.title, markup.table(table.header, table.rows), *(tag("p", line) for line in table.remarks)
        )
        for name, table in tables_of(summary).items()
    }
    return markup.section(
        f"Scaling: {label}" if label else "Scaling",
        tables.pop("budget", Html()),
        markup.notice(summary["notes"]),
        markup.side_by_side([] if analysis.is_empty else _plots(page, analysis, predicted)),
        markup.side_by_side(tables.values()),
    )


def _plots(page: Page, analysis: Analysis, predicted: Forecast | None) -> Iterator[Html]:
    if analysis.curves:
        caption = (
            "Each curve spends one budget. A star is its minimum; a dotted curve has none inside its grid."
        )
        yield page.plot(law_plots.isoflop_plot(analysis), "IsoFLOP curves", caption)
    has_trend = bool(analysis.law or analysis.frontier)
    caption = (
        "The lowest loss for each amount of compute." + " Bands are 95% bootstrap intervals." * has_trend
    )
    yield page.plot(law_plots.frontier_plot(analysis, predicted), "Frontier", caption)
    if has_trend:
        yield page.plot(
            law_plots.best_size_plot(analysis, predicted), "Best size", "The model that reaches that loss."
        )
    if analysis.law:
        caption = "A pattern here means that the law's form does not suit these runs."
        yield page.plot(law_plots.residual_plot(analysis, analysis.law), "Residuals", caption)
    for axis, title in (("parameters", "Loss by size"), ("tokens", "Loss by tokens")):
        if axis in analysis.power_laws and not analysis.is_isoflop_sweep:
            yield page.plot(law_plots.power_law_plot(analysis, axis), title)
