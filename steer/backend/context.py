"""One llama.cpp context: its KV cache, its native steering, its eval callback and its decode call."""

import ctypes
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from steer import limits
from steer.arrays import Array
from steer.backend import bindings
from steer.backend.bindings import llama
from steer.backend.cache_buffers import CacheBuffer, parse_cache_buffers
from steer.backend.config import MemoryType, ModelConfig
from steer.backend.control_vector import set_control_vector
from steer.backend.graph_node import GraphNode
from steer.backend.loaded_model import LoadedModel
from steer.backend.native_adapter import NativeAdapter
from steer.backend.placement import MemoryUse
from steer.errors import ModelError
from steer.lora.adapter import LoraAdapter

MAX_BATCH_ROWS = 512

# It omits llama.cpp's last argument, the user data, which ctypes would convert for every node.
_EvalCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)

type _NodeTable = dict[int, GraphNode | None]  # by address; None if the observer does not watch the node


class ContextType(NamedTuple):
    has_callback: bool  # the eval callback cannot be detached, and costs time even when it does nothing
    is_exact: bool  # a float32 cache and no flash attention


class ContextCapacity(NamedTuple):
    cell_count: int  # a cell holds one token's keys and values
    sequence_count: int


_MIN_CAPACITY = ContextCapacity(cell_count=256, sequence_count=1)
_MAX_UNCHECKED_CAPACITY = ContextCapacity(cell_count=512, sequence_count=32)


class TokenBatch(NamedTuple):
    """One item of each field per row. A row that belongs to several sequences is computed once."""

    tokens: Array
    positions: Array
    sequence_ids: Sequence[Sequence[int]]
    is_output: Array  # the last block drops the other rows, and they get no logits


class NodeObserver(Protocol):
    # While llama.cpp reuses a graph, as it does in generation, an observer whose key equals the last one's is
    # offered only the nodes that were watched then, and as the same objects.
    watch_key: object

    def is_watched(self, node: GraphNode) -> bool:
        """Whether to call `process_node` once `node` is computed."""

    def process_node(self, node: GraphNode) -> bool:
        """Read or change `node`, and return whether the rest of the graph is needed."""


def _build_params(config: ModelConfig, capacity: ContextCapacity, *, is_exact: bool) -> Any:
    params = llama.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.kv_unified = *capacity, True
    params.n_batch = params.n_ubatch = MAX_BATCH_ROWS
    params.n_outputs_max = config.max_outputs
    params.n_threads = params.n_threads_batch = config.threads
    params.offload_kqv = params.op_offload = config.is_offloaded
    if is_exact:
        params.type_k = params.type_v = bindings.F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return params


def _create_pointer(model: LoadedModel, params: Any, description: str, device_bytes: int = 0) -> int:
    if pointer := llama.llama_init_from_model(model.handle.pointer, params):
        return pointer
    if model.config.is_offloaded and bindings.has_allocation_error():
        raise model.placement.create_capacity_error(description, device_bytes)
    raise ModelError(f"llama.cpp could not make a context: {bindings.get_native_error()}")


def _list_cache_buffers(model: LoadedModel, is_exact: bool) -> list[CacheBuffer]:
    """The buffers of the smallest context. Their sizes follow from each architecture's code, not the file."""
    if is_exact not in model.cache_buffers:
        params = _build_params(model.config, _MIN_CAPACITY, is_exact=is_exact)
        params.n_batch = params.n_ubatch = params.n_outputs_max = 1
        with bindings.capture_log() as log_lines:
            llama.llama_free(_create_pointer(model, params, "the smallest context"))
        model.cache_buffers[is_exact] = parse_cache_buffers(log_lines)
    return model.cache_buffers[is_exact]


def _needs_memory_check(config: ModelConfig, capacity: ContextCapacity) -> bool:
    """A small KV cache on the host is not much larger than the one that the estimate allocates."""
    is_small = all(map(operator.le, capacity, _MAX_UNCHECKED_CAPACITY, strict=True))
    return config.is_offloaded or config.memory_type is not MemoryType.ATTENTION or not is_small


