"""Ownership of llama.cpp's pointers: one lock around every native call, and one place that frees them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from steer.backend import bindings
from steer.backend.bindings import llama
from steer.backend.placement import Placement
from steer.backend.weights import Weights
from steer.errors import ClosedError, ModelError


class ModelHandle:
    def __init__(self, pointer: int, weights: Weights, placement: Placement) -> None:
        self.pointer, self._weights, self._placement = pointer, weights, placement
        self.context_pointers: set[int] = set()
        self._lock = threading.RLock()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Raises `ClosedError` once the model is freed, and `ModelError` once it has lost an RPC server."""
        with self._lock:
            if not self.pointer:
                raise ClosedError("the model is closed")
            self._placement.check_connections()
            yield

    def check_files(self) -> None:
        """Raise if a file was modified in place, since llama.cpp maps its weights from the files."""
        for file in self._weights.files:
            file.check_unmodified()

    def free_context(self, pointer: int) -> None:
        with self.acquire_lock():
            self.context_pointers.remove(pointer)
            llama.llama_free(pointer)

    def free_model(self) -> None:
        with self._lock, bindings.guard_native_call():
            # Freeing a buffer on a lost server would abort, so such a model is leaked.
            with suppress(ModelError), self.acquire_lock():
                for pointer in list(self.context_pointers):
                    self.free_context(pointer)
                llama.llama_model_free(self.pointer)
            self.pointer = 0
            self._placement.close()
            self._weights.close()
