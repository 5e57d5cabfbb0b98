"""A GGUF model's metadata and weights, read from the file.

llama.cpp may repack its own copy of a weight, and the `gguf` package takes seconds to parse a
vocabulary, so this uses ggml's C parser and reads rows on demand.
"""

import ctypes
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import gguf

from steer.arrays import Array
from steer.backend import bindings
from steer.backend.bindings import ggml
from steer.backend.model_file import ModelFile
from steer.errors import ModelError

ORIGINAL_TYPE_PREFIX = "steer.original_type."  # then a tensor name: its ggml_type before it was expanded
_GGUF_STRING = 8
_GGUF_SCALARS: dict[int, Any] = {
    0: ctypes.c_uint8, 1: ctypes.c_int8, 2: ctypes.c_uint16, 3: ctypes.c_int16, 4: ctypes.c_uint32,
    5: ctypes.c_int32, 6: ctypes.c_float, 7: ctypes.c_bool, 10: ctypes.c_uint64, 11: ctypes.c_int64,
    12: ctypes.c_double,
}  # fmt: skip
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def list_shard_names(name: str) -> list[str]:
    """All the files of a split model, given any one of them."""
    if not (match := _SHARD_NAME.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def find_shards(path: Path) -> list[Path]:
    """The model's files, each checked to be a GGUF."""
    paths = [path.with_name(name) for name in list_shard_names(path.name)]
    for shard in paths:
        if not shard.is_file():
            detail = " (a part of a split model)" if len(paths) > 1 else ""
            raise ModelError(f"{shard}: no such file{detail}")
        with shard.open("rb") as file:
            header = file.read(64)
        if header.startswith(b"version https://git-lfs"):
            raise ModelError(f"{shard} is a Git LFS pointer, not the model; run `git lfs pull`")
        if not header.startswith(b"GGUF"):
            raise ModelError(f"{shard} is {'not a GGUF file' if header else 'empty'}")
    return paths


@dataclass(frozen=True)
class Weight:
    """One tensor in the file, seen as a matrix of `height` rows."""

    file: ModelFile
    offset: int
    n_bytes: int
    ggml_type: int
    height: int
    width: int
    original_type: int  # differs from `ggml_type` if the tensor was quantised, then expanded to floats
    matrix_count: int  # above 1 for a stack, such as one matrix for each expert

    @property
    def is_quantized(self) -> bool:
        return bindings.get_type_traits(self.ggml_type).quantized

    @property
    def was_quantized(self) -> bool:
        return bindings.get_type_traits(self.original_type).quantized

    @property
    def type_name(self) -> str:
        return bindings.get_type_traits(self.ggml_type).name.decode().upper()

    def map_rows(self, start: int = 0, stop: int | None = None) -> Array:
        """A read-only (row, byte) view of a range of rows, as they are stored."""
        count = min(self.height if stop is None else stop, self.height) - start
        stride = self.n_bytes // self.height
        return self.file.map_bytes(self.offset + start * stride, count * stride).reshape(count, stride)

    def read_rows(self, start: int = 0, stop: int | None = None, out: Array | None = None) -> Array:
        """A range of rows as float32, reusing the buffer `out` if there is one."""
        raw = self.map_rows(start, stop)
        out = np.empty((len(raw), self.width), np.float32) if out is None else out[: len(raw)]
        if self.ggml_type != bindings.F32:
            return bindings.dequantize_rows(raw, self.ggml_type, out)
        out[:] = raw.view(np.float32).reshape(out.shape)
        return out

    def gather_rows(self, indices: Any) -> Array:
        """The given rows as float32."""
        selected = np.ascontiguousarray(self.map_rows()[np.asarray(indices, int)])
        if self.ggml_type == bindings.F32:
            return selected.view(np.float32)
        return bindings.dequantize_rows(
            selected, self.ggml_type, np.empty((len(selected), self.width), np.float32)
        )


class Weights(dict[str, Weight]):
    """Every tensor of a model by name, with the file's scalar `metadata`. It keeps the files open."""

    def __init__(self, path: Path) -> None:
        bindings.initialize_backend()
        self.paths = find_shards(path.absolute())
        self.files = [ModelFile(shard) for shard in self.paths]
        self.metadata: dict[str, Any] = {}
        for shard in self.files:
            with bindings.guard_native_call():
                file = ggml.gguf_init_from_file(os.fsencode(shard.path), bindings.GgufParams(True, None))
            if not file:
                raise ModelError(f"{shard.path} is damaged or truncated: {bindings.get_native_error()}")
            try:
                self._read_metadata(file)
                self._read_tensors(file, shard)
            finally:
                ggml.gguf_free(file)
            shard.check_path()
        self.architecture = str(self.metadata.get("general.architecture", "unknown"))

    def close(self) -> None:
        """Close the files. The metadata and shapes remain available."""
        for file in self.files:
            file.close()

    def _read_metadata(self, file: int) -> None:
        for index in range(ggml.gguf_get_n_kv(file)):
            key = ggml.gguf_get_key(file, index).decode(errors="replace")
            value_type = ggml.gguf_get_kv_type(file, index)
            if key in self.metadata:  # the first shard takes precedence
                continue
            if value_type == _GGUF_STRING:
                self.metadata[key] = ggml.gguf_get_val_str(file, index).decode(errors="replace")
            elif value_type in _GGUF_SCALARS:
                self.metadata[key] = (
                    _GGUF_SCALARS[value_type].from_address(ggml.gguf_get_val_data(file, index)).value
                )

    def _read_tensors(self, file: int, shard: ModelFile) -> None:
        start, end = ggml.gguf_get_data_offset(file), shard.size
        for index in range(ggml.gguf_get_n_tensors(file)):
            width, *outer = ggml.gguf_get_tensor_ne(file, index)[:4]
            offset = start + ggml.gguf_get_tensor_offset(file, index)
            n_bytes = ggml.gguf_get_tensor_size(file, index)
            if offset + n_bytes > end:
                raise ModelError(f"{shard.path} is truncated: it ends at byte {end:,}, inside its weights")
            name = ggml.gguf_get_tensor_name(file, index).decode(errors="replace")
            ggml_type = ggml.gguf_get_tensor_type(file, index)
            original_type = self._get_original_type(name, ggml_type)
            height, matrix_count = math.prod(outer), math.prod(outer[1:])
            self[name] = Weight(shard, offset, n_bytes, ggml_type, height, width, original_type, matrix_count)

    def _get_original_type(self, name: str, ggml_type: int) -> int:
        key = ORIGINAL_TYPE_PREFIX + name
        if key not in self.metadata or bindings.get_type_traits(ggml_type).quantized:
            return ggml_type
        if self.metadata[key] not in set(gguf.GGMLQuantizationType):  # ggml aborts on an unknown type
            raise ModelError(f"{self.paths[0]} is damaged: {key} is {self.metadata[key]!r}, not a ggml type")
        return int(self.metadata[key])

    def get_hyperparameter(self, key: str, default: Any = None) -> Any:
        """A hyperparameter such as `attention.head_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def read_vector(self, name: str) -> Array | None:
        return self[name].read_rows()[0] if name in self else None

    @property
    def was_quantized(self) -> bool:
        """Whether any tensor is quantised, or was before it was expanded."""
        return any(weight.was_quantized for weight in self.values())

    @property
    def is_expanded(self) -> bool:
        """Whether this is a float copy of a quantised model."""
        return any(weight.original_type != weight.ggml_type for weight in self.values())

    @property
    def n_bytes(self) -> int:
        return sum(weight.n_bytes for weight in self.values())

    @property
    def n_parameters(self) -> int:
        return sum(weight.height * weight.width for weight in self.values())

    @property
    def type_fractions(self) -> dict[str, float]:
        """The fraction of the matrices' numbers held in each type, largest first."""
        counts: Counter[str] = Counter()
        for weight in self.values():
            if weight.height > 1:
                counts[weight.type_name] += weight.height * weight.width
        return {name: count / counts.total() for name, count in counts.most_common()}
