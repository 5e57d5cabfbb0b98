"""An index from the end of the text so far to the tokens that would complete a banned text.

Texts and tokens are compared in a folded form. For whole words, folding also marks each word boundary, which
makes a whole-word match a substring match: `oh` becomes `|oh|`, and `John, oh` becomes `john|,|oh`.
"""

import bisect
import codecs
import functools
import itertools
import re
import unicodedata
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from steer.arrays import Array
from steer.backend.tokenizer import Tokenizer
from steer.words import UNSPACED_SCRIPTS, WHITESPACE

# Unicode noncharacters, which text does not contain.
BOUNDARY, _SEPARATOR, _MAX_CHARACTER = "\ufdd0", "\ufdd1", "\U0010ffff"
_BOUNDARY_RUNS = re.compile(f"{BOUNDARY}{{2,}}")
_CACHED_INDEXES, _CACHED_TABLES = 16, 1024


def _is_word_character(character: str) -> bool:
    """A letter, mark or digit. In a script without spaces, each character counts as a word of its own."""
    is_unspaced = unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced


@functools.cache
def _fold_word_character(character: str) -> str:
    if character in WHITESPACE or character.isspace():
        return BOUNDARY
    if _is_word_character(character):
        return unicodedata.normalize("NFD", character.casefold())
    return BOUNDARY + character.casefold().replace("’", "'") + BOUNDARY


def _mark_boundaries(text: str) -> str:
    return _BOUNDARY_RUNS.sub(BOUNDARY, "".join(map(_fold_word_character, text)))


def _join_folded(before: str, after: str) -> str:
    return before + (after.removeprefix(BOUNDARY) if before.endswith(BOUNDARY) else after)


def _decode_complete(data: bytes) -> tuple[str, bytes]:
    """The text of `data`, and the bytes of an incomplete last character."""
    text, length = codecs.utf_8_decode(data, "replace", False)
    return text, data[length:]


def _find_prefix_range(sorted_texts: Sequence[str], prefix: str) -> slice:
    return slice(*(bisect.bisect_left(sorted_texts, each) for each in (prefix, prefix + _MAX_CHARACTER)))


class _TokenTable:
    """Folded token texts, searchable by prefix and by substring."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        order = sorted(texts, key=texts.__getitem__)
        self._tokens, self._texts = np.array(order, np.intp), [texts[token] for token in order]
        self._joined = _SEPARATOR.join(self._texts)
        self._ends = np.cumsum([len(text) + 1 for text in self._texts])

    def find_starting_with(self, prefix: str) -> Array:
        return self._tokens[_find_prefix_range(self._texts, prefix)]

    def find_containing(self, patterns: Sequence[str]) -> Array:
        offsets = []
        for pattern in patterns:
            offset = -1
            while (offset := self._joined.find(pattern, offset + 1)) >= 0:
                offsets.append(offset)
        return np.unique(self._tokens[np.searchsorted(self._ends, offsets, "right")])


class _FoldedVocabulary:
    """A tokenizer's pieces, for substring or whole-word matching. They are read only as they are needed."""

    def __init__(self, tokenizer: Tokenizer, whole_words: bool) -> None:
        self._tokenizer, self.whole_words = weakref.proxy(tokenizer), whole_words  # it is our cache key
        self.get_ordinary_table = functools.cache(self._build_ordinary_table)
        self.get_index = functools.lru_cache(_CACHED_INDEXES)(functools.partial(BanIndex, self))
        self.is_control_token = functools.cache(
            lambda token: self._tokenizer.is_control_token(token) or self._tokenizer.is_end_token(token)
        )

    def get_piece(self, token: int) -> bytes:
        # A control token ends a word, and its name is not text.
        return b" " if self.whole_words and self.is_control_token(token) else self._tokenizer.get_piece(token)

    def needs_full_name(self, token: int) -> bool:
        """For substrings, a control token is matched only by a banned text that names it in full."""
        return not self.whole_words and self.is_control_token(token)

    @functools.cached_property
    def special_tokens(self) -> list[int]:
        """Control tokens, and those whose text depends on the bytes before them: a UTF-8 continuation."""
        return [
            token
            for token in range(self._tokenizer.size)
            if b"\x80" <= self.get_piece(token)[:1] < b"\xc0" or self.needs_full_name(token)
        ]

    def _build_ordinary_table(self, is_final: bool) -> _TokenTable:
        return self.build_table(
            sorted({*range(self._tokenizer.size)} - {*self.special_tokens}), b"", is_final
        )

    def fold_text(self, text: str) -> str:
        return _mark_boundaries(text) if self.whole_words else text.casefold()

    def fold_token(self, token: int, pending: bytes, is_final: bool) -> str:
        """The text of `token` after the bytes `pending`. With `is_final`, the text ends after it."""
        text, incomplete = _decode_complete(pending + self.get_piece(token))
        # An incomplete character ends a word unless one more byte can make it a letter. Otherwise a
        # banned word could be followed by bytes of which every completion is blocked.
        ends_word = is_final or (
            incomplete and not _is_word_character((incomplete + b"\x80").decode(errors="replace")[0])
        )
        return self.fold_text(f"{text} " if self.whole_words and ends_word else text)

    def build_table(self, tokens: Sequence[int], pending: bytes, is_final: bool) -> _TokenTable:
        return _TokenTable({token: self.fold_token(token, pending, is_final) for token in tokens})


