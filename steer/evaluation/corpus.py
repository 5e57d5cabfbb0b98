"""A text of any length as windows of tokens, with one block of it in memory at a time."""

import io
import os
import re
import sys
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from steer import files
from steer.backend.tokenizer import Tokenizer
from steer.errors import InputError
from steer.inputs import read_texts
from steer.inputs.text import get_suffix

BLOCK_CHARACTERS = 2**16
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
# Each matches up to the last position that no token spans. The second is for scripts without spaces.
_BLOCK_ENDS = (re.compile(r"(?s).*[^\W\d_](?= )"), re.compile(r"(?s).*[^\W_](?=[\s,，。、])"))
_TOKEN_TYPECODE = "i"


class Window(NamedTuple):
    context: list[int]
    targets: list[int]  # the tokens that are scored


def read_blocks(source: str | os.PathLike[str]) -> Iterator[str]:
    """The text itself, or a file's text, in blocks. A table's `text` cells are joined by blank lines."""
    if isinstance(source, str):
        for start in range(0, len(source), BLOCK_CHARACTERS):
            yield source[start : start + BLOCK_CHARACTERS]
    elif get_suffix(path := Path(source)) in _TABLE_SUFFIXES:
        yield from read_blocks("\n\n".join(read_texts(path)))
    else:
        yield from _read_file_blocks(path)


def _read_file_blocks(path: Path) -> Iterator[str]:
    """Line endings become LF. As in llama.cpp, a final one is not part of the text."""
    try:
        binary = sys.stdin.buffer if str(path) == "-" else files.expand_home(path).open("rb")
        with io.TextIOWrapper(binary, "utf-8-sig") as file:
            block = file.read(BLOCK_CHARACTERS)
            while block:
                if "\0" in block:
                    raise InputError(f"{path}: this is UTF-16 or binary, not UTF-8 text; save it as UTF-8")
                next_block = file.read(BLOCK_CHARACTERS)
                yield block if next_block else block.removesuffix("\n")
                block = next_block
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from None


def tokenize_blocks(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[list[int]]:
    """The tokens that the whole text would have, in pieces. A control token's label is plain text."""

    def tokenize_after(previous: str, text: str) -> list[int]:
        # SentencePiece puts a space before a text, so the previous character takes it and is dropped.
        tokens = tokenizer.tokenize(previous + text, parse_control=False)
        return tokens[len(tokenizer.tokenize(previous, parse_control=False)) :]

    if tokenizer.adds_bos:
        yield [tokenizer.bos]
    previous = pending = ""
    for block in blocks:
        if len(pending) >= BLOCK_CHARACTERS:
            end = next(
                (match.end() for pattern in _BLOCK_ENDS if (match := pattern.match(pending))), len(pending)
            )
            yield tokenize_after(previous, pending[:end])
            previous, pending = pending[end - 1], pending[end:]
        pending += block
    yield tokenize_after(previous, pending)


def write_tokens(pieces: Iterable[list[int]], file: IO[bytes], max_count: int | None) -> int:
    """Spool the tokens to `file` until there are at least `max_count`, and return their count."""
    token_count = 0
    for tokens in pieces:
        file.write(array(_TOKEN_TYPECODE, tokens))
        token_count += len(tokens)
        if max_count is not None and token_count >= max_count:
            break
    return token_count


def read_window(tokenizer: Tokenizer, file: IO[bytes], start: int, first_target: int, stop: int) -> Window:
    """The spooled tokens from `start` to `stop`. If the model needs BOS, it replaces the first one."""
    tokens = array(_TOKEN_TYPECODE)
    file.seek(start * tokens.itemsize)
    tokens.fromfile(file, stop - start)
    if tokenizer.adds_bos:
        tokens[0] = tokenizer.bos
    return Window(tokens[: first_target - start].tolist(), tokens[first_target - start :].tolist())
