"""What a report knows of a run, and which runs' losses compare."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from t5x_lite.checkpoints.metrics_log import Row, read_rows
from t5x_lite.checkpoints.run_directory import RunDirectory
from t5x_lite.config.layers import flatten
from t5x_lite.scaling.sweeps.directory import REGULARIZERS


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]
    rows: list[Row]

    @classmethod
    def read(cls, directory: RunDirectory, name: str) -> "Run":
        record = directory.read_record()
        return cls(name, flatten(record.config), record.fingerprints, read_rows(directory.metrics_file))

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens so far at each row that has the metric, and its value: NaN where that was not finite."""
        rows = [row for row in self.rows if metric in row]
        # Evaluation rows have only their step. A fork may have begun with batches of another size.
        known = next((row for row in self.rows if "tokens" in row), {"step": 0, "tokens": 0})
        steps = np.array([row["step"] for row in rows], float) - known["step"]
        tokens = known["tokens"] + steps * self.config["train.batch_size"] * self.config["data.length"]
        return tokens, np.array([row[metric] for row in rows], float)

    def last(self, metric: str) -> float | None:
        value = next((row[metric] for row in reversed(self.rows) if metric in row), None)
        return value if value is not None and math.isfinite(value) else None

    def highest(self, metric: str) -> float | None:
        return max((row[metric] for row in self.rows if row.get(metric) is not None), default=None)

    def median(self, metric: str) -> float | None:
        values = self.series(metric)[1]
        return float(np.nanmedian(values)) if np.isfinite(values).any() else None

    def measure(self) -> dict[str, str]:
        """What gives the loss its meaning. Two losses compare only if all of this is equal."""
        objective = {
            name: value
            for name, value in self.config.items()
            if name.startswith("objective.") and name.removeprefix("objective.") not in REGULARIZERS
        }
        cap = self.config.get("eval.max_examples")
        return {
            "objective": json.dumps(objective, sort_keys=True),
            "tokenizer": self.fingerprints.get("tokenizer", ""),
            "held-out text": f"{self.fingerprints.get('held_out')} {cap and (cap, self.config['data.length'])}",
        }


def comparable_groups(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By the objective's name, with a number where that does not tell the groups apart."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.measure().values())].append(run)
    names = [str(group[0].config["objective.name"]) for group in groups.values()]
    return {
        name if names.count(name) == 1 else f"{name}, group {names[: index + 1].count(name)}": group
        for index, (name, group) in enumerate(zip(names, groups.values(), strict=True))
    }


def unlike_in(runs: Sequence[Run]) -> list[str]:
    measures = [run.measure() for run in runs]
    unlike = [name for name in measures[0] if len({measure[name] for measure in measures}) > 1]
    # Another tokenizer changes the fingerprint of the very same text.
    return [name for name in unlike if name != "held-out text" or "tokenizer" not in unlike]
