"""Names as sequences of words, compared without letter case, accents or punctuation.

The store indexes `normalize_name`, so a change to it needs a new version of the store's format.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_NAME_WORDS = 32

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and CJK: a word for each character
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents and Indic vowel signs, which `\w` excludes
_SYMBOLS = "+#*/=^%<>×÷"  # they distinguish C from C++, and 2+2 from 2*2
_WORD = re.compile(rf"[{_UNSPACED}{_SYMBOLS}]|(?:(?![{_UNSPACED}])[^\W_]|[{_MARKS}])+")
_ACCENTS = re.compile("[\u0300-\u036f]")


class Word(NamedTuple):
    key: str  # in lower case, and without accents
    start: int
    end: int


class Mention(NamedTuple):
    """The words from index `first` to `last` of a text, inclusive, are the normalised `name`."""

    name: str
    first: int
    last: int


def split_words(text: str) -> list[Word]:
    return [
        Word(_ACCENTS.sub("", unicodedata.normalize("NFKD", match[0])).casefold(), *match.span())
        for match in _WORD.finditer(text)
    ]


def normalize_name(name: str) -> str:
    return " ".join(word.key for word in split_words(name))


def create_word_set(text: str) -> frozenset[str]:
    """The normalised words of `text`."""
    return frozenset(word.key for word in split_words(text))


def normalize_sentence(text: str) -> str:
    """`text` without letter case, extra whitespace or final punctuation."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(" .?!:")


def list_short_forms(names: Iterable[str]) -> set[str]:
    """The names normalised without a final "(...)", and without "The" if several words follow."""
    forms = {normalize_name(form) for name in names for form in (name, re.sub(r" \([^()]*\)$", "", name))}
    return forms | {form.removeprefix("the ") for form in forms if form.count(" ") > 1}


def list_spans(words: Sequence[Word]) -> Iterator[Mention]:
    """Every run of consecutive words that is short enough to be a name."""
    for first in range(len(words)):
        name = ""
        for last, word in enumerate(words[first : first + MAX_NAME_WORDS], first):
            name = f"{name} {word.key}" if name else word.key
            yield Mention(name, first, last)


def remove_nested_mentions(mentions: Iterable[Mention]) -> list[Mention]:
    """The mentions that are not inside a longer one, in the text's order."""
    outermost: list[Mention] = []
    for mention in sorted(mentions, key=lambda each: (each.first, -each.last)):
        if not outermost or mention.last > outermost[-1].last:
            outermost.append(mention)
    return outermost
