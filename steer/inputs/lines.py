"""Files with one text per line."""

import re

from steer import limits
from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.text import BOM, read_text
from steer.validation import validate_arguments

_ESCAPE_PATTERN = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")
_ESCAPES = frozendict({b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"})


def parse_lines(text: str, path: PathLike) -> dict[int, str]:
    """Map the row number of each non-blank line to that line."""
    lines: dict[int, str] = {}
    row_number, offset = 1, 0
    for match in re.finditer(r"[^\n]+", text):
        row_number += text.count("\n", offset, match.start())
        offset = match.end()
        if (line := match[0].removeprefix(BOM)).strip():
            lines[row_number] = line
            limits.check_count(len(lines), limits.MAX_ROWS, f"rows in {path}")
    if not lines:
        raise InputError(f"{path} has no rows")
    return lines


@validate_arguments
def read_prompt_files(positive: PathLike, negative: PathLike) -> list[tuple[str, str]]:
    """Read pairs from two files in cvector-generator's format: a prompt per line, with backslash escapes.

    Args:
        positive: The file of positive prompts.
        negative: The file of negative prompts, in the same order.

    Returns:
        A `(positive, negative)` tuple for each pair of non-blank lines.

    Raises:
        InputError: A file is unreadable or empty, the prompt counts differ, or blank lines make the
            pairing ambiguous.
        LimitError: The input has too many bytes or rows.
    """
    return pair_lines(read_text(positive), positive, read_text(negative), negative)


def pair_lines(
    positive_text: str, positive: PathLike, negative_text: str, negative: PathLike
) -> list[tuple[str, str]]:
    positive_lines = parse_lines(positive_text, positive)
    negative_lines = parse_lines(negative_text, negative)
    if len(positive_lines) != len(negative_lines):
        raise InputError(
            f"{positive} has {len(positive_lines)} prompts, and {negative} has {len(negative_lines)}"
        )

    # A blank line opposite a prompt is spacing or a missing prompt. The counts are equal, so
    # prompts can be missing only if each file has such a line.
    positive_row = _find_unpaired_row(positive_text, positive_lines, negative_lines)
    negative_row = _find_unpaired_row(negative_text, negative_lines, positive_lines)
    if positive_row and negative_row:
        raise InputError(
            f"{positive}, row {positive_row} and {negative}, row {negative_row} are blank where the other "
            "file has a prompt, so the pairing is ambiguous; fill in or delete the blank lines"
        )
    pairs = zip(positive_lines.values(), negative_lines.values(), strict=True)
    return [(unescape_line(first), unescape_line(second)) for first, second in pairs]


def _find_unpaired_row(text: str, lines: dict[int, str], other_lines: dict[int, str]) -> int | None:
    """Find the first row that is blank in `text` and is a key of `other_lines`."""
    row_count = text.removesuffix("\n").count("\n") + 1
    return next((number for number in other_lines if number <= row_count and number not in lines), None)


def unescape_line(line: str) -> str:
    def decode_escape(match: re.Match[bytes]) -> bytes:
        return _ESCAPES.get(match[1]) or bytes([int(match[1][1:], 16)])

    return _ESCAPE_PATTERN.sub(decode_escape, line.encode()).decode(errors="surrogateescape")
