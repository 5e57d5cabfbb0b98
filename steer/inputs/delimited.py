"""Parses CSV and TSV. The header is the first line with the required columns, and sets the separator."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steer import limits
from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.headers import Row, is_plausible_data, is_repeated_header, parse_names
from steer.inputs.text import get_suffix

SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_MARKDOWN_RULE = re.compile(r"[ :|]*-[ :|-]*")


@dataclass(frozen=True)
class Layout:
    """A delimited file, split at its header line."""

    preamble: list[str]
    header_line: str
    body: str
    separator: str

    @property
    def header(self) -> list[str]:
        return split_line(self.header_line, self.separator)

    @property
    def has_padded_header(self) -> bool:
        return f"{self.separator} " in self.header_line

    @property
    def has_quoted_header(self) -> bool:
        return self.header_line.startswith('"')

    def split_unquoted(self, line: str) -> list[str]:
        """Split `line` with quotes as ordinary characters. A separator before whitespace is punctuation."""
        if self.separator == "\t" or self.has_padded_header:
            return line.split(self.separator)
        return re.split(rf"[{self.separator}](?! |$)", line)


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def find_layout(text: str, path: PathLike, required: Sequence[str]) -> Layout | None:
    """Find the first line that has the `required` columns."""
    separators = "\t" + SEPARATORS if get_suffix(path) == ".tsv" else SEPARATORS  # the first wins a tie
    stream = io.StringIO(text)
    preamble: list[str] = []
    for line in itertools.islice(stream, _HEADER_SEARCH_LINES):
        if len(line) <= csv.field_size_limit():
            candidates = [
                separator
                for separator in separators
                if {*required} <= {*parse_names(split_line(line, separator))}
            ]
            if candidates:
                return Layout(preamble, line, text[stream.tell() :], max(candidates, key=line.count))
        preamble.append(line)
    return None


def list_header_candidates(text: str) -> list[list[str]]:
    """The names in each line that could be the header, under each separator, with the most names first."""
    lines = itertools.islice(io.StringIO(text), _HEADER_SEARCH_LINES)
    return [
        names
        for line in lines
        if line.strip() and len(line) <= csv.field_size_limit()
        for names in sorted(
            (parse_names(split_line(line, each)) for each in SEPARATORS), key=len, reverse=True
        )
    ]


def parse_delimited_rows(text: str, path: PathLike, required: Sequence[str]) -> Iterator[Row]:
    if (layout := find_layout(text, path, required)) is None:
        raise InputError(f"{path}: no header row names the columns {', '.join(required)}")
    _check_preamble(layout, path)
    records = list(itertools.islice(_split_records(layout, path), limits.MAX_ROWS + 1))
    limits.check_count(len(records), limits.MAX_ROWS, f"rows in {path}")
    min_cell_count = min((len(cells) for _, _, cells in records), default=0)
    header, names = layout.header, parse_names(layout.header)
    remedy = "use JSON objects" if layout.has_quoted_header else "put double quotes around its cells"
    for row_number, source, cells in records:
        location = f"{path}, row {row_number}"
        is_quoted_data = source.startswith('"') and not layout.has_quoted_header and is_plausible_data(header)
        if not is_quoted_data and is_repeated_header(cells, header, location, remedy):
            header, names = cells, parse_names(cells)
            continue
        # An unquoted separator shifts the cells, even if only an empty optional cell overflows.
        is_shifted = names[-1] not in required and len(cells) > max(len(header), min_cell_count)
        if "".join(cells[len(names) :]).strip() or is_shifted:
            raise InputError(
                f"{location}: {len(cells)} cells under {len(names)} columns; "
                f"put double quotes around text that contains {layout.separator!r}"
            )
        for index, cell in enumerate(cells):
            if "\n" in cell and _may_span_rows(cells, index, layout, required):
                last_row_number = row_number + "".join(cells[: index + 1]).count("\n")
                raise InputError(
                    f"{location}: a quote opens here and closes in row {last_row_number}, which would merge "
                    'the rows; write a literal quote as "" inside a quoted cell, or, if this is one '
                    "multi-line cell, put double quotes around the column names"
                )
        yield row_number, list(zip(names, cells, strict=False))


def _split_records(layout: Layout, path: PathLike) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the row number, the source text and the cells of each non-blank record."""
    separator, stream = layout.separator, io.StringIO(layout.body)
    # A space after every separator is formatting, but a leading space in only some rows is text.
    is_padded = layout.has_padded_header and not re.search(
        rf"(?m)^[^\n{separator}\"]*[{separator}][^ \n{separator}-]", layout.body
    )
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_PROMPT_CHARACTERS))
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=is_padded, strict=True)
    first_row_number = len(layout.preamble) + 2
    row_number, offset = first_row_number, 0
    try:
        for cells in reader:
            source = layout.body[offset : stream.tell()]
            is_rule = separator == "|" and offset == 0 and _MARKDOWN_RULE.fullmatch(source.strip())
            if "".join(cells).strip() and not is_rule:
                yield row_number, source, cells
            row_number, offset = first_row_number + reader.line_num, stream.tell()
    except csv.Error as error:
        raise InputError(f"{path}, row {row_number}: {error}; double each quote inside quoted text") from None


def _check_preamble(layout: Layout, path: PathLike) -> None:
    """Reject a headerless file in which a data row resembles a header, as earlier rows would be skipped."""
    column_count = len(parse_names(layout.header))
    rows = [layout.split_unquoted(line) for line in layout.preamble if line.strip()]
    are_complete = all(len(cells) == column_count and all(map(str.strip, cells)) for cells in rows)
    if rows and are_complete and column_count > 1 and is_plausible_data(layout.header):
        raise InputError(
            f"{path}, row {len(layout.preamble) + 1}: the rows above this header look like data; "
            "put the header in row 1"
        )


def _may_span_rows(cells: list[str], index: int, layout: Layout, required: Sequence[str]) -> bool:
    """Test whether the multi-line `cells[index]` also parses as rows with a literal quote at each end."""
    if layout.has_quoted_header:  # the writer quotes cells, so it escapes literal quotes
        return False
    names, lines = parse_names(layout.header), cells[index].split("\n")
    if len(names) == 1:  # only an inch mark is evidence here, and only in TSV, where quoting is optional
        return layout.separator == "\t" and lines[-1][-1:].isdigit()
    first_row_cells, last_row_cells = (
        layout.split_unquoted(f'"{lines[0]}'),
        layout.split_unquoted(f'{lines[-1]}"'),
    )
    rows = cells[:index] + first_row_cells, last_row_cells + cells[index + 1 :]
    required_indices = [names.index(name) for name in required]
    return len(first_row_cells + last_row_cells) > 2 and all(
        len(row) > max(required_indices)
        and all(row[column].replace('"', "").strip() for column in required_indices)
        for row in rows
    )
