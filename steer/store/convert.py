"""Converts a safetensors checkpoint to GGUF, one tensor at a time and without torch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from steer import limits, progress
from steer.arrays import Array, CheckedWriteArray
from steer.errors import ModelError, SteerError, UnsupportedError
from steer.store import checkpoint, tokenizer
from steer.store.config import Conversion, build_common_metadata, read_config

_DTYPES: frozendict[str, Any] = frozendict(f32=np.float32, f16=np.float16, bf16=ml_dtypes.bfloat16)
_BUFFER_PATTERN = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # saved, but not weights
_EXPERT_INDEX_PATTERN = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_FILE_TYPES = frozendict(
    f32=gguf.LlamaFileType.ALL_F32, f16=gguf.LlamaFileType.MOSTLY_F16, bf16=gguf.LlamaFileType.MOSTLY_BF16
)


class _SourceTensor(NamedTuple):
    shard: Any  # an open safetensors file
    key: str


class _LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Array]


def convert_checkpoint(directory: Path, output_path: Path, precision: str | None, model_name: str) -> None:
    """Write `output_path` at `precision`. If that is None, float32 is kept and the rest becomes float16."""
    try:
        conversion = read_config(directory)
        with ExitStack() as stack:
            paths = [directory / filename for filename in checkpoint.list_weight_filenames(directory)]
            shards = [stack.enter_context(safe_open(path, "numpy")) for path in paths]
            dtypes = {shard.get_slice(key).get_dtype() for shard in shards for key in shard.keys()}  # noqa: SIM118
            precision = precision or ("f16" if dtypes & {"F16", "BF16"} else "f32")
            writer = stack.enter_context(
                closing(gguf.GGUFWriter(output_path, conversion.converter.architecture))
            )
            tensors = _collect_tensors(shards, conversion)
            _add_metadata(writer, conversion, model_name, precision)
            tokenizer.add_metadata(writer, directory, tensors["token_embd.weight"].shape[0])
            precisions = {
                name: "f32" if _requires_f32(name, tensor, conversion) else precision
                for name, tensor in tensors.items()
            }
            _write_file(writer, tensors, precisions, output_path.parent, f"converting {model_name}")
    except SteerError:
        raise
    except KeyError as error:
        raise ModelError(f"cannot convert {directory}: it lacks {error}") from error
    except (SafetensorError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(
            f"cannot convert {directory}: a file is damaged or inconsistent ({error})"
        ) from error
    tokenizer.verify_conversion(output_path, directory)


def _add_metadata(writer: gguf.GGUFWriter, conversion: Conversion, model_name: str, precision: str) -> None:
    converter, config = conversion
    writer.add_name(model_name)
    writer.add_file_type(_FILE_TYPES[precision])
    add_by_type: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in (build_common_metadata(config) | converter.build_metadata(config)).items():
        add_by_type[type(value)](f"{converter.architecture}.{key}", value)


def _collect_tensors(shards: list[Any], conversion: Conversion) -> dict[str, _LazyTensor]:
    """Return every tensor of the output file by its GGUF name."""
    converter, config = conversion
    sources = _map_tensor_names(shards, conversion)
    if config.get("tie_word_embeddings") and not converter.requires_output_weight:
        sources.pop("output.weight", None)
    tensors = {name: _build_lazy_tensor(name, sources[name], conversion) for name in sources}
    extra_tensors = converter.build_extra_tensors(config)
    return tensors | {name: _LazyTensor(array.shape, array.copy) for name, array in extra_tensors.items()}


def _map_tensor_names(shards: list[Any], conversion: Conversion) -> dict[str, list[_SourceTensor]]:
    """Map each GGUF tensor name to its source tensor, or to one per expert in index order."""
    architecture, config = conversion.converter.architecture, conversion.config
    architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config["num_hidden_layers"])
    sources: dict[str, dict[int, _SourceTensor]] = defaultdict(dict)
    for shard in shards:
        for key in shard.keys():  # noqa: SIM118
            if _BUFFER_PATTERN.search(key):
                continue
            name = name_map.get_name(_EXPERT_INDEX_PATTERN.sub("", key), try_suffixes=(".weight", ".bias"))
            if not name:
                raise UnsupportedError(f"cannot convert the tensor {key}: {architecture} has no such weight")
            expert_index = int(match[1]) if (match := _EXPERT_INDEX_PATTERN.search(key)) else 0
            sources[name][expert_index] = _SourceTensor(shard, key)
    return {name: [experts[index] for index in sorted(experts)] for name, experts in sources.items()}


def _build_lazy_tensor(name: str, sources: list[_SourceTensor], conversion: Conversion) -> _LazyTensor:
    """Compute the GGUF shape without reading any data. A block's experts are stacked into one tensor."""
    converter, config = conversion
    is_stacked = "_exps" in name
    is_transposed = converter.has_transposed_weights and name.startswith("blk.")
    shape = sources[0].shard.get_slice(sources[0].key).get_shape()
    if len(shape) > 2:  # a depthwise convolution kernel has a singleton axis
        shape = [size for size in shape if size != 1]
    if is_transposed:
        shape = shape[::-1]

    def load_tensor() -> Array:
        arrays = [shard.get_tensor(key) for shard, key in sources]
        tensor = np.stack(arrays) if is_stacked else arrays[0]
        return converter.transform_tensor(name, tensor.T if is_transposed else tensor, config)

    return _LazyTensor((len(sources), *shape) if is_stacked else tuple(shape), load_tensor)


def _requires_f32(name: str, tensor: _LazyTensor, conversion: Conversion) -> bool:
    return len(tensor.shape) == 1 or any(substring in name for substring in conversion.converter.f32_tensors)


def _write_file(
    writer: gguf.GGUFWriter,
    tensors: dict[str, _LazyTensor],
    precisions: dict[str, str],
    output_directory: Path,
    description: str,
) -> None:
    byte_counts = {}
    for name, (shape, _) in tensors.items():
        dtype = np.dtype(_DTYPES[precisions[name]])
        byte_counts[name] = math.prod(shape) * dtype.itemsize
        ggml_type = gguf.GGMLQuantizationType[precisions[name].upper()]
        writer.add_tensor_info(name, shape, dtype, byte_counts[name], ggml_type)
    total_bytes = sum(byte_counts.values())
    limits.check_disk_space(total_bytes, output_directory, description)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress.track_task(description, total_bytes) as advance, np.errstate(over="raise"):
        for name, tensor in tensors.items():
            precision = precisions[name]
            try:
                writer.write_tensor_data(
                    tensor.load().astype(_DTYPES[precision], copy=False).view(CheckedWriteArray)
                )
            except FloatingPointError:
                raise ModelError(f"{name} has values that overflow {precision}; use f32 or bf16") from None
            advance(byte_counts[name])
