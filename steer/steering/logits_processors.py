"""Changes to the logits after the forward pass. None of them affects the KV cache."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from steer.arrays import Array
from steer.backend.tokenizer import Tokenizer
from steer.steering.bans import GreedyBans, TextBan, WordBan
from steer.steering.steering import Steering
from steer.words import CONTEXT_TOKENS, format_continuation, strip_word, tokenize_continuation, tokenize_word


class LogitsProcessor(Protocol):
    def process_logits(self, logits: Array) -> None:
        """Change the next token's (vocabulary) logits in place."""

    def accept_token(self, token: int) -> None:
        """Advance past the token that was chosen."""


class TextBias:
    """Adds `amount` to the next token of `text`, spelled as it would follow the tokens so far.

    A positive bias ends once the whole text has been generated. A negative one never ends, and also covers
    each token that would complete the text in another tokenisation.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_tokens: Sequence[int], text: str, amount: float) -> None:
        self._tokenizer, self._text, self._amount = tokenizer, text, amount
        self._context = list(prompt_tokens[-CONTEXT_TOKENS:])
        self._tokens = tokenize_continuation(tokenizer, self._context, text)
        self._tokens_by_spelling = {format_continuation(tokenizer, self._context, text): self._tokens}
        self._matched_count = 0

    def process_logits(self, logits: Array) -> None:
        tokens = set(self._tokens[self._matched_count :][:1])
        if self._amount < 0:
            tokens.update(self._find_completing_tokens())
        logits[list(tokens)] += self._amount

    def accept_token(self, token: int) -> None:
        if self._matched_count == len(self._tokens):
            return
        self._context.append(token)
        is_next = token == self._tokens[self._matched_count]
        self._matched_count = self._matched_count + 1 if is_next else int(token == self._tokens[0])
        if self._amount < 0:
            self._matched_count %= len(self._tokens)
        if not self._matched_count:
            spelling = format_continuation(self._tokenizer, self._context, self._text)
            if spelling not in self._tokens_by_spelling:
                self._tokens_by_spelling[spelling] = tokenize_word(self._tokenizer, self._text, self._context)
            self._tokens = self._tokens_by_spelling[spelling]

    def _find_completing_tokens(self) -> list[int]:
        word = (strip_word(self._text) or self._text).encode()
        recent_bytes = b"".join(map(self._tokenizer.get_piece, self._context[-len(word) - 1 :]))
        suffixes = [word, b" " + word]
        for length in range(1, len(word)):
            if recent_bytes.endswith(word[:length]) and not recent_bytes[:-length][-1:].isalnum():
                suffixes.append(word[length:])
        return [
            self._tokenizer.tokens_by_piece[suffix]
            for suffix in suffixes
            if suffix in self._tokenizer.tokens_by_piece
        ]


class TokenSuppression:
    """Blocks the tokens that the model's file lists as never to be generated, as llama.cpp's sampler does."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.array(tokens)

    def process_logits(self, logits: Array) -> None:
        logits[self._tokens] = -np.inf

    def accept_token(self, token: int) -> None:
        pass


def build_logits_processors(
    tokenizer: Tokenizer,
    prompt_tokens: Sequence[int],
    steering: Steering,
    *,
    max_tokens: int = 1,
    is_argmax: bool = False,
) -> list[LogitsProcessor]:
    """The text may end after `max_tokens` tokens or at any later one, so no banned word may end there.

    With `is_argmax`, the top token is always chosen, so the other logits need not be banned.
    """
    processors: list[LogitsProcessor] = [
        TextBias(tokenizer, prompt_tokens, text, amount) for text, amount in steering.bias.items()
    ]
    if tokenizer.suppressed_tokens:
        processors.append(TokenSuppression(tokenizer.suppressed_tokens))
    bans: list[TextBan | WordBan] = []
    if steering.ban:
        bans.append(TextBan(tokenizer, steering.ban))
    if steering.ban_words:
        bans.append(WordBan(tokenizer, steering.ban_words, prompt_tokens, max_tokens))
    return [*processors, *([GreedyBans(bans)] if bans and is_argmax else bans)]
