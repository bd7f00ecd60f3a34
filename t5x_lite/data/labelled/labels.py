"""From the labels as they are written to what a model predicts: an index, or a score."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from t5x_lite.data.labelled.classes import Labelled
from t5x_lite.data.labelled.values import shown
from t5x_lite.errors import InputError
from t5x_lite.wording import listed

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"[-+]?[0-9]+")
_FEW_LABELS = 20


class UnknownLabelError(InputError):
    """Its catcher adds the mend, which depends on whether a head is still to be trained."""

    def __init__(self, where: str, label: str, labels: Sequence[str]) -> None:
        super().__init__(
            f"{where}: the label {shown(label)} is not one of {listed(labels, most=_FEW_LABELS)}."
        )


def are_scores(examples: Sequence[Labelled]) -> bool:
    """Whether the labels are numbers, not all whole. `scores` names any stray word among them."""
    values = {example.label for example in examples}
    numbers = set(filter(_NUMBER.fullmatch, values))
    if 2 * len(numbers) <= len(values) or all(map(_WHOLE.fullmatch, numbers)):
        return False
    for example in examples:
        if example.label in numbers and "," in example.label:
            raise InputError(
                f"{example.where}: {shown(example.label)} may be a score with a decimal comma, or a label. "
                "Say which with objective.regression=True or False."
            )
    return True


def scores(examples: Sequence[Labelled]) -> np.ndarray:
    def score(example: Labelled) -> float:
        value = float(example.label.replace(",", ".")) if _NUMBER.fullmatch(example.label) else np.inf
        if abs(value) > 1e18:  # its square must fit a float32
            raise InputError(
                f"{example.where}: {shown(example.label)} is not a score. Mend or remove the row."
            )
        return value

    return np.array(list(map(score, examples)), np.float32)


def find_labels(examples: Sequence[Labelled]) -> tuple[str, ...]:
    """In order, numbers by value. Spellings that fold alike are one label."""
    _check_for_strays(examples)
    spellings: dict[str, str] = {}
    for label, _ in Counter(example.label for example in examples).most_common():
        if (usual := spellings.setdefault(folded(label), label)) != label:
            logger.warning(f"{shown(label)} counts as {shown(usual)}. To keep both, set objective.labels.")
    labels = in_order(spellings.values())
    if len(labels) == 1:
        raise InputError(
            f"Every example from {examples[0].where} on has the label {shown(labels[0])}, so there is nothing "
            "to learn. Check objective.label_column."
        )
    if len(labels) > max(_FEW_LABELS, 0.9 * len(examples)):
        raise InputError(
            f"Nearly every example has a label of its own, such as {shown(examples[0].label)} at "
            f"{examples[0].where}. Check objective.label_column, or for scores set objective.regression=True."
        )
    counts = Counter(folded(example.label) for example in examples)
    lone = [example for example in examples if counts[folded(example.label)] == 1]
    if lone and len(examples) > _FEW_LABELS * len(labels):
        logger.warning(f"{lone[0].where} alone has the label {shown(lone[0].label)}. Is it a typing mistake?")
    return labels


def folded(label: str) -> str:
    """Without what typing varies: case, width, a full stop, and whether an accent is a character of its own."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _check_for_strays(examples: Sequence[Labelled]) -> None:
    """Among numbers, "N/A", a total or a second header would silently become a class."""
    strays = [example for example in examples if not _NUMBER.fullmatch(example.label)]
    if 0 < 4 * len(strays) <= len(examples):
        raise InputError(
            f"{strays[0].where}: the label {shown(strays[0].label)} stands among numbers. Mend the row, or if it "
            "is a label too, list all in objective.labels."
        )


def in_order(labels: Collection[str]) -> tuple[str, ...]:
    by_name = sorted(labels)
    return tuple(sorted(by_name, key=float) if all(map(_WHOLE.fullmatch, labels)) else by_name)


def label_ids(examples: Sequence[Labelled], labels: Sequence[str]) -> np.ndarray:
    index = label_index(labels, {example.label for example in examples})
    for example in examples:
        if example.label not in index:
            raise UnknownLabelError(example.where, example.label, labels)
    return np.array([index[example.label] for example in examples], np.int32)


def label_index(labels: Sequence[str], written: Collection[str]) -> dict[str, int]:
    """The place in `labels` of each written label that has one: by name, in any spelling, or by number."""
    places = {folded(label): place for place, label in enumerate(labels)}
    places |= {label: place for place, label in enumerate(labels)}
    if _are_places(labels, written):
        places = {str(place): place for place in range(len(labels))}
    found = {label: places.get(label, places.get(folded(label))) for label in written}
    return {label: place for label, place in found.items() if place is not None}


def report_places(
    labels: Sequence[str], written: Collection[str], source: str, *, is_our_order: bool
) -> None:
    """Nothing in a file says which label its 1 stands for, so the user must see what it was taken for."""
    if not _are_places(labels, written) or not (places := sorted(label_index(labels, written).values())):
        return
    meanings = listed([f"{place} as {labels[place]}" for place in places], most=_FEW_LABELS)
    said = f"The labels of {source} are numbers, and are read by their place: {meanings}."
    doubts = []
    if absent := [label for place, label in enumerate(labels) if place not in places]:
        doubts.append(f"None stands for {listed(absent)}.")
    if is_our_order:
        doubts.append("The names are in sorted order, which need not be the order of those numbers.")
    if doubts:
        logger.warning(" ".join([said, *doubts, "If that is wrong, write the names in the data."]))
    else:
        logger.info(said)


def _are_places(labels: Sequence[str], written: Collection[str]) -> bool:
    """Among labels that are names or numbers themselves, a stray number is a mistake."""
    return all(map(_WHOLE.fullmatch, written)) and not any(map(_WHOLE.fullmatch, labels))
