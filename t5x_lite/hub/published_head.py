"""The task head of a model that Transformers saved, and the names of its labels."""

import json
from collections.abc import Mapping

from t5x_lite.errors import InputError
from t5x_lite.hub.families.base import Family, Json, warn_once
from t5x_lite.hub.families.tasks import TaskClass, TaskHead, task_of, traits_in
from t5x_lite.hub.tensor_files import Tensor
from t5x_lite.models.settings import ModelSettings


def read_head(
    reference: str, config: Json, family: Family, settings: ModelSettings, tensors: Mapping[str, Tensor]
) -> TaskHead | None:
    """A head that we cannot follow is left out with a warning, since the model under it is still of use."""
    if (task := task_of(config)) is None:
        return None
    if obstacle := _obstacle(task, config, family, tensors):
        warn_once(f"{reference} opens without its head: {obstacle}.")
        return None
    if task == "extractive_qa":
        return TaskHead(task, traits=traits_in(config, task))
    place = family.tasks[task]
    labels = _labels(reference, config, tensors[f"{place.output}.weight"].shape[0])
    if task == "tag":
        return TaskHead(task, labels)
    activation = (place.activation or settings.activation) if _has_transform(place, config) else "none"
    return TaskHead(task, labels if len(labels) > 1 else (), activation, traits_in(config, task))


def _has_transform(place: TaskClass, config: Json) -> bool:
    return place.transform is not None and bool(place.switch is None or config.get(place.switch, True))


def _obstacle(task: str, config: Json, family: Family, tensors: Mapping[str, Tensor]) -> str | None:
    if (place := family.tasks.get(task)) is None:
        return f"{task} is not supported on {family.title}"
    for layer in (place.output, *([place.transform] if _has_transform(place, config) else [])):
        if f"{layer}.weight" not in tensors:
            return f"its files lack {layer}.weight"
    for name, (followed, default) in place.assumed.items():
        if (value := config.get(name, default)) != followed:
            return f"{name}={json.dumps(value)} is not supported, only {json.dumps(followed)} is"
    problem, count = config.get("problem_type"), tensors[f"{place.output}.weight"].shape[0]
    if task == "classify" and count > 1 and problem not in (None, "single_label_classification"):
        return f"problem_type={json.dumps(problem)} with {count} outputs is not supported"
    return None


def _labels(reference: str, config: Json, count: int) -> tuple[str, ...]:
    ids = [str(index) for index in range(count)]
    names = config.get("id2label") or {index: f"LABEL_{index}" for index in ids}
    if not isinstance(names, dict) or names.keys() != set(ids) or len(set(map(str, names.values()))) < count:
        raise InputError(
            f"In the config.json of {reference}, id2label should give each of the head's {count} outputs "
            f"a name of its own, under the keys 0 to {count - 1}."
        )
    return tuple(str(names[index]) for index in ids)
