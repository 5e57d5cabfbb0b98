"""What the engine is asked to do: run token sequences, then capture rows or generate tokens."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from steer.architectures.sites import FINAL_NORM, LOGITS, HookPoint, Site
from steer.arrays import Array
from steer.graph.node import parse_block_index
from steer.interventions import Intervention
from steer.lora.adapter import LoraAdapter, LoraIntervention

type StepOutput = Mapping[HookPoint, Array]  # one row for each hook point
type RowCapture = Callable[[Sequence[Run], Sequence[HookPoint]], Mapping[HookPoint, Array]]
type FinishReason = Literal["end", "length", "error", "aborted"]

ALL_BLOCKS = 2**31  # more than any model has

_TOKEN_BITS = 32


def count_blocks_before(hook_point: HookPoint) -> int:
    """How many blocks are complete when the graph reaches `hook_point`."""
    return (
        ALL_BLOCKS
        if hook_point in (FINAL_NORM, LOGITS)
        else hook_point.layer + (hook_point.site == Site.RESID)
    )


def _count_unmodified_blocks(intervention: Intervention | LoraIntervention) -> int:
    if isinstance(intervention, Intervention):
        return count_blocks_before(intervention.hook_point)
    return min((parse_block_index(name) or 0 for name in intervention.adapter.factors), default=0)


class Variant(NamedTuple):
    """Everything besides the tokens that determines a row. `key` is 0 for an unmodified row."""

    key: int
    interventions: tuple[Intervention, ...]
    noise_seed: int
    adapter: LoraAdapter | None = None
    unmodified_block_count: int = ALL_BLOCKS
    uses_blas: bool = False  # not part of `key`, since it is the same for all the runs of a private call

    def compute_row_key(self, token: int) -> int:
        return self.key << _TOKEN_BITS | token


@dataclass(frozen=True)
class Run:
    """One token sequence, and what is applied to it."""

    tokens: Sequence[int]
    read_positions: Sequence[int] = ()
    interventions: tuple[Intervention | LoraIntervention, ...] = ()
    noise_seed: int = 0  # above 0: which sample of simulated quantisation noise to add
    padding: int = 0  # how many of the leading tokens are not part of the prompt
    uses_blas: bool = False  # for large batches that need not round as llama.cpp does; see `backend/blas.py`

    @functools.cached_property
    def _segments(self) -> tuple[list[int], list[Variant]]:
        """The positions at which the set of interventions changes, and the variant from each."""
        ranges = {intervention.positions for intervention in self.interventions}
        starts = sorted({0, *(each.start for each in ranges), *(each.stop for each in ranges)})
        return starts, [self._build_variant(start) for start in starts]

    def _build_variant(self, position: int) -> Variant:
        active = tuple(each for each in self.interventions if position in each.positions)
        if not active and not self.noise_seed:
            return Variant(0, (), 0, uses_blas=self.uses_blas)
        content = repr([self.noise_seed, *(each.compute_cache_key() for each in active)]).encode()
        adapters = [each.adapter for each in active if isinstance(each, LoraIntervention)]
        return Variant(
            int.from_bytes(hashlib.blake2b(content, digest_size=16).digest()),
            tuple(each for each in active if isinstance(each, Intervention)),
            self.noise_seed,
            functools.reduce(LoraAdapter.__add__, adapters) if adapters else None,
            0 if self.noise_seed else min(map(_count_unmodified_blocks, active)),
            self.uses_blas,
        )

    @property
    def unmodified_block_count(self) -> int:
        """How many of the first blocks give every position the states that the tokens alone would."""
        return min(variant.unmodified_block_count for variant in self._segments[1])

    def get_variant(self, position: int) -> Variant:
        starts, variants = self._segments
        return variants[bisect.bisect(starts, position) - 1]

    def compute_row_keys(self, tokens: Sequence[int], start: int = 0) -> list[int]:
        """Two sequences have equal KV cache entries for as long as their row keys are equal."""
        if not self.interventions and not self.noise_seed:
            return list(tokens)
        return [
            self.get_variant(position).compute_row_key(token) for position, token in enumerate(tokens, start)
        ]

    @functools.cached_property
    def row_keys(self) -> list[int]:
        return self.compute_row_keys(self.tokens)


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = itertools.compress(itertools.count(), map(int.__ne__, first, second, strict=False))
    return next(mismatches, min(len(first), len(second)))


def count_prefixes(sequences: Iterable[Sequence[int]]) -> int:
    """The distinct prefixes that are not empty: the rows that `sequences` need if they share all they can."""
    ordered = sorted(set(map(tuple, sequences)))
    return sum(map(len, ordered)) - sum(itertools.starmap(count_common_prefix, itertools.pairwise(ordered)))


class CaptureBuffer:
    """(row, ...) arrays, one for each hook point, that many requests fill."""

    def __init__(self, hook_points: Sequence[HookPoint], row_count: int, max_length: int) -> None:
        self.hook_points, self._row_count, self._max_length = hook_points, row_count, max_length
        self.arrays: dict[HookPoint, Array] = {}

    def store_rows(self, hook_point: HookPoint, indices: Sequence[int], rows: Array) -> None:
        if hook_point.site == Site.PATTERN:  # the columns are cache cells, padded with masked ones
            rows = rows[..., : self._max_length]
            rows = np.pad(rows, [(0, 0), (0, 0), (0, self._max_length - rows.shape[-1])])
        if hook_point not in self.arrays:
            self.arrays[hook_point] = np.empty((self._row_count, *rows.shape[1:]), np.float32)
        self.arrays[hook_point][indices] = rows


class Capture(NamedTuple):
    """Copy the rows at `positions` into `buffer`, from `offset` on."""

    buffer: CaptureBuffer
    positions: Sequence[int]
    offset: int


class BlockInput(NamedTuple):
    """The unmodified residual stream before block `first_layer`, so that lower blocks need not run."""

    first_layer: int
    states: Array  # (token, width)

    @property
    def hook_point(self) -> HookPoint:
        return HookPoint(Site.RESID, self.first_layer - 1)


class TokenSampler(Protocol):
    @property
    def hook_points(self) -> tuple[HookPoint, ...]:
        """What `sample_token` needs. It includes the logits."""

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        """The next token, from each run's output. The outputs must not be modified."""


