"""Tables of styled cells, built from records and column definitions."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from steer.report.cells import Cell, build_boolean_cell, build_text_cell
from steer.report.escaping import escape_line
from steer.report.formatting import format_value

SHORT_ROW_LIMIT = 20
DETAILED_ROW_LIMIT = 1000
_MAX_SHORT_HEADER_LENGTH = 10
_SHORT_HEADERS_PER_TABLE = 7
_LONG_HEADERS_PER_TABLE = 4


class Header(NamedTuple):
    text: str
    numeric: bool  # right-aligned
    elastic: bool  # shares the remaining width with the other elastic columns


class Table(NamedTuple):
    heading: str
    headers: list[Header]
    rows: list[list[Cell]]


@dataclass(frozen=True)
class Column[RecordT]:
    """`format` maps a value to escaped text. `build_cell` replaces it where a cell needs the whole record."""

    header: str
    get_value: Callable[[RecordT], object]
    format: Callable[[Any], str] = format_value
    _: KW_ONLY
    build_cell: Callable[[RecordT], Cell] | None = None
    elastic: bool = False
    visible: bool = True

    def render_cell(self, record: RecordT) -> Cell:
        if self.build_cell:
            return self.build_cell(record)
        value = self.get_value(record)
        if isinstance(value, bool):
            return build_boolean_cell(value)
        return build_text_cell("" if value is None else self.format(value))


def build_table[RecordT](
    heading: str, records: Sequence[RecordT], columns: Iterable[Column[RecordT]]
) -> Table:
    """A row for each record. A column whose values are all None is omitted."""
    headers, included_columns = [], []
    for column in columns:
        value_types = {type(column.get_value(record)) for record in records} - {type(None)}
        if column.visible and value_types:
            is_numeric = not value_types.isdisjoint({int, float})
            headers.append(Header(escape_line(column.header), is_numeric, column.elastic))
            included_columns.append(column)
    rows = [[column.render_cell(record) for column in included_columns] for record in records]
    return Table(escape_line(heading), headers, rows)


def build_layer_tables(heading: str, entries: Iterable[tuple[int, str, Cell]]) -> Iterator[Table]:
    """Pivot (layer, column name, cell) entries to a row per layer, in as many tables as the columns need."""
    cells = {(layer, name): cell for layer, name, cell in entries}
    layers = dict.fromkeys(layer for layer, _ in cells)
    names = dict.fromkeys(name for _, name in cells)
    has_short_headers = all(len(name) <= _MAX_SHORT_HEADER_LENGTH for name in names)
    column_count = _SHORT_HEADERS_PER_TABLE if has_short_headers else _LONG_HEADERS_PER_TABLE
    empty_cell = build_text_cell("")
    for batch in itertools.batched(names, column_count, strict=False):
        headers = [Header(escape_line(name), numeric=True, elastic=False) for name in ("layer", *batch)]
        rows = [
            [build_text_cell(str(layer)), *(cells.get((layer, name), empty_cell) for name in batch)]
            for layer in layers
        ]
        yield Table(escape_line(heading), headers, rows)
