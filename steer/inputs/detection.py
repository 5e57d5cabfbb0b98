"""Decides whether a file of texts is a table or has one text per line."""

import csv
import io
import itertools
import re

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import SEPARATORS, find_layout
from steer.inputs.headers import normalise_name
from steer.inputs.json_rows import is_json
from steer.inputs.text import get_suffix, strip_code_fence

_SAMPLE_CHARACTERS = 100_000  # below the csv module's default field size limit
_SAMPLE_ROWS = 50
_PREAMBLE_END = re.compile(r'#|sep=|("")?$')
_IDENTIFIER_HEADER = re.compile(rf'"?\w*"?([{SEPARATORS}])(?:"?[^\W\d]\w*"?(?:\1|$))+')


def is_table(text: str, path: PathLike, column: str) -> bool:
    """Test the suffix and then the content, as a pipe has no suffix and any file can be renamed."""
    text, suffix = strip_code_fence(text), get_suffix(path)
    if suffix in (".csv", ".tsv", ".json", ".jsonl") or is_json(text, path):
        return True
    sample = text[:_SAMPLE_CHARACTERS].lstrip("\n")
    first_line, _, remainder = sample.partition("\n")

    if normalise_name(first_line) == column:
        has_header_spelling, has_text_suffix = first_line.strip('" ') == column, suffix == ".txt"
        if has_header_spelling == has_text_suffix:
            raise InputError(
                f"{path}: the first line, {first_line!r}, is either a header or a text; "
                "save the file as .csv if it is a header, or else move the line down"
            )
        return has_header_spelling

    layout = find_layout(sample, path, [column])
    if layout and len(layout.header) > 1:
        # Prose such as "Images, text, and video" also matches, but the lines after it have other lengths.
        if not layout.preamble and not layout.has_padded_header:
            return True
        return _has_cell_count(layout.body, layout.separator, len(layout.header))
    if layout and suffix != ".txt" and layout.header == [column] and _PREAMBLE_END.match(layout.preamble[-1]):
        raise InputError(
            f"{path}: the line {column!r} is either a header under a title or a text; "
            "save the file as .csv if it is a header, or else as .txt"
        )

    # A table without `column` is reported as such, rather than read as raw lines.
    match = _IDENTIFIER_HEADER.fullmatch(first_line) if suffix != ".txt" else None
    return match is not None and _has_cell_count(remainder, match[1], first_line.count(match[1]) + 1)


def _has_cell_count(body: str, separator: str, expected_count: int) -> bool:
    """Test whether `body` has rows, and its first rows all have `expected_count` cells."""
    rows = filter(None, csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True))
    return {len(cells) for cells in itertools.islice(rows, _SAMPLE_ROWS)} == {expected_count}