class _TableMatcher:
    """The tokens of one table that complete one of the sorted `patterns`. Each search is made once."""

    def __init__(self, table: _TokenTable, patterns: Sequence[str]) -> None:
        self._table, self._patterns = table, patterns
        self._containing_tokens = table.find_containing(patterns)
        self._tokens_by_prefix: dict[str, Array] = {}

    def find_tokens(self, prefixes: Sequence[str]) -> Iterator[Array]:
        yield self._containing_tokens
        for prefix in prefixes:
            if prefix not in self._tokens_by_prefix:
                self._tokens_by_prefix[prefix] = self._find_completions(prefix)
            yield self._tokens_by_prefix[prefix]

    def _find_completions(self, prefix: str) -> Array:
        patterns = self._patterns[_find_prefix_range(self._patterns, prefix)]
        remainders = [pattern[len(prefix) :] for pattern in patterns]
        if prefix.endswith(BOUNDARY):  # adjacent boundaries count as one
            remainders += [BOUNDARY + remainder for remainder in remainders]
        return np.concatenate([self._table.find_starting_with(remainder) for remainder in remainders])


class BanState(NamedTuple):
    prefixes: Sequence[str]  # the suffixes of the folded text that start a pattern, longest first
    pending: bytes = b""  # an incomplete last character


class BanIndex:
    """A set of bans on one vocabulary. A step's cost does not depend on the number of bans."""

    def __init__(self, vocabulary: _FoldedVocabulary, texts: tuple[str, ...]) -> None:
        self._vocabulary = vocabulary
        if vocabulary.whole_words:
            texts = tuple(f" {unicodedata.normalize('NFC', text)} " for text in texts)
        self._patterns = sorted(set(map(vocabulary.fold_text, texts)))
        self._pattern_set = frozenset(self._patterns)
        self._get_ordinary_matcher = functools.cache(
            lambda is_final: _TableMatcher(vocabulary.get_ordinary_table(is_final), self._patterns)
        )
        self._get_special_matcher = functools.lru_cache(_CACHED_TABLES)(
            lambda *key: _TableMatcher(vocabulary.build_table(self._special_tokens, *key), self._patterns)
        )
        self.initial_state = BanState([BOUNDARY] if vocabulary.whole_words else [])

    @functools.cached_property
    def _special_tokens(self) -> list[int]:
        return list(filter(self._can_match, self._vocabulary.special_tokens))

    def _can_match(self, token: int) -> bool:
        if not self._vocabulary.needs_full_name(token):
            return True
        name = self._vocabulary.get_piece(token).decode(errors="replace").casefold()
        return any(name in pattern for pattern in self._patterns)

    def _extend_prefixes(self, prefixes: Sequence[str], text: str) -> list[str]:
        folded = _join_folded(prefixes[0] if prefixes else "", self._vocabulary.fold_text(text))
        suffixes = (folded[start:] for start in range(len(folded)))
        return [
            each
            for each in suffixes
            if (found := _find_prefix_range(self._patterns, each)).start < found.stop
        ]

    def advance_state(self, state: BanState, token: int) -> BanState:
        text, pending = _decode_complete(state.pending + self._vocabulary.get_piece(token))
        prefixes = self._extend_prefixes(state.prefixes, text)
        # Scoring can force a banned text. The tokens after it are not blocked for that.
        return BanState([prefix for prefix in prefixes if prefix not in self._pattern_set], pending)

    def completes_ban(self, state: BanState, token: int, *, is_final: bool = False) -> bool:
        """Whether `find_tokens` has `token`, after a text with no ban. It builds no table."""
        folded = self._vocabulary.fold_token(token, state.pending, is_final)
        text = _join_folded(state.prefixes[0] if state.prefixes else "", folded)
        substrings = (text[start:end] for start, end in itertools.combinations(range(len(text) + 1), 2))
        return not self._pattern_set.isdisjoint(substrings) and self._can_match(token)

    def find_tokens(self, state: BanState, *, is_final: bool = False) -> Array:
        """The tokens that complete a ban, with repeats. With `is_final`, if the text ends after them."""
        # Before an ordinary token, an incomplete character decodes as U+FFFD.
        prefixes = self._extend_prefixes(state.prefixes, "\ufffd") if state.pending else state.prefixes
        return np.concatenate([
            *self._get_ordinary_matcher(is_final).find_tokens(prefixes),
            *self._get_special_matcher(state.pending, is_final).find_tokens(state.prefixes),
        ])  # fmt: skip


_vocabularies: weakref.WeakKeyDictionary[Tokenizer, dict[bool, _FoldedVocabulary]] = (
    weakref.WeakKeyDictionary()
)


def get_ban_index(tokenizer: Tokenizer, texts: Sequence[str], *, whole_words: bool) -> BanIndex:
    """The index of `texts`, which requests with the same bans share."""
    vocabularies = _vocabularies.setdefault(tokenizer, {})
    if whole_words not in vocabularies:
        vocabularies[whole_words] = _FoldedVocabulary(tokenizer, whole_words)
    return vocabularies[whole_words].get_index(tuple(texts))
