"""Logits processors that keep texts, or whole words, out of the generated text in every tokenisation."""

import itertools
from collections.abc import Sequence

import numpy as np

from steer.arrays import Array
from steer.backend.tokenizer import Tokenizer
from steer.steering.ban_index import get_ban_index

# A token that spells a banned word nearly always ends the word. Without a penalty, the model would choose it
# as often as before, and then be forced to extend it: `the` would become `them` or `theft`.
_WORD_PREFIX_PENALTY = 10.0
_MAX_CHECKED_TOKENS = 200  # in one step, before the whole vocabulary is searched instead


class TextBan:
    """Blocks every token that would complete one of `texts`.

    A control token is not text: it is blocked only if a banned text names it in full.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
        self._index = get_ban_index(tokenizer, texts, whole_words=False)
        self._state = self._index.initial_state

    def process_logits(self, logits: Array) -> None:
        logits[self._index.find_tokens(self._state)] = -np.inf

    def compute_penalty(self, token: int) -> float:
        return np.inf if self._index.completes_ban(self._state, token) else 0.0

    def accept_token(self, token: int) -> None:
        self._state = self._index.advance_state(self._state, token)


class WordBan:
    """Blocks every token that would put a word boundary after one of `words`, as the end of the text does.

    A token that stops at a banned word's last letter can still start a longer word, as `oh` starts `ohm`. It
    is penalised, unless it starts a longer word in the prompt too, and the next token must extend it.
    """

    def __init__(
        self, tokenizer: Tokenizer, words: Sequence[str], prompt_tokens: Sequence[int], max_tokens: int
    ) -> None:
        self._index = get_ban_index(tokenizer, words, whole_words=True)
        self._state, self._remaining_count = self._index.initial_state, max_tokens
        self._extended_tokens = np.array(
            list({
                token
                for token, next_token in itertools.pairwise(prompt_tokens)
                if tokenizer.decode([next_token])[:1].isalpha()
            }),
            np.intp,
        )  # fmt: skip

    def process_logits(self, logits: Array) -> None:
        final_tokens = self._index.find_tokens(self._state, is_final=True)
        if self._remaining_count <= 1:
            logits[final_tokens] = -np.inf
            return
        exempt_logits = logits[self._extended_tokens]
        logits[final_tokens] -= _WORD_PREFIX_PENALTY  # numpy applies it once to a repeated index
        logits[self._extended_tokens] = exempt_logits
        logits[self._index.find_tokens(self._state)] = -np.inf

    def compute_penalty(self, token: int) -> float:
        if not self._index.completes_ban(self._state, token, is_final=True):
            return 0.0
        if self._remaining_count <= 1 or self._index.completes_ban(self._state, token):
            return np.inf
        return 0.0 if token in self._extended_tokens else _WORD_PREFIX_PENALTY

    def accept_token(self, token: int) -> None:
        self._state = self._index.advance_state(self._state, token)
        self._remaining_count -= 1


class GreedyBans:
    """Applies `bans` to the top tokens only, until the argmax is settled. No vocabulary index is built."""

    def __init__(self, bans: Sequence[TextBan | WordBan]) -> None:
        self._bans = bans

    def process_logits(self, logits: Array) -> None:
        original_logits: dict[int, float] = {}
        while (token := int(logits.argmax())) not in original_logits:
            if len(original_logits) == _MAX_CHECKED_TOKENS:
                logits[list(original_logits)] = list(original_logits.values())
                for ban in self._bans:
                    ban.process_logits(logits)
                return
            original_logits[token] = logits[token]
            logits[token] -= sum(ban.compute_penalty(token) for ban in self._bans)

    def accept_token(self, token: int) -> None:
        for ban in self._bans:
            ban.accept_token(token)
