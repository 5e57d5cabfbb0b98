"""Continuous batching: requests are admitted in order of arrival, and join or leave between any two batches.

Admission reserves every cell that a request can use, so a running request never waits for memory. This module
makes no native call.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from steer.architectures.sites import HookPoint
from steer.arrays import Array
from steer.backend.config import MemoryType, ModelConfig
from steer.engine import batching
from steer.engine.batching import Read, Row
from steer.engine.kv_cache import CachedPrefix, CachedSequence, KVCacheManager, PrefixNode
from steer.engine.product_sharing import can_share_products, sort_duplicates_last
from steer.engine.request import CaptureBuffer, Request, Run, StepOutput
from steer.graph.layout import Capability, GraphLayout


@dataclass(eq=False)
class _RunState:
    sequence: CachedSequence
    output: StepOutput | None = None  # of its last row, until the sampler takes it


@dataclass(eq=False)
class _ReadGroup:
    """The rows of a batch that go to one capture buffer, or to samplers that need the same hook points."""

    row_indices: list[int] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    target_indices: list[int] = field(default_factory=list)  # in the buffer, or in the request's runs
    reads: list[Read] = field(default_factory=list)

    def add_row(self, row_index: int, request: Request, target_index: int) -> None:
        self.row_indices.append(row_index)
        self.requests.append(request)
        self.target_indices.append(target_index)


class ScheduledBatch(NamedTuple):
    rows: list[Row]
    groups: Mapping[CaptureBuffer | tuple[HookPoint, ...], _ReadGroup]

    @property
    def reads(self) -> list[Read]:
        return [read for group in self.groups.values() for read in group.reads]


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        config: ModelConfig,
        layout: GraphLayout,
        *,
        is_end_token: Callable[[int], bool],
    ) -> None:
        self._cache, self._config = cache, config
        self._is_end_token, self._needs_output_row = is_end_token, layout.needs_output_row
        self._can_share = Capability.SHARED_BATCHES in layout.capabilities
        self._can_share_products = can_share_products(config, layout)
        self._outputs_every_row = Capability.OUTPUT_SELECTION not in layout.capabilities
        self.is_private = False  # no other call may add requests, or reuse what is cached
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, list[_RunState]] = {}
        self._pending_rows: dict[PrefixNode, Row] = {}  # oldest first, so parents precede children

    def add_request(self, request: Request) -> None:
        self._waiting.append(request)

    def list_requests(self) -> list[Request]:
        """Those that have not finished."""
        return [request for request in (*self._running, *self._waiting) if not request.finish_reason]

    def schedule_batch(self) -> ScheduledBatch | None:
        self.release_finished_requests()
        self._admit_requests()
        if not self._pending_rows:
            return None
        if self.is_private and not self._waiting:  # nothing can reuse them, and attention would scan them
            self._cache.evict_idle_sequences()
        rows = self._select_rows()
        groups: dict[CaptureBuffer | tuple[HookPoint, ...], _ReadGroup] = defaultdict(_ReadGroup)
        for request in self._running:  # a batch runs as deep as any request reads, even if not in this batch
            for capture in request.captures:
                groups.setdefault(capture.buffer, _ReadGroup())
            if request.sampler:
                groups.setdefault(request.sampler.hook_points, _ReadGroup())
        for row_index, row in enumerate(rows):
            for request, buffer, buffer_index in row.captures:
                groups[buffer].add_row(row_index, request, buffer_index)
            for request, run_index in row.ending_runs:
                if request.sampler:
                    groups[request.sampler.hook_points].add_row(row_index, request, run_index)
        for target, group in groups.items():
            hook_points = target.hook_points if isinstance(target, CaptureBuffer) else target
            group.reads = [Read(hook_point, group.row_indices) for hook_point in hook_points]
        return ScheduledBatch(rows, groups)

    def _select_rows(self) -> list[Row]:
        config, max_rows = self._config, batching.choose_row_limit(self._running)
        pending: Iterable[Row] = self._pending_rows.values()
        if not self._cache.context.type.has_callback:  # its control vector applies to the whole batch
            _, pending = next(itertools.groupby(pending, lambda row: row.variant.key))
        if config.memory_type is MemoryType.ATTENTION and self._can_share:
            rows = batching.select_attention_rows(pending, max_rows, config.max_outputs)
            return sort_duplicates_last(rows) if self._can_share_products else rows
        max_chains = (
            config.max_sequences if config.memory_type is MemoryType.HYBRID and self._can_share else 1
        )
        return batching.select_recurrent_rows(pending, max_rows, config.max_outputs, max_chains)

    def record_output(self, batch: ScheduledBatch, output: Mapping[Read, Array]) -> None:
        """Deliver a batch's rows, and sample the next token of each request whose runs all have an output."""
        for row in batch.rows:
            self._cache.mark_computed(row.node)
            del self._pending_rows[row.node]
        for target, group in batch.groups.items():
            if isinstance(target, CaptureBuffer):
                for read in group.reads if group.row_indices else ():
                    target.store_rows(read.hook_point, group.target_indices, output[read])
                continue
            for index, (request, run_index) in enumerate(
                zip(group.requests, group.target_indices, strict=True)
            ):
                if request in self._running:
                    step_output = {read.hook_point: output[read][index] for read in group.reads}
                    self._running[request][run_index].output = step_output
        for request in dict.fromkeys(request for row in batch.rows for request, _ in row.ending_runs):
            if request.sampler:
                self._sample_token(request)
            else:
                request.finish_reason = request.finish_reason or "end"
        self.release_finished_requests()

    def record_failure(self, suspects: Iterable[Request], error: Exception) -> None:
        """Rerun each suspect alone, and fail it only if it fails then.

        A NaN in one sequence's cells can spread to the rest of its batch, so the whole cache is discarded.
        """
        for request in dict.fromkeys(suspects):
            if request.is_isolated:
                request.fail(error)
            request.is_isolated = True
        self.preempt_requests()

    def preempt_requests(self) -> None:
        """Empty the cache. Running requests return to the queue, and keep the tokens that they have."""
        self._waiting.extendleft(reversed(self._running))
        self._running.clear()
        self._pending_rows.clear()
        self._cache.clear_cache()

    def list_running_requests(self) -> list[Request]:
        return list(self._running)

    def release_finished_requests(self) -> None:
        for request in [request for request in self._running if request.finish_reason]:
            self._release_states(self._running.pop(request))
        while self._waiting and self._waiting[0].finish_reason:
            self._waiting.popleft()

    def _release_states(self, states: Iterable[_RunState]) -> None:
        for state in states:
            uncomputed_nodes = state.sequence.nodes[state.sequence.computed_length :]
            self._cache.release_sequence(state.sequence)
            for node in uncomputed_nodes:
                if not node.sequence_ids:
                    del self._pending_rows[node]

    def _admit_requests(self) -> None:
        while self._waiting:
            request = self._waiting[0]
            if not request.finish_reason:
                if self._running and (request.is_isolated or next(iter(self._running)).is_isolated):
                    return
                if request.is_isolated:
                    self._cache.clear_cache()
                if not self._admit_request(request):
                    return
            self._waiting.popleft()

    def _admit_request(self, request: Request) -> bool:
        states: list[_RunState] = []
        for run in request.runs:
            if not (state := self._allocate_run(request, run)):
                self._release_states(states)
                return False
            states.append(state)
        self._running[request] = states
        for run_index, state in enumerate(states):
            if not state.output:
                self._watch_last_row(request, run_index)
        for buffer, positions, offset in request.captures:
            is_output = any(map(self._needs_output_row, buffer.hook_points))
            for buffer_index, position in enumerate(positions, offset):
                row = self._pending_rows[states[0].sequence.nodes[position]]
                row.captures.append((request, buffer, buffer_index))
                row.is_output |= is_output
        if request.sampler:
            self._sample_token(request)  # possible at once if every run's prompt output was cached
        return True

    def _allocate_run(self, request: Request, run: Run) -> _RunState | None:
        keys = run.row_keys + run.compute_row_keys(request.tokens, len(run.tokens))
        prefix, output = self._find_prefix(request, keys)
        if prefix.source and len(prefix.nodes) == len(keys) and not request.sampler:
            prefix.source.user_count += 1  # all of its rows are pending in that sequence, so it needs no id
            return _RunState(prefix.source)
        final_length = len(run.tokens) + max(0, request.max_tokens - 1)
        if not (sequence := self._cache.allocate_sequence(prefix, final_length - len(prefix.nodes))):
            return None
        for token in [*run.tokens, *request.tokens][len(prefix.nodes) :]:
            self._append_row(sequence, request, run, token)
        return _RunState(sequence, output)

    def _find_prefix(self, request: Request, keys: list[int]) -> tuple[CachedPrefix, StepOutput | None]:
        """The nodes to share, and the last row's output if a sequence with this prompt has kept it."""
        if not self._can_share:
            return CachedPrefix(), None
        if request.sampler:
            whole = self._cache.find_longest_prefix(keys, len(keys))
            if len(whole.nodes) == len(keys) and whole.source and whole.source.prompt_output:
                node, output = whole.source.prompt_output
                if node is whole.nodes[-1] and output.keys() >= set(request.sampler.hook_points):
                    return whole, output
        first_read = min((min(capture.positions) for capture in request.captures), default=len(keys) - 1)
        prefix = self._cache.find_longest_prefix(keys, first_read)
        if self._config.memory_type is MemoryType.RECURRENT and prefix.computed_length < len(prefix.nodes):
            return CachedPrefix(), None  # llama.cpp cannot give one row to several purely recurrent sequences
        # Quantised activations amplify rounding, so the order of unrelated prompts could change their text.
        if self._config.is_quantized and prefix.source and prefix.source.prompt_output and not self._running:
            cached_prompt_length = prefix.source.prompt_output[0].position + 1
            if len(prefix.nodes) < cached_prompt_length:
                max_length = batching.limit_reused_length(len(keys), cached_prompt_length)
                prefix = self._cache.find_longest_prefix(keys, min(first_read, max_length))
        return prefix, None

    def _append_row(self, sequence: CachedSequence, request: Request, run: Run, token: int) -> None:
        variant = run.get_variant(len(sequence.nodes))
        node = self._cache.append_node(sequence, token, variant)
        self._pending_rows[node] = Row(node, token, variant, self._outputs_every_row, request.block_input)

    def _watch_last_row(self, request: Request, run_index: int) -> None:
        length = len(request.runs[run_index].tokens) + len(request.tokens)
        row = self._pending_rows[self._running[request][run_index].sequence.nodes[length - 1]]
        row.ending_runs.append((request, run_index))
        row.is_output |= request.sampler is not None

    def _sample_token(self, request: Request) -> None:
        states = self._running.get(request, [])
        outputs = [state.output for state in states if state.output]
        if request.finish_reason or not request.sampler or len(outputs) < len(request.runs):
            return
        for state, output in zip(states, outputs, strict=True):
            state.output = None
            if not request.tokens:
                copies = {hook_point: row.copy() for hook_point, row in output.items()}  # not the whole batch
                state.sequence.prompt_output = state.sequence.nodes[-1], copies
        try:
            token = request.sampler.sample_token(outputs)
        except Exception as error:
            request.fail(error)
            return
        if self._is_end_token(token):
            request.finish_reason = "end"
            return
        request.tokens.append(token)
        if len(request.tokens) == request.max_tokens:
            request.finish_reason = "length"
            return
        for run_index, (run, state) in enumerate(zip(request.runs, states, strict=True)):
            self._append_row(state.sequence, request, run, token)
            self._watch_last_row(request, run_index)
