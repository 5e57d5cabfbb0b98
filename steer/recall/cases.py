"""A case is a prompt and the text that should follow it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from steer import data, inputs
from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.case_formats import read_case_rows
from steer.inputs.list_cells import parse_list_literal, split_names, split_prompts
from steer.validation import (
    ArgumentError,
    accept_record,
    parse_as,
    read_fields,
    validate_arguments,
    validate_fields,
)
from steer.words import WHITESPACE


def _parse_related(value: Any, name: str) -> Sequence[str]:
    if isinstance(value, str):
        items = parse_list_literal(value, name)
        value = inputs.split_words(value) if items is None else items
    return _parse_names(value, name)


def _parse_names(value: Any, name: str) -> Sequence[str]:
    items = parse_as(Sequence[str], split_names(value, name) if isinstance(value, str) else value, name)
    return tuple(item.strip(WHITESPACE) for item in items if item.strip())


def _parse_prompts(value: Any, name: str) -> Sequence[str]:
    items = parse_as(Sequence[str], split_prompts(value, name) if isinstance(value, str) else value, name)
    return tuple(item.rstrip(WHITESPACE) for item in items if item.strip())


def _is_blank(cell: object) -> bool:
    """An empty cell is "" in a CSV record, and None or NaN in a data frame."""
    return (
        cell is None or (isinstance(cell, str) and not cell) or (isinstance(cell, float) and math.isnan(cell))
    )


def _clean_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    """Strip the texts, and drop the blank optional cells."""
    stripped = {
        field: cell.rstrip(WHITESPACE) if field == "prompt" else cell.strip(WHITESPACE)
        for field, cell in record.items()
        if isinstance(cell, str)
    }
    return {
        field: cell
        for field, cell in {**record, **stripped}.items()
        if field in ("prompt", "target") or not _is_blank(cell)
    }


@dataclass(frozen=True)
class Case:
    """A prompt and the text that should follow it.

    Args:
        prompt: The text to continue.
        target: The expected continuation.
        default: The old answer, to steer away from. By default, the clean model's top token.
        fact: The statement that holds the answer. By default, the prompt and target as a sentence.
        related: Words of the target's domain.
        subject: What the prompt asks about.
        aliases: Other names of the subject.
        paraphrases: Rewordings of the prompt, which should also give the target.
        same_subject: Other prompts about the subject, whose continuations should not change.
        other_subject: Prompts about other subjects, whose continuations should not change.

    Raises:
        InputError: An argument is not text, or a list is given as ambiguous text.
    """

    prompt: str
    target: str
    default: str | None = None
    fact: str | None = None
    related: Annotated[Sequence[str], _parse_related] = ()
    subject: str | None = None
    aliases: Annotated[Sequence[str], _parse_names] = ()
    paraphrases: Annotated[Sequence[str], _parse_prompts] = ()
    same_subject: Annotated[Sequence[str], _parse_prompts] = ()
    other_subject: Annotated[Sequence[str], _parse_prompts] = ()

    def __post_init__(self) -> None:
        validate_fields(self)

    @classmethod
    def parse_argument(cls, value: Any, name: str) -> Case:
        """A case from a (prompt, target) tuple, or from a record of a file or a data frame."""
        record = read_fields(value, [field.name for field in fields(cls)])
        if not {"prompt", "target"} <= record.keys():
            record = dict(
                zip(("prompt", "target"), accept_record(prompt=str, target=str)(value, name), strict=True)
            )
        try:
            return cls(**_clean_cells(record))
        except ArgumentError as error:
            raise ArgumentError(f"{name}.{error.name}", error.expected, error.value) from None


@validate_arguments
def read_cases(path: PathLike) -> list[Case]:
    """Read a table whose columns are the fields of `Case`, or a knowledge editing dataset as it is published.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input. CounterFact, zsRE, known_1000
            and the files of EasyEdit and KnowEdit are recognised by their keys.

    Returns:
        A `Case` for each row.

    Raises:
        InputError: The file cannot be read, or a row is incomplete or ambiguous. The error names the row.
        LimitError: The input has too many bytes or rows.
    """
    cases = []
    for location, cells in read_case_rows(path):
        try:
            cases.append(Case(**_clean_cells(cells)))
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
    return cases


def example_cases() -> list[Case]:
    """The twelve built-in cases."""
    return read_cases(data.get_path("cases.csv"))
