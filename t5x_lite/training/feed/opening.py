"""Opens the kind of data that an experiment's objective learns from."""

from collections.abc import Mapping
from typing import Any

from t5x_lite.data.store.prepare import Progress
from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.training.experiment import Experiment
from t5x_lite.training.feed.corpus import named_tokenizer, open_data, open_held_out
from t5x_lite.training.feed.run_data import RunData, TextData
from t5x_lite.training.feed.task_data import TaskData


def open_for_training(
    experiment: Experiment,
    tokenizer: Tokenizer | None,
    progress: Progress | None = None,
    suggested: Mapping[str, Any] | None = None,
) -> RunData:
    """`suggested` is the objective of the MODEL that it starts from."""
    if task := experiment.task:
        return TaskData(experiment, task, tokenizer or named_tokenizer(experiment), suggested=suggested)
    return TextData(experiment, open_data(experiment, tokenizer=tokenizer, progress=progress))


def open_for_scoring(experiment: Experiment, tokenizer: Tokenizer, progress: Progress) -> RunData:
    if task := experiment.task:
        return TaskData(experiment, task, tokenizer, scoring=True)
    return TextData(experiment, open_held_out(experiment, tokenizer, progress))
