"""Cases files: our own columns, and the published layouts of the knowledge editing datasets."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.delimited import list_header_candidates
from steer.inputs.json_rows import is_json, list_json_columns
from steer.inputs.list_cells import parse_list_literal
from steer.inputs.tables import convert_cell, parse_cells
from steer.inputs.text import read_text, strip_code_fence

type Cells = dict[str, Any]

_OPTIONAL_COLUMNS = (
    *("default", "fact", "related", "subject", "aliases"),
    *("paraphrases", "same_subject", "other_subject"),
)
_OTHER_SPELLINGS = frozendict(alias="aliases", paraphrase="paraphrases") | {
    name.replace("_", separator): name
    for name in ("same_subject", "other_subject")
    for separator in (" ", "-", "")
}
_UNKNOWN_ANSWER = "<|endoftext|>"  # the placeholder of ROME and EasyEdit
_SAME_SUBJECT_GROUPS = ("relation_specificity", "forgetfulness")  # of KnowEdit's `locality`
_NATURAL_QUESTIONS_PREFIX = "nq question: "


class _Format(NamedTuple):
    required: Sequence[str]
    optional: Sequence[str]
    convert_row: Callable[[Cells], Cells]  # to our own columns


def read_case_rows(path: PathLike) -> Iterator[tuple[str, Cells]]:
    """Yield each row's location, and its cells under the field names of `Case`."""
    text = strip_code_fence(read_text(path))
    required, optional, convert_row = _detect_format(text, path)
    for location, cells in parse_cells(text, path, required, optional):
        try:
            row = convert_row(cells)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        yield location, row


def _detect_format(text: str, path: PathLike) -> _Format:
    """The first format whose required columns are all present. Otherwise ours, whose error names them."""
    if is_json(text, path):
        known_names = [name for each in _FORMATS for name in each.required]
        headers = [list_json_columns(text, path, known_names)[0]]
    else:
        headers = list_header_candidates(text)
    matches = (each for header in headers for each in _FORMATS if {*each.required} <= {*header})
    return next(matches, _FORMATS[0])


def _get_text(cells: Cells, name: str) -> str:
    """The text of a cell, the first of a list of equivalent answers, or an entity's `str`. Empty if none."""
    value = cells.get(name)
    if isinstance(value, str):
        value = parse_list_literal(value, name) or value
    while isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict) and "str" in value:
        value = value["str"]
    return "" if value is None else convert_cell(value, False, name)


def _list_prompts(value: Any, name: str) -> list[str]:
    """Flatten a prompt, an object with a `prompt`, or lists of those."""
    if isinstance(value, dict) and "prompt" in value:
        return _list_prompts(value["prompt"], name)
    if isinstance(value, list):
        return [prompt for item in value for prompt in _list_prompts(item, name)]
    if value is None:
        return []
    prompt = convert_cell(value, False, name)
    return [prompt] if (items := parse_list_literal(prompt, name)) is None else items


def _collect_prompts(cells: Cells, *names: str) -> list[str]:
    return [prompt for name in names for prompt in _list_prompts(cells.get(name), name)]


def _get_object(cells: Cells, name: str) -> Cells:
    value = cells.get(name, {})
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {value!r:.40}")
    return value


def _convert_edit(cells: Cells, prompt_name: str, target_name: str, default_name: str = "") -> Cells:
    """The prompt, subject, target and default. A `{}` in the prompt stands for the subject."""
    prompt, subject, target, default = (
        _get_text(cells, name) for name in (prompt_name, "subject", target_name, default_name)
    )
    needed = {prompt_name: prompt, target_name: target} | ({"subject": subject} if "{}" in prompt else {})
    if missing := [name for name, value in needed.items() if not value.strip()]:
        raise InputError(f"there is no value for {' or '.join(missing)}")
    return {
        "prompt": prompt.replace("{}", subject),
        "subject": subject,
        "target": target,
        "default": None if default.strip() in (target.strip(), _UNKNOWN_ANSWER) else default,
    }


def _convert_locality(cells: Cells) -> Cells:
    groups = _get_object(cells, "locality")
    same_subject_names = [name for name in groups if name.lower() in _SAME_SUBJECT_GROUPS]
    other_names = [name for name in groups if name not in same_subject_names]
    return {
        "same_subject": _collect_prompts(groups, *same_subject_names),
        "other_subject": _collect_prompts(cells, "locality_prompt") + _collect_prompts(groups, *other_names),
    }


def _convert_own(cells: Cells) -> Cells:
    for spelling, field_name in _OTHER_SPELLINGS.items():
        if spelling in cells and field_name in cells:
            raise InputError(f"there are both {spelling} and {field_name} columns")
    return {_OTHER_SPELLINGS.get(name, name): value for name, value in cells.items()}


def _convert_counterfact(cells: Cells) -> Cells:
    return _convert_edit(_get_object(cells, "requested_rewrite"), "prompt", "target_new", "target_true") | {
        "paraphrases": _collect_prompts(cells, "paraphrase_prompts"),
        "other_subject": _collect_prompts(cells, "neighborhood_prompts"),
    }


def _convert_easyedit(cells: Cells) -> Cells:
    paraphrases = {"paraphrases": _collect_prompts(cells, "rephrase_prompt", "rephrase")}
    return (
        _convert_edit(cells, "prompt", "target_new", "ground_truth") | paraphrases | _convert_locality(cells)
    )


def _convert_wikibio(cells: Cells) -> Cells:
    return _convert_edit(cells | {"subject": cells["concept"]}, "text", "labels") | _convert_locality(cells)


def _convert_zsre(cells: Cells) -> Cells:
    """The target is the counterfactual `alt`, as in MEND. With none, it is the true answer, as in ROME."""
    target_name, default_name = ("alt", "answers") if "alt" in cells else ("answers", "pred")
    return _convert_edit(cells, "src", target_name, default_name) | {
        "paraphrases": _collect_prompts(cells, "rephrase"),
        "other_subject": [
            prompt.removeprefix(_NATURAL_QUESTIONS_PREFIX).removesuffix("?") + "?"
            for prompt in _collect_prompts(cells, "loc")
        ],
    }


_ZSRE_COLUMNS = ("subject", "alt", "answers", "pred", "rephrase", "loc")
_FORMATS = (
    _Format(("prompt", "target"), (*_OPTIONAL_COLUMNS, *_OTHER_SPELLINGS), _convert_own),
    _Format(("requested_rewrite",), ("paraphrase_prompts", "neighborhood_prompts"), _convert_counterfact),
    _Format(
        ("prompt", "target_new"),
        ("subject", "ground_truth", "rephrase_prompt", "rephrase", "locality_prompt", "locality"),
        _convert_easyedit,
    ),
    _Format(("text", "labels", "concept"), ("locality",), _convert_wikibio),
    _Format(("src",), _ZSRE_COLUMNS, _convert_zsre),
    _Format(
        ("prompt", "subject", "attribute"), (), lambda cells: _convert_edit(cells, "prompt", "attribute")
    ),
)
