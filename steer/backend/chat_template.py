"""A chat template with its settings: messages in, and a prompt out that ends in the assistant's own turn."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steer import limits
from steer.backend.template_sandbox import call_worker
from steer.backend.turn_format import REASONING_KEYS, TurnFormat, Variables, infer_turn_format
from steer.errors import InputError

DEFAULT_DATE = "2024-07-26"  # what Llama 3's templates print when they are given no date
_DATE_VARIABLES = frozenset({"strftime_now", "date_string", "datetime"})
_RESERVED_VARIABLES = frozenset(
    {"messages", "add_generation_prompt", "bos_token", "eos_token", "strftime_now"}
)


@dataclass(frozen=True)
class TemplateSettings:
    """The chat arguments of `steer.load`. `source` is the content of the file named `filename`."""

    think: bool = False
    variables: Variables = frozendict()
    date: str = ""  # in ISO format
    filename: str = ""
    source: str = ""

    @property
    def provenance(self) -> dict[str, Any]:
        """The settings that differ from the default."""
        digest = hashlib.sha256(self.source.encode()).hexdigest()[:16]
        values = {
            "think": self.think,
            "chat_template_file": self.source and f"{self.filename} (SHA-256 {digest})",
            "chat_template_kwargs": self.variables and json.dumps(dict(self.variables), ensure_ascii=False),
            "chat_template_date": self.date,
        }
        return {key: value for key, value in values.items() if value}


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str, settings: TemplateSettings) -> None:
        self.source, self.settings = source, settings
        self._special_tokens = {"bos_token": bos, "eos_token": eos}

    def _run_template(self, messages: list[Variables], variables: Variables) -> str:
        return call_worker(
            "render_template",
            self.source,
            {**self.settings.variables, **variables, **self._special_tokens, "messages": messages},
            self.settings.date or DEFAULT_DATE,
            limits.MAX_PROMPT_CHARACTERS,
        )

    @functools.cached_property
    def turn_format(self) -> TurnFormat:
        return infer_turn_format(self._run_template)

    def validate_settings(self) -> None:
        """Raise `InputError` for a setting that would have no effect, or that contradicts `think`."""
        settings, names = self.settings, set(call_worker("list_variables", self.source))
        if "messages" not in names:
            raise InputError(
                "the chat template never reads the variable messages; it must be a Jinja template"
            )
        for name in settings.variables:
            if name in _RESERVED_VARIABLES:
                raise InputError(f"chat_template_kwargs cannot set {name!r}, which is set for each prompt")
            if name not in names:
                raise InputError(f"chat_template_kwargs has no effect: the template never reads {name!r}")
        if settings.date and not names & _DATE_VARIABLES:
            raise InputError("chat_template_date has no effect: the template prints no date")
        if settings.think and not self.turn_format.reasoning:
            raise InputError("think has no effect: the chat template has no thinking mode")
        for name, off_value in self.turn_format.answer.variables.items():
            if name in settings.variables and (settings.variables[name] == off_value) == settings.think:
                raise InputError(
                    f"chat_template_kwargs sets {name!r}, which switches thinking, against think="
                    f"{settings.think}; use think (--think) to switch it"
                )

    def render_prompt(
        self, messages: Sequence[Mapping[str, Any]], reply: str = "", escape: Callable[[str], str] = str
    ) -> str:
        """`messages`, then the assistant's turn up to the end of `reply`. `escape` maps each given text."""
        turn_format = self.turn_format
        header = (turn_format.reasoning if self.settings.think else None) or turn_format.answer
        turns: list[Variables] = [
            {key: escape(value) if isinstance(value, str) else value for key, value in turn.items()}
            for turn in map(self._separate_reasoning, messages)
        ]
        variables = {**header.variables, **self.settings.variables, "add_generation_prompt": True}
        prompt = header.complete_prompt(self._run_template(turns, variables))
        if not reply or reply.startswith(" "):
            prompt = prompt.removesuffix(" ")  # the space belongs to the next word's token
        if self.settings.think and reply:
            if not turn_format.separator:
                raise InputError(
                    "with think, a reply starts the reasoning, and this chat template does not show where "
                    "that starts; give no reply, or turn thinking off"
                )
            if parts := turn_format.split_reasoning(reply):
                return prompt + turn_format.separator.join(map(escape, parts))
        return prompt + escape(reply)

    def _separate_reasoning(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Move an earlier turn's reasoning to its own fields, so that the template keeps or drops it."""
        if message["role"] != "assistant":
            return message
        turn_format = self.turn_format
        reasoning, answer = turn_format.split_reasoning(message["content"]) or ("", message["content"])
        reasoning = re.sub(r"\A\s*<[^<>]+>\n?", "", reasoning)  # the opening tag, if the text has it
        fields = dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else turn_format.required_fields
        return {**fields, **message, "content": turn_format.strip_terminator(answer)}

    def get_missing_separator(self, generated_text: str) -> str:
        """The text that would close the reasoning if `generated_text` stops inside it, and otherwise ""."""
        if not self.settings.think or self.turn_format.split_reasoning(generated_text):
            return ""
        return self.turn_format.separator
