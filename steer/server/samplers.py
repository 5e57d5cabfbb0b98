"""OpenAI's additions to sampling, as wrappers of a request's sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from steer.architectures.sites import LOGITS
from steer.arrays import find_top_indices, log_softmax
from steer.engine.request import StepOutput, TokenSampler
from steer.steering.steering import Steering


class BiasedSampler:
    """Adds `logit_bias` and the penalties to each CFG branch, which adds them once to the blend."""

    def __init__(
        self,
        sampler: TokenSampler,
        logit_bias: Mapping[int, float],
        frequency_penalty: float,
        presence_penalty: float,
    ) -> None:
        self._sampler, self.hook_points = sampler, sampler.hook_points
        self._frequency_penalty, self._presence_penalty = frequency_penalty, presence_penalty
        self._offsets = dict(logit_bias)
        self._sampled_tokens: set[int] = set()

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        offsets = np.zeros_like(outputs[0][LOGITS])
        offsets[list(self._offsets)] = list(self._offsets.values())
        token = self._sampler.sample_token([{**each, LOGITS: each[LOGITS] + offsets} for each in outputs])
        penalty = self._frequency_penalty + (0 if token in self._sampled_tokens else self._presence_penalty)
        self._offsets[token] = self._offsets.get(token, 0) - penalty
        self._sampled_tokens.add(token)
        return token


class TokenScore(NamedTuple):
    piece: bytes
    log_probability: float
    alternatives: Sequence[TokenScore] = ()  # the likeliest tokens at its position, in descending order


class ScoringSampler:
    """Records log-probabilities after steering and CFG, before biases, bans, penalties and temperature."""

    def __init__(
        self, sampler: TokenSampler, steering: Steering, top_count: int, get_piece: Callable[[int], bytes]
    ) -> None:
        self._sampler, self.hook_points = sampler, sampler.hook_points
        self._steering, self._top_count, self._get_piece = steering, top_count, get_piece
        self.scores: list[TokenScore] = []

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        token = self._sampler.sample_token(outputs)
        values = log_softmax(self._steering.blend_logits([each[LOGITS] for each in outputs]))
        top_tokens = find_top_indices(values, self._top_count).tolist() if self._top_count else []
        chosen, *alternatives = (
            TokenScore(self._get_piece(each), float(values[each])) for each in (token, *top_tokens)
        )
        self.scores.append(chosen._replace(alternatives=alternatives))
        return token
