"""A GGUF header whose metadata stays encoded, so that it is copied exactly.

The `gguf` package decodes every token of the vocabulary into arrays, which takes seconds. Files reach this
module only after llama.cpp has loaded them.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steer.backend.model_file import ModelFile

_PREAMBLE = struct.Struct("<4sIQQ")  # magic, version, tensor count, key count
_VERSION = 3
_STRING, _ARRAY = 8, 9
_SCALAR_SIZES = (1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8)  # by value type


class Header(NamedTuple):
    metadata: dict[bytes, bytes]  # each key's value type and value
    shapes: dict[str, tuple[int, ...]]  # innermost axis first


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    ggml_type: int
    offset: int  # from the start of the data


class _Cursor:
    def __init__(self, buffer: memoryview) -> None:
        self.buffer, self.offset = buffer, 0

    def read_bytes(self, count: int) -> memoryview:
        self.offset += count
        return self.buffer[self.offset - count : self.offset]

    def read_integer(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size), "little")

    def read_string(self) -> bytes:
        return bytes(self.read_bytes(self.read_integer(8)))

    def read_value(self) -> bytes:
        start, value_type, count = self.offset, self.read_integer(4), 1
        if value_type == _ARRAY:
            value_type, count = self.read_integer(4), self.read_integer(8)
        self.offset += count * _SCALAR_SIZES[value_type]
        for _ in range(count if value_type == _STRING else 0):
            self.read_string()
        return bytes(self.buffer[start : self.offset])


def read_header(file: ModelFile) -> Header:
    cursor, shapes = _Cursor(file.map_bytes(0, file.size).data), {}
    _, _, tensor_count, key_count = _PREAMBLE.unpack(cursor.read_bytes(_PREAMBLE.size))
    metadata = {cursor.read_string(): cursor.read_value() for _ in range(key_count)}
    for _ in range(tensor_count):
        name = cursor.read_string().decode(errors="replace")
        shapes[name] = tuple(cursor.read_integer(8) for _ in range(cursor.read_integer(4)))
        cursor.read_bytes(struct.calcsize("<IQ"))  # its type and offset
    return Header(metadata, shapes)


def _encode_string(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def encode_string_value(text: str) -> bytes:
    return struct.pack("<I", _STRING) + _encode_string(text.encode())


def encode_header(metadata: Mapping[bytes, bytes], tensors: Sequence[TensorInfo]) -> bytes:
    parts = [_PREAMBLE.pack(b"GGUF", _VERSION, len(tensors), len(metadata))]
    parts += [_encode_string(key) + value for key, value in metadata.items()]
    parts += [
        _encode_string(name.encode()) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, *location)
        for name, shape, *location in tensors
    ]
    return b"".join(parts)
