"""CSV and TSV as they are really saved."""

from collections.abc import Iterator
from itertools import chain, islice

from t5x_lite.data.sources.document import Fault, Record
from t5x_lite.data.sources.formats.table_layout import Layout, find_layout
from t5x_lite.data.sources.formats.table_rows import is_fence, split_rows
from t5x_lite.data.sources.lines import Line, read_lines
from t5x_lite.data.sources.settings import ReadSettings
from t5x_lite.storage.paths import AnyPath

_HEAD_LINES, _HEAD_CHARS = 5000, 1 << 20


def read_table(path: AnyPath, settings: ReadSettings) -> Iterator[Record]:
    """Each row as a mapping from column name to text. Columns with no name are "1", "2" and so on."""
    lines = read_lines(path, settings)
    head = _take_head(lines)
    layout = find_layout(head, settings)
    lines = chain(head, lines)
    # What cannot be read is reported even above the header: it may be the header.
    for number, line in islice(lines, layout.first_line - 1):
        if isinstance(line, Fault):
            yield number, line
    header_is_next = layout.has_header
    for number, cells in split_rows(lines, layout.dialect, settings.max_record_chars):
        if isinstance(cells, Fault):
            yield number, cells
        elif header_is_next:
            header_is_next = False
        elif not (layout.has_header and len(cells) > 1 and cells == layout.names):  # Joined files repeat it.
            yield number, _as_fields(cells, layout)


def has_title(path: AnyPath, settings: ReadSettings) -> bool:
    """Whether any text stands above the header."""
    head = _take_head(read_lines(path, settings))
    above = head[: find_layout(head, settings).first_line - 1]
    return any(isinstance(line, str) and line.strip() and not is_fence(line) for _, line in above)


def _as_fields(cells: list[str], layout: Layout) -> dict[str, str] | Fault:
    width = len(layout.names)
    if width == 1:
        return {layout.names[0]: layout.dialect.delimiter.join(cells)}
    if any(map(str.strip, cells[width:])):
        return Fault(
            f"the row has {len(cells)} cells, but the table has {width} columns. Put quotes around text that "
            f"holds {layout.dialect.delimiter!r}, or check data.delimiter"
        )
    # Spreadsheets leave out the empty cells at a row's end, so a short row just lacks those fields.
    return dict(zip(layout.names, cells, strict=False))


def _take_head(lines: Iterator[Line]) -> list[Line]:
    head, size = [], 0
    for number, line in islice(lines, _HEAD_LINES):
        head.append((number, line))
        if isinstance(line, Fault) or (size := size + len(line)) > _HEAD_CHARS:
            break
    return head
