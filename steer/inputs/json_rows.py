"""Parses JSON and JSON Lines tables, including every `orient` of pandas' `to_json`."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from steer import limits
from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.headers import Row, is_repeated_header, normalise_name, parse_names
from steer.inputs.text import BOM, get_suffix

_VALUE_START = re.compile(rf"[^\s{BOM}]")
_ROW_ESTIMATE_MARGIN = 10  # nested values inflate the estimated row count


def is_json(text: str, path: PathLike) -> bool:
    """Test the content first, as a pipe has no suffix. `[INST]` and `[1] Title` are not JSON."""
    text = re.sub(r"\A(//.*\n)+", "", text)  # JSON under a comment is reported as invalid, not read as lines
    if get_suffix(path) in (".json", ".jsonl"):
        return bool(re.match(r'\s*[\[{"]', text))
    return bool(re.match(r'\s*(\[[\s\[]*\{?|\{)\s*"|\s*\[\s*(\[[\s\d]|\]\s*$)', text))


def parse_json_rows(text: str, path: PathLike, required: Sequence[str]) -> Iterator[Row]:
    """Yield the rows. An array row has the `required` columns in order, unless the first one is a header."""
    rows = _decode_rows(text, path, required)
    header: list[str] | None = None
    has_data = False
    for row_number, row in enumerate(rows, 1):
        location = f"{path}, row {row_number}"
        if not row:
            continue
        if isinstance(row, dict):
            yield row_number, [(normalise_name(key), cell) for key, cell in row.items()]
        elif isinstance(row, str) and len(required) == 1:
            yield row_number, [(required[0], row)]
        elif not isinstance(row, list):
            raise InputError(f"{location}: expected an object with {', '.join(required)}")
        else:
            cells = [cell if isinstance(cell, str) else "" for cell in row]
            if header:
                is_header = is_repeated_header(cells, header, location, "write the row as an object")
            else:
                is_header = not has_data and {*required} <= {*parse_names(cells)}
            if is_header:
                header = cells
                continue
            names = [normalise_name(name) for name in header or required]
            if len(row) != len(names):
                raise InputError(f"{location}: {len(row)} cells under the columns {', '.join(names)}")
            yield row_number, list(zip(names, row, strict=True))
        has_data = True


def list_json_columns(text: str, path: PathLike, known_names: Sequence[str]) -> tuple[list[str], bool]:
    """The names that the rows could have, and whether the first row could instead be data with no header."""
    rows = [row for row in _decode_rows(text, path, known_names) if row]
    if rows and isinstance(rows[0], dict):
        return [*{normalise_name(key): None for row in rows if isinstance(row, dict) for key in row}], False
    cells = rows[0] if rows and isinstance(rows[0], list) else []
    return parse_names(cell for cell in cells if isinstance(cell, str)), True


def _decode_rows(text: str, path: PathLike, required: Sequence[str]) -> list[Any]:
    values = _decode_values(text, path)
    if len(values) == 1:
        rows = _extract_rows(values[0], path, required)
    else:
        rows = [row for value in values for row in (value if _is_row_array(value) else [value])]
    limits.check_count(len(rows), limits.MAX_ROWS, f"rows in {path}")
    return rows


def _decode_values(text: str, path: PathLike) -> list[Any]:
    """Decode consecutive JSON values. Numbers keep their spelling, and NaN is a missing value."""

    def build_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in items:
            if key in result:
                raise InputError(
                    f"{path}: an object has the key {key!r} twice, "
                    f"with the values {result[key]!r:.40} and {value!r:.40}"
                )
            result[key] = value
        return result

    # Decoding cannot stop partway through a value, so an estimate rejects an oversized file first.
    if (
        estimated_count := len(re.findall(r"[\]}]\s*[,\n]\s*[\[{]", text))
    ) > _ROW_ESTIMATE_MARGIN * limits.MAX_ROWS:
        limits.check_count(estimated_count, limits.MAX_ROWS, f"rows in {path}")
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=build_object
    )
    values, offset = [], 0
    while start := _VALUE_START.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, start.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        values.append(value)
        limits.check_count(len(values), limits.MAX_ROWS, f"rows in {path}")
    return values


def _is_row_array(value: Any) -> bool:
    """Distinguish an array of rows from an array of cells."""
    return isinstance(value, list) and not any(isinstance(item, str) for item in value)


def _is_column(value: Any) -> bool:
    """Distinguish a column from a cell: a scalar, chat messages, or an object of both texts and objects."""
    if isinstance(value, dict):
        return not {str, dict} <= {type(item) for item in value.values()}
    return isinstance(value, list) and not any(
        isinstance(item, dict) and "role" in item for item in value[:1]
    )


def _extract_rows(document: Any, path: PathLike, required: Sequence[str]) -> list[Any]:
    if isinstance(document, list):
        return document if _is_row_array(document) or len(required) == 1 else [document]
    if not isinstance(document, dict):
        return [document]
    if columns := [value for key, value in document.items() if normalise_name(key) in required]:
        return _transpose_columns(document, path) if all(map(_is_column, columns)) else [document]
    arrays = {key: value for key, value in document.items() if isinstance(value, list)}
    if {"columns", "data"} <= arrays.keys():  # orient="split"
        names = [str(name) for name in arrays["columns"]]
        if not all(isinstance(row, list) and len(row) == len(names) for row in arrays["data"]):
            raise InputError(f"{path}: each row of data must have one cell for each of {', '.join(names)}")
        if len({*names}) < len(names):
            raise InputError(f"{path}: columns has a duplicate name: {', '.join(names)}")
        return [dict(zip(names, row, strict=True)) for row in arrays["data"]]
    if len(arrays) == 1:  # {"pairs": [...]}, or orient="table"
        return arrays.popitem()[1]
    if all(isinstance(value, dict) for value in document.values()):  # orient="index"
        return list(document.values())
    return [document]


def _transpose_columns(document: dict[str, Any], path: PathLike) -> list[dict[str, Any]]:
    """Build rows from columns that are arrays, or objects keyed by row as with orient="columns"."""
    lengths = {name: len(column) for name, column in document.items() if isinstance(column, list)}
    if len({*lengths.values()}) > 1:
        raise InputError(f"{path}: the columns differ in length: {lengths}")
    rows: dict[str | int, dict[str, Any]] = {}
    for name, column in document.items():
        if isinstance(column, list | dict):
            for key, cell in column.items() if isinstance(column, dict) else enumerate(column):
                rows.setdefault(key, {})[name] = cell
                limits.check_count(len(rows), limits.MAX_ROWS, f"rows in {path}")
    return list(rows.values())
