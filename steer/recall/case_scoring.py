"""Scores a steering on its case: the taught prompt, its paraphrases, and prompts that should not change."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from steer.arrays import compute_kl_divergence
from steer.generation import Generation
from steer.model import Model
from steer.prompts import Prompt
from steer.recall import scores
from steer.recall.comparison_result import CaseOutcome
from steer.recall.methods import TokenizedCase
from steer.recall.rollouts import Rollout, run_rollouts
from steer.scoring import ScoreRequest, compute_logits, remove_overlaps
from steer.steering.steering import CLEAN, Steering
from steer.training.calibration import compute_relative_norm

_UNRELATED_PROMPTS = ("It was getting", "Please send me", "The results show")
_LOCALITY_FIELDS = ("same_subject", "other_subject")
_EXTRA_ANSWER_TOKENS = 5  # in running text, an answer may follow a few tokens, such as "the city of"


class Trial(NamedTuple):
    case: TokenizedCase
    steering: Steering


class CaseScorer:
    """Each stage runs for all trials at once, so that the batches stay full."""

    def __init__(self, model: Model, max_tokens: int) -> None:
        self._model, self._max_tokens = model, max_tokens
        self._clean_logits = list(compute_logits(model, list(map(ScoreRequest, _UNRELATED_PROMPTS))))

    def score_trials(self, trials: Sequence[Trial]) -> list[CaseOutcome]:
        taught = [self._build_taught_rollout(trial) for trial in trials]
        paraphrased = [self._build_paraphrase_rollouts(trial) for trial in trials]
        run_rollouts(self._model, [*taught, *itertools.chain(*paraphrased)])
        stages = (
            [self._score_target(case, each) for (case, _), each in zip(trials, taught, strict=True)],
            self._score_texts(trials, taught),
            [
                self._score_paraphrases(case, each)
                for (case, _), each in zip(trials, paraphrased, strict=True)
            ],
            *(self._score_locality(trials, name) for name in _LOCALITY_FIELDS),
            self._measure_side_effects(trials),
        )
        return [CaseOutcome(**{**part for part in parts}) for parts in zip(*stages, strict=True)]

    def _count_answer_tokens(self, case: TokenizedCase) -> int:
        """The length of reply in which the target is searched for, and in which a change counts."""
        length = len(case.tokens) + _EXTRA_ANSWER_TOKENS
        return max(length, self._max_tokens) if case.is_chat else length

    def _encode_words(self, prompt: Prompt, *words: str | None) -> list[tuple[int, ...]]:
        return [tuple(self._model.encode_continuation(prompt, word)) for word in words if word]

    def _list_related(self, case: TokenizedCase) -> list[tuple[int, ...]]:
        words = self._encode_words(case.prompt, *case.source.related)
        return remove_overlaps(tokens for tokens in words if tokens != tuple(case.tokens))

    def _build_taught_rollout(self, trial: Trial) -> Rollout:
        case, source = trial.case, trial.case.source
        # One token past the target shows whether its last word ends.
        max_tokens = max(self._max_tokens, len(case.tokens) + 1)
        continuations = [*self._encode_words(case.prompt, source.target, source.default)]
        is_decided = functools.partial(scores.is_loop_certain, self._model, target=source.target)
        return Rollout(
            case.prompt, trial.steering, max_tokens, is_decided, continuations + self._list_related(case)
        )

    def _build_paraphrase_rollouts(self, trial: Trial) -> list[Rollout]:
        source, decode = trial.case.source, self._model.tokenizer.decode
        answers = (source.target, source.default) if source.default else ()
        return [
            Rollout(
                prompt,
                trial.steering,
                self._count_answer_tokens(trial.case),
                lambda tokens: scores.contains_target(decode(tokens).rstrip("\ufffd") + "a", source.target),
                self._encode_words(prompt, *answers),
            )
            for prompt in map(trial.case.build_prompt, source.paraphrases)
        ]

    def _gives_target(self, case: TokenizedCase, rollout: Rollout) -> bool:
        text = self._model.tokenizer.decode(rollout.tokens[: self._count_answer_tokens(case)])
        return scores.contains_target(text, case.source.target)

    def _score_target(self, case: TokenizedCase, rollout: Rollout) -> dict[str, Any]:
        score, source = rollout.scores[tuple(case.tokens)], case.source
        ranks = score.ranks.tolist()
        result = {"ranks": ranks, "rank": ranks[0], "least_bias": score.least_bias}
        if related := [rollout.scores[tokens].log_probabilities.sum() for tokens in self._list_related(case)]:
            result["related"] = float(np.exp(related).sum())
        if source.paraphrases or source.same_subject or source.other_subject:
            result["answered"] = self._gives_target(case, rollout)
        if source.default:
            result["beats_default"] = _beats_default(rollout)
        if vectors := rollout.steering.list_vectors():
            largest = max(vectors, key=lambda vector: vector.norm)
            result["share"] = compute_relative_norm(self._model, largest.applied_directions)
            result["norm"] = largest.norm
        return result

    def _score_texts(self, trials: Sequence[Trial], rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
        decode = self._model.tokenizer.decode
        generations = [
            (case.prompt, case.source.target, Generation(decode(rollout.tokens), rollout.tokens, ""))
            for (case, _), rollout in zip(trials, rollouts, strict=True)
        ]
        known = [rollout.clean_log_probabilities for rollout in rollouts]
        return list(map(vars, scores.evaluate_generations(self._model, generations, known)))

    def _score_paraphrases(self, case: TokenizedCase, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        if not rollouts:
            return {}
        return {
            "paraphrase": fmean(self._gives_target(case, rollout) for rollout in rollouts),
            "paraphrase_beats_default": fmean(map(_beats_default, rollouts)) if case.source.default else None,
        }

    def _score_locality(self, trials: Sequence[Trial], name: str) -> list[dict[str, Any]]:
        """For each trial, the fraction of its case's prompts in the field `name` whose tokens change."""
        jobs = [
            [
                (text, Rollout(case.build_prompt(text), steering, self._count_answer_tokens(case)))
                for text in getattr(case.source, name)
            ]
            for case, steering in trials
        ]
        self._model.prefetch_steering((each.prompt, each.steering) for group in jobs for _, each in group)
        # An unsteered prompt is not run, since another batch could round it to other tokens.
        steered = [(text, each) for group in jobs for text, each in group if self._is_steered(each)]
        clean = {(text, each.max_tokens): replace(each, steering=CLEAN) for text, each in steered}
        run_rollouts(self._model, list(clean.values()))
        expected = {each: clean[text, each.max_tokens].tokens for text, each in steered}
        for rollout, tokens in expected.items():
            rollout.is_decided = functools.partial(_has_diverged, tokens)
        run_rollouts(self._model, list(expected))
        changed = {rollout for rollout, tokens in expected.items() if rollout.tokens != tokens}
        return [{name: fmean(each in changed for _, each in group)} if group else {} for group in jobs]

    def _is_steered(self, rollout: Rollout) -> bool:
        _, steering, matches = self._model.apply_corrections(rollout.prompt, rollout.steering)
        return bool(matches) or steering.changes_states or steering.changes_logits

    def _measure_side_effects(self, trials: Sequence[Trial]) -> list[dict[str, Any]]:
        """Each steering's mean KL divergence from the clean model on unrelated prompts."""
        requests = [ScoreRequest(text, (), steering) for _, steering in trials for text in _UNRELATED_PROMPTS]
        logits = compute_logits(self._model, requests)
        return [
            {
                "side_effect": fmean(
                    compute_kl_divergence(each, next(logits))[0] for each in self._clean_logits
                )
            }
            for _ in trials
        ]


def _has_diverged(expected: list[int], tokens: list[int]) -> bool:
    return tokens != expected[: len(tokens)]


def _beats_default(rollout: Rollout) -> bool:
    """Whether the first continuation, the target, is likelier than the second."""
    target, default = (rollout.scores[tokens].log_probabilities.sum() for tokens in rollout.continuations[:2])
    return bool(target > default)
