"""Styled text that both the terminal and HTML can render."""

from typing import NamedTuple

from steer.report.formatting import format_fields, format_value


class Span(NamedTuple):
    text: str  # already escaped
    style: str = ""  # space-separated, from: positive, negative, dim, good, bad


type Item = list[Span]  # never split across lines
type Line = list[Item]
type Cell = list[Line]


def build_text_cell(text: str, style: str = "") -> Cell:
    return [[[Span(text, style)]]]


def build_boolean_cell(value: bool | None, true_style: str = "good") -> Cell:
    if value is None:
        return build_text_cell("")
    return build_text_cell(format_value(value), true_style if value else "dim")


def build_rank_cell(rank: int, previous_rank: int | None) -> Cell:
    """`rank`, styled by whether it is better or worse than `previous_rank`."""
    if previous_rank is None or rank == previous_rank:
        return build_text_cell(format_value(rank))
    return build_text_cell(format_value(rank), "good" if rank < previous_rank else "bad")


def build_fields_cell(**values: object) -> Cell:
    """One line of `name value` pairs, without the values that are None."""
    return build_text_cell(", ".join(format_fields(" ", **values)))
