"""What a task makes of a record, and how several of those share one row of a batch.

Beside a task's own arrays, and `length` or `segments`, a row has:

    first_tokens, last_tokens   where each piece begins and ends, if pieces have `values`
    decoder_segments            which piece each of `decoder_inputs` belongs to, if the row is packed
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from t5x_lite.objectives.example import Example, padded


class Room(NamedTuple):
    """What a row holds, or a piece takes, along each of its three axes."""

    tokens: int
    targets: int
    values: int


@dataclass(frozen=True, slots=True)
class Piece:
    """One sequence that the model reads, unpadded. Its arrays are grouped by the axis that they lie along."""

    tokens: Example  # `inputs`, and any as long, such as `types` or a tag for each token
    values: Example = field(default_factory=dict)  # scalars, such as a label and its weight
    targets: Example = field(default_factory=dict)  # along a second sequence, such as `decoder_inputs`

    @property
    def size(self) -> Room:
        return Room(len(self.tokens["inputs"]), len(next(iter(self.targets.values()), ())), 1)


@dataclass(frozen=True, slots=True)
class Encoding:
    """A record as the model reads it."""

    pieces: Sequence[Piece]  # several, if it is read in windows
    cut: int = 0  # tokens that did not fit
    prompt: np.ndarray | None = None  # what a task that generates starts from
    notes: Any = None  # whatever the task needs to turn outputs into a prediction


def packed(pieces: Sequence[Piece], room: Room, pad: int) -> Example:
    """One row. With room for a single piece, it needs no segments."""
    tokens, targets, _ = np.array([piece.size for piece in pieces], np.int32).T
    stops, numbers = np.cumsum(tokens, dtype=np.int32), np.arange(1, len(pieces) + 1, dtype=np.int32)
    row = {}
    for group, length in room._asdict().items():
        for name in getattr(pieces[0], group):
            joined = np.hstack([getattr(piece, group)[name] for piece in pieces])
            if name == "target_positions":
                joined += np.repeat(stops - tokens, targets)
            row[name] = padded(joined, length, pad if name.endswith("inputs") else 0)
    if pieces[0].values:
        row["first_tokens"] = padded(stops - tokens, room.values)
        row["last_tokens"] = padded(stops - 1, room.values)
    if room.values == 1:
        row["length"] = np.array(tokens[0])
    else:
        row["segments"] = padded(np.repeat(numbers, tokens), room.tokens)
        if "decoder_inputs" in row:
            row["decoder_segments"] = padded(np.repeat(numbers, targets), room.targets)
    return row


def unpacked(outputs: Example, pieces: Sequence[Piece]) -> list[Example]:
    """Each piece's part of one row's outputs. A term's lie along the same axis as its weights."""
    parts: list[Example] = [{} for _ in pieces]
    for term, array in outputs.items():
        group = next(name for name in Room._fields if f"{term}_weights" in getattr(pieces[0], name))
        start = 0
        for part, piece in zip(parts, pieces, strict=True):
            stop = start + getattr(piece.size, group)
            part[term], start = array[start] if group == "values" else array[start:stop], stop
    return parts
