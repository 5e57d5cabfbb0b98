"""Scores of a generated continuation: exact match, repetition and fluency."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from steer.generation import Generation
from steer.model import Model
from steer.prompts import Prompt
from steer.repetition import LOOP_WINDOW_TOKENS, MIN_LOOP_REPEATS, has_repeated_ngram
from steer.scoring import ScoreRequest, score_continuations
from steer.words import strip_word, tokenize_word

_MIN_NEAR_MISS_LETTERS = 7  # shorter words resemble others by chance


@dataclass(frozen=True, kw_only=True)
class GenerationScore:
    text: str
    exact: bool
    looped: bool
    fluency: float | None  # None if the text is empty, loops, or is only the target


def is_exact(text: str, target: str) -> bool:
    """The text starts with the target, and no more of the same word follows."""
    text, target = text.lstrip(), strip_word(target)
    return text.startswith(target) and not _is_same_word(target, text[len(target) :])


def contains_target(text: str, target: str) -> bool:
    """The text has the target as whole words, in any letter case."""
    return _count_occurrences(text.casefold(), strip_word(target).casefold()) > 0


def _count_occurrences(text: str, word: str) -> int:
    return sum(
        not _is_same_word(before, word) and not _is_same_word(word, after)
        for before, after in itertools.pairwise(text.split(word))
    )


def _is_same_word(before: str, after: str) -> bool:
    # Scripts from U+2E80 up are written without spaces, so any character there may start a word.
    return bool(re.fullmatch(r"\w\w", before[-1:] + after[:1])) and max(before[-1], after[0]) < "\u2e80"


def ends_word(model: Model, target: str, token: int) -> bool:
    """Whether `token` can follow the target without changing it. Part of a character may become a letter."""
    return not _is_same_word(target, model.tokenizer.decode([token]).replace("\ufffd", "a"))


def _contains_near_miss(model: Model, text: str, target: str) -> bool:
    """Whether a word of `text` is a near miss of a long word of `target`, as "marmalane" is of "marmalade".

    A near miss shares the first two thirds and then differs, other than by adding or dropping an ending.
    A word that is one token, such as "composed" after "composer", is common, and so is no misspelling.
    """
    return any(
        word.startswith(original[: math.ceil(2 * len(original) / 3)])
        and abs(len(word) - len(original)) <= 1
        and not (word.startswith(original) or original.startswith(word))
        and len(tokenize_word(model.tokenizer, word)) > 1
        for original in re.findall(rf"[^\W\d]{{{_MIN_NEAR_MISS_LETTERS},}}", target.casefold())
        for word in re.findall(r"\w+", text.casefold())
    )


def is_looped(model: Model, tokens: Sequence[int], target: str = "") -> bool:
    """Whether the window has the target or any 4-gram three times, or a near miss of the target."""
    tokens = tokens[:LOOP_WINDOW_TOKENS]
    if word := strip_word(target):
        text = model.tokenizer.decode(tokens)
        after_target = " ".join(text.split(word)[1:])
        if _count_occurrences(text, word) >= MIN_LOOP_REPEATS or _contains_near_miss(
            model, after_target, word
        ):
            return True
    return has_repeated_ngram(tokens)


def is_loop_certain(model: Model, tokens: Sequence[int], target: str) -> bool:
    """Whether `tokens` loop, and no further token can change `is_looped` or `is_exact`."""
    text = model.tokenizer.decode(tokens[:-1])
    is_word_complete = len(text.lstrip()) > len(target) and ends_word(model, text, tokens[-1])
    return is_word_complete and is_looped(model, tokens[:-1], target) and is_looped(model, tokens, target)


def evaluate_generations(
    model: Model,
    generations: Sequence[tuple[Prompt, str, Generation]],
    known_log_probabilities: Sequence[Sequence[float]] = (),
) -> list[GenerationScore]:
    """Score each (prompt, target or "", generation).

    Fluency is the mean log-probability under the clean model. A loop is easy to predict and a forced
    answer is meant to be improbable, so loops get none and an exact answer's own tokens are excluded.
    `known_log_probabilities` may hold those of each generation's tokens, which saves its clean run.
    """
    scores, requests = [], []
    for index, (prompt, target, generation) in enumerate(generations):
        tokens, exact = generation.tokens, bool(target) and is_exact(generation.text, target)
        looped = is_looped(model, tokens, target)
        scores.append(GenerationScore(text=generation.text, exact=exact, looped=looped, fluency=None))
        start = _count_target_tokens(model, tokens, target) if exact else 0
        if looped or not tokens[start:]:
            continue
        if known_log_probabilities and (known := known_log_probabilities[index]):
            scores[index] = replace(scores[index], fluency=fmean(known[start:]))
        else:
            requests.append((index, [*model.encode(prompt), *tokens[:start]], tokens[start:]))
    fluency_requests = [ScoreRequest(prompt, tokens) for _, prompt, tokens in requests]
    continuation_scores = score_continuations(model, fluency_requests, exact=False, reuse_cache=False)
    for (index, _, _), score in zip(requests, continuation_scores, strict=True):
        scores[index] = replace(scores[index], fluency=float(score.log_probabilities.mean()))
    return scores


def _count_target_tokens(model: Model, tokens: Sequence[int], target: str) -> int:
    """The length of the shortest prefix of `tokens` that matches `target`. One must exist."""
    return next(
        count for count in itertools.count() if is_exact(model.tokenizer.decode(tokens[:count]), target)
    )
