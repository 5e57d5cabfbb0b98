"""Which words of a text are proper names, and which of them is a prompt's subject. No model is involved."""

import functools
import itertools
import re
from collections.abc import Container, Sequence

from steer.corrections.names import MAX_NAME_WORDS, Word, create_word_set, split_words
from steer.corrections.relations import load_relations

FUNCTION_WORDS = create_word_set(
    "a an the this that these those i me my you your we our he him his she her it its they them their s "
    "what which who whom whose when where why how is are was were be been am do does did has have had "
    "can could will would should may of in on at to for from by with about as into and or but not if so "
    "please tell give say know many much"
)
_PARTICLES = create_word_set(
    "s a an the of and for in on to at with from by de del della da das do dos di du des d el l la le "
    "les y e van von der den zu af av al bin ibn mac"
)
_PREPOSITIONS = frozenset({"in", "on", "to", "at", "for", "with", "from", "by", "a", "an", "do"})
_MAX_PARTICLES = 2


@functools.cache
def load_common_words() -> frozenset[str]:
    """The words in which relations are asked for."""
    phrasings = " ".join(phrasing for relation in load_relations() for phrasing in relation.phrasings)
    return FUNCTION_WORDS | create_word_set(phrasings) - {"x"}


def starts_sentence(text: str, words: Sequence[Word], index: int) -> bool:
    if not index:
        return True
    previous = words[index - 1]
    gap = text[previous.end : words[index].start]
    is_abbreviation = previous.end - previous.start <= 2 and text[previous.start].isupper()
    return bool(re.search(r"\n|[?!:]\S*\s", gap) or (re.search(r"\.\S*\s", gap) and not is_abbreviation))


def is_name_word(text: str, words: Sequence[Word], index: int) -> bool:
    """Whether a word is a number, or has a capital that the start of a sentence does not explain."""
    word = words[index]
    spelling = text[word.start : word.end]
    if word.key[0].isdigit():
        return True
    if spelling == spelling.lower() or text.isupper():
        return False
    if starts_sentence(text, words, index):
        return word.key not in load_common_words()
    return spelling != "I" or is_name_word(text, words, index - 1)


def infer_subject(prompt: str) -> str:
    """The longest proper name in `prompt`, or else a run of its uncommon words, or else all of it."""
    words = split_words(prompt)
    if names := _find_proper_names(prompt, words):
        span = max(names, key=lambda each: (each.start > 0 or len(each) > 1, len(each)))
    else:
        span = _find_uncommon_words(words)
        if span.start and words[span.start - 1].key in ("my", "our"):  # one dog, and not every dog
            span = range(span.start - 1, span.stop)
    span = span[:MAX_NAME_WORDS]
    subject = prompt[words[span[0]].start : words[span[-1]].end] if span else prompt
    return f"{subject})" if subject.count("(") > subject.count(")") and f"{subject})" in prompt else subject


def _find_proper_names(text: str, words: Sequence[Word]) -> list[range]:
    """Runs of name words, with the particles between them. A number alone is not a name."""
    spans: list[range] = []
    for index in range(len(words)):
        if spans and _continues_name(text, words, spans[-1].stop, index):
            spans[-1] = range(spans[-1].start, index + 1)
        elif is_name_word(text, words, index):
            is_capitalized_common_word = index == 1 and words[0].key not in FUNCTION_WORDS  # New York
            spans.append(range(index - is_capitalized_common_word, index + 1))
    return [span for span in spans if not all(words[index].key.isdigit() for index in span)]


def _continues_name(text: str, words: Sequence[Word], stop: int, index: int) -> bool:
    if (
        index == stop
        and words[index].key != "s"
        and " " not in text[words[index - 1].end : words[index].start]
    ):
        return True  # Kim Sun-a
    if index - stop > _MAX_PARTICLES or not is_name_word(text, words, index):
        return False
    between = {word.key for word in words[stop:index]}
    if between & _PREPOSITIONS and words[index].key.isdigit():  # France in 1990
        return False
    return between <= _PARTICLES and not starts_sentence(text, words, index)


def _find_uncommon_words(words: Sequence[Word]) -> range:
    """The run that owns something ("my dog's name", "the density of water"), or else the longest."""
    keys = [word.key for word in words]
    uncommon = _find_runs(keys, load_common_words())
    # A common word can be the subject only at the end: "of water", but not "what kind of water is".
    final = [run for run in _find_runs(keys, FUNCTION_WORDS)[-1:] if keys[: run.start][-1:] == ["of"]]

    def rank_run(run: range) -> tuple[bool, bool, bool, int]:
        return keys[run.stop :][:1] == ["s"], keys[: run.start][-1:] == ["of"], run in uncommon, len(run)

    return max([*uncommon, *final], key=rank_run, default=range(len(words)))


def _find_runs(keys: Sequence[str], separators: Container[str]) -> list[range]:
    groups = itertools.groupby(range(len(keys)), lambda index: keys[index] in separators)
    runs = (list(indices) for is_separator, indices in groups if not is_separator)
    return [range(run[0], run[-1] + 1) for run in runs]
