"""Files of prompts to generate from."""

from contextlib import suppress

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import parse_delimited_rows
from steer.inputs.detection import is_table
from steer.inputs.json_rows import is_json, parse_json_rows
from steer.inputs.lines import parse_lines
from steer.inputs.tables import parse_table
from steer.inputs.text import read_text, strip_code_fence
from steer.validation import validate_arguments


@validate_arguments
def read_prompts(path: PathLike) -> dict[int, str]:
    """Read the column `prompt` of a table, or else its column `text`, or the lines of any other file.

    Args:
        path: A CSV, TSV, JSON, JSON Lines or plain text file, or `-` for standard input.

    Returns:
        The prompt of each non-blank row or line, by its row number, in order.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    text = read_text(path)
    if not is_table(text, path, "prompt") and not is_table(text, path, "text"):
        return parse_lines(text, path)
    try:
        return _parse_column(text, path, "prompt")
    except InputError:
        with suppress(InputError):
            if not any("prompt" in row for row in parse_table(text, path, ["text"], ["prompt"])):
                return _parse_column(text, path, "text")
        raise


def _parse_column(text: str, path: PathLike, column: str) -> dict[int, str]:
    values = [row[column] for row in parse_table(text, path, [column])]
    table = strip_code_fence(text)
    rows = (parse_json_rows if is_json(table, path) else parse_delimited_rows)(table, path, [column])
    numbers = [number for number, cells in rows if any(name == column and value for name, value in cells)]
    return dict(zip(numbers, values, strict=True))
