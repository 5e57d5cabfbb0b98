"""Training examples from the layouts in which data sets are published."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from steer.errors import InputError
from steer.examples import Dialogue, Pair, UnpairedSets
from steer.files import PathLike
from steer.inputs.columns import find_columns
from steer.inputs.datasets import check_label_spellings
from steer.inputs.detection import is_table
from steer.inputs.lines import pair_lines, parse_lines, unescape_line
from steer.inputs.tables import convert_cell, parse_cells
from steer.inputs.text import read_text, strip_code_fence
from steer.progress import logger
from steer.prompts import Chat, Prompt
from steer.validation import validate_arguments

type _Row = tuple[str, dict[str, Any]]  # a location for error messages, and the cells by role

_OPTIONAL_ROLES = ("system", "input")
_BINARY_LABELS = (
    ("1", "0"),
    ("1", "-1"),
    ("1.0", "0.0"),
    ("true", "false"),
    ("yes", "no"),
    ("positive", "negative"),
    ("pos", "neg"),
)
_SHAREGPT_ROLES = frozendict(human="user", gpt="assistant")
_MAX_SHOWN_LABELS = 8


@validate_arguments
def read_examples(
    path: PathLike,
    negative_path: PathLike | None = None,
    *,
    columns: Mapping[str, str] = frozendict(),
    positive_label: str | None = None,
    chat: bool = False,
) -> list[Pair] | UnpairedSets:
    """Read pairs, questions with two replies, or unpaired sets, for `train_vector`.

    Args:
        path: A table of pairs or of labelled examples; with `negative_path`, the positive examples.
        negative_path: The negative examples: a table, or a prompt per line.
        columns: Column names by role, where they are not recognised. The roles are positive, negative,
            question, system, reply, text and label.
        positive_label: The label of the positive examples. All the others are negative.
        chat: Make each plain text a user message. A question is always one.

    Returns:
        (positive, negative) prompts if the examples correspond, and otherwise `UnpairedSets`.

    Raises:
        InputError: A file is unreadable or empty, its columns are not recognised, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    examples: list[Pair] | UnpairedSets
    rows = [] if negative_path else _parse_rows(read_text(path), path, columns, is_one_side=False)
    if rows and "label" in rows[0][1]:
        examples = _split_by_label(rows, path, positive_label)
    elif positive_label is not None:
        raise InputError("positive_label has no effect without one file that has a label column")
    elif negative_path:
        examples = _read_two_files(path, negative_path, columns)
    else:
        examples = [(_build_prompt(row, "positive"), _build_prompt(row, "negative")) for row in rows]

    def wrap_texts(prompts: Sequence[Prompt]) -> list[Prompt]:
        return [Chat(prompt) if chat and isinstance(prompt, str) else prompt for prompt in prompts]

    if isinstance(examples, UnpairedSets):
        return UnpairedSets(wrap_texts(examples.positive), wrap_texts(examples.negative))
    return [(positive, negative) for positive, negative in map(wrap_texts, examples)]


def _parse_rows(text: str, path: PathLike, mapping: Mapping[str, str], *, is_one_side: bool) -> list[_Row]:
    columns = find_columns(strip_code_fence(text), path, mapping, is_one_side=is_one_side)
    required = [name for role, name in columns.items() if role not in _OPTIONAL_ROLES]
    rows = []
    for location, cells in parse_cells(text, path, required, [*columns.values()]):
        row = {role: cells[name] for role, name in columns.items() if name in cells}
        if columns.get("negative") == "incorrect answers" and isinstance(row["negative"], str):  # TruthfulQA
            row["negative"] = row["negative"].split(";")
        rows.append((location, row))
    return rows


