"""A document in a terminal. Rich honours `NO_COLOR`, pipes and the window's width."""

import io
from dataclasses import dataclass

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from steer.report.cells import Cell, Item, Line
from steer.report.document import Document
from steer.report.tables import Header, Table

_STYLES = frozendict(positive="dark_orange", negative="dodger_blue1", dim="dim", good="green", bad="red")
_MIN_ITEMS_PER_LINE = 2  # a pole's sign and its first token
_PLAIN_TEXT_WIDTH = 100


def _render_item(item: Item) -> Text:
    return Text.assemble(
        *((span.text, " ".join(_STYLES[name] for name in span.style.split())) for span in item)
    )


def _render_line(line: Line) -> Text:
    return Text(" ").join(map(_render_item, line))


def _measure_width(line: Line) -> int:
    return cell_len(" ".join("".join(span.text for span in item) for item in line))


@dataclass
class _TruncatedCell:
    """A cell that drops trailing items until it fits its column."""

    cell: Cell

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.cell:
            items = list(line)
            while len(items) > _MIN_ITEMS_PER_LINE and _measure_width(items) > options.max_width:
                items.pop()
            text = _render_line(items)
            text.truncate(options.max_width, overflow="ellipsis")
            yield text


def _pad_header(header: Header) -> str:
    if header.elastic:
        return header.text
    return f" {header.text.strip()}" if header.numeric else f"{header.text} "


def _render_table(table: Table, *, truncate: bool) -> rich.table.Table:
    rendered = rich.table.Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
        expand=any(header.elastic for header in table.headers),
        show_header=any(header.text for header in table.headers),
    )
    for header in table.headers:
        rendered.add_column(
            Text(_pad_header(header)),
            justify="right" if header.numeric else "left",
            ratio=1 if header.elastic else None,
            overflow="fold",
        )
    for row in table.rows:
        cells = (
            _TruncatedCell(cell) if header.elastic and truncate else Text("\n").join(map(_render_line, cell))
            for cell, header in zip(row, table.headers, strict=True)
        )
        rendered.add_row(*cells)
    return rendered


def print_document(document: Document, console: Console, *, wrap: bool = False) -> None:
    """Print the title, tables and summary lines. `wrap` continues long cells on further lines."""
    console.print(Text(document.title, "bold"))
    for table in document.build_tables():
        console.print()
        if table.heading:
            console.print(Text(table.heading, "bold"))
        console.print(_render_table(table, truncate=document.allows_truncation and not wrap))
    if document.summary_lines:
        console.print(Text("\n" + "\n".join(document.summary_lines)))


def render_text(document: Document) -> str:
    """The document and its notes, without colour."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=_PLAIN_TEXT_WIDTH, color_system=None, force_jupyter=False)
    print_document(document, console)
    for note in document.notes:
        console.print(Text(note))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
