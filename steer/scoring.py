"""Teacher forcing: how likely a model finds given continuations, in one pass and with no generation.

Greedy decoding yields a text exactly when each of its tokens has rank 1 given the ones before it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from steer.architectures.sites import LOGITS
from steer.arrays import Array, compute_rank
from steer.branches import Branches
from steer.engine.request import Run
from steer.errors import create_non_finite_error
from steer.model import Model
from steer.prompts import Prompt
from steer.steering.logits_processors import LogitsProcessor
from steer.steering.steering import CLEAN, Steering
from steer.validation import ArgumentError, parse_as, parse_items, validate_arguments

_PREFETCHED_REQUESTS = 256


class ScoreRequest(NamedTuple):
    """What to score.

    Attributes:
        prompt: Text, a `Chat` or token ids.
        continuation: Text, spaced as a target is, or token ids.
        steering: What to apply. Its CFG, biases and bans act as they do in `generate`.
    """

    prompt: Prompt
    continuation: str | Sequence[int] = ()
    steering: Steering = CLEAN


class ContinuationScore(NamedTuple):
    """Each array is (token), given the prompt and the tokens before it.

    Attributes:
        tokens: The continuation's token ids.
        log_probabilities: In nats. Their sum is the log-probability of the continuation.
        ranks: One plus the number of tokens with a higher logit.
        margins: The token's logit minus the highest other logit.
    """

    tokens: tuple[int, ...]
    log_probabilities: Array
    ranks: Array
    margins: Array

    @property
    def least_bias(self) -> float:
        """The bias above which greedy decoding gives these tokens; zero if it already does."""
        return max(0.0, -float(self.margins.min()))


def _parse_request(value: Any, name: str) -> ScoreRequest:
    expected = "a ScoreRequest, or a tuple of (prompt, continuation) and optionally steering"
    items = parse_items(value, name, expected)
    if len(items) not in (2, 3) or isinstance(value, set | frozenset):
        raise ArgumentError(name, expected, value)
    request = ScoreRequest(
        *parse_as(tuple[Prompt, str | Sequence[int], Steering], ScoreRequest(*items), name)
    )
    if not request.continuation:
        raise ArgumentError(name, "a request with a continuation that is not empty", value)
    return request


@validate_arguments
def score_continuations(
    model: Model,
    requests: Iterable[Annotated[ScoreRequest, _parse_request]],
    *,
    exact: bool = True,
    reuse_cache: bool = True,
) -> Iterator[ContinuationScore]:
    """Score continuations in shared batches, in which each common prefix is computed once.

    Args:
        model: The model.
        requests: A `ScoreRequest`, or a (prompt, continuation) tuple, for each score.
        exact: On a float model, keep a float32 KV cache. Otherwise attention runs as in `generate`.
        reuse_cache: Reuse prefixes from earlier calls, which can change the rounding.

    Returns:
        A `ContinuationScore` for each request, in order. They are computed as the iterator advances.

    Raises:
        InputError: A text is empty or longer than the context, or the logits are not finite.
    """
    groups = []
    for (prompt, steering), members in itertools.groupby(requests, lambda each: (each.prompt, each.steering)):
        continuations = [_encode_continuation(model, request) for request in members]
        # A whole-word ban depends on where the text ends, so a longer context cannot stand for a shorter.
        contexts = _find_contexts(continuations, merge_prefixes=not steering.ban_words)
        groups.append((prompt, steering, continuations, contexts))
    context_requests = (
        ScoreRequest(prompt, context, steering)
        for prompt, steering, _, contexts in groups
        for context in contexts
    )
    logits = compute_logits(model, context_requests, exact=exact, reuse_cache=reuse_cache)
    return itertools.chain.from_iterable(
        _score_group(continuations, zip(contexts, logits, strict=False))
        for _, _, continuations, contexts in groups
    )


def _encode_continuation(model: Model, request: ScoreRequest) -> tuple[int, ...]:
    if isinstance(request.continuation, str):
        return tuple(model.encode_continuation(request.prompt, request.continuation))
    return tuple(map(model.tokenizer.validate_token, request.continuation))


def _find_contexts(
    continuations: Iterable[tuple[int, ...]], *, merge_prefixes: bool
) -> list[tuple[int, ...]]:
    """The fewest token sequences to run so that every token of `continuations` is predicted."""
    contexts = sorted({tokens[:-1] for tokens in continuations})
    if not merge_prefixes:
        return contexts
    is_extended = [later[: len(context)] == context for context, later in itertools.pairwise(contexts)]
    return [
        context for context, extended in zip(contexts, [*is_extended, False], strict=True) if not extended
    ]


def _score_group(
    continuations: Sequence[tuple[int, ...]], context_logits: Iterable[tuple[tuple[int, ...], Array]]
) -> list[ContinuationScore]:
    """Continuations of one prompt. Each context's logits are reduced before the next are computed."""
    scores: dict[tuple[int, ...], ContinuationScore] = {}
    for context, logits in context_logits:
        distributions = [_Distribution(row) for row in logits]
        for tokens in continuations:
            if tokens not in scores and context[: len(tokens) - 1] == tokens[:-1]:
                scores[tokens] = _build_score(distributions, tokens)
    return [scores[tokens] for tokens in continuations]


