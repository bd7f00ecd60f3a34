"""Keeps a file from being read twice, and from being both trained on and held out."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from t5x_lite.data.sources.listing import name_some
from t5x_lite.data.sources.part import Part

logger = logging.getLogger(__name__)


def each_once(groups: Iterable[Sequence[Part]]) -> list[Part]:
    """The parts of a list of sources, such as a folder and a glob that reach the same file."""
    parts: dict[object, Part] = {}
    for part in chain.from_iterable(groups):
        parts.setdefault(part.extent, part)
    return list(parts.values())


def without_held_out(key: str, parts: list[Part], held_out: Sequence[Part]) -> list[Part]:
    """Leaves out what data.eval reads, unless that is all there is: then the user means it."""
    extents = {part.extent for part in held_out}
    kept = [part for part in parts if part.extent not in extents] or parts
    if len(kept) < len(parts):
        left_out = _names(part for part in parts if part.extent in extents)
        logger.info("Left out of %s, since data.eval holds it: %s.", key, left_out)
    if shared := _shared(kept, held_out):
        logger.warning(
            "%s and data.eval both read %s, so the held-out loss is on text that is trained on.", key, shared
        )
    return kept


def warn_of_equal_stores(key: str, parts: Sequence[Part], eval_key: str, eval_parts: Sequence[Part]) -> None:
    """For two sources with the same tokens. If they read one file, `without_held_out` has said so."""
    if not _shared(parts, eval_parts):
        logger.warning(
            "%s and %s hold the same text, so the held-out loss is on text that is trained on.", key, eval_key
        )


def warn_of_shared_files(sources: Mapping[str, Sequence[Part]]) -> None:
    """Each source of a mixture is split on its own."""
    readers: dict[str, str] = {}
    for key, parts in sources.items():
        for other in sorted({readers.setdefault(part.extent.place, key) for part in parts} - {key}):
            if shared := _shared(parts, sources[other]):
                logger.warning(
                    "%s and %s both read %s, so what one holds out the other may train on.",
                    other,
                    key,
                    shared,
                )


def warn_of_mixed_splits(key: str, names: Iterable[str]) -> None:
    files = [Path(name).absolute() for name in dict.fromkeys(names)]
    if len(files) < 2:
        return
    root = len(os.path.commonpath([file.parent for file in files]))

    def named(split: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({split})(?![a-z])", re.IGNORECASE)
        return [file for file in files if pattern.search(str(file)[root:])]

    if named("train") and (others := named("validation|valid|val|dev|test")):
        logger.warning(
            "%s holds training files and also %s, and all are trained on. Give those as data.eval, or "
            "leave them out with a glob.",
            key,
            name_some(others),
        )


def _shared(parts: Sequence[Part], others: Sequence[Part]) -> str:
    by_place: dict[str, list[Part]] = {}
    for other in others:
        by_place.setdefault(other.extent.place, []).append(other)
    return _names(
        part
        for part in parts
        if any(part.extent.overlaps(other.extent) for other in by_place.get(part.extent.place, ()))
    )


def _names(parts: Iterable[Part]) -> str:
    return name_some([Path(name) for name in dict.fromkeys(part.file for part in parts)])
