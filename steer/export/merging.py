"""A model with an adapter merged in, written a block of rows at a time. Other tensors keep their bytes."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steer import limits, progress
from steer.arrays import Array
from steer.backend import bindings
from steer.backend.weights import Weight, Weights
from steer.export.gguf_header import TensorInfo, encode_header, encode_string_value, read_header
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import EMBEDDING, LoraFactors

_Q8_0 = 8  # ggml_type
_DEFAULT_ALIGNMENT = 32
_BLOCK_BYTES = 2**24
_MIN_RETAINED_FRACTION = 0.98


def _get_row_factors(weights: Weights, name: str, factors: LoraFactors) -> LoraFactors:
    """(matrix, rank, width) and (matrix, row, rank) factors of the change to the stored rows."""
    a, b = (factors.b.T, factors.a.T) if name == EMBEDDING else factors
    a, b = (each.reshape(-1, *each.shape[-2:]) for each in (a, b))
    # llama.cpp multiplies the weight's product by its scale, but not the adapter's.
    scales = weights.read_vector(name.removesuffix("weight") + "scale")
    return LoraFactors(a, b if scales is None else b / scales.reshape(-1, 1, 1))


def _read_blocks(weight: Weight, factors: LoraFactors) -> Iterator[tuple[Array, Array]]:
    """Consecutive blocks of float32 rows, each with its change."""
    height, block_height = weight.height // weight.matrix_count, max(1, _BLOCK_BYTES // (4 * weight.width))
    for index, (a, b) in enumerate(zip(*factors, strict=True)):
        for start in range(0, height, block_height):
            change, first_row = b[start : start + block_height] @ a, index * height + start
            yield weight.read_rows(first_row, first_row + len(change)), change


def _choose_type(weight: Weight, factors: LoraFactors) -> int:
    """The type of a changed tensor.

    Stored values lie on their type's grid, so a change below half a step would be rounded back to zero.
    """
    compact_type, precise_type = (
        (_Q8_0, bindings.F16) if weight.is_quantized else (weight.ggml_type, bindings.F32)
    )
    rows, change = next(_read_blocks(weight, factors))
    stored_change = bindings.round_to_type(rows + change, compact_type) - rows
    is_retained = np.vdot(stored_change, change) >= _MIN_RETAINED_FRACTION * np.vdot(change, change)
    return compact_type if is_retained else precise_type


def _count_bytes(weight: Weight, ggml_type: int) -> int:
    traits = bindings.get_type_traits(ggml_type)
    return weight.height * weight.width // traits.block * traits.block_bytes


def _encode_tensor(weight: Weight, factors: LoraFactors | None, ggml_type: int) -> Iterator[Array]:
    if factors:
        for rows, change in _read_blocks(weight, factors):
            yield bindings.pack_rows(rows + change, ggml_type)
    else:
        for start in range(0, weight.n_bytes, _BLOCK_BYTES):
            yield weight.file.map_bytes(weight.offset + start, min(_BLOCK_BYTES, weight.n_bytes - start))


def write_merged_model(path: Path, weights: Weights, adapter: LoraAdapter) -> None:
    """Write one file, even if `weights` is split over several."""
    headers = [read_header(file) for file in weights.files]
    metadata = {key: value for key, value in headers[0].metadata.items() if not key.startswith(b"split.")}
    metadata[b"steer.export"] = encode_string_value(json.dumps(adapter.about))
    changes = {name: _get_row_factors(weights, name, factors) for name, factors in adapter.factors.items()}
    alignment = weights.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    tensors, data_size = [], 0
    for name, shape in (*header.shapes.items() for header in headers):
        weight = weights[name]
        ggml_type = _choose_type(weight, changes[name]) if name in changes else weight.ggml_type
        tensors.append(TensorInfo(name, shape, ggml_type, data_size))
        data_size += _count_bytes(weight, ggml_type)
        data_size += -data_size % alignment
    limits.check_disk_space(data_size, path.parent, "the merged model")
    with path.open("wb") as file, progress.track_task("merging", data_size) as advance:
        file.write(encode_header(metadata, tensors))
        file.write(bytes(-file.tell() % alignment))
        for name, _, ggml_type, _ in tensors:
            for block in _encode_tensor(weights[name], changes.get(name), ggml_type):
                advance(file.write(block.data))
            advance(file.write(bytes(-file.tell() % alignment)))
