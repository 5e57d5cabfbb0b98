"""Prompts and positions: how raw text, chats and token ids become a token sequence."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from steer.backend.tokenizer import Tokenizer
from steer.errors import InputError
from steer.validation import ArgumentError, parse_as, parse_items, validate_fields
from steer.words import add_leading_space

_MAX_TITLE_CHARACTERS, _MAX_SHOWN_TOKENS = 70, 64
_ESCAPE = "\ufdd0"  # a Unicode noncharacter, inserted into a message's control tokens to keep them text


def _parse_message(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not {"role", "content"} <= value.keys():
        raise ArgumentError(name, "a mapping with the keys role and content", value)
    return frozendict(value) | {
        key: parse_as(str, value[key], f"{name}[{key!r}]") for key in ("role", "content")
    }


type Message = Annotated[Mapping[str, str], _parse_message]


@dataclass(frozen=True)
class Chat:
    """A prompt in the model's chat template: one user message, or `{"role", "content"}` messages.

    Args:
        messages: The text or the messages. A control token inside them, or inside `reply`, is plain text.
        reply: The start of the assistant's answer, or of its reasoning if the model was loaded with `think`.
        system: A system message to put first. Default: none, which leaves the template's own.

    Raises:
        InputError: A message lacks its role or content, the last one is empty, or both `system` and
            `messages` give a system message.
    """

    messages: str | Sequence[Message]
    reply: str = ""
    system: str = ""

    def __post_init__(self) -> None:
        validate_fields(self)
        messages = self._list_messages()
        if not messages or not messages[-1]["content"]:
            raise InputError("the prompt is empty: the last of messages has no content")
        if self.system and messages[0]["role"] == "system":
            raise InputError("system is given, and messages already starts with a system message")

    @property
    def turns(self) -> list[dict[str, str]]:
        system_messages = [{"role": "system", "content": self.system}] if self.system else []
        return system_messages + self._list_messages()

    def _list_messages(self) -> list[dict[str, str]]:
        if isinstance(self.messages, str):
            return [{"role": "user", "content": self.messages}]
        return [dict(message) for message in self.messages]

    def replace_last_message(self, content: str) -> Chat:
        *earlier, last = self._list_messages()
        return replace(self, messages=[*earlier, last | {"content": content}])


def _parse_prompt(value: Any, name: str) -> str | Chat | Sequence[int]:
    if isinstance(value, str | Chat):
        return value
    expected = "text, a Chat, a list of messages or a list of token ids"
    items = parse_items(value, name, expected)
    if items and isinstance(items[0], Mapping):
        return Chat(parse_as(Sequence[Message], items, name))
    if isinstance(value, set | frozenset) or not all(_is_token_id(item) for item in items):
        raise ArgumentError(name, expected, value)
    return tuple(map(int, items))


def _is_token_id(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


type Prompt = Annotated[str | Chat | Sequence[int], _parse_prompt]


def _parse_prompts(value: Any, name: str) -> Sequence[Prompt]:
    if isinstance(value, str | Chat):
        return (value,)
    items = parse_items(value, name, "a prompt or a list of prompts")
    if items and (isinstance(items[0], Mapping) or _is_token_id(items[0])):
        return (_parse_prompt(items, name),)
    return parse_as(Sequence[Prompt], items, name)


def _parse_slice(value: Any, name: str) -> slice:
    if not isinstance(value, slice):
        raise ArgumentError(name, "a slice", value)
    if value.step == 0 or not all(
        part is None or _is_token_id(part) for part in (value.start, value.stop, value.step)
    ):
        raise InputError(f"{name} must be a slice of integers with a step other than 0, not {value}")
    return value


type OneOrMorePrompts = Annotated[Sequence[Prompt], _parse_prompts]
type At = int | str | Annotated[slice, _parse_slice] | Sequence[int]
ALL = slice(None)


def _escape_template_tokens(tokenizer: Tokenizer, text: str) -> str:
    """`text` with `_ESCAPE` inside each control token and template tag, before its first letter or digit."""
    text = tokenizer.normalize_text(text.replace(_ESCAPE, ""))
    while labels := [each for each in tokenizer.find_template_tokens(text) if each[1:] and each in text]:
        for label in sorted(labels):
            index = next((index for index in range(1, len(label)) if label[index].isalnum()), 1)
            text = text.replace(label, label[:index] + _ESCAPE + label[index:])
    return text


def _render_chat(tokenizer: Tokenizer, chat: Chat) -> str:
    escape = functools.partial(_escape_template_tokens, tokenizer)
    template = tokenizer.require_chat_template()
    text = template.render_prompt(chat.turns, chat.reply, escape)
    if chat.system not in text:
        # The template may have rewritten the message, so its absence is not proof.
        other_turns = replace(chat, system=f"other {chat.system}").turns
        if text == template.render_prompt(other_turns, chat.reply, escape):
            raise InputError("system has no effect: the chat template drops system messages")
    return text


def _encode_chat(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    """No token spans an `_ESCAPE`, so the labels that hold one are spelled as text."""
    first, *others = _render_chat(tokenizer, chat).split(_ESCAPE)
    tokens = tokenizer.encode(first)
    for segment in others:
        # SentencePiece puts a space before a text, so a newline takes that space and is dropped with it.
        tokens += tokenizer.tokenize(f"\n{segment}")[len(tokenizer.tokenize("\n")) :]
    return tokens


def render_prompt(tokenizer: Tokenizer, prompt: Prompt) -> str:
    if isinstance(prompt, Chat):
        return _render_chat(tokenizer, prompt).replace(_ESCAPE, "")
    return prompt if isinstance(prompt, str) else tokenizer.decode(prompt)


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, Chat):
        tokens = _encode_chat(tokenizer, prompt)
    elif isinstance(prompt, str):
        tokens = tokenizer.encode(prompt) if prompt else []
    else:
        tokens = [tokenizer.validate_token(token) for token in prompt]
    if not tokens:
        raise InputError("the prompt is empty")
    return tokens


def add_prefix(prefix: str, prompt: Prompt) -> Prompt:
    """Put `prefix` before a raw prompt, or before the last message of a chat."""
    if not prefix:
        return prompt
    if isinstance(prompt, str):
        return prefix + add_leading_space(prefix, prompt) if prompt else prompt
    if not isinstance(prompt, Chat):
        raise InputError("a prefix needs a prompt that is text, not token ids")
    return prompt.replace_last_message(prefix + add_leading_space(prefix, prompt.turns[-1]["content"]))


def quote_suffix(text: str) -> str:
    """The end of a text, quoted, for a title."""
    return repr(f"…{text[-_MAX_TITLE_CHARACTERS:]}" if len(text) > _MAX_TITLE_CHARACTERS else text)


def format_excerpt(tokenizer: Tokenizer, prompt: Prompt) -> str:
    return quote_suffix(
        prompt.turns[-1]["content"] if isinstance(prompt, Chat) else render_prompt(tokenizer, prompt)
    )


def format_tokens(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    return "|".join(map(tokenizer.get_label, tokens))


def resolve_positions(tokenizer: Tokenizer, tokens: Sequence[int], at: At) -> list[int]:
    """Zero-based positions from an index, indices, a slice or a word. Negative ones count from the end."""
    if isinstance(at, str):
        return [_find_word(tokenizer, tokens, at)]
    if isinstance(at, slice):
        positions = list(range(len(tokens))[at])
    else:
        positions = [at] if isinstance(at, int) else list(at)
    if not positions or not all(-len(tokens) <= index < len(tokens) for index in positions):
        raise InputError(
            f"there is no position {at} in the {len(tokens)} tokens "
            f"{format_tokens(tokenizer, tokens[:_MAX_SHOWN_TOKENS])!r}"
        )
    return [index % len(tokens) for index in positions]


def _find_word(tokenizer: Tokenizer, tokens: Sequence[int], word: str) -> int:
    """The position of the word's last token."""
    pieces = [tokenizer.get_piece(token) for token in tokens]
    ends = {end: position for position, end in enumerate(itertools.accumulate(map(len, pieces)))}
    escaped_word = re.escape((word.strip() or word).encode(errors="replace"))
    for pattern in (
        rb"(?<!\w)" + escaped_word + rb"(?!\w)",
        escaped_word,
    ):  # a whole word, else a piece of one
        positions = [
            ends[match.end()]
            for match in re.finditer(pattern, b"".join(pieces))
            if match.end() in ends and word
        ]
        if len(positions) == 1:
            return positions[0]
        if positions:
            raise InputError(
                f"{word!r} is ambiguous: it ends at positions {positions}; give one of those instead"
            )
    raise InputError(
        f"{word!r} does not end at a token of {format_tokens(tokenizer, tokens[:_MAX_SHOWN_TOKENS])!r}"
    )
