"""The config for a size and a budget, derived just as the sweep's own runs were."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from t5x_lite.config.layers import overrides_layer, stack
from t5x_lite.config.validate import to_tree
from t5x_lite.errors import InputError, suggest
from t5x_lite.scaling.sweeps.cases import experiment_of
from t5x_lite.scaling.sweeps.derive import Deriver, with_keys
from t5x_lite.scaling.sweeps.directory import Figures, SweepDirectory
from t5x_lite.scaling.sweeps.planning import figures_of
from t5x_lite.scaling.sweeps.settings import LENGTH_KEYS, SCALE_KEYS, WIDTH_KEYS, Point
from t5x_lite.storage.manifests import write_json
from t5x_lite.training.experiment import Experiment
from t5x_lite.training.origins.outside_code import refuse_unasked


@dataclass(frozen=True)
class Recommendation(Figures):
    experiment: Experiment

    def write(self, file: str | Path) -> None:
        """`train --config FILE` runs it with the sweep's tokenizer and held-out text."""
        write_json(Path(file), to_tree(self.experiment))


def recommend(
    path: str | Path,
    *,
    size: float,
    budget: float,
    case: str | None = None,
    chips: int = 1,
    overrides: Mapping[str, Any] | None = None,
) -> Recommendation:
    """With the shape nearest to `size`, and a derived batch that splits over `chips`.

    `overrides` only vouch for any `module:Class` that the sweep names.
    """
    directory = SweepDirectory(path)
    manifest = directory.read()
    names = [each.name for each in manifest.cases]
    if case not in names and (case or len(names) > 1):
        raise InputError(f"Say which of the sweep's cases to size. {suggest(case or '', names)}")
    chosen = manifest.case(case or names[0])
    refuse_unasked(chosen.config, stack([overrides_layer(overrides or {})]))
    base = experiment_of(chosen, directory)
    given = set(chosen.given)
    if given & {*WIDTH_KEYS, *LENGTH_KEYS}:  # the grid set the scale, which now follows from the budget
        given -= {*SCALE_KEYS}
    rules = replace(manifest.rules, batch_multiple=math.lcm(manifest.rules.batch_multiple, chips))
    deriver = Deriver(base, rules, chosen.vocabulary_size, given)
    experiment = with_keys(base, deriver.keys(Point(budget=budget, size=size)))
    return Recommendation(**asdict(figures_of(experiment, chosen)), experiment=experiment)
