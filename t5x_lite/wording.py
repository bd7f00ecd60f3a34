"""How messages word a count and a long list."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 epoch`, `1,200 epochs`. Give `plural` where adding an s does not make it."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], most: int = 3) -> str:
    """`a, b, c`, or `a, b, c and 4 more` where there are more than `most`."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
