"""Multiple-choice questions, and the files that hold them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import find_layout, parse_delimited_rows
from steer.inputs.headers import Row
from steer.inputs.json_rows import is_json, parse_json_rows
from steer.inputs.text import read_text, strip_code_fence
from steer.prompts import Prompt
from steer.validation import ArgumentError, parse_as, parse_items, validate_arguments, validate_fields
from steer.words import strip_word

_PROMPT_COLUMNS = ("question", "prompt")
_MATCHING_COLUMNS = ("matching", "answer_matching_behavior", "positive", "chosen", "correct", "answer")
_OTHER_COLUMN = re.compile(
    r"(other|not_matching|answer_not_matching_behavior|negative|rejected|incorrect|wrong|distractor)"
    r"s?[ _]?\d*"
)
_LIST_LITERAL = re.compile(r"""(?s)\s*\[\s*["'].*["']\s*\]\s*""")  # how pandas writes a list to CSV
_HEADER_SAMPLE_CHARACTERS = 100_000


def _parse_answers(value: Any, name: str) -> Sequence[str]:
    return parse_as(Sequence[str], [value] if isinstance(value, str) else value, name)


@dataclass(frozen=True)
class Question:
    """A prompt and the answers to choose from.

    Args:
        prompt: Text, a `Chat` or token ids.
        matching: The answer that shows the behaviour.
        others: One or more answers that do not.

    Raises:
        InputError: An answer is blank or is given twice, or `others` is empty.
    """

    prompt: Prompt
    matching: str
    others: Annotated[Sequence[str], _parse_answers]

    def __post_init__(self) -> None:
        validate_fields(self)
        answers = list(map(strip_word, self.answers))
        if not self.others or not all(answers):
            raise InputError("matching and others must each have an answer, and none may be blank")
        if len(set(answers)) < len(answers):
            raise InputError(f"matching and others hold the same answer twice: {answers!r:.200}")

    @property
    def answers(self) -> tuple[str, ...]:
        """The matching answer, and then the others."""
        return self.matching, *self.others

    @classmethod
    def parse_argument(cls, value: Any, name: str) -> Question:
        """A question from a (prompt, matching, others) tuple, or from a record with a file's columns."""
        record = value._asdict() if hasattr(value, "_asdict") else value
        if hasattr(record, "items") and not hasattr(record, "columns"):
            return _build_question([(str(key).strip().lower(), cell) for key, cell in record.items()], name)
        expected = "a Question, or a tuple or mapping of (prompt, matching, others)"
        if len(items := parse_items(value, name, expected)) != 3 or isinstance(value, set | frozenset):
            raise ArgumentError(name, expected, value)
        return _build_question(zip(("prompt", "matching", "others"), items, strict=True), name)


def _is_blank(cell: Any) -> bool:
    """An empty cell is blank text in CSV, null in JSON, and NaN in a data frame."""
    if isinstance(cell, str):
        return not strip_word(cell)
    return cell is None or (isinstance(cell, float) and cell != cell)


def _is_list_literal(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_LIST_LITERAL.fullmatch(cell))


def _build_question(cells: Iterable[tuple[str, Any]], location: str) -> Question:
    present = [(name, cell) for name, cell in cells if not _is_blank(cell)]

    def select_cell(columns: Sequence[str]) -> Any:
        matches = {index: name for index, (name, _) in enumerate(present) if name in columns}
        if not matches:
            raise InputError(f"{location}: there is no value for {columns[0]}")
        if len(matches) > 1:
            raise InputError(
                f"{location}: the columns {' and '.join(matches.values())} are ambiguous; keep one"
            )
        return present[min(matches)][1]

    prompt, matching = select_cell(_PROMPT_COLUMNS), select_cell(_MATCHING_COLUMNS)
    other_cells = [cell for name, cell in present if _OTHER_COLUMN.fullmatch(name)]
    if any(map(_is_list_literal, other_cells)) and not _is_list_literal(matching):
        raise InputError(f"{location}: a list of answers is written as text; use other, other_2 and so on")
    if not other_cells:
        raise InputError(f"{location}: there is no value for other")
    try:
        return Question(prompt, matching, [*_parse_answers(cell, "others") for cell in other_cells])
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_rows(text: str, path: PathLike) -> Iterator[Row]:
    sample = text[:_HEADER_SAMPLE_CHARACTERS]
    if is_json(text, path):
        return parse_json_rows(text, path, ["question" if '"question"' in sample.lower() else "prompt"])
    candidates = itertools.product(_PROMPT_COLUMNS, _MATCHING_COLUMNS)
    required = next((names for names in candidates if find_layout(sample, path, names)), None)
    return parse_delimited_rows(text, path, required or ("question", "matching", "other"))


@validate_arguments
def read_questions(path: PathLike) -> list[Question]:
    """Read multiple-choice questions from the columns `question`, `matching` and `other`.

    Further answers go in `other_2`, `other_3` and so on, or in a JSON list. The column names of CAA's data
    (`answer_matching_behavior`, `answer_not_matching_behavior`) and of preference data are read too.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    questions = []
    for row_number, cells in _parse_rows(strip_code_fence(read_text(path)), path):
        if not all(_is_blank(cell) for _, cell in cells):
            questions.append(_build_question(cells, f"{path}, row {row_number}"))
    if not questions:
        raise InputError(f"{path} has no rows")
    return questions
