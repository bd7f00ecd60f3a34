"""Reads texts, or pairs of them, with a label or a score each."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from t5x_lite.data.labelled.columns import Columns
from t5x_lite.data.labelled.glue import GlueTask, glue_task
from t5x_lite.data.labelled.rows import BadRow, Row, examples_of, files_of, not_empty, rows_of
from t5x_lite.data.labelled.values import as_label, cell, text_in
from t5x_lite.data.sources.fields import TEXT_NAMES
from t5x_lite.data.sources.records import format_of, read_records
from t5x_lite.data.sources.settings import ReadSettings
from t5x_lite.errors import InputError

_TEXTS = (*TEXT_NAMES, "review", "tweet", "comment", "comment_text", "message", "utterance", "phrase")
_TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("#1 String", "#2 String"),
)
# "label" outranks the others. Two of the others in one file are ambiguous.
_LABELS = (
    *(
        "labels",
        "label_id",
        "gold_label",
        "class",
        "category",
        "target",
        "sentiment",
        "polarity",
        "intent",
        "topic",
    ),
    *("quality", "is_duplicate", "score", "similarity", "similarity_score", "rating", "stars"),
)


class Labelled(NamedTuple):
    texts: tuple[str, ...]
    label: str  # or a score, as it is written
    where: str


def read_labelled(
    sources: Sequence[str],
    settings: ReadSettings,
    *,
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    glue: str | None = None,
) -> list[Labelled]:
    task, examples = glue_task(glue) if glue else None, list[Labelled]()
    for path, span in files_of(sources, settings).items():
        # GLUE's own files never quote a cell, and many of their texts open with a quote.
        is_plain = task and settings.quoted is None and format_of(path, settings) == "tsv"
        own = replace(settings, quoted=False) if is_plain else settings
        rows = rows_of(path, own, span, column=text_columns[0] if text_columns else label_column or "")
        if not (columns := Columns.of(path, rows, settings)):
            continue
        texts, label = text_columns, label_column
        if glue == "cola" and not columns.have_header and len(columns.names) == 4:
            texts, label = texts or ["4"], label or "2"
        named = _named_texts(columns, texts)
        label = columns.named(label, "label_column") if label else _find_label(columns, named)
        texts = named or _find_texts(columns, label)
        if task and len(texts) != len(task.fields):
            raise columns.cannot_tell(f"{glue}'s {' and '.join(task.fields)}", "text_columns")
        columns.assign(text=texts, label=[label])
        examples += examples_of(rows, functools.partial(_labelled, texts, label, task), settings)
    for example in examples:
        if len(example.texts) != len(examples[0].texts):
            raise InputError(
                f"Of {examples[0].where} and {example.where}, one is a pair of texts and one is not. "
                "Name the columns with objective.text_columns."
            )
    return not_empty(examples, sources)


def read_texts(
    sources: Sequence[str], settings: ReadSettings, text_columns: Sequence[str] | None = None
) -> list[tuple[str, ...]]:
    """The texts of the same files, with or without labels. A text file has one on each line."""
    found: list[tuple[str, ...]] = []
    for path, span in files_of(sources, settings).items():
        if format_of(path, settings) == "text":
            lines = read_records(path, replace(settings, text_unit="line"))
            rows = [Row(line, f"{path}, line {number}") for number, line in lines]
            found += examples_of(rows, lambda row: (row.content,), settings)
            continue
        rows = rows_of(path, settings, span, column=text_columns[0] if text_columns else "")
        if columns := Columns.of(path, rows, settings):
            texts = _named_texts(columns, text_columns) or _find_texts(columns, *columns.among(["label"]))
            found += examples_of(rows, functools.partial(_texts, texts), settings)
    return not_empty(found, sources)


def other_form(texts: Sequence[str], trained_on_pairs: bool | None) -> str | None:
    """How an input differs from those that a model learns from, if that is known."""
    if trained_on_pairs in (None, len(texts) == 2):
        return None
    if trained_on_pairs:
        return "is a single text, but the model is trained on pairs"
    return "is a pair, but the model is trained on single texts"


def _texts(columns: Sequence[str], row: Row) -> tuple[str, ...]:
    return tuple(text_in(row, column) for column in columns)


def _labelled(texts: Sequence[str], column: str, glue: GlueTask | None, row: Row) -> Labelled:
    label = as_label(cell(row, column), column)
    example = Labelled(_texts(texts, row), glue.label_name(label) if glue else label, row.where)
    if "" in example.texts and not glue:  # an empty text is part of GLUE as it is published
        raise BadRow(f"it has nothing in the column {texts[example.texts.index('')]!r}")
    return example


def _named_texts(columns: Columns, names: Sequence[str] | None) -> list[str]:
    if len(names or ()) > 2:
        raise InputError("objective.text_columns names more than two columns. Name one, or a pair.")
    return [columns.named(name, "text_columns") for name in names or ()]


def _usual_texts(columns: Columns) -> list[str]:
    if pairs := columns.pairs_among(_TEXT_PAIRS):
        return pairs[0] if len(pairs) == 1 else []
    usual = columns.among(["text"]) or columns.among(_TEXTS)
    return usual if len(usual) == 1 else []


def _find_label(columns: Columns, texts: list[str]) -> str:
    found = [name for name in columns.among(["label"]) or columns.among(_LABELS) if name not in texts]
    if not found:
        texts = texts or _usual_texts(columns)
        found = [name for name in columns.others(*texts) if not columns.is_prose(name)]
    return columns.only(found, "the labels", "label_column")


def _find_texts(columns: Columns, *taken: str) -> list[str]:
    if usual := [name for name in _usual_texts(columns) if name not in taken]:
        return usual
    others = columns.others(*taken)
    prose = list(filter(columns.is_prose, others))
    # Where columns have names, the second text may be a title or an author.
    if len(prose) == 2 and not columns.have_header:
        return prose
    return [columns.only(prose or others, "the text", "text_columns")]
