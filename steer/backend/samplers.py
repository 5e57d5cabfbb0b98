"""llama.cpp's samplers, applied to candidates that the caller supplies. They need no model or context."""

import ctypes
import weakref
from typing import Any

import numpy as np

from steer.arrays import Array
from steer.backend.bindings import llama

SEED_COUNT = 0xFFFFFFFF  # this value is LLAMA_DEFAULT_SEED, which asks for a random seed
_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    """A `llama_token_data_array` of one or more tokens. Samplers change, reorder and truncate it."""

    def __init__(self, tokens: Array, logits: Array) -> None:
        self._data = np.empty(len(tokens), _TOKEN_DATA)  # a sampler writes `p` before it reads it
        self._data["id"], self._data["logit"] = tokens, logits
        pointer = ctypes.cast(self._data.ctypes.data, llama.llama_token_data_p)
        self.struct = llama.llama_token_data_array(pointer, len(tokens), -1, False)

    @property
    def logits(self) -> Array:
        return self._data["logit"][: self.struct.size]

    @property
    def selected_token(self) -> int:
        return int(self._data["id"][self.struct.selected])


class NativeSampler:
    """The result of `llama_sampler_init_<name>(*arguments)`.

    It is freed as its last reference is dropped. A running call holds one, so no other thread can free it.
    """

    def __init__(self, name: str, *arguments: Any) -> None:
        self._pointer = getattr(llama, f"llama_sampler_init_{name}")(*arguments)
        weakref.finalize(self, llama.llama_sampler_free, self._pointer).atexit = False

    def accept_token(self, token: int) -> None:
        llama.llama_sampler_accept(self._pointer, token)

    def apply_to(self, candidates: Candidates) -> None:
        llama.llama_sampler_apply(self._pointer, ctypes.byref(candidates.struct))
