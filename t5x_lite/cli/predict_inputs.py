"""The texts that `predict` works on: from flags, from files, or from standard input."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING

from t5x_lite.cli import pipes
from t5x_lite.errors import InputError
from t5x_lite.wording import counted

if TYPE_CHECKING:
    from t5x_lite.training.experiment import Experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", "--question", action="append", default=[], help="repeat it for several")
    parser.add_argument(
        "--pair",
        "--context",
        action="append",
        default=[],
        metavar="TEXT",
        help="a second text: one for each input, or one for them all",
    )
    parser.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="a text a line, a table, JSON Lines or SQuAD's JSON. With no --text, or with -, standard input is read",
    )
    parser.add_argument(
        "--column", action="append", metavar="NAME", help="the column of the text. Give it twice for pairs"
    )


def check(arguments: argparse.Namespace) -> None:
    """For before the model is read."""
    if arguments.text and (arguments.file or arguments.column):
        raise InputError("Give --text or --file, not both.")
    if not arguments.text and not arguments.file and not pipes.has_input():
        raise InputError("Give --text TEXT or --file PATH, or send texts to standard input.")


def read(
    arguments: argparse.Namespace, experiment: "Experiment", *, asks: bool
) -> tuple[Sequence[tuple[str, ...]], list[str]]:
    """The inputs, and their ids if they have any. With `asks`, each is a question and its context."""
    from t5x_lite.data.labelled.classes import read_texts
    from t5x_lite.data.labelled.questions import read_questions
    from t5x_lite.data.sources.settings import ReadSettings

    if arguments.text:
        return _paired([(text,) for text in arguments.text], arguments.pair), []
    # How a run's training files were read says nothing of these, but its columns' names may.
    given = (field.name for field in fields(ReadSettings) if f"data.{field.name}" in arguments.overrides)
    settings = ReadSettings(**{name: getattr(experiment.data, name) for name in given})
    keys = vars(experiment.objective)
    with pipes.as_files(arguments.file or ["-"]) as files:
        if asks and not arguments.pair and not arguments.column:
            columns = {name: keys.get(name) for name in ("question_column", "context_column")}
            questions = read_questions(files, settings, answered=False, **columns)
            return [(each.question, each.context) for each in questions], [each.id for each in questions]
        try:
            texts = read_texts(files, settings, arguments.column or keys.get("text_columns"))
        except InputError as error:
            raise InputError(str(error).replace("objective.text_columns", "--column")) from error
    return _paired(texts, arguments.pair), []


def _paired(texts: Sequence[tuple[str, ...]], seconds: Sequence[str]) -> Sequence[tuple[str, ...]]:
    if not seconds:
        return texts
    if len(seconds) not in (1, len(texts)):
        raise InputError(
            f"--pair or --context is given {len(seconds)} times for {counted(len(texts), 'text')}. "
            "Give it once, or once for each."
        )
    return [(*each, seconds[index % len(seconds)]) for index, each in enumerate(texts)]
