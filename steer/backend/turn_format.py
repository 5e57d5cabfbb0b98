"""Where a template puts the assistant's reasoning and its answer, inferred from what it renders.

A template's generation prompt may end inside a reasoning block (`<think>`), or before the model has chosen a
channel (`<|start|>assistant`). Rendering finished turns that hold markers shows what is missing from it.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from steer.backend.template_sandbox import TemplateError

type Variables = Mapping[str, Any]
type Renderer = Callable[[list[Variables], Variables], str]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which one they read
_QUESTION, _REASONING, _ANSWER = "QuestionMarker", "ReasoningMarker", "AnswerMarker"
_TAG = r"<[^<>]+>"
_OPEN_REASONING_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)[\w:]*)>(\s*)\Z")
# The conventional variables that switch thinking, as (name, off, on). llama.cpp sets the first.
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning", False, True),
    ("disable_reasoning", True, False),
    ("thinking_mode", "disabled", "enabled"),
    ("thinking_budget", 0, -1),
    ("reasoning_effort", "no_think", "high"),
)


@dataclass(frozen=True)
class Header:
    """How to end a prompt: the template's own header, `original`, becomes `replacement`."""

    variables: Variables
    original: str = ""
    replacement: str = ""

    def complete_prompt(self, prompt: str) -> str:
        """A prompt with another header is kept, since a message selected that, as `/no_think` does."""
        if not prompt.endswith(self.original):
            return prompt
        return prompt.removesuffix(self.original) + self.replacement


@dataclass(frozen=True)
class TurnFormat:
    """The parts of an assistant's turn.

    Attributes:
        answer: The header after which the answer starts, with thinking off.
        reasoning: The header with thinking on, or None if the template has no thinking mode.
        separator: The text between the reasoning and the answer. It is empty if the template does not show
            it, and then `reasoning` leaves it to the model to open the block.
        terminator: The text after the answer.
        required_fields: What the template needs in every assistant message.
    """

    answer: Header
    reasoning: Header | None
    separator: str
    terminator: str
    required_fields: Variables

    def split_reasoning(self, text: str) -> tuple[str, str] | None:
        """(reasoning, answer) of an assistant's `text`, or None if it has no separator."""
        if not (core := self.separator.strip()) or core not in text:
            return None
        reasoning, _, answer = text.partition(core)
        leading, _, trailing = self.separator.partition(core)
        return reasoning.removesuffix(leading), answer.removeprefix(trailing)

    def strip_terminator(self, answer: str) -> str:
        """`answer` without the closing tags that a model generates before its end-of-turn token."""
        ends = [match.end() for match in re.finditer(_TAG, self.terminator)]
        suffixes = (self.terminator[:end] for end in reversed(ends))
        return answer.removesuffix(next(filter(answer.endswith, suffixes), ""))


class _Probe:
    """Renders one question and its answer. Each result is the text after the question, or "" on an error."""

    def __init__(self, render: Renderer, variables: Variables) -> None:
        self._render, self.variables = render, variables
        self.prompt = self._render_turns(add_generation_prompt=True)
        self.header = self.prompt.rpartition(_QUESTION)[2]

    def _render_turns(self, *turns: Variables, add_generation_prompt: bool = False) -> str:
        variables = {**self.variables, "add_generation_prompt": add_generation_prompt}
        with contextlib.suppress(TemplateError):
            return self._render([{"role": "user", "content": _QUESTION}, *turns], variables)
        return ""

    def render_answer(self, fields: Variables) -> str:
        text = self._render_turns({"role": "assistant", "content": _ANSWER, **fields})
        return text.rpartition(_QUESTION)[2] if _ANSWER in text else ""

    def build_header(self, replacement: str) -> Header:
        """The end of the user's turn is left out, since the last message may have another role."""
        user_suffix = self._render_turns().rpartition(_QUESTION)[2]
        start = len(_find_common_prefix(user_suffix, self.header, replacement))
        return Header(self.variables, self.header[start:], replacement[start:])


def _find_common_prefix(*texts: str) -> str:
    """The longest common prefix that does not end inside a tag."""
    columns = zip(*(re.findall(f"(?s){_TAG}|.", text) for text in texts), strict=False)
    return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _probe_switch(render: Renderer) -> tuple[_Probe, _Probe]:
    """Probes with thinking off and on. They are one object if no variable switches it."""
    default = _Probe(render, {})
    for name, *values in _SWITCHES:
        off, on = (_Probe(render, {name: value}) for value in values)
        # Most templates only print the effort, so it is a switch only where it changes the header.
        has_effect = off.header != on.header if name == "reasoning_effort" else off.prompt != on.prompt
        if off.prompt and on.prompt and has_effect:
            return off, on
    return default, default


def _find_reasoning_block(off: _Probe, on: _Probe, finished: str) -> tuple[str, str]:
    """The header after which the reasoning starts, and the separator, which is "" if nothing shows it.

    `finished` is the header of a finished turn that has no reasoning.
    """
    content_parts = [{"type": "thinking", "thinking": _REASONING}, {"type": "text", "text": _ANSWER}]
    for fields in (dict.fromkeys(REASONING_KEYS, _REASONING), {"content": content_parts}):
        # A template that expects text prints the list of parts, with its quotes.
        if match := re.match(f"(?s)(.*){_REASONING}([^'\"].*){_ANSWER}", on.render_answer(fields)):
            return match[1] if match[1].startswith(on.header) else on.header, match[2]
    if match := _OPEN_REASONING_TAG.search(on.header):
        return on.header, f"\n</{match[1]}>\n\n" if match[2] else f"</{match[1]}>"
    empty_block = re.compile(rf"(?s)({re.escape(on.header)}{_TAG}[^<\n]*\n?)(\s*{_TAG}.*)")
    if match := empty_block.fullmatch(off.header):
        return match[1], match[2]
    if (match := empty_block.fullmatch(finished)) and _OPEN_REASONING_TAG.search(match[1]):
        return match[1], match[2]
    return on.header, ""


def infer_turn_format(render: Renderer) -> TurnFormat:
    """`render(messages, variables)` runs the template."""
    off, on = _probe_switch(render)
    required_fields = {} if off.render_answer({}) else {"reasoning_content": ""}
    finished, has_answer, terminator = off.render_answer(required_fields).partition(_ANSWER)
    reasoning, separator = _find_reasoning_block(off, on, finished)

    if not has_answer:
        answer = off.header
    elif finished.startswith(off.header) and not _OPEN_REASONING_TAG.search(finished):
        answer = finished
    elif separator and off.header.rstrip() == reasoning.rstrip():
        answer = reasoning + separator  # with no empty block, the model would open one itself
    elif off.header != on.header or re.search(r"</[^<>]+>\s*\Z", off.header):
        # The header has an empty block that finished turns omit. Their answer may have a tag of its own.
        answer_tag = finished.removeprefix(_find_common_prefix(off.header, finished))
        answer = off.header.removesuffix(answer_tag) + answer_tag
        if off.header == reasoning + separator:
            separator += answer.removeprefix(off.header)
    else:
        answer = finished

    has_thinking_mode = off is not on or (bool(separator) and reasoning != answer)
    return TurnFormat(
        off.build_header(answer),
        on.build_header(reasoning) if has_thinking_mode else None,
        separator,
        terminator,
        required_fields,
    )
