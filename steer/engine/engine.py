"""The engine assigns requests to workers, and steps a worker until the caller's requests are finished.

A result must not depend on earlier calls by more than rounding, and a measurement not at all. So a call that
finds no long cached prefix starts from an empty cache, and a private call always does.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from steer import progress
from steer.architectures.sites import LOGITS, Site
from steer.backend.context import MAX_BATCH_ROWS, ContextCapacity, ContextType
from steer.backend.loaded_model import LoadedModel
from steer.backend.unembedding import Unembedding
from steer.engine.batcher import ContinuousBatcher
from steer.engine.quantization_noise import create_noise
from steer.engine.request import Request, count_common_prefix
from steer.engine.runner import ModelRunner
from steer.engine.worker import Worker
from steer.graph.layout import Capability, GraphLayout
from steer.interventions import Intervention
from steer.lora.adapter import LoraIntervention

_STOCK_CONTEXT = ContextType(has_callback=False, is_exact=False)
_MAX_GENERATION_CAPACITY = ContextCapacity(cell_count=4096, sequence_count=32)


class Engine:
    """`min_reused_tokens` is the shortest prefix for which a call keeps the cache of earlier calls.

    A product is shared between rows if that saves each thread `min_saved_multiplications`: fewer take less
    time than the callback.
    """

    def __init__(
        self,
        model: LoadedModel,
        layout: GraphLayout,
        *,
        min_reused_tokens: int = 32,
        min_saved_multiplications: int = 2**17,
    ) -> None:
        self.model, self._min_reused_tokens = model, min_reused_tokens
        self.layout = layout
        self.noise = create_noise(model)
        self._runner = ModelRunner(model, layout, self.noise, min_saved_multiplications)
        self._workers: list[Worker] = []  # least recently used first

    @functools.cached_property
    def unembedding(self) -> Unembedding:
        return Unembedding(self.model.weights, self.layout, self.model.config.threads)

    def run_requests(
        self,
        requests: Sequence[Request],
        *,
        exact: bool = False,
        private: bool = True,
        raise_errors: bool = True,
    ) -> None:
        """Run `requests` to their ends.

        Args:
            exact: On a float model, use a float32 cache and no flash attention. Otherwise attention runs as
                in stock llama.cpp: up to 1.7 times as fast, and accurate to about three digits.
            private: Start from an empty cache, and share no batch or prefix with another call.
            raise_errors: Raise the first request's error. Otherwise each stays in its request.
        """
        if not requests:
            return
        # Sorted, shared prefixes are adjacent. Descending, a run precedes its own prefixes, which need no id.
        is_generation = requests[0].sampler is not None
        ordered = (
            requests
            if is_generation
            else sorted(requests, key=lambda each: each.runs[0].row_keys, reverse=True)
        )
        row_count = _count_rows(ordered)
        try:
            worker = self._add_requests(ordered, row_count, exact=exact, private=private)
            with progress.track_task("generating" if is_generation else "running", row_count) as advance:
                for request in requests:
                    while not request.finish_reason:
                        advance(self._run_step(worker, request))
                    if request.error and raise_errors:
                        raise request.error
        finally:
            for request in requests:
                request.abort()

    def stream_tokens(self, request: Request) -> Iterator[int]:
        """Yield the request's tokens as they are sampled. Closing the iterator aborts the request."""
        try:
            worker = self._add_requests([request], request.cell_count, exact=False, private=False)
            for index in itertools.count():
                while index == len(request.tokens) and not request.finish_reason:
                    self._run_step(worker, request)
                if index == len(request.tokens):
                    break
                yield request.tokens[index]
        finally:
            request.abort()
        if request.error:
            raise request.error

    def create_batcher(self, max_cell_count: int) -> ContinuousBatcher:
        """A KV cache that no other call uses or evicts. The caller steps it, and closes it."""
        return ContinuousBatcher(self.model, self._runner, self._is_native_request, max_cell_count)

    def _run_step(self, worker: Worker, request: Request) -> int:
        with self.model.handle.acquire_lock():
            return 0 if request.finish_reason else worker.run_step()  # another thread may have finished it

    def _add_requests(
        self, requests: Sequence[Request], row_count: int, *, exact: bool, private: bool
    ) -> Worker:
        with self.model.handle.acquire_lock():
            for worker in self._workers:
                worker.scheduler.release_finished_requests()
            context_type = self._choose_context_type(requests, exact)
            capacity = self._choose_capacity(requests, row_count)
            shared = None if private else self._find_shared_worker(context_type, requests[0])
            if shared:
                members = [*shared.scheduler.list_requests(), *requests]
                joint_capacity = self._choose_capacity(members, sum(each.cell_count for each in members))
                shared.grow_cache(joint_capacity if len(members) > len(requests) else capacity)
            worker = shared or self._acquire_empty_worker(context_type, capacity)
            worker.scheduler.is_private = private
            self._workers = [*(other for other in self._workers if other is not worker), worker]
            for request in requests:
                worker.scheduler.add_request(request)
            return worker

    def _choose_context_type(self, requests: Sequence[Request], exact: bool) -> ContextType:
        """A request that is alone, and needs only a vector, an adapter and logits, needs no callback."""
        first = requests[0]
        if (
            len(requests) == 1
            and self._is_native_request(first)
            and all(worker.is_idle for worker in self._list_shared_workers())
        ):
            return _STOCK_CONTEXT
        # A 16-bit cache adds nothing to a quantised model's error. Flash attention has no pattern.
        is_exact = _reads_patterns(first) or (exact and not self.model.config.is_quantized)
        return ContextType(has_callback=True, is_exact=is_exact)

    def _is_native_request(self, request: Request) -> bool:
        return (
            len(request.runs) == 1
            and request.sampler is not None
            and request.sampler.hook_points == (LOGITS,)
            and all(map(self._is_native, request.runs[0].interventions))
        )

    def _is_native(self, intervention: Intervention | LoraIntervention) -> bool:
        """Whether llama.cpp can apply it with no callback."""
        return isinstance(intervention, LoraIntervention) or (
            intervention.is_control_vector and Capability.NATIVE_CONTROL_VECTOR in self.layout.capabilities
        )

    def _choose_capacity(self, requests: Sequence[Request], row_count: int) -> ContextCapacity:
        largest = max(request.cell_count for request in requests)
        if any(request.sampler for request in requests):
            # Their common prefixes may be evicted, so each request counts in full.
            row_count = sum(request.cell_count for request in requests)
            max_cells, max_sequences = _MAX_GENERATION_CAPACITY
        else:
            # Each row attends over every cell in use, so a larger cache would cost more than it shares.
            max_cells = max(MAX_BATCH_ROWS, 2 * largest)
            # A pattern's columns are cells, which equal positions only for one sequence in an empty cache.
            max_sequences = 1 if _reads_patterns(requests[0]) else len(requests)
        run_count = sum(len(request.runs) for request in requests)
        sequence_count = min(run_count, max_sequences, self.model.config.max_sequences)
        return ContextCapacity(max(largest, min(row_count, max_cells)), sequence_count)

    def _list_shared_workers(self) -> list[Worker]:
        return [worker for worker in self._workers if not worker.scheduler.is_private]

    def _find_shared_worker(self, context_type: ContextType, request: Request) -> Worker | None:
        """A worker that is running other calls' requests, or else the one with most of this prompt."""
        candidates = [worker for worker in self._list_shared_workers() if worker.context_type == context_type]
        for worker in candidates:
            if not worker.is_idle:
                return worker
        lengths = {worker: max(map(worker.count_cached_tokens, request.runs)) for worker in candidates}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return best if best and lengths[best] >= self._min_reused_tokens else None

    def _acquire_empty_worker(self, context_type: ContextType, capacity: ContextCapacity) -> Worker:
        """Reset or replace an idle worker. One stock worker keeps its cache, for a second conversation."""
        idle = [worker for worker in self._workers if worker.context_type == context_type and worker.is_idle]
        if context_type == _STOCK_CONTEXT:
            cached = [
                worker
                for worker in idle
                if not worker.scheduler.is_private and worker.cache.used_cell_count >= self._min_reused_tokens
            ]
            idle = [worker for worker in idle if worker not in cached[-1:]]
        selected = next((worker for worker in idle if worker.fits_capacity(capacity)), None)
        for worker in idle:
            if worker is not selected:
                self._workers.remove(worker)
                worker.cache.context.close()
        if not selected:
            return Worker(self.model, self._runner, context_type, capacity)
        selected.reset_cache(capacity)
        return selected


def _reads_patterns(request: Request) -> bool:
    return any(
        point.site == Site.PATTERN for capture in request.captures for point in capture.buffer.hook_points
    )


def _count_rows(requests: Sequence[Request]) -> int:
    """The rows to compute, if each request shares its prefix with the one before it."""
    first_runs = [request.runs[0] for request in requests]
    shared_count = sum(
        count_common_prefix(previous.row_keys, current.row_keys)
        for previous, current in itertools.pairwise(first_runs)
    )
    return sum(request.cell_count for request in requests) - shared_count
