"""The config as a run directory keeps it."""

import re
from pathlib import Path
from typing import Any

from t5x_lite.checkpoints.run_directory import split_step
from t5x_lite.config.layers import Tree
from t5x_lite.config.validate import to_tree
from t5x_lite.data.sources.tfds import is_tfds
from t5x_lite.storage.paths import is_url
from t5x_lite.training.experiment import Experiment

ORIGIN_KEYS = ("init_from", "fork_from")


def stored_config(experiment: Experiment) -> Tree:
    """Local paths are made absolute, so that the run can be evaluated from any folder."""
    tree = to_tree(experiment)
    data = tree["data"]
    paths = [(data, "train"), (data, "eval"), (data["clean"], "block_list"), (tree["tokenizer"], "path")]
    for section, name in (*paths, *((tree, name) for name in ORIGIN_KEYS)):
        section[name] = _absolute(section[name])
    return tree


def is_same_origin(stored: str | None, given: str | None) -> bool:
    """Whether `given` names what a run began from. That may be gone, or have moved with the whole project."""
    if stored is None or given is None:
        return stored == given
    (old, old_step), (new, new_step) = split_step(stored), split_step(given)
    old_path, new_path = Path(old).expanduser(), Path(new).expanduser()
    if new_path.is_relative_to(Path.cwd()) and not old_path.exists():  # the user may have named it so
        new_path = new_path.relative_to(Path.cwd())
    ends_alike = old_path.parts[-len(new_path.parts) :] == new_path.parts
    return new_step in (None, old_step) and (ends_alike or old_path.resolve() == new_path.resolve())


def _absolute(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _absolute(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_absolute(inner) for inner in value]
    if not isinstance(value, str) or value.startswith(("tfds:", "~")) or is_url(value):
        return value
    is_local = Path(split_step(value)[0]).exists() or re.search(r"[*?[]", value) or is_tfds(value)
    return str(Path(value).absolute()) if is_local else value
