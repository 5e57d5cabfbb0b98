"""How a token is drawn from logits: by llama.cpp's samplers, in the order of its default chain.

That order is the repetition penalty, top-k, top-p, min-p, the temperature, and then the draw.
"""

import secrets
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from steer.arrays import Array
from steer.backend.samplers import SEED_COUNT, Candidates, NativeSampler
from steer.errors import InputError
from steer.validation import ArgumentError, NonNegativeInt, PositiveInt, validate_fields

_UNSET: Any = sentinel("UNSET")  # unlike an explicit temperature of 0, it cannot have a seed
_DEFAULT_REPEAT_LAST_N = 64
_MIN_REPEAT_PENALTY = 1e-6  # llama.cpp divides by it in float32
_MIN_KEEP = 1  # candidates that top-p and min-p leave
_MAX_TOP_P = float(np.nextafter(np.float32(1), np.float32(0)))  # at 1, top-p would not sort the candidates


@dataclass(frozen=True)
class Sampling:
    """Greedy decoding, or sampling as in llama.cpp. Every filter is off by default.

    Args:
        temperature: What to divide the logits by, after the filters. At 0, the default, decoding is greedy.
        top_p: Keep the smallest set of tokens that holds this much probability.
        seed: Makes the draws repeatable. Below 2**32 - 1, it is llama.cpp's seed.
        top_k: Keep this many of the likeliest tokens. 0 keeps all.
        min_p: Keep the tokens that have at least this fraction of the likeliest one's probability.
        repeat_penalty: Divides the positive logits of recent tokens, and multiplies their negative ones.
            It also applies to greedy decoding.
        repeat_last_n: How many of the last tokens, including the prompt's, are recent.

    Raises:
        InputError: A value is out of range, a filter or `seed` is given without a temperature, or
            `repeat_last_n` without a `repeat_penalty`.
    """

    temperature: float = _UNSET
    top_p: float = 1.0
    seed: NonNegativeInt | None = None
    _: KW_ONLY
    top_k: NonNegativeInt = 0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: PositiveInt = _DEFAULT_REPEAT_LAST_N

    def __post_init__(self) -> None:
        has_temperature = self.temperature is not _UNSET
        if not has_temperature:
            object.__setattr__(self, "temperature", 0.0)
        validate_fields(self)
        if self.temperature < 0:
            raise ArgumentError("temperature", "0 or more", self.temperature)
        if not 0 < self.top_p <= 1:
            raise ArgumentError("top_p", "above 0 and at most 1", self.top_p)
        if not 0 <= self.min_p <= 1:
            raise ArgumentError("min_p", "from 0 to 1", self.min_p)
        if self.repeat_penalty < _MIN_REPEAT_PENALTY:
            raise ArgumentError("repeat_penalty", f"at least {_MIN_REPEAT_PENALTY}", self.repeat_penalty)
        if not has_temperature and (self.top_k or self.min_p or self.top_p != 1 or self.seed is not None):
            raise InputError(
                "top_k, min_p, top_p and seed need a temperature: without one, decoding is greedy"
            )
        if self.repeat_penalty == 1 and self.repeat_last_n != _DEFAULT_REPEAT_LAST_N:
            raise InputError("repeat_last_n needs a repeat_penalty other than 1")

    @property
    def is_argmax(self) -> bool:
        """Whether the token with the highest logit is always chosen."""
        return not self.temperature and self.repeat_penalty == 1

    def derive_seed(self, job_index: int) -> int:
        """llama.cpp's seed for one job of a call. Job 0 has that of `generate`."""
        if self.seed is None:
            return secrets.randbelow(SEED_COUNT)
        if job_index == 0 and self.seed < SEED_COUNT:
            return self.seed
        # With `seed + job_index`, calls whose seeds are close would share most of their random streams.
        return int(np.random.SeedSequence(self.seed, spawn_key=[job_index]).generate_state(1)[0]) % SEED_COUNT


GREEDY = Sampling()


