"""An open model file. Reads use its descriptor, so they are independent of what the path names later."""

import mmap
import os
import threading
import weakref
from pathlib import Path

import numpy as np

from steer.arrays import Array
from steer.errors import ClosedError, ModelError


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    """Excludes ctime, which also changes when the file is renamed, linked or deleted."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        self._finalizer = weakref.finalize(self, os.close, self._descriptor)
        self._lock = threading.RLock()  # a closed descriptor's number can be reused by another file
        status = os.fstat(self._descriptor)
        self.size, self._version = status.st_size, _get_version(status)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def check_path(self) -> None:
        """Raise unless `path` still names this file. Call it after native code has opened `path`."""
        if not self.path.exists() or _get_version(self.path.stat()) != self._version:
            raise ModelError(f"{self.path} was replaced while it was loading; load it again")

    def check_unmodified(self) -> None:
        """Raise after an in-place write, which also changes the weights that llama.cpp has mapped."""
        with self._lock:
            if not self._finalizer.alive:
                raise ClosedError("the model is closed")
            if _get_version(os.fstat(self._descriptor)) != self._version:
                raise ModelError(f"{self.path} was modified after it was loaded; load it again")

    def map_bytes(self, offset: int, byte_count: int) -> Array:
        """A read-only view of a byte range. It is unmapped when the array is released."""
        padding = offset % mmap.ALLOCATIONGRANULARITY
        with self._lock:
            self.check_unmodified()
            if not byte_count:
                return np.empty(0, np.uint8)
            mapping = mmap.mmap(
                self._descriptor, padding + byte_count, access=mmap.ACCESS_READ, offset=offset - padding
            )
        return np.frombuffer(mapping, np.uint8, offset=padding)
