"""A model in llama.cpp's memory."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import psutil

from steer import limits
from steer.backend import bindings
from steer.backend.bindings import llama
from steer.backend.cache_buffers import CacheBuffer
from steer.backend.config import MemoryType, ModelConfig
from steer.backend.devices import list_accelerators
from steer.backend.handle import ModelHandle
from steer.backend.placement import Placement
from steer.backend.precision import measure_excess_error
from steer.backend.tokenizer import Tokenizer
from steer.backend.weights import Weights
from steer.errors import ModelError, UnsupportedError

_MAX_THREADS = 512
_FLOAT_TYPES = (bindings.F32, bindings.F16, bindings.BF16)


def count_physical_cores() -> int:
    """The physical cores that this process may use."""
    allowed_count = os.process_cpu_count() or 1
    return min(allowed_count, psutil.cpu_count(logical=False) or allowed_count)


def _load_pointer(weights: Weights, placement: Placement, repack: bool) -> int:
    path = weights.paths[0]
    # With no list, llama.cpp would use every GPU for large batches, even if no layer is offloaded.
    devices = (ctypes.c_void_p * (len(placement.devices) + 1))(*(each.pointer for each in placement.devices))
    params = llama.llama_model_default_params()
    params.devices, params.n_gpu_layers = ctypes.addressof(devices), placement.offloaded_count
    params.use_extra_bufts = repack
    with bindings.guard_native_call():
        pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not pointer and placement.devices and bindings.has_allocation_error():
        raise placement.create_capacity_error()
    if not pointer:
        raise ModelError(f"llama.cpp cannot load {path}: {bindings.get_native_error()}")
    return pointer


def _measure_device_errors(weights: Weights, placement: Placement) -> dict[str, float]:
    """The relative error of each float matrix's product that is less precise on a device than on the CPU.

    Errors grow with the length of the sum, so each type is measured at the model's width.
    """
    if not placement.devices:
        return {}
    types = {
        name: weight.ggml_type
        for name, weight in weights.items()
        if weight.ggml_type in _FLOAT_TYPES and weight.height > 1 and name.startswith("blk.")
    }
    width = weights.get_hyperparameter("embedding_length")
    errors = {
        ggml_type: max(measure_excess_error(device, ggml_type, width) for device in placement.devices)
        for ggml_type in set(types.values())
    }
    # A local GPU also multiplies by the host's weights, in large batches.
    return {name: errors[ggml_type] for name, ggml_type in types.items() if errors[ggml_type]}


def _detect_memory_type(pointer: int) -> MemoryType:
    if llama.llama_model_is_recurrent(pointer):
        return MemoryType.RECURRENT
    return MemoryType.HYBRID if llama.llama_model_is_hybrid(pointer) else MemoryType.ATTENTION


class LoadedModel:
    """`repack` lets llama.cpp rearrange quantised weights for faster kernels, which takes time to load.

    With neither `repack` nor `check_memory`, weights that exceed the host's memory are paged in from disk.
    """

    def __init__(
        self,
        path: Path,
        *,
        threads: int | None = None,
        gpu_layers: int = -1,
        repack: bool = True,
        check_memory: bool = True,
        rpc: str | Sequence[str] = (),
    ) -> None:
        threads = threads or count_physical_cores()
        limits.check_count(threads, _MAX_THREADS, "threads")
        self.weights = Weights(path)
        if self.weights.architecture == "controlvector":
            raise ModelError(
                f"{self.weights.paths[0]} is a control vector, not a model; pass it with --vector"
            )
        self.placement = Placement(self.weights, gpu_layers, rpc)
        try:
            if check_memory:
                self.placement.check_weights()
            self.device_errors = _measure_device_errors(self.weights, self.placement)
            pointer = _load_pointer(self.weights, self.placement, repack)
        except BaseException:
            self.placement.close()
            raise
        self.handle = ModelHandle(pointer, self.weights, self.placement)
        self.cache_buffers: dict[bool, list[CacheBuffer]] = {}  # by `ContextType.is_exact`, once measured
        self.close = weakref.finalize(self, self.handle.free_model)
        for file in self.weights.files:
            file.check_path()

        self.tokenizer = Tokenizer(self.handle, self.weights.metadata)
        self.config = ModelConfig(
            n_layers=llama.llama_model_n_layer(pointer),
            width=llama.llama_model_n_embd(pointer),
            n_heads=llama.llama_model_n_head(pointer),
            n_kv_heads=llama.llama_model_n_head_kv(pointer),
            n_vocab=self.tokenizer.size,
            trained_context_length=llama.llama_model_n_ctx_train(pointer),
            sliding_window=llama.llama_model_n_swa(pointer),
            memory_type=_detect_memory_type(pointer),
            is_quantized=any(weight.is_quantized for weight in self.weights.values()),
            threads=threads,
            backend=self.placement.name,
            is_offloaded=bool(self.placement.devices),
            can_stop_early=not self.placement.devices and not list_accelerators(),
        )
        if (
            llama.llama_model_has_encoder(pointer)
            or not llama.llama_model_has_decoder(pointer)
            or llama.llama_model_is_diffusion(pointer)
            or not self.weights.get_hyperparameter("attention.causal", True)
        ):
            raise self.create_non_causal_error()

    def create_non_causal_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.weights.paths[0]} is a {self.weights.architecture} model, an encoder or otherwise not "
            "left-to-right; only causal language models can be read and steered"
        )
