"""One context, with the scheduler and KV cache manager that use it."""

from collections.abc import Mapping

import numpy as np

from steer.architectures.sites import LOGITS
from steer.arrays import Array
from steer.backend.context import Context, ContextCapacity, ContextType
from steer.backend.loaded_model import LoadedModel
from steer.engine.batching import Read
from steer.engine.kv_cache import KVCacheManager
from steer.engine.request import Request, Run
from steer.engine.runner import ModelRunner
from steer.engine.scheduler import ScheduledBatch, Scheduler
from steer.errors import create_non_finite_error

_CELL_ALIGNMENT = 256  # llama.cpp pads its cache to this
_MAX_OVERSIZE = 4  # a context this many times larger than a job is replaced, to return its memory


class Worker:
    def __init__(
        self, model: LoadedModel, runner: ModelRunner, context_type: ContextType, capacity: ContextCapacity
    ) -> None:
        self._model, self._runner, self.context_type = model, runner, context_type
        self.cache = KVCacheManager(self._create_context(capacity), capacity, model.config)
        self.scheduler = Scheduler(
            self.cache,
            model.config,
            runner.layout,
            is_end_token=model.tokenizer.is_end_token,
        )

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.list_requests()

    def _create_context(self, capacity: ContextCapacity) -> Context:
        cell_count = -(-capacity.cell_count // _CELL_ALIGNMENT) * _CELL_ALIGNMENT
        # A power of two, with one spare id. Other counts misalign llama.cpp's buffers, which costs about 15%.
        id_count = 1 << capacity.sequence_count.bit_length()
        return Context(self._model, self.context_type, ContextCapacity(cell_count, id_count))

    def _can_hold(self, capacity: ContextCapacity) -> bool:
        allocated = self.cache.context.capacity
        return (
            capacity.cell_count <= allocated.cell_count and capacity.sequence_count < allocated.sequence_count
        )

    def fits_capacity(self, capacity: ContextCapacity) -> bool:
        max_cell_count = _MAX_OVERSIZE * max(_CELL_ALIGNMENT, capacity.cell_count)
        return self._can_hold(capacity) and self.cache.context.capacity.cell_count <= max_cell_count

    def reset_cache(self, capacity: ContextCapacity) -> None:
        """Empty an idle worker. Its batches then depend on `capacity`, not on the size of its context."""
        self.scheduler.preempt_requests()
        self.cache.capacity = capacity

    def grow_cache(self, capacity: ContextCapacity) -> None:
        """Keep every sequence, and hold at least `capacity`. Doubling bounds the total cost of the copies."""
        capacity = ContextCapacity(*map(max, capacity, self.cache.capacity, strict=True))
        if not self._can_hold(capacity):
            cell_count = self.cache.context.capacity.cell_count
            if capacity.cell_count > cell_count:
                cell_count = max(
                    capacity.cell_count, min(2 * cell_count, self._model.config.trained_context_length)
                )
            self._move_cache(self._create_context(capacity._replace(cell_count=cell_count)))
        self.cache.capacity = capacity

    def set_callback(self, has_callback: bool) -> None:
        """Keep every sequence, in a context with or without the eval callback."""
        if has_callback != self.context_type.has_callback:
            context_type = self.context_type._replace(has_callback=has_callback)
            self._move_cache(Context(self._model, context_type, self.cache.context.capacity))

    def _move_cache(self, context: Context) -> None:
        previous = self.cache.context
        try:
            context.copy_memory_from(previous)
            self.cache.context, self.context_type = context, context.type
        finally:
            (previous if self.cache.context is context else context).close()

    def count_cached_tokens(self, run: Run) -> int:
        return self.cache.find_longest_prefix(run.row_keys, len(run.tokens)).computed_length

    def run_step(self) -> int:
        """Run one batch, and return its row count. A failure ends only the requests that cause it."""
        try:
            batch = self.scheduler.schedule_batch()
            if batch:
                self._execute_batch(batch)
        except BaseException:  # such as Ctrl-C: the cache may be half written
            self.scheduler.preempt_requests()
            raise
        return len(batch.rows) if batch else 0

    def _execute_batch(self, batch: ScheduledBatch) -> None:
        try:
            output = self._runner.execute_batch(self.cache.context, batch.rows, batch.reads)
        except Exception as error:
            self.scheduler.record_failure(self.scheduler.list_running_requests(), error)
            return
        if suspects := _find_non_finite_requests(batch, output):
            has_logits = any(read.hook_point == LOGITS for read in output)
            self.scheduler.record_failure(
                suspects, create_non_finite_error("logits" if has_logits else "states")
            )
        else:
            self.scheduler.record_output(batch, output)


def _find_non_finite_requests(batch: ScheduledBatch, output: Mapping[Read, Array]) -> list[Request]:
    return [
        group.requests[index]
        for group in batch.groups.values()
        if group.requests
        for read in group.reads
        for index in np.flatnonzero(~np.isfinite(output[read]).reshape(len(group.requests), -1).all(1))
    ]
