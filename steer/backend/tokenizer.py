"""Text to tokens and back, with the checks that llama.cpp leaves to its caller."""

import ctypes
import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from steer import limits
from steer.backend.bindings import llama
from steer.backend.chat_template import ChatTemplate, TemplateSettings
from steer.backend.handle import ModelHandle
from steer.errors import InputError, ModelError

_CACHED_MESSAGES = 1024
_CHARACTER_RUNS = re.compile(r"\w+|\s+|[^\w\s]+")
_CONTROL_ATTRIBUTES = (
    llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
)  # parsed only on request


class Tokenizer:
    def __init__(self, handle: ModelHandle, metadata: Mapping[str, Any]) -> None:
        self._stored_template = str(metadata.get("tokenizer.chat_template") or "")
        self.template_settings = TemplateSettings()
        # Our converter records the original tokenizer's Unicode form. llama.cpp does not apply it.
        normalization = metadata.get("steer.tokenizer.normalization")
        if normalization not in (None, "NFC", "NFD", "NFKC", "NFKD"):
            raise ModelError(f"the model names an unknown Unicode normalization form, {normalization!r}")
        self._normalization: Any = normalization
        self._pointer = llama.llama_model_get_vocab(handle.pointer)
        self._acquire_lock = handle.acquire_lock
        self._type = llama.llama_vocab_type(self._pointer)
        if self._type == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError("the model holds no tokenizer")
        self._pieces: dict[int, bytes] = {}
        # Each turn of a chat asks again about every earlier message.
        self.find_template_tokens = functools.lru_cache(_CACHED_MESSAGES)(self._find_template_tokens)
        self._attributes: dict[int, int] = {}
        self.size: int = llama.llama_vocab_n_tokens(self._pointer)
        self.bos: int = llama.llama_vocab_bos(self._pointer)
        self.eos: int = llama.llama_vocab_eos(self._pointer)
        self.adds_bos = llama.llama_vocab_get_add_bos(self._pointer) and self.bos >= 0

    def encode(self, text: str) -> list[int]:
        """The tokens of a raw prompt, in which control tokens are parsed."""
        return self.add_bos(self.tokenize(text))

    def add_bos(self, tokens: list[int]) -> list[int]:
        """`tokens` with exactly one leading BOS if the model needs it, and otherwise with at most one."""
        while tokens[:2] == [self.bos] * 2:
            tokens = tokens[1:]
        return [self.bos, *tokens] if self.adds_bos and tokens[:1] != [self.bos] else tokens

    def normalize_text(self, text: str) -> str:
        return unicodedata.normalize(self._normalization, text) if self._normalization else text

    def tokenize(self, text: str, *, parse_control: bool = True) -> list[int]:
        limits.check_count(len(text), limits.MAX_PROMPT_CHARACTERS, "characters in a prompt")
        text = self.normalize_text(text)
        if len(text) > limits.MAX_WORD_CHARACTERS:
            longest = max(map(len, _CHARACTER_RUNS.findall(text)))
            limits.check_count(
                longest, limits.MAX_WORD_CHARACTERS, "characters in one unbroken word or space"
            )
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        buffer = (llama.llama_token * (3 * len(data) + 8))()  # a space may become the three bytes of "▁"
        with self._acquire_lock():
            self._check_alphabet(text)
            count = llama.llama_tokenize(
                self._pointer, data, len(data), buffer, len(buffer), False, parse_control
            )
        return buffer[:count]

    def _find_template_tokens(self, text: str) -> set[str]:
        """The labels of the control tokens, and of the chat template's tags, that `encode` parses in `text`.

        llama.cpp parses some tags, such as `<think>` and gpt-oss's `<|start|>`, even in plain text.
        """
        source = self.chat_template.source if self.chat_template else ""
        return {
            self.get_label(token)
            for token in set(self.tokenize(text))
            if self.is_control_token(token)
            or (self.is_markup_token(token) and self.get_label(token) in source)
        }

    @functools.cached_property
    def suppressed_tokens(self) -> list[int]:
        """The ids in `tokenizer.ggml.suppress_tokens`, which must never be generated."""
        count = ctypes.c_int32()
        with self._acquire_lock():
            tokens = llama.llama_vocab_get_suppress_tokens(self._pointer, ctypes.byref(count))
            return tokens[: count.value] if count.value else []

    @functools.cached_property
    def _alphabet(self) -> set[bytes] | None:
        """The pieces of a SentencePiece vocabulary that lacks some byte tokens, else None."""
        if self._type != llama.LLAMA_VOCAB_TYPE_SPM:
            return None
        missing, texts = {b"<0x%02X>" % byte for byte in range(256)}, set()
        for token in range(self.size):
            texts.add(text := llama.llama_vocab_get_text(self._pointer, token))
            missing.discard(text)
            if not missing:
                return None
        return texts

    def _check_alphabet(self, text: str) -> None:
        if (alphabet := self._alphabet) is not None:
            for character in set(f" {text}".replace(" ", "▁")):
                data = character.encode()
                if data not in alphabet and any(b"<0x%02X>" % byte not in alphabet for byte in data):
                    raise InputError(f"this model's vocabulary cannot spell {character!r}")

    def validate_token(self, token: int) -> int:
        if not 0 <= token < self.size:
            raise InputError(f"token id {token} is outside the vocabulary of {self.size:,}")
        return int(token)

    def get_piece(self, token: int) -> bytes:
        if token not in self._pieces:
            with self._acquire_lock():
                size = -llama.llama_token_to_piece(
                    self._pointer, self.validate_token(token), None, 0, 0, True
                )
                buffer = ctypes.create_string_buffer(size)
                llama.llama_token_to_piece(self._pointer, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        return [self.get_piece(token) for token in range(self.size)]

    @functools.cached_property
    def tokens_by_piece(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}

    def get_label(self, token: int) -> str:
        r"""One token as text. Bytes that are only part of a character read like `\xe2`."""
        return self.get_piece(token).decode(errors="backslashreplace")

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.get_piece, tokens)).decode(errors="replace")

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        """None if neither the model nor `template_settings` has one. The settings are read once."""
        if not (source := self.template_settings.source or self._stored_template):
            return None
        limits.check_count(len(source), limits.MAX_PROMPT_CHARACTERS, "characters in a chat template")
        bos, eos = (self.get_label(token) if token >= 0 else "" for token in (self.bos, self.eos))
        return ChatTemplate(source, bos, eos, self.template_settings)

    def require_chat_template(self) -> ChatTemplate:
        if not self.chat_template:
            raise ModelError(
                "this model has no chat template; give it raw text, or a template with --chat-template-file"
            )
        return self.chat_template

    def is_control_token(self, token: int) -> bool:
        return bool(self._get_attributes(token) & _CONTROL_ATTRIBUTES)

    def is_markup_token(self, token: int) -> bool:
        """Whether text follows `token` with no space: it is a control token, or a tag like `</think>`."""
        is_added = self._get_attributes(token) & llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        return self.is_control_token(token) or bool(
            is_added and self.get_piece(token).startswith((b"<", b"["))
        )

    def _get_attributes(self, token: int) -> int:
        if token not in self._attributes:
            with self._acquire_lock():
                self._attributes[token] = llama.llama_vocab_get_attr(
                    self._pointer, self.validate_token(token)
                )
        return self._attributes[token]

    def is_end_token(self, token: int) -> bool:
        with self._acquire_lock():
            return llama.llama_vocab_is_eog(self._pointer, self.validate_token(token))
