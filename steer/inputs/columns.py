"""Finds which column of a training file has which role: by a known name, or by the user's mapping."""

import itertools
from collections.abc import Collection, Mapping

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import list_header_candidates
from steer.inputs.headers import normalise_name
from steer.inputs.json_rows import is_json, list_json_columns

_SIDE_NAMES = (
    ("positive", "negative"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("chosen", "rejected"),
    ("positive_str", "negative_str"),
    ("positive_prompt", "negative_prompt"),
    ("best answer", "best incorrect answer"),
    ("best answer", "incorrect answers"),
)
_NAMES_BY_ROLE = frozendict(  # in order of precedence
    question=("question", "prompt", "instruction", "input", "messages"),
    system=("system",),
    reply=("reply", "answer", "response", "output", "completion"),
    text=("text", "statement", "sentence"),
    label=("label", "output_concept"),
)
ROLES = ("positive", "negative", *_NAMES_BY_ROLE)


def find_columns(
    text: str, path: PathLike, mapping: Mapping[str, str], *, is_one_side: bool
) -> dict[str, str]:
    """The column name for each role that the table has. An empty name in `mapping` leaves a role out.

    With `is_one_side`, the file holds only the positive or only the negative examples.
    """
    if unknown := [role for role in mapping if role not in ROLES]:
        raise InputError(f"columns has the unknown role {unknown[0]!r}; choose from {', '.join(ROLES)}")
    mapping = {role: normalise_name(name) for role, name in mapping.items()}
    if len(mapped_names := [*filter(None, mapping.values())]) > len({*mapped_names}):
        raise InputError("columns gives one column two roles")
    if not text.strip():
        raise InputError(f"{path} has no rows")
    if is_json(text, path):
        known_names = [*itertools.chain(*_SIDE_NAMES, *_NAMES_BY_ROLE.values(), mapped_names)]
        names, has_no_header = list_json_columns(text, path, known_names)
        headers = [names, *([["text"] if is_one_side else [*_SIDE_NAMES[0]]] if has_no_header else [])]
    else:
        headers = list_header_candidates(text)
    for header in headers:
        if columns := _assign_roles(header, mapping, is_one_side):
            if unused := [role for role, name in mapping.items() if name and role not in columns]:
                raise InputError(
                    f"{path}: columns maps {unused[0]}, which has no effect with {', '.join(columns)}"
                )
            return columns
    found_names = headers[0] if headers else []
    if missing := [name for name in mapped_names if name not in found_names]:
        cause = f"there is no column {missing[0]!r}"
    else:
        cause = "no header row names the columns " + (
            "text, or question" if is_one_side else "positive, negative"
        )
    examples = (
        "text=NAME, or --columns question=NAME,reply=NAME"
        if is_one_side
        else "positive=NAME,negative=NAME,question=NAME (optional question), or text=NAME,label=NAME"
    )
    raise InputError(
        f"{path}: {cause}; it has {', '.join(found_names):.200}. Map them with --columns {examples}"
    )


def _assign_roles(
    header: Collection[str], mapping: Mapping[str, str], is_one_side: bool
) -> dict[str, str] | None:
    if any(name and name not in header for name in mapping.values()):
        return None
    available = {*header} - {*mapping.values()}
    positive, negative = next((names for names in _SIDE_NAMES if {*names} <= available), _SIDE_NAMES[0])
    found = {
        role: next((name for name in names if name in available), "")
        for role, names in {"positive": [positive], "negative": [negative], **_NAMES_BY_ROLE}.items()
    } | {**mapping}
    if not is_one_side and found["positive"] and found["negative"] and not mapping.get("label"):
        roles = ["positive", "negative"]
    elif not (found["text"] or found["question"]) or not (is_one_side or found["label"]):
        return None
    else:
        is_dialogue = not found["text"] or mapping.get("question") or mapping.get("reply")
        roles = [
            "reply" if is_dialogue and found["question"] else "text",
            *([] if is_one_side else ["label"]),
        ]
    if "text" not in roles and found["question"]:
        roles += ["question", "system"]
    columns = {role: found[role] for role in roles if found[role]}
    if (
        columns.get("question") == "instruction" and "input" in available
    ):  # Alpaca's second half of a question
        columns["input"] = "input"
    return columns
