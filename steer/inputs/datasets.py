"""Readers for pairs, texts, labelled examples and axes."""

import re
import unicodedata
from collections.abc import Iterable

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.detection import is_table
from steer.inputs.lines import parse_lines
from steer.inputs.tables import parse_table, read_table
from steer.inputs.text import read_text
from steer.validation import validate_arguments


@validate_arguments
def read_pairs(path: PathLike) -> list[tuple[str, str]]:
    """Read contrastive pairs from the columns `positive` and `negative`.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input.

    Returns:
        A `(positive, negative)` tuple for each row.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    return [(row["positive"], row["negative"]) for row in read_table(path, ("positive", "negative"))]


@validate_arguments
def read_texts(path: PathLike) -> list[str]:
    """Read the column `text` of a table, or the lines of any other file.

    Args:
        path: A CSV, TSV, JSON, JSON Lines or plain text file, or `-` for standard input.

    Returns:
        The text of each row or non-blank line.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    text = read_text(path)
    if is_table(text, path, "text"):
        return [row["text"] for row in parse_table(text, path, ("text",))]
    return list(parse_lines(text, path).values())


@validate_arguments
def read_labelled(path: PathLike) -> list[tuple[str, str]]:
    """Read labelled examples from the columns `text` and `label`.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input.

    Returns:
        A `(text, label)` tuple for each row. Labels are stripped of surrounding whitespace.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value,
            or two labels differ only in letter case, Unicode form or a final period.
        LimitError: The input has too many bytes or rows.
    """
    examples = [(row["text"], row["label"].strip()) for row in read_table(path, ("text", "label"))]
    check_label_spellings([label for _, label in examples], path)
    return examples


def check_label_spellings(labels: Iterable[str], path: PathLike) -> None:
    """Reject a variant spelling, which would silently create another class."""
    spellings: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        if (first_spelling := spellings.setdefault(key, label)) != label:
            raise InputError(
                f"{path}: the labels {first_spelling!r} and {label!r} differ only in letter case, "
                "Unicode form or a final period; use one spelling, or rename one"
            )


def split_words(text: str) -> list[str]:
    """Split `text` at commas, semicolons and pipes; or, if it has none of those, at whitespace."""
    separator_pattern = r"[,;|]" if re.search(r"[,;|]", text) else r"\s"
    return [word.strip() for word in re.split(separator_pattern, text) if word.strip()]


@validate_arguments
def read_axes(path: PathLike) -> dict[str, tuple[list[str], list[str]]]:
    """Read the columns `axis`, `positive` and `negative`. The last two are comma-separated words.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input.

    Returns:
        The `(positive, negative)` word lists by axis name. Rows with the same name are merged.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    axes: dict[str, tuple[list[str], list[str]]] = {}
    for row in read_table(path, ("axis", "positive", "negative"), lists=("positive", "negative")):
        word_lists = axes.setdefault(row["axis"].strip(), ([], []))
        for words, column in zip(word_lists, ("positive", "negative"), strict=True):
            words += split_words(row[column] + ",")  # the comma prevents a split at whitespace
    return axes