def estimate_memory_use(model: LoadedModel, capacity: ContextCapacity, *, is_exact: bool) -> MemoryUse:
    """The parts of a context that grow with `capacity`. The caller holds the model's lock."""
    # Without flash attention, a batch holds a float32 score for each head, row and cell.
    score_bytes = 4 * model.config.n_heads * MAX_BATCH_ROWS * capacity.cell_count if is_exact else 0
    host_bytes, device_bytes = score_bytes * model.placement.uses_cpu, score_bytes * model.config.is_offloaded
    for buffer in _list_cache_buffers(model, is_exact):
        scale = capacity.cell_count / _MIN_CAPACITY.cell_count if buffer.grows_with_cells else 1
        scale *= capacity.sequence_count if buffer.grows_with_sequences else 1
        if buffer.is_on_host:
            host_bytes += round(scale * buffer.byte_count)
        else:
            device_bytes += round(scale * buffer.byte_count)
    return MemoryUse(host_bytes, device_bytes)


class Context:
    def __init__(self, model: LoadedModel, context_type: ContextType, capacity: ContextCapacity) -> None:
        self.type, self.capacity = context_type, capacity
        self._handle, self._config = model.handle, model.config
        self._observer: NodeObserver | None = None
        self._callback_error: BaseException | None = None
        self._pending_signals: list[int] = []
        self._output_count = 0
        self.steering_key: int | None = 0  # 0: none; None: unknown
        self._callback = _EvalCallback(self._handle_callback)
        self._nodes: _NodeTable = {}
        self._previous_nodes: _NodeTable | None = None  # the last batch's, until this batch's first node
        self._watch_key: object = None
        self._graph_reuse_count = 0

        params = _build_params(model.config, capacity, is_exact=context_type.is_exact)
        # An RPC server discards its cached graphs whenever a buffer is freed, and disconnects if the client
        # then asks for one. With a callback, the client sends each graph anew.
        self._uses_rpc = model.placement.uses_rpc
        if context_type.has_callback or self._uses_rpc:
            params.cb_eval = ctypes.cast(self._callback, llama.ggml_backend_sched_eval_callback)
        description = f"a context of {capacity.cell_count:,} tokens"
        if model.config.memory_type is not MemoryType.ATTENTION:
            description += f" and {capacity.sequence_count} recurrent states"
        with self._handle.acquire_lock(), bindings.guard_native_call():
            use = MemoryUse(0, 0)
            if _needs_memory_check(model.config, capacity):
                use = estimate_memory_use(model, capacity, is_exact=context_type.is_exact)
                model.placement.check_context(use, description)
            self._pointer = _create_pointer(model, params, description, use.device_bytes)
            self._handle.context_pointers.add(self._pointer)
            self._memory = llama.llama_get_memory(self._pointer)
            self._adapter = NativeAdapter(self._handle.pointer, self._pointer)
        if not self._memory:
            raise model.create_non_causal_error()

    def close(self) -> None:
        with self._handle.acquire_lock():
            self._adapter.set_adapter(None)
            self._handle.free_context(self._pointer)

    def clear_memory(self) -> None:
        # The data is zeroed too: a NaN in a masked cell would still reach the attention output.
        with self._handle.acquire_lock():
            llama.llama_memory_clear(self._memory, True)

    def copy_prefix(self, source_id: int, target_id: int, length: int) -> None:
        """Share the first `length` cells. Recurrent state is always shared whole."""
        with self._handle.acquire_lock():
            llama.llama_memory_seq_cp(self._memory, source_id, target_id, 0, length)

    def remove_sequence(self, sequence_id: int) -> None:
        with self._handle.acquire_lock():
            llama.llama_memory_seq_rm(self._memory, sequence_id, -1, -1)

    def get_first_position(self, sequence_id: int) -> int:
        """Above 0 once llama.cpp has overwritten cells that left a sliding window."""
        with self._handle.acquire_lock():
            return llama.llama_memory_seq_pos_min(self._memory, sequence_id)

    def copy_memory_from(self, source: Context) -> None:
        """Take over every sequence of a context of the same type and no greater capacity."""
        with self._handle.acquire_lock(), bindings.guard_native_call():
            byte_count = llama.llama_state_get_size(source._pointer)
            limits.check_available_memory(byte_count, "enlarging the KV cache")
            state = (ctypes.c_uint8 * byte_count)()
            byte_count = llama.llama_state_get_data(source._pointer, state, byte_count)
            if not byte_count or not llama.llama_state_set_data(self._pointer, state, byte_count):
                raise ModelError(f"llama.cpp could not copy its KV cache: {bindings.get_native_error()}")

    def set_steering(self, directions: Mapping[int, Array], adapter: LoraAdapter | None, key: int) -> None:
        """Each call makes llama.cpp rebuild its graphs, so compare `key` with `steering_key` first."""
        with self._handle.acquire_lock():
            self.steering_key = None
            set_control_vector(self._pointer, directions, self._config.n_layers, self._config.width)
            self._adapter.set_adapter(adapter)
            self.steering_key = key

    def decode_batch(self, batch: TokenBatch, observer: NodeObserver | None = None) -> None:
        """Run one batch. An exception or Ctrl-C inside the callback is raised once llama.cpp returns."""
        id_counts = np.fromiter(map(len, batch.sequence_ids), np.int32)
        ids = np.fromiter(itertools.chain.from_iterable(batch.sequence_ids), np.int32)
        columns: dict[str, Array] = {
            "token": np.ascontiguousarray(batch.tokens, np.int32),
            "pos": np.ascontiguousarray(batch.positions, np.int32),
            "n_seq_id": id_counts,
            "seq_id": ids.ctypes.data + ids.itemsize * (id_counts.cumsum(dtype=np.intp) - id_counts),
            "logits": np.ascontiguousarray(batch.is_output, np.int8),
        }
        native_batch = llama.llama_batch(n_tokens=len(batch.tokens))
        for name, pointer_type in llama.llama_batch._fields_:
            if name in columns:
                setattr(native_batch, name, ctypes.cast(columns[name].ctypes.data, pointer_type))
        with self._handle.acquire_lock(), bindings.guard_native_call() as self._pending_signals:
            self._handle.check_files()
            self._observer, self._output_count = observer, int(batch.is_output.sum())
            self._previous_nodes, self._nodes = self._nodes, {}
            try:
                status = llama.llama_decode(self._pointer, native_batch)
                if self._uses_rpc:  # no command may be pending when the connection is checked or closed
                    llama.llama_synchronize(self._pointer)
            finally:
                error, self._callback_error, self._observer = self._callback_error, None, None
        if error:
            raise error
        if status:
            raise ModelError(
                f"llama.cpp could not run the model (status {status}): {bindings.get_native_error()}"
            )

    def _handle_callback(self, address: int, is_query: bool) -> bool:
        """For a query, whether to observe the node. For an observation, whether to continue."""
        if (node := self._nodes.get(address, ...)) is None:
            return False
        if (observer := self._observer) and not self._callback_error and not self._pending_signals:
            try:
                if node is ...:
                    return self._offer_new_node(observer, address)
                if is_query:
                    return observer.is_watched(node)
                return observer.process_node(node) or not self._config.can_stop_early
            except BaseException as error:  # ctypes would print it and continue
                self._callback_error = error
        should_stop = self._observer is not None and self._config.can_stop_early
        return is_query == should_stop

    def _offer_new_node(self, observer: NodeObserver, address: int) -> bool:
        """Record whether `observer` watches the node. A batch's first node restores a table that is valid."""
        if self._previous_nodes is not None:
            reuse_count = llama.llama_perf_context(self._pointer).n_reused
            if reuse_count == self._graph_reuse_count + 1 and observer.watch_key == self._watch_key:
                self._nodes = self._previous_nodes
            self._graph_reuse_count, self._watch_key = reuse_count, observer.watch_key
            self._previous_nodes = None
        node = self._nodes.get(address) or GraphNode.from_address(address)
        is_watched = observer.is_watched(node)
        self._nodes[address] = node if is_watched else None
        return is_watched

    def get_logits(self, output_indices: Array) -> Array:
        """(row, vocabulary): a copy of some of the last batch's output rows."""
        with self._handle.acquire_lock():
            shape = self._output_count, self._config.n_vocab
            return np.ctypeslib.as_array(llama.llama_get_logits(self._pointer), shape)[output_indices]