class _RepetitionPenalty:
    """llama.cpp's penalty, which is given only the tokens that have occurred and not the whole vocabulary."""

    def __init__(
        self, sampling: Sampling, vocab_size: int, prompt_tokens: Sequence[int], max_tokens: int
    ) -> None:
        window = min(sampling.repeat_last_n, len(prompt_tokens) + max_tokens)  # llama.cpp allocates all of it
        self._sampler = NativeSampler("penalties", vocab_size, window, sampling.repeat_penalty, 0.0, 0.0)
        self._seen_tokens: set[int] = set()
        for token in prompt_tokens[-window:]:
            self.accept_token(token)

    def accept_token(self, token: int) -> None:
        self._sampler.accept_token(token)
        self._seen_tokens.add(token)

    def penalize_logits(self, logits: Array) -> Array:
        tokens, penalized = np.fromiter(self._seen_tokens, np.int32), logits.copy()
        self._sampler.apply_to(candidates := Candidates(tokens, logits[tokens]))
        penalized[tokens] = candidates.logits
        return penalized


class SamplerChain:
    """The sampling state of one generation of up to `max_tokens`: its random stream and its recent tokens.

    Native samplers exist from the first token until `release_samplers`, so a waiting job holds none.
    """

    def __init__(
        self, sampling: Sampling, prompt_tokens: Sequence[int], max_tokens: int, job_index: int = 0
    ) -> None:
        self._sampling, self._job_index = sampling, job_index
        self._prompt_tokens, self._max_tokens = prompt_tokens, max_tokens
        self._penalty: _RepetitionPenalty | None = None
        self._distribution: NativeSampler | None = None

    def sample_token(self, logits: Array) -> int:
        """Choose the next token from (vocabulary) logits, which are not modified."""
        sampling, penalty = self._sampling, None
        if sampling.repeat_penalty != 1:
            penalty = self._penalty = self._penalty or _RepetitionPenalty(
                sampling, len(logits), self._prompt_tokens, self._max_tokens
            )
            logits = penalty.penalize_logits(logits)
        token = int(logits.argmax())  # that of a NaN, if there is one
        if not np.isfinite(logits[token]):
            raise InputError("no token has a finite logit: the bans leave none, or a weight is too large")
        if sampling.temperature:
            # With a maximum of 0, neither a small temperature nor llama.cpp's bucket sort can overflow.
            token = self._draw_token(logits - logits[token])
        if penalty:
            penalty.accept_token(token)
        return token

    def _draw_token(self, logits: Array) -> int:
        sampling = self._sampling
        if sampling.top_p < 1 and not sampling.top_k:
            candidates, top_p = _preselect_nucleus(logits, sampling.top_p)
        else:
            candidates, top_p = Candidates(np.arange(len(logits), dtype=np.int32), logits), sampling.top_p
        distribution = self._distribution = self._distribution or NativeSampler(
            "dist", sampling.derive_seed(self._job_index)
        )
        for sampler in (
            NativeSampler("top_k", min(sampling.top_k, len(logits))),
            NativeSampler("top_p", top_p, _MIN_KEEP),
            NativeSampler("min_p", sampling.min_p, _MIN_KEEP),
            NativeSampler("temp", sampling.temperature),
            distribution,
        ):
            sampler.apply_to(candidates)
        return candidates.selected_token

    def release_samplers(self) -> None:
        self._penalty = self._distribution = None


def _preselect_nucleus(logits: Array, top_p: float) -> tuple[Candidates, float]:
    """The tokens that can be in the nucleus, and the `top_p` that selects the same nucleus from them alone.

    llama.cpp sorts all candidates once a nucleus exceeds 256 tokens. The tokens whose probability is below
    `(1 - top_p) / vocabulary size` hold less than `1 - top_p` together, so they are outside it.
    """
    weights = np.exp(logits)
    total_weight = weights.cumsum()[-1]  # unlike `sum`, this rounds as llama.cpp does
    tokens = np.flatnonzero(weights >= min(1, total_weight * (1 - top_p) / len(weights)))
    scaled_top_p = top_p * float(total_weight) / float(weights[tokens].cumsum()[-1])
    return Candidates(tokens, logits[tokens]), min(scaled_top_p, _MAX_TOP_P)
