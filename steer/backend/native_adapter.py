"""llama.cpp's own LoRA adapter on a context."""

import ctypes
import os
import tempfile
from pathlib import Path

from steer.backend import bindings
from steer.backend.bindings import llama
from steer.errors import ModelError
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import write_adapter


class NativeAdapter:
    """At most one adapter. The caller holds the model's lock, and the model frees an adapter that is left."""

    def __init__(self, model_pointer: int, context_pointer: int) -> None:
        self._model_pointer, self._context_pointer = model_pointer, context_pointer
        self._pointer: int | None = None
        self._cache_key: bytes | None = None

    def set_adapter(self, adapter: LoraAdapter | None) -> None:
        if (adapter.cache_key if adapter else None) == self._cache_key:
            return
        with bindings.guard_native_call():
            llama.llama_set_adapters_lora(self._context_pointer, None, 0, None)
            llama.llama_adapter_lora_free(self._pointer)
            self._pointer = self._cache_key = None
            if adapter:
                self._pointer, self._cache_key = self._load_adapter(adapter), adapter.cache_key
                pointers, scales = (
                    (llama.llama_adapter_lora_p_ctypes * 1)(self._pointer),
                    (ctypes.c_float * 1)(1),
                )
                llama.llama_set_adapters_lora(self._context_pointer, pointers, 1, scales)

    def _load_adapter(self, adapter: LoraAdapter) -> int:
        """llama.cpp reads adapters only from files. This one holds just what was validated."""
        with tempfile.TemporaryDirectory() as directory:
            write_adapter(path := Path(directory, "adapter.gguf"), adapter.factors, adapter.architecture, {})
            if not (pointer := llama.llama_adapter_lora_init(self._model_pointer, os.fsencode(path))):
                raise ModelError(f"llama.cpp refused the adapter: {bindings.get_native_error()}")
        return pointer
