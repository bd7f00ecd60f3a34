"""Reads a task's sources, and splits them into training and held-out records."""

import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from t5x_lite.data.hashing import digest_of
from t5x_lite.data.settings import DataSettings
from t5x_lite.errors import InputError, suggest
from t5x_lite.hub.families.tasks import task_keys
from t5x_lite.models.settings import ModelSettings
from t5x_lite.objectives.tasks.base import Record, Task
from t5x_lite.objectives.tasks.packing import shuffled
from t5x_lite.objectives.tasks.pieces import Encoding

logger = logging.getLogger(__name__)

Records = dict[str, Sequence[Record]]  # by source


class Encoded(NamedTuple):
    records: Sequence[Record]
    encodings: Sequence[Encoding]


def read_records(task: Task[Any], data: DataSettings, *, scoring: bool) -> tuple[Records, Records]:
    """Those to train on, and those held out. For `scoring` with `data.eval`, the first are not read."""
    if data.train is None and not (scoring and data.eval):
        key = "eval" if scoring else "train"
        raise InputError(f"This task needs labelled examples. Name them with --config.data.{key}=PATH.")
    if task.by_source:
        _check_names(task.by_source.keys(), data)

    def read(sources: Mapping[str, Any]) -> Records:
        return {name: task.for_source(name).read(paths, data) for name, paths in sources.items()}

    if data.eval is not None:
        train, held_out = {} if scoring else read(data.train_sources), read(data.eval_sources)
        _warn_of_shared(task, train, held_out)
        return train, held_out
    train, held_out = {}, {}
    for name, records in read(data.train_sources).items():
        is_held = [_chance(task.texts(record)[0]) < data.held_out for record in records]
        train[name] = [record for record, held in zip(records, is_held, strict=True) if not held] or records
        if len(train[name]) < len(records):
            held_out[name] = [record for record, held in zip(records, is_held, strict=True) if held]
    return train, held_out


def some_of(records: Records, most: int | None) -> Records:
    """A random part of each source, since files often come sorted by label. It is the same for every seed."""
    return {
        name: [own[index] for index in sorted(shuffled(len(own), "part", most))] if most else own
        for name, own in records.items()
    }


def with_labels_of(
    records: Sequence[Record], task: Task[Any], model: ModelSettings, suggested: Mapping[str, Any]
) -> Task[Any]:
    """The user's labels hold. Else those that a MODEL `suggested` stay, in order, if the records have the same."""
    fresh = task.fitted_to(records, model)
    old, new = tuple(task_keys(suggested).get("labels") or ()), fresh.label_names
    if task.label_names or not old or not new:
        return fresh
    are_named = {name.casefold() for name in fresh.labels_in(records)} <= {name.casefold() for name in old}
    are_numbered = new == tuple(map(str, range(len(old))))
    if all(name.lstrip("+-").isdecimal() for name in old):  # 0 and 1 of five are not the 0 and 1 of two
        are_named, are_numbered = set(new) == set(old), False
    kept: dict[str, Any] = {"labels": old}
    return replace(fresh, **kept) if are_named or are_numbered else fresh


def _check_names(named: Set[str], data: DataSettings) -> None:
    """A source under another name would go without its keys, such as its template."""
    trained = data.train_sources.keys()
    for name in sorted(named - trained - data.eval_sources.keys()) if data.train else ():
        raise InputError(f"objective.by_source.{name} is no source in data.train. {suggest(name, trained)}")
    for name in sorted(data.eval_sources.keys() - trained - named):
        raise InputError(
            f"objective.by_source does not say how to read the source {name} of data.eval. Give data.eval as "
            f"{{name: source}}, with names from: {', '.join(sorted(named | trained))}."
        )


def _chance(text: str) -> float:
    """From the text alone, so that its copies fall on one side, and more data moves no record."""
    return int(digest_of(text), 16) / 2**128


def _warn_of_shared(task: Task[Any], train: Records, held_out: Records) -> None:
    seen = {tuple(task.texts(record)) for records in train.values() for record in records}
    scored = [record for records in held_out.values() for record in records]
    shared = [record for record in scored if tuple(task.texts(record)) in seen]
    if 20 * len(shared) > len(scored):  # public sets share a few by chance
        logger.warning(
            f"{len(shared):,} of the {len(scored):,} examples in data.eval are in data.train too, such as "
            f"{shared[0].where}. The scores will be too high."
        )
