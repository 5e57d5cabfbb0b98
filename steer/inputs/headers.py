"""Distinguishes a header row from a data row, in any table format."""

from collections.abc import Iterable, Sequence
from typing import Any

from steer.errors import InputError
from steer.inputs.text import BOM

type Row = tuple[int, list[tuple[str, Any]]]  # a row number, and each cell after its column name

_PLAUSIBLE_DATA = frozenset({"text", "positive", "negative"})  # column names that are also likely values


def normalise_name(cell: str) -> str:
    return cell.removeprefix(BOM).strip().strip('"').strip().lower()


def parse_names(cells: Iterable[str]) -> list[str]:
    """Normalise `cells` as column names, without trailing empty ones."""
    names = [normalise_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def is_plausible_data(header: Sequence[str]) -> bool:
    return {*parse_names(header)} <= _PLAUSIBLE_DATA


def is_repeated_header(cells: Sequence[str], header: Sequence[str], location: str, remedy: str) -> bool:
    """Test whether `cells` is the header of a concatenated file, whose columns may be in another order.

    If the row is equally plausible as data, the error ends with `remedy`: how to mark it as data.
    """
    names = parse_names(cells)
    if sorted(names) != sorted(parse_names(header)):
        return False
    if cells[0].startswith(BOM) or not is_plausible_data(header):
        return True
    if len(names) == 1 and cells[0] != header[0]:  # `Text` under `text`
        return False
    raise InputError(
        f"{location}: {', '.join(names)} is either a repeated header or data; "
        f"delete the row if it is a header, or else {remedy}"
    )