class _Distribution:
    """One row of logits, with the reductions that all tokens share."""

    def __init__(self, logits: Array) -> None:
        self._logits, self._max_logit = logits, float(logits.max())
        shifted = logits - self._max_logit
        self._log_normalizer = self._max_logit + math.log(np.exp(shifted, out=shifted).sum())

    def score_token(self, token: int) -> tuple[float, int, float]:
        """Its log-probability, rank and margin."""
        logit, rank = float(self._logits[token]), compute_rank(self._logits, token)
        best_other = self._max_logit if rank > 1 else float(np.delete(self._logits, token).max())
        return logit - self._log_normalizer, rank, logit - best_other


def _build_score(distributions: Iterable[_Distribution], tokens: Sequence[int]) -> ContinuationScore:
    token_scores = map(_Distribution.score_token, distributions, tokens, strict=False)
    return ContinuationScore(tuple(tokens), *map(np.array, zip(*token_scores, strict=True)))


def score_tokens(logits: Array, tokens: Sequence[int]) -> ContinuationScore:
    """Score each of `tokens` against the row of (step, vocabulary) `logits` that predicts it."""
    return _build_score(map(_Distribution, logits), tokens)


def remove_overlaps(continuations: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """Mutually exclusive continuations: one that starts with another is already counted in it."""
    distinct = set(map(tuple, continuations))
    return sorted(
        each for each in distinct if not any(each[:length] in distinct for length in range(len(each)))
    )


class ForcedRuns(NamedTuple):
    steering: Steering
    tokens: tuple[int, ...]  # the continuation
    runs: list[Run]  # one for each CFG branch
    processors: list[LogitsProcessor]

    def process_logits(self, run_logits: Sequence[Array]) -> Array:
        """Blend each run's (step, vocabulary) logits, and apply the processors, which may work in place."""
        logits = self.steering.blend_logits(run_logits)
        if len(self.runs) > 1 and not np.isfinite(logits).all():
            raise create_non_finite_error("blended logits")
        for processor in self.processors:
            for row, token in itertools.zip_longest(logits, self.tokens):
                processor.process_logits(row)
                if token is not None:
                    processor.accept_token(token)
        return logits


def build_forced_runs(model: Model, request: ScoreRequest) -> ForcedRuns:
    tokens = _encode_continuation(model, request)
    branches = Branches(model, request.prompt, request.steering, tokens)
    return ForcedRuns(branches.steering, tokens, branches.runs, branches.build_processors(len(tokens) + 1))


def compute_logits(
    model: Model, requests: Iterable[ScoreRequest], *, exact: bool = True, reuse_cache: bool = False
) -> Iterator[Array]:
    """For each request, (len(continuation) + 1, vocabulary) logits: before each token, and after the last.

    Use it where a whole distribution is needed, as for a KL divergence. It holds one block at a time.
    """
    block: list[ForcedRuns] = []
    row_count = 0
    for request in _prefetch_steering(model, requests):
        block.append(forced := build_forced_runs(model, request))
        row_count += len(forced.runs) * (len(forced.tokens) + 1)
        if row_count >= model.config.max_outputs:
            yield from _compute_block(model, block, exact, reuse_cache)
            block, row_count = [], 0
    if block:
        yield from _compute_block(model, block, exact, reuse_cache)


def _prefetch_steering(model: Model, requests: Iterable[ScoreRequest]) -> Iterator[ScoreRequest]:
    for chunk in itertools.batched(requests, _PREFETCHED_REQUESTS, strict=False):
        model.prefetch_steering((request.prompt, request.steering) for request in chunk)
        yield from chunk


def _compute_block(model: Model, block: list[ForcedRuns], exact: bool, reuse_cache: bool) -> Iterator[Array]:
    runs = [*forced.runs for forced in block]
    rows = model.capture_rows(runs, [LOGITS], exact=exact, private=not reuse_cache)[LOGITS]
    run_logits = iter(np.split(rows, np.cumsum([len(run.read_positions) for run in runs])))
    for forced in block:
        yield forced.process_logits([next(run_logits) for _ in forced.runs])
