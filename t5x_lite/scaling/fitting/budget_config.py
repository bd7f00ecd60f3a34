"""Writes the config that a sweep's forecast leads to, and notes where the two part."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from t5x_lite.errors import InputError
from t5x_lite.scaling.fitting.groups import Group
from t5x_lite.scaling.fitting.summary import Summary
from t5x_lite.scaling.notation import compact
from t5x_lite.scaling.sweeps.directory import Figures
from t5x_lite.scaling.targets import Target
from t5x_lite.storage.manifests import write_json

_NEAR = 1.5  # as a factor


def check_out(file: Path, groups: Mapping[str, Group]) -> None:
    if any(group.case is None for group in groups.values()):
        raise InputError(
            "A config can be written only for a sweep, as a CSV does not say how its runs were made."
        )
    if len(groups) > 1:
        raise InputError(f"--out is one file, so choose one --group of: {'; '.join(groups)}.")
    if file.suffix != ".json":
        raise InputError(f"--out cannot be {file}. The config is JSON, so its name should end in .json.")
    if file.exists():
        raise InputError(f"{file} exists already. Delete it, or choose another --out.")


def write_config(
    sweep: Path,
    case: str,
    target: Target | None,
    file: Path,
    overrides: Mapping[str, Any] | None,
    summary: Summary,
) -> None:
    """Adds the config's figures and notes to `summary`."""
    from t5x_lite.scaling.sweeps.recommend import recommend  # imports JAX

    size, flops = summary["budget"]["parameters"], summary["budget"]["flops"]
    on = functools.partial(recommend, sweep, case, size=size, budget=flops, overrides=overrides)
    config, figures = on(target=target)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, config)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from error
    summary["budget"]["config"] = {"path": str(file), **asdict(figures)}
    summary["notes"] += _departures(figures, size)
    if target:
        summary["notes"] += _batch_notes(figures.batch_size, on().figures.batch_size, target.chips)


def _departures(figures: Figures, size: float) -> Iterator[str]:
    from t5x_lite.data.corpus import HARMLESS_EPOCHS

    if figures.epochs > HARMLESS_EPOCHS:
        yield (
            f"The config passes over its data {compact(figures.epochs)} times. Repeated text is worth less than "
            "new, so expect a higher loss unless you give it more."
        )
    if not 1 / _NEAR < figures.size / size < _NEAR:
        yield f"The config's size is {compact(figures.size)}, not {compact(size)}, so expect a higher loss."


def _batch_notes(batch: int, derived: int, chips: int) -> Iterator[str]:
    if batch % chips:
        yield (
            f"The config keeps the sweep's batch of {batch:,}, which does not split over {chips:,} chips. "
            "`t5x-lite plan` finds a mesh for it."
        )
    if batch > _NEAR * derived:
        yield (
            f"To split over {chips:,} chips, the batch is {batch:,} where the sweep's rule gives {derived:,}. "
            "That leaves fewer steps, so expect a higher loss unless you take fewer chips."
        )
