"""A document's rows as CSV that a spreadsheet opens as text and numbers, never as formulas."""

import csv
import io
from collections.abc import Iterator

from steer.report.document import Document
from steer.report.escaping import escape_control_characters

_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not decode UTF-8
_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def _flatten_value(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Expand lists and dicts to one column per scalar, as in `positive_1_token`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flatten_value(f"{name}_{key}" if name else str(key), item)
    else:
        yield _escape_cell(name), _escape_cell(value) if isinstance(value, str) else value


def _escape_cell(text: str) -> str:
    text = escape_control_characters(text)
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith("\t")
    return f"'{text}" if is_formula else text


def render_csv(document: Document) -> str:
    rows = [dict(_flatten_value("", row)) for row in document.get_rows()]
    column_names = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(buffer := io.StringIO(), column_names, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return _BYTE_ORDER_MARK + buffer.getvalue()
