"""llama.cpp's adapter file: the tensors `NAME.lora_a` and `NAME.lora_b` for each adapted weight NAME."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import gguf

from steer import limits, model_files
from steer.arrays import Array, CheckedWriteArray
from steer.errors import InputError
from steer.progress import logger

FORMAT = 1  # of the `steer.about` key, which other readers ignore
EMBEDDING = "token_embd.weight"  # its `lora_a` is stored transposed, so that a token's row can be looked up


class LoraFactors(NamedTuple):
    """The weight gains `b @ a`. A stack of experts has a leading axis on both."""

    a: Array  # (rank, input)
    b: Array  # (output, rank)


def pad_rank(factors: LoraFactors, rank: int) -> LoraFactors:
    """The same change, as factors of `rank`."""
    padding = [(0, 0)] * (factors.b.ndim - 1) + [(0, rank - factors.b.shape[-1])]
    return LoraFactors(np.pad(factors.a.mT, padding).mT, np.pad(factors.b, padding))


def write_adapter(
    path: Path, factors: Mapping[str, LoraFactors], architecture: str, about: Mapping[str, Any]
) -> None:
    """llama.cpp multiplies by alpha / rank, so ranks are padded to alpha's."""
    rank = max(b.shape[-1] for _, b in factors.values())
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", rank)
        writer.add_uint32("steer.format", FORMAT)
        writer.add_string("steer.about", json.dumps(about))
        for name in factors:
            a, b = pad_rank(factors[name], rank)
            for suffix, tensor in (("lora_a", a.T if name == EMBEDDING else a), ("lora_b", b)):
                writer.add_tensor(f"{name}.{suffix}", np.ascontiguousarray(tensor).view(CheckedWriteArray))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_adapter(path: Path) -> tuple[dict[str, LoraFactors], str, dict[str, Any]]:
    """What `write_adapter` takes, with alpha folded in. ggml's parser could abort on a damaged file."""
    if not model_files.is_lora_adapter(path):
        hint = (
            "pass it with --vector"
            if model_files.is_control_vector(path)
            else "llama.cpp's convert_lora_to_gguf.py converts a PEFT adapter"
        )
        raise InputError(f"{path} is not a LoRA adapter in GGUF format; {hint}")
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        if metadata.get("steer.format", 0) > FORMAT:
            raise InputError(f"{path} has format {metadata['steer.format']}, from a newer release of steer")
        if metadata.get("adapter.type") != "lora" or "adapter.alora.invocation_tokens" in metadata:
            raise InputError(
                f"{path} is not a plain LoRA adapter; an activated LoRA or another type is not supported"
            )
        limits.check_available_memory(3 * 4 * sum(int(each.n_elements) for each in reader.tensors), str(path))
        tensors = {each.name: gguf.quants.dequantize(each.data, each.tensor_type) for each in reader.tensors}
        factors = _pair_tensors(path, tensors, float(metadata.get("adapter.lora.alpha", 0)))
        return factors, str(metadata["general.architecture"]), json.loads(metadata.get("steer.about", "{}"))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, ArithmeticError, NotImplementedError) as error:
        raise InputError(f"{path} is a damaged or truncated adapter ({error})") from None


def _pair_tensors(path: Path, tensors: dict[str, Array], alpha: float) -> dict[str, LoraFactors]:
    factors = {}
    for name in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
        a, b = tensors.pop(f"{name}.lora_a"), tensors.pop(f"{name}.lora_b")
        factors[name] = LoraFactors(
            a.T if name == EMBEDDING else a, b * (alpha / b.shape[-1] if alpha else 1)
        )
    if unpaired := [name for name in tensors if not name.endswith("_norm.weight")]:
        raise InputError(f"{path} holds {unpaired[0]}, which is not one of a pair of LoRA factors")
    if tensors:
        logger.warning(f"{path} also holds {len(tensors)} norm weights, which are ignored, as in llama.cpp")
    return factors
