"""What a text asks about a subject: the sentence around the mention, with X for the subject."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from steer.corrections.names import Mention, Word, create_word_set, split_words
from steer.corrections.subjects import FUNCTION_WORDS, is_name_word, load_common_words, starts_sentence

_MAX_CONTEXT_WORDS = 32  # on each side of the mention
_MAX_ANSWER_LEAD_WORDS = 8  # after a question in running text, such as "A:" or "The answer is"
# They make another name in any letter case.
_NAME_PREFIXES = create_word_set(
    "new north south east west northern southern eastern western central upper lower"
)
_UNMARKED_QUESTION = re.compile(r"(Who|Whose|What|Whats|Which|Where|When|Why|How)\b[^?.!,]*")
_NUMBER_QUESTION = re.compile(r"^When\b|\b(what|which) (year|date)\b|\bhow (many|old)\b", re.IGNORECASE)
_NAME_QUESTION = re.compile(r"^(Who|Where)\b|\b(what|which) (city|town|country|place)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Query:
    """One mention of a subject, with its context.

    Attributes:
        phrasings: The subject's sentence, and then that sentence with the next, if there is one.
        keys: The normalised words of the last of `phrasings`, without the subject.
        qualifiers: Those of `keys` that are names or numbers, which narrow the question.
        is_open: Whether the text ends where the answer belongs, so that running text would continue with it.
        asks_number: True if it asks when or how many, False if it asks who or where, and otherwise None.
        is_partial: Whether the mention is only a part of a longer name, as Virginia is of West Virginia.
        is_common: Whether the mention has only everyday words, as "The City" has.
    """

    phrasings: tuple[str, ...]
    keys: tuple[str, ...]
    qualifiers: frozenset[str]
    is_open: bool
    asks_number: bool | None
    is_partial: bool
    is_common: bool


def extract_query(text: str, words: Sequence[Word], mention: Mention, subject: str) -> Query:
    """`subject` is the name as it is stored. Punctuation at its ends is masked with the mention."""
    first, last = mention.first, mention.last
    earlier = range(first, max(-1, first - _MAX_CONTEXT_WORDS), -1)
    start = next((index for index in earlier if starts_sentence(text, words, index)), earlier[-1])
    subject_words = split_words(subject)
    leading, trailing = subject[: subject_words[0].start], subject[subject_words[-1].end :]
    head = text[words[start].start : words[first].start].removesuffix(leading)
    tail_start = words[last].end
    tail_start += len(trailing) if text.startswith(trailing, tail_start) else 0

    limit = min(len(words), last + 1 + _MAX_CONTEXT_WORDS)
    stops = [
        index
        for index in range(last + 1, limit)
        if starts_sentence(text, words, index) and text[tail_start : words[index].start].strip(" ")
    ]
    stops = [*stops, limit][:2]
    tails = [text[tail_start : words[stop].start if stop < len(words) else None].rstrip() for stop in stops]
    others = [*range(start, first), *range(last + 1, stops[-1])]
    is_question = "?" in tails[0][-3:]
    return Query(
        phrasings=tuple(_format_phrasing(head, tail) for tail in tails),
        keys=tuple(words[index].key for index in others),
        qualifiers=frozenset(
            words[index].key
            for index in others
            if index < stops[0] and index != start and is_name_word(text, words, index)
        ),
        is_open=len(words) - stops[0] <= _MAX_ANSWER_LEAD_WORDS * is_question
        and not text.rstrip().endswith((".", "!"), tail_start),
        asks_number=_asks_number(_format_phrasing(head, tails[0])),
        is_partial=_is_partial_name(text, words, mention),
        is_common=load_common_words().issuperset(mention.name.split()),
    )


def _format_phrasing(head: str, tail: str) -> str:
    """In sentence case, on one line and with its question mark, so that a key depends on none of those."""
    phrasing = " ".join(f"{head.capitalize()}X{tail.lower()}".split())
    return f"{phrasing}?" if _UNMARKED_QUESTION.fullmatch(phrasing) else phrasing


def is_complete_sentence(phrasing: str) -> bool:
    """Whether it is a whole sentence, and not a stem that the answer continues."""
    return phrasing.endswith(("?", ".", "!"))


def _asks_number(phrasing: str) -> bool | None:
    if _NUMBER_QUESTION.search(phrasing):
        return True
    return False if _NAME_QUESTION.search(phrasing) else None


def _is_partial_name(text: str, words: Sequence[Word], mention: Mention) -> bool:
    def is_joined(index: int, left_index: int) -> bool:
        return (
            0 <= index < len(words)
            and text[words[left_index].end : words[left_index + 1].start] in (" ", "-")
            and words[index].key not in FUNCTION_WORDS - {"i"}
            and is_name_word(text, words, index)
        )

    if (
        mention.first
        and words[mention.first - 1].key in _NAME_PREFIXES
        and not starts_sentence(text, words, mention.first)
    ):
        return True
    if text.istitle():  # every word has a capital
        return False
    # Before a name of several words, a capital is usually a title: President Barack Obama.
    has_prefix = mention.first == mention.last and is_joined(mention.first - 1, mention.first - 1)
    return has_prefix or is_joined(mention.last + 1, mention.last)