def _build_prompt(row: _Row, role: str | None = None) -> Prompt:
    """The row's question and the cell for `role`, which by default is the row's only text or reply."""
    location, cells = row
    role = role or ("text" if "text" in cells else "reply")
    value = cells.get(role, [])
    if role == "negative" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = value[0]  # of several wrong answers
    if isinstance(value, str) and "question" not in cells:
        return value
    messages = _parse_messages(value, "assistant", f"{location}: {role}")
    if all(message["role"] == "assistant" for message in messages):  # otherwise they include the question
        question = cells.get("question", [])
        if "input" in cells:
            question = "\n\n".join(convert_cell(cells[key], False, location) for key in ("question", "input"))
        messages = _parse_messages(question, "user", f"{location}: question") + messages
    if "system" in cells and messages[0]["role"] != "system":
        messages = _parse_messages(cells["system"], "system", f"{location}: system") + messages
    reply = messages.pop()["content"].strip() if messages[-1]["role"] == "assistant" else None
    if reply == "" or not messages or not messages[-1]["content"].strip():
        raise InputError(f"{location}: the {'reply' if reply == '' else 'question'} is empty")
    return Dialogue(messages, reply or "")


def _parse_messages(value: Any, default_role: str, location: str) -> list[dict[str, str]]:
    if isinstance(value, str):
        return [{"role": default_role, "content": value}]
    messages = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case {"role": str(role), "content": str(content)} | {"from": str(role), "value": str(content)}:
                messages.append({"role": _SHAREGPT_ROLES.get(role, role), "content": content})
            case _:
                raise InputError(
                    f"{location} must be text, or messages with a role and content, not {value!r:.60}"
                )
    return messages


def _split_by_label(rows: Sequence[_Row], path: PathLike, positive_label: str | None) -> UnpairedSets:
    labels = [
        str(label).lower()
        if isinstance(label := cells["label"], bool)
        else convert_cell(label, False, f"{location}: label").strip()
        for location, cells in rows
    ]
    check_label_spellings(labels, path)
    counts = Counter(label.casefold() for label in labels)
    if len(counts) == 1:
        raise InputError(f"{path}: every row has the label {labels[0]!r}, so there is nothing to contrast")
    if positive_label is None:
        positive_label = next((names[0] for names in _BINARY_LABELS if {*names} == {*counts}), "")
    if (key := positive_label.strip().casefold()) not in counts:
        shown_labels = ", ".join(f"{label!r:.60}" for label, _ in counts.most_common(_MAX_SHOWN_LABELS))
        raise InputError(
            f"{path}: positive_label (--positive-label) must name one of the {len(counts)} labels, "
            f"such as {shown_labels}"
        )
    sides: dict[bool, list[Prompt]] = {True: [], False: []}
    for row, label in zip(rows, labels, strict=True):
        sides[label.casefold() == key].append(_build_prompt(row))
    return UnpairedSets(sides[True], sides[False])


def _read_two_files(
    positive_path: PathLike, negative_path: PathLike, mapping: Mapping[str, str]
) -> list[Pair] | UnpairedSets:
    """Equally many lines are pairs, as in cvector-generator. So are replies to the same questions."""
    paths = positive_path, negative_path
    texts = [read_text(path) for path in paths]
    are_tables = [
        bool(mapping) or is_table(text, path, "text") for text, path in zip(texts, paths, strict=True)
    ]
    positive_rows, negative_rows = sides = [
        _parse_rows(text, path, mapping, is_one_side=True)
        if has_header
        else [(str(path), {"text": unescape_line(line)}) for line in parse_lines(text, path).values()]
        for text, path, has_header in zip(texts, paths, are_tables, strict=True)
    ]
    if not any(are_tables):
        if len(positive_rows) == len(negative_rows):
            return [*pair_lines(texts[0], positive_path, texts[1], negative_path)]
        logger.warning(
            f"{positive_path} has {len(positive_rows)} prompts, and {negative_path} has "
            f"{len(negative_rows)}, so they are unpaired sets"
        )
    positive_roles, negative_roles = (
        [role for role in rows[0][1] if role not in _OPTIONAL_ROLES] for rows in sides
    )
    if positive_roles != negative_roles:
        raise InputError(
            f"{positive_path} has {' and '.join(positive_roles)}, and {negative_path} has "
            f"{' and '.join(negative_roles)}, so the vector would encode the format; give both the same "
            "columns, or leave replies out with --columns reply="
        )
    positive, negative = ([_build_prompt(row) for row in rows] for rows in sides)
    positive_questions, negative_questions = ([cells.get("question") for _, cells in rows] for rows in sides)
    if "reply" in positive_roles and positive_questions == negative_questions:
        return [*zip(positive, negative, strict=True)]
    return UnpairedSets(positive, negative)
