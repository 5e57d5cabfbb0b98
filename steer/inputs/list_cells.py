"""A list in one cell of a table."""

import ast
import json
import re
import warnings
from contextlib import suppress

from steer.errors import InputError

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_LIST_START = re.compile(r"""\s*\[\s*(["']|\]\s*$)""")
_LIST = re.compile(rf"\s*\[\s*+(?:{_STRING}\s*+,?\s*+)*+\]\s*")  # numpy writes no commas


def parse_list_literal(cell: str, name: str) -> list[str] | None:
    """The strings of a list as JSON, pandas or numpy writes it. None if `cell` does not start like one."""
    if not _LIST_START.match(cell):
        return None
    if _LIST.fullmatch(cell):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
    raise InputError(f"{name} starts like a list, but is not a list of quoted texts: {cell!r:.60}")


def split_prompts(cell: str, name: str) -> list[str]:
    """A list literal, or prompts separated by pipes or line breaks. Other punctuation is text."""
    items = parse_list_literal(cell, name)
    return [item.strip() for item in re.split(r"[|\n]", cell)] if items is None else items


def split_names(cell: str, name: str) -> list[str]:
    """A list literal, or names separated by pipes, semicolons or line breaks."""
    if (items := parse_list_literal(cell, name)) is not None:
        return items
    items = re.split(r"[|;\n]", cell)
    if len(items) == 1 and "," in cell:
        raise InputError(
            f"{name} is either one name or several: {cell!r:.60}; "
            "separate names with |, or end a single name with |"
        )
    return items
