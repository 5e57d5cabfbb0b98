"""Selects and validates the columns of a table, whatever its format."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import parse_delimited_rows
from steer.inputs.json_rows import is_json, parse_json_rows
from steer.inputs.text import read_text, strip_code_fence

type Record = dict[str, str]

_EMPTY_VALUES: tuple[Any, ...] = (None, "", [])


def read_table(
    path: PathLike, required: Sequence[str], optional: Sequence[str] = (), *, lists: Sequence[str] = ()
) -> list[Record]:
    """Read the named columns of a CSV, TSV, JSON or JSON Lines file. Empty optional cells are omitted.

    In JSON, the columns named in `lists` may hold a list of words.
    """
    return parse_table(read_text(path), path, required, optional, lists=lists)


def parse_table(
    text: str,
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    lists: Sequence[str] = (),
) -> list[Record]:
    return [
        {name: convert_cell(value, name in lists, f"{location}: {name}") for name, value in cells.items()}
        for location, cells in parse_cells(text, path, required, optional)
    ]


def parse_cells(
    text: str, path: PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location, and its non-blank cells by name. In JSON, a cell can be any value."""
    text = strip_code_fence(text)
    parse_rows = parse_json_rows if is_json(text, path) else parse_delimited_rows
    has_rows = False
    for row_number, cells in parse_rows(text, path, required):
        if all(value in _EMPTY_VALUES for _, value in cells):
            continue
        location = f"{path}, row {row_number}"
        record: dict[str, Any] = {}
        for name, value in cells:
            if name in (*required, *optional) and value is not None and value != []:
                if name in record:
                    raise InputError(f"{location}: there are two {name} columns")
                record[name] = value
        record = {
            name: value for name, value in record.items() if not isinstance(value, str) or value.strip()
        }
        if missing := [name for name in required if name not in record]:
            raise InputError(f"{location}: there is no value for {' or '.join(missing)}")
        has_rows = True
        yield location, record
    if not has_rows:
        raise InputError(f"{path} has no rows")


def convert_cell(value: Any, allow_list: bool, location: str) -> str:
    if allow_list and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "".join(f"{item}," for item in value)
    if not isinstance(value, str):
        raise InputError(f"{location} must be text, not {json.dumps(value)[:40]}")
    return value
