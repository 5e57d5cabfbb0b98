"""Each method's best setting, chosen on other cases than the ones it is scored on."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from steer import progress
from steer.arrays import Array, compute_rank
from steer.errors import InputError
from steer.model import Model
from steer.recall.methods import WEIGHTS, Method, Setting, SteeringFactory, TokenizedCase
from steer.recall.scores import ends_word
from steer.scoring import ScoreRequest, compute_logits

type Cost = tuple[float, float]  # the misses, and the sum of the mean log ranks

_MAX_TUNING_CASES = 20
MIN_PROMPTS = 6  # with fewer, the example cases are used for tuning


def split_folds(
    cases: Sequence[TokenizedCase], fallback_tuning_cases: Sequence[TokenizedCase]
) -> list[tuple[list[TokenizedCase], list[TokenizedCase]]]:
    """(cases to score, cases to tune on). Cases with the same prompt are never on both sides."""
    indices = {
        prompt: index for index, prompt in enumerate(dict.fromkeys(case.source.prompt for case in cases))
    }
    if len(indices) < MIN_PROMPTS:
        return [(list(cases), [case for case in fallback_tuning_cases if case.source.prompt not in indices])]
    even, odd = ([case for case in cases if indices[case.source.prompt] % 2 == parity] for parity in (0, 1))
    return [
        (scored, other[:: math.ceil(len(other) / _MAX_TUNING_CASES)])
        for scored, other in ((even, odd), (odd, even))
    ]


class Tuner:
    """Chooses the setting with the most exact recalls, then the best ranks, then the least strength.

    Teacher forcing gives both without generating. A vector's run also serves every CFG weight.
    """

    def __init__(
        self,
        model: Model,
        factory: SteeringFactory,
        methods: Sequence[Method],
        cases: Sequence[TokenizedCase],
    ) -> None:
        self._model, self._factory, self._cases = model, factory, cases
        self._cfg_methods = {_get_vector_method(method) for method in methods if method.has_part("cfg")}
        self._get_costs = functools.cache(self._compute_costs)
        self._get_clean_logits = functools.cache(lambda name: dict(self._run_cases(Method.parse_name(name))))

    def tune_setting(self, method: Method, share: float | None) -> Setting:
        settings = method.list_settings(share)
        if len(settings) == 1:
            return settings[0]
        groups = [[*group] for _, group in itertools.groupby(settings, lambda setting: setting.share)]

        def find_best_setting(index: int) -> tuple[Cost, Setting]:
            costs = self._get_costs(_get_vector_method(method), groups[index][0].share)
            return min((costs[setting.cfg], setting) for setting in groups[index])

        return find_best_setting(find_minimum(lambda index: find_best_setting(index)[0], len(groups)))[1]

    def _compute_costs(self, method: Method, share: float) -> dict[float | None, Cost]:
        """By CFG weight, where None is the vector alone."""
        weights = WEIGHTS if method in self._cfg_methods else ()
        # A bias follows the blend, which equals a bias in both branches.
        clean = self._get_clean_logits("bias" if method.has_part("bias") else "none") if weights else {}
        totals = {weight: np.zeros(2) for weight in (None, *weights)}
        with progress.track_task(f"tuning {method.name}", len(self._cases)) as advance:
            for case, logits in self._run_cases(method, share):
                totals[None] += self._compute_cost(case, logits)
                for weight in weights:
                    with np.errstate(invalid="ignore"):  # a suppressed token is -inf in both
                        blended = clean[case] + weight * (logits - clean[case])
                    totals[weight] += self._compute_cost(case, np.where(np.isneginf(logits), logits, blended))
                advance(1)
        return {weight: (misses, log_ranks) for weight, (misses, log_ranks) in totals.items()}

    def _compute_cost(self, case: TokenizedCase, logits: Array) -> Cost:
        ranks = [compute_rank(row, token) for row, token in zip(logits, case.tokens, strict=False)]
        is_exact = max(ranks) == 1 and ends_word(self._model, case.source.target, int(logits[-1].argmax()))
        return not is_exact, np.log(ranks).mean()

    def _run_cases(self, method: Method, share: float | None = None) -> Iterator[tuple[TokenizedCase, Array]]:
        """The (target token + 1, vocabulary) logits of each case that can be run."""
        self._factory.prepare_cases(method, self._cases)
        requests = {}
        for case in self._cases:
            with suppress(InputError):  # reported when the case itself is scored
                steering = self._factory.build_steering(method, case, Setting(share))
                self._model.build_run(case.prompt, steering, case.tokens)
                requests[case] = ScoreRequest(case.prompt, case.tokens, steering)
        return zip(requests, compute_logits(self._model, requests.values(), exact=False), strict=True)


def _get_vector_method(method: Method) -> Method:
    """The method that is run to tune `method`. The random control gets the contrastive vector's size."""
    return method.replace_parts("random", "contrastive").replace_parts("cfg", "contrastive")


def find_minimum(get_cost: Callable[[int], Cost], count: int) -> int:
    """The first index of least cost, if the cost falls and then rises: a Fibonacci search, 4 steps for 7."""
    short, long = 1, 1
    while short + long <= count:
        short, long = long, short + long
    start = -1  # the minimum is strictly between `start` and `start + short + long`
    while short < long:
        if start + long < count and get_cost(start + long) < get_cost(start + short):
            start += short
        short, long = long - short, short
    return start + 1
