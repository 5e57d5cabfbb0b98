"""llama.cpp's own control vector, on one of our contexts or on a `llama_cpp.Llama`."""

import ctypes
from collections.abc import Mapping

import numpy as np
from llama_cpp import Llama
from llama_cpp.llama_cache import LlamaRAMCache

from steer.arrays import Array
from steer.backend import bindings
from steer.backend.bindings import llama
from steer.errors import ClosedError, ModelError

__all__ = ["Llama", "get_llama_shape", "set_control_vector", "steer_llama"]


def set_control_vector(
    context_pointer: int, directions: Mapping[int, Array], n_layers: int, width: int
) -> None:
    """Make `directions`, on layers from 1 to `n_layers - 1`, the context's vector. If empty, remove it."""
    buffer = np.zeros((n_layers, width), np.float32)  # a shorter buffer would leave earlier rows in place
    for layer, direction in directions.items():
        buffer[layer] = direction
    data = buffer[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if directions else None
    first_layer, last_layer = min(directions, default=-1), max(directions, default=-1)
    with bindings.guard_native_call():
        if llama.llama_set_adapter_cvec(
            context_pointer, data, buffer[1:].size, width, first_layer, last_layer
        ):
            raise ModelError(f"llama.cpp refused the control vector: {bindings.get_native_error()}")


def get_llama_shape(instance: Llama) -> tuple[str, int, int]:
    """The architecture, layer count and width of the instance's model."""
    if not instance._ctx.ctx:
        raise ClosedError("llama is closed")
    n_layers = llama.llama_model_n_layer(instance.model)  # `block_count` includes multi-token prediction
    return instance.metadata["general.architecture"], n_layers, instance.n_embd()


def steer_llama(instance: Llama, directions: Mapping[int, Array]) -> None:
    """Set the vector, and discard every state that was computed under the previous one."""
    _, n_layers, width = get_llama_shape(instance)
    set_control_vector(instance.ctx, directions, n_layers, width)
    instance.reset()
    if instance.cache is not None:
        instance.set_cache(LlamaRAMCache(instance.cache.capacity_bytes))
