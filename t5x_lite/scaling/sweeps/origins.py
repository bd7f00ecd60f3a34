"""Fixes the checkpoint that a sweep starts from. A run that is named without a step may train on."""

from collections.abc import Collection
from dataclasses import replace

from t5x_lite.checkpoints.run_directory import RunDirectory, split_step
from t5x_lite.config.layers import Tree
from t5x_lite.errors import InputError
from t5x_lite.scaling.sweeps.directory import Case
from t5x_lite.training.experiment import Experiment
from t5x_lite.training.origins.stored_config import ORIGIN_KEYS, is_same_origin, stored_config


class Pins:
    """Every case that names one run without a step gets the same step, which `begun` cases have fixed."""

    def __init__(self, begun: Collection[Case]) -> None:
        self._begun = begun
        self._steps: dict[str, int] = {}  # by absolute path

    def pinned(self, experiment: Experiment) -> Experiment:
        key = "fork_from" if experiment.fork_from else "init_from"
        given = experiment.fork_from or experiment.init_from
        if not given or split_step(given)[1] is not None or not RunDirectory(given).holds_run():
            return experiment
        path = stored_config(experiment)[key]
        if path not in self._steps:
            self._steps[path] = self._earlier_step(key, given, path) or RunDirectory.at_step(given)[1]
        origin: Tree = {key: f"{given}@{self._steps[path]}"}
        return replace(experiment, **origin)

    def _earlier_step(self, key: str, given: str, path: str) -> int | None:
        for case in self._begun:
            if key in case.values:  # a grid may hold DIR beside DIR@STEP, and they are two origins
                is_same = case.values[key] == given or config_as_asked(case)[key] == path
            else:
                is_same = is_same_origin(case.config[key], given)
            if is_same and (step := split_step(case.config[key])[1]):
                if step not in RunDirectory(given).steps():
                    raise InputError(
                        f"The sweep's runs start from {given}@{step}, and that checkpoint is gone. "
                        "Restore it, or give a new --workdir to start from another."
                    )
                return step
        return None


def config_as_asked(case: Case) -> Tree:
    """Without a step that the sweep added."""
    keys = [key for key in ORIGIN_KEYS if case.is_pinned and case.config[key]]
    return case.config | {key: case.config[key].rpartition("@")[0] for key in keys}
