"""One long-lived KV cache, for requests that arrive at any time.

The eval callback cannot be detached. So the cache moves to a context with one as soon as the requests differ
in their steering, and back once llama.cpp alone has been sufficient for a while.
"""

import contextlib
from collections.abc import Callable, Hashable

from steer.backend.config import MemoryType
from steer.backend.context import ContextCapacity, ContextType
from steer.backend.loaded_model import LoadedModel
from steer.engine.request import Request
from steer.engine.runner import ModelRunner
from steer.engine.worker import Worker
from steer.errors import ClosedError, LimitError

_INITIAL_CELLS = 2048
_MAX_SEQUENCES = 63
_MAX_RECURRENT_SEQUENCES = 15  # each has its own state, which is allocated at once
_DETACH_DELAY_STEPS = 32  # a move copies the cache, so it must not follow every change in the load


class ContinuousBatcher:
    """Its methods, and `abort` of its requests, must all be called from one thread.

    The cache grows on demand to `max_cell_count`, and beyond that only for one larger request.
    """

    def __init__(
        self,
        model: LoadedModel,
        runner: ModelRunner,
        is_native: Callable[[Request], bool],
        max_cell_count: int,
    ) -> None:
        self._model, self._is_native, self._max_cell_count = model, is_native, max_cell_count
        is_recurrent = model.config.memory_type is not MemoryType.ATTENTION
        max_sequences = _MAX_RECURRENT_SEQUENCES if is_recurrent else _MAX_SEQUENCES
        capacity = ContextCapacity(
            min(_INITIAL_CELLS, max_cell_count), min(max_sequences, model.config.max_sequences)
        )
        self._worker = Worker(model, runner, ContextType(has_callback=False, is_exact=False), capacity)
        self._native_keys: dict[Request, Hashable | None] = {}  # None: it needs the callback
        self._native_step_count = 0

    @property
    def has_callback(self) -> bool:
        return self._worker.context_type.has_callback

    def add_request(self, request: Request) -> None:
        """Raises `LimitError` if there is no memory for this request even alone."""
        cache = self._worker.cache
        unfinished = [*self._worker.scheduler.list_requests(), request]
        running = self._worker.scheduler.list_running_requests()
        demand = cache.used_cell_count + sum(each.cell_count for each in unfinished if each not in running)
        with self._model.handle.acquire_lock():
            if demand > cache.capacity.cell_count:
                with contextlib.suppress(LimitError):  # requests then wait, and evict cached sequences
                    self._grow_cache(min(1 << (demand - 1).bit_length(), self._max_cell_count))
            self._grow_cache(request.cell_count)
        steering = tuple((each.compute_cache_key(), each.positions) for each in request.runs[0].interventions)
        self._native_keys[request] = steering if self._is_native(request) else None
        self._worker.scheduler.add_request(request)

    def _grow_cache(self, cell_count: int) -> None:
        self._worker.grow_cache(ContextCapacity(cell_count, sequence_count=1))

    def run_step(self) -> int:
        """Run one batch, and return its row count. The caller polls its requests for tokens."""
        with self._model.handle.acquire_lock():
            self._worker.scheduler.release_finished_requests()
            self._native_keys = {
                each: self._native_keys[each] for each in self._worker.scheduler.list_requests()
            }
            if not self._native_keys:
                return 0
            self._update_context_type()
            return self._worker.run_step()

    def _update_context_type(self) -> None:
        # A request that failed in a shared batch runs alone, where llama.cpp can apply any adapter.
        first = next(iter(self._native_keys))
        keys = {self._native_keys[first]} if first.is_isolated else set(self._native_keys.values())
        needs_callback = len(keys) > 1 or None in keys
        self._native_step_count = 0 if needs_callback else self._native_step_count + 1
        if needs_callback:
            self._worker.set_callback(True)
        elif first.is_isolated or self._native_step_count > _DETACH_DELAY_STEPS:
            with contextlib.suppress(LimitError):  # the callback only costs time
                self._worker.set_callback(False)

    def close(self) -> None:
        with contextlib.suppress(ClosedError):  # closing the model has freed the context
            self._worker.cache.context.close()
