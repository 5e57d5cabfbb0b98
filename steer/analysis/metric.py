"""The effect of an intervention in a prompt on its continuation, for patching and injection."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from steer import progress
from steer.architectures.sites import FINAL_NORM, HookPoint, Site
from steer.arrays import Array
from steer.errors import InputError
from steer.generation import GenerationRequest, run_generations
from steer.graph.layout import Capability
from steer.interventions import Add, Intervention
from steer.model import Model
from steer.prompts import Prompt
from steer.scoring import ScoreRequest, remove_overlaps, score_continuations
from steer.steering.steering import CLEAN, Steering
from steer.validation import ArgumentError, accept_record, parse_as, validate_fields
from steer.words import strip_word

_TRIALS_PER_CALL = 1024


def _parse_word_set(value: Any, name: str) -> Sequence[str]:
    words = [
        strip_word(word)
        for word in parse_as(Sequence[str], [value] if isinstance(value, str) else value, name)
    ]
    if not words or not all(words):
        raise ArgumentError(name, "one or more words, none of them empty", value)
    return tuple(words)


type WordSet = Annotated[Sequence[str], _parse_word_set]
type WordSets = Annotated[tuple[WordSet, WordSet], accept_record(positive=WordSet, negative=WordSet)]
type InterventionTrial = tuple[Sequence[int], Intervention | None]  # a prompt's tokens, and what to apply
type _SteeredPrompt = tuple[Sequence[int], Steering]


@dataclass(frozen=True)
class LogitDifference:
    """A target for `patch`: log P(correct) - log P(wrong). For one token each, the logits' difference.

    Args:
        correct: A continuation of the prompt.
        wrong: Another.

    Raises:
        InputError: An argument is not text.
    """

    correct: str
    wrong: str

    def __post_init__(self) -> None:
        validate_fields(self)


type Target = str | WordSets | LogitDifference


class Metric:
    """A word gives its log-probability, and two word sets A and B give P(A) / (P(A) + P(B)).

    A `LogitDifference` gives log P(correct) - log P(wrong).
    Each word is scored as a whole continuation of the prompt.
    """

    def __init__(self, model: Model, prompt: Prompt, target: Target) -> None:
        self._is_difference = isinstance(target, LogitDifference)
        word_sets: Sequence[Sequence[str]]
        if isinstance(target, LogitDifference):
            word_sets = [[target.correct], [target.wrong]]
        else:
            word_sets = [[target]] if isinstance(target, str) else target
        first, *others = (
            remove_overlaps(model.encode_continuation(prompt, word) for word in words) for words in word_sets
        )
        self.continuations = [*first, *itertools.chain(*others)]
        self._first_count = len(first)
        if isinstance(target, str):
            self.name = f"log-probability of {model.tokenizer.decode(first[0])!r}"
        elif isinstance(target, LogitDifference):
            correct, wrong = map(model.tokenizer.decode, self.continuations)
            if correct == wrong:
                raise InputError(f"correct and wrong are both {correct!r}, so their difference is always 0")
            self.name = f"logit difference, {correct!r} minus {wrong!r}"
        else:
            self.name = f"share of {target[0][0]}, … against {target[1][0]}, …"

    @property
    def compares_next_tokens(self) -> bool:
        """Whether it needs only some logits of one position, since the softmax's denominator cancels."""
        has_two_sides = self._first_count < len(self.continuations)
        return has_two_sides and all(len(tokens) == 1 for tokens in self.continuations)

    def compute_value(self, log_probabilities: Array) -> float:
        """From the log-probability of each of `continuations`, or its logit if `compares_next_tokens`."""
        if self._is_difference:
            return float(log_probabilities[0] - log_probabilities[1])
        first = np.logaddexp.reduce(log_probabilities[: self._first_count])
        if self._first_count == len(log_probabilities):
            return float(first)
        return float(np.exp(first - np.logaddexp.reduce(log_probabilities)))


def build_injection(layer: int, position: int, direction: Array) -> Intervention:
    return Intervention(HookPoint(Site.RESID, layer), Add(direction), range(position, position + 1))


def _build_steering(intervention: Intervention | None) -> Steering:
    return Steering(interventions=[intervention]) if intervention else CLEAN


def measure_interventions(model: Model, trials: Sequence[InterventionTrial], metric: Metric) -> list[float]:
    """The metric for each trial. The runs share every row before an intervention's position."""
    steered_prompts = [(tokens, _build_steering(intervention)) for tokens, intervention in trials]
    can_skip_head = (
        metric.compares_next_tokens
        and Capability.UNEMBEDDING in model.layout.capabilities
        and not model.unembedding.softcap
    )
    score_prompts = _compute_token_logits if can_skip_head else _compute_log_probabilities
    values = []
    with progress.track_task("intervening", len(trials)) as advance:
        for scores in score_prompts(model, steered_prompts, metric.continuations):
            values.append(metric.compute_value(scores))
            advance(1)
    return values


def _compute_log_probabilities(
    model: Model, prompts: Sequence[_SteeredPrompt], continuations: Sequence[Sequence[int]]
) -> Iterator[Array]:
    requests = (
        ScoreRequest(tokens, each, steering) for tokens, steering in prompts for each in continuations
    )
    scores = score_continuations(model, requests, reuse_cache=False)
    for prompt_scores in itertools.batched(scores, len(continuations), strict=True):
        yield np.array([score.log_probabilities.sum() for score in prompt_scores])


def _compute_token_logits(
    model: Model, prompts: Sequence[_SteeredPrompt], continuations: Sequence[Sequence[int]]
) -> Iterator[Array]:
    """The logits of one-token continuations, from their rows of W_U alone."""
    token_ids = [token for [token] in continuations]
    for chunk in itertools.batched(prompts, _TRIALS_PER_CALL, strict=False):
        runs = [model.build_run(tokens, steering) for tokens, steering in chunk]
        normalized = model.capture_rows(runs, [FINAL_NORM])[FINAL_NORM]
        scores = np.einsum("rw,tw->rt", normalized, model.unembedding.gather_rows(token_ids), dtype=float)
        yield from scores + model.unembedding.bias[token_ids]


def generate_with_interventions(
    model: Model, trials: Sequence[InterventionTrial], max_tokens: int
) -> list[str]:
    jobs = [
        GenerationRequest(tokens, _build_steering(intervention), max_tokens)
        for tokens, intervention in trials
    ]
    return [generation.text for generation in run_generations(model, jobs)]
