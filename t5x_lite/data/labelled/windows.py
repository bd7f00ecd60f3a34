"""Sliding windows over a text that is longer than a row."""

from t5x_lite.errors import InputError


def window_starts(tokens: int, room: int, overlap: int) -> range:
    """Where each window of `room` tokens begins. The last may be short."""
    return range(0, max(tokens - overlap, 1), room - overlap)


def overlap_for(asked: int | None, length: int, room: int) -> int:
    """By default a third of the row: Devlin et al.'s 128 of 384. A window always moves on by a quarter."""
    if asked is not None and asked >= length:
        raise InputError(f"objective.overlap={asked} must be less than the length of a row, {length}.")
    return min(length // 3 if asked is None else asked, 3 * room // 4)
