"""Splits the lines of a CSV or TSV file into rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from t5x_lite.data.sources.document import Fault, too_long
from t5x_lite.data.sources.lines import Line

# The default refuses cells over 128 KB. `split_rows` keeps the real limit.
csv.field_size_limit(2**31 - 1)

_FENCE = re.compile(r"\s*(```|~~~)[`~]*\w*\s*")

Row = tuple[int, list[str] | Fault]


@dataclass(frozen=True)
class Dialect:
    """`quoted` None lets each row show whether its quotes enclose cells, which needs the table's `width`.

    `mostly_quoted` settles a row that shows neither. `padded` cells have a space after the delimiter.
    A `fenced` table stands in a Markdown code block.
    """

    delimiter: str
    quoted: bool | None
    width: int | None = None
    mostly_quoted: bool = False
    padded: bool = False
    fenced: bool = False


def split_rows(lines: Iterable[Line], dialect: Dialect, limit: int) -> Iterator[Row]:
    """Each row with the line on which it starts. Rows of blank cells are left out."""
    queue = _LineQueue(lines)
    for number, line in queue:
        if dialect.fenced and is_fence(line):
            continue
        cells = line if isinstance(line, Fault) else _split(line, queue, dialect, limit)
        if isinstance(cells, Fault) or any(map(str.strip, cells)):
            yield number, cells


def is_fence(line: str | Fault) -> bool:
    return isinstance(line, str) and _FENCE.fullmatch(line) is not None


def is_mostly_quoted(lines: list[Line], dialect: Dialect, limit: int) -> bool:
    """Whether as many rows needed their quotes as hold quotes that may be text."""
    texts = dict(lines)
    votes = [
        1 if cells != str(texts[number]).split(dialect.delimiter) else -1
        for number, cells in split_rows(lines, dialect, limit)
        if not isinstance(cells, Fault) and '"' in str(texts[number]).rstrip('"')
    ]
    return bool(votes) and sum(votes) >= 0


def _split(line: str, queue: "_LineQueue", dialect: Dialect, limit: int) -> list[str] | Fault:
    plain = line.split(dialect.delimiter)
    if dialect.padded:
        plain = [cell.lstrip(" ") for cell in plain]
    if dialect.quoted is False or '"' not in line or not any(cell.startswith('"') for cell in plain):
        return plain
    taken: list[Line] = []
    cells = _unquote(line, queue, taken, dialect, limit)
    if isinstance(cells, Fault):
        # A stray quote must not swallow the sound rows after it.
        queue.put_back(taken)
        return cells if dialect.quoted else plain
    if dialect.quoted or _needed_quotes(cells, plain, taken, dialect):
        return cells
    queue.put_back(taken)
    return plain


def _unquote(
    line: str, queue: "_LineQueue", taken: list[Line], dialect: Dialect, limit: int
) -> list[str] | Fault:
    """The row by the rules of CSV. The further lines that it spans are added to `taken`."""
    fault = None

    def row_lines() -> Iterator[str]:
        nonlocal fault
        size = len(line)
        yield line + "\n"
        # A quote that is open here would end where the last one did, and trying each would take for ever.
        for number, more in () if queue.is_rereading else queue:
            taken.append((number, more))
            if isinstance(more, Fault) or (size := size + len(more) + 1) > limit:
                fault = more if isinstance(more, Fault) else too_long(limit)
                return
            yield more + "\n"

    try:
        return next(
            csv.reader(row_lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True)
        )
    except csv.Error:
        return fault or Fault(
            "a quoted cell is not closed where it should be. Double the quotes inside it, or set "
            "data.quoted=False if this file's quotes are just text"
        )


def _needed_quotes(cells: list[str], plain: list[str], taken: list[Line], dialect: Dialect) -> bool:
    """Whether a writer of TSV would have had to quote this row. If not, its quotes are part of the text."""
    if dialect.mostly_quoted and len(cells) == dialect.width:
        return True
    if not taken:
        if len(cells) == len(plain):
            return any('"' in cell and raw.startswith('"') for cell, raw in zip(cells, plain, strict=True))
        return len(plain) != dialect.width
    if dialect.width == 1:
        return len(cells) == 1
    # Two stray quotes may pair up across lines that are each a whole row.
    widths = {
        len(plain),
        *(line.count(dialect.delimiter) + 1 for _, line in taken if isinstance(line, str) and line),
    }
    return len(widths) > 1 or widths.isdisjoint({len(cells), dialect.width})


class _LineQueue:
    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = iter(lines)
        self._returned: deque[Line] = deque()

    def __iter__(self) -> "_LineQueue":
        return self

    def __next__(self) -> Line:
        return self._returned.popleft() if self._returned else next(self._lines)

    @property
    def is_rereading(self) -> bool:
        return bool(self._returned)

    def put_back(self, lines: list[Line]) -> None:
        self._returned.extendleft(reversed(lines))
