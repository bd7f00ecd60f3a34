"""Finds a table's delimiter, its header and its use of quotes, from its first lines."""

import dataclasses
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from t5x_lite.data.sources.document import Fault
from t5x_lite.data.sources.fields import TEXT_NAMES, plain_name
from t5x_lite.data.sources.formats.table_rows import Dialect, is_fence, is_mostly_quoted, split_rows
from t5x_lite.data.sources.lines import Line
from t5x_lite.data.sources.settings import ReadSettings

_HEAD_ROWS = 100
_MOST_TITLE_ROWS = 10
_EXCEL_HINT = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_ALL_QUOTED = re.compile(r'"[^"\t]*"(\t"[^"\t]*")*')
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    first_line: int
    has_header: bool
    # Higher for the delimiter that explains the file better.
    fit: tuple[bool, float]


def find_layout(head: list[Line], settings: ReadSettings) -> Layout:
    delimiters = "\t,;|" if settings.format == "tsv" else ",;\t|"
    if head and isinstance(head[0][1], str) and (hint := _EXCEL_HINT.fullmatch(head[0][1])):
        head, delimiters = head[1:] or [(2, "")], hint[1]
    layouts = [_layout_with(delimiter, head, settings) for delimiter in settings.separator or delimiters]
    return max(layouts, key=lambda layout: layout.fit)


def _layout_with(delimiter: str, head: list[Line], settings: ReadSettings, padded: bool = False) -> Layout:
    quoted = settings.quoted
    if quoted is None and (delimiter != "\t" or _has_quoted_header(head)):
        quoted = True
    dialect = Dialect(delimiter, quoted, padded=padded, fenced=True)
    split = list(islice(split_rows(head, dialect, settings.max_record_chars), _HEAD_ROWS))
    rows = [(number, cells) for number, cells in split if not isinstance(cells, Fault)]
    if not rows:
        return Layout(dialect, ["1"], head[0][0] if head else 1, False, (False, 0.0))
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    named = None if settings.header is False else _named_row(rows, settings)
    index = _first_full_row(rows, width) if named is None else named
    number, cells = rows[index]
    if not padded and _is_padded(cells):
        return _layout_with(delimiter, head, settings, padded=True)
    has_header = settings.header
    if has_header is None:
        has_header = named is not None or _looks_like_header(cells, [row for _, row in rows[index + 1 :]])
    if has_header:
        width = len(cells)
    else:
        # With no header, nothing tells a title from a row.
        number = rows[0][0]
    explained = sum(len(row) == width for _, row in rows[index:])
    # Without a known name, commas in most lines of prose are not yet a table.
    is_even = explained >= (0.4 if has_header else 0.8) * (len(split) - index)
    is_table = named is not None or (is_even and not (padded and _is_prose([row for _, row in rows[index:]])))
    fit = (named is not None, 0.0 if width == 1 else explained / len(split) if is_table else -1.0)
    names = _column_names(cells if has_header else [""] * width)
    # With no fence above the table, one inside it is text.
    fenced = any(is_fence(line) for above, line in head if above < number)
    dialect = dataclasses.replace(dialect, width=width, padded=padded and width > 1, fenced=fenced)
    if quoted is None and is_mostly_quoted(head, dialect, settings.max_record_chars):
        dialect = dataclasses.replace(dialect, mostly_quoted=True)
    return Layout(dialect, names, number, has_header, fit)


def _has_quoted_header(head: list[Line]) -> bool:
    """R, and some exports, quote every name and text of a TSV."""
    for _, line in head[: _MOST_TITLE_ROWS + 1]:
        if isinstance(line, Fault):
            continue
        if _ALL_QUOTED.fullmatch(line):
            cells = line[1:-1].split('"\t"')
            if not any(map(_is_data, cells)) and (len(cells) > 1 or plain_name(cells[0]) in TEXT_NAMES):
                return True
        elif "\t" in line.strip():  # the table has begun without them
            break
    return False


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _named_row(rows: list[tuple[int, list[str]]], settings: ReadSettings) -> int | None:
    """The row near the top that names the text's column. Of a title that does too, it is the wider."""
    given = plain_name(settings.text_field or "")
    matches: list[tuple[bool, int]] = []
    for index, (_, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        names = {plain_name(cell) for cell in cells} - {""}
        is_given = given in names and not given.isdigit() and given not in TEXT_NAMES
        if is_given or (names.intersection(TEXT_NAMES) and not any(map(_is_sentence, cells))):
            if index and not matches and len(names) > 1 and _is_table_above(rows[:index], len(cells)):
                break
            matches.append((len(names) > 1, -index))
    return -max(matches)[1] if matches else None


def _is_table_above(rows: list[tuple[int, list[str]]], width: int) -> bool:
    """Whether the rows are a header and data of their own, in which "article" is just a value."""
    full = [cells for _, cells in rows if len(cells) == width and all(cell.strip() for cell in cells)]
    return len(full) == len(rows) and not any(map(_is_data, full[0]))


def _first_full_row(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Passes over titles, which spreadsheets pad with empty cells. An index column may have no name."""
    top = [[bool(cell.strip()) for cell in cells] for _, cells in rows[: _MOST_TITLE_ROWS + 1]]
    for index, filled in enumerate(top):
        if len(filled) == width and (width == 1 or any(filled[1:])):
            # A row that names groups of columns has gaps, and the columns' own names come next.
            has_gaps = not all(filled[1:]) and top[index + 1 : index + 2] == [[True] * width]
            below = [cells for _, cells in rows[index + 1 :]]
            return index + (has_gaps and width > 2 and _looks_like_header(below[0], below[1:]))
    return 0


def _looks_like_header(cells: list[str], below: list[list[str]]) -> bool:
    """Names are neither numbers nor sentences, and unlike a label they do not recur in their column."""
    recurs = any(
        cell.strip() and cell == other
        for row in below
        if row != cells
        for cell, other in zip(cells, row, strict=False)
    )
    return not recurs and not any(map(_is_data, cells))


def _is_prose(rows: list[list[str]]) -> bool:
    """Whether padded delimiters are punctuation: no id or label opens the rows, and none ends them."""
    openings, endings = ([cells[place].strip() for cells in rows] for place in (0, -1))
    return (
        ("".join(rows[0]).rstrip().endswith(tuple('.!?"”')) or any(map(_is_sentence, rows[0])))
        and not _are_labels(openings)
        and not _are_labels(endings)
        and not all(map(str.isidentifier, endings))
    )


def _are_labels(column: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, column)) or 2 * len(set(column)) <= len(column)


def _is_data(cell: str) -> bool:
    return _is_sentence(cell) or bool(_NUMBER.fullmatch(cell.strip()))


def _is_sentence(cell: str) -> bool:
    words = len(cell.split())
    return words > 4 or len(cell.strip()) > 60 or (words > 1 and cell.rstrip()[-1] in ".!?") or "。" in cell


def _column_names(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for column, cell in enumerate(cells, 1):
        name = cell.strip() or str(column)
        while name in names:
            name = f"{name}_{column}"
        names[name] = None
    return list(names)