@dataclass(eq=False)
class Request:
    """Either `captures` on one run, or up to `max_tokens` from a `sampler`.

    With CFG there are two runs. They are scheduled together, and each is fed every sampled token.
    """

    runs: Sequence[Run]
    captures: Sequence[Capture] = ()
    sampler: TokenSampler | None = None
    max_tokens: int = 0
    on_finish: Callable[[], None] | None = None  # may be called repeatedly, and from any thread
    # Skipped blocks write no keys or values, so all requests of a private call need the same `first_layer`.
    block_input: BlockInput | None = None

    tokens: list[int] = field(default_factory=list, init=False)  # generated so far
    _finish_reason: FinishReason | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
    is_isolated: bool = field(default=False, init=False)  # it failed in a shared batch, and now runs alone

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._finish_reason

    @finish_reason.setter
    def finish_reason(self, reason: FinishReason) -> None:
        self._finish_reason = reason
        if self.on_finish:
            self.on_finish()

    @property
    def cell_count(self) -> int:
        """The most KV cells that it can occupy. The last sampled token is never run."""
        return sum(len(run.tokens) + max(0, self.max_tokens - 1) for run in self.runs)

    def finish_after_next_token(self) -> None:
        """For its sampler: the token being sampled is kept, and is never run. The reason is "length"."""
        self.max_tokens = len(self.tokens) + 1

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"  # set last, since other threads poll it without the lock

    def abort(self) -> None:
        """Safe from any thread, and from a finaliser: the scheduler frees the request at its next step."""
        self.finish_reason = self.finish_reason or "aborted"
