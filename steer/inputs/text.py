"""Reads a file or standard input as UTF-8."""

import re
import sys
from pathlib import Path
from typing import BinaryIO

from steer import files, limits
from steer.errors import InputError
from steer.files import PathLike

BOM = "\ufeff"  # also occurs at the start of a line, where files were concatenated


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, or standard input for `-`, and normalise its line endings to LF."""
    try:
        with _open_input(path) as file:
            data = file.read(limits.MAX_FILE_BYTES + 1)
        limits.check_count(len(data), limits.MAX_FILE_BYTES, f"bytes in {path}")
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            raise InputError(
                f"{path} is a Parquet file; convert it with "
                "pandas.read_parquet(FILE).to_json('data.jsonl', orient='records', lines=True)"
            )
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        row_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {row_number}: this is not UTF-8 text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        row_number = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, row {row_number}: this is UTF-16 or binary, not UTF-8 text; save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def strip_code_fence(text: str) -> str:
    """Remove a Markdown code fence that encloses all of `text`. Row numbers do not change."""
    match = re.fullmatch(r"(?s)```\w*(\n.*\n)```\s*", text)
    return match[1] if match else text


def get_suffix(path: PathLike) -> str:
    return Path(path).suffix.lower()


def _open_input(path: PathLike) -> BinaryIO:
    if str(path) != "-":
        return files.check_input_path(path, "file").open("rb")
    if sys.stdin is None:
        raise InputError("cannot read -: standard input is closed")
    if sys.stdin.closed:  # read_text closes it
        raise InputError("cannot read -: standard input is closed or was already read; give - only once")
    return sys.stdin.buffer
