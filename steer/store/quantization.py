"""Converts a GGUF to another precision.

Expanding quantised weights to floats does not undo their rounding. An expanded copy therefore records its
original quantisation and each tensor's original type in its own metadata.
"""

import re
from pathlib import Path

from steer import limits, progress
from steer.backend import quantizer
from steer.backend.weights import ORIGINAL_TYPE_PREFIX, Weights
from steer.errors import InputError, ModelError
from steer.store import cache, subprocess_tasks

_ORIGINAL_QUANT_KEY = "steer.original_quant"
FLOAT_QUANTS = ("f32", "f16", "bf16")
QUANTS = (
    *FLOAT_QUANTS, "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
)  # fmt: skip


def get_file_type(quant: str) -> int:
    if quant not in QUANTS:
        raise InputError(f"cannot make the quantisation {quant!r}; choose from {', '.join(QUANTS)}")
    return quantizer.get_file_type(quant)


def _get_stored_quant(weights: Weights) -> str:
    """Return the file's declared quantisation, such as `q4_k_m`, or else its most frequent tensor type."""
    labels = (quant for quant in QUANTS if get_file_type(quant) == weights.metadata.get("general.file_type"))
    return next(labels, next(iter(weights.type_fractions), "f32").lower())


def get_effective_quant(weights: Weights) -> str:
    """Return the precision of the weights' values: for an expanded copy, that of its source file."""
    original = weights.metadata.get(_ORIGINAL_QUANT_KEY) if weights.is_expanded else None
    return str(original or _get_stored_quant(weights))


def _build_original_type_metadata(weights: Weights) -> dict[str, int | str]:
    """Return the metadata for an expanded copy of `weights`."""
    types = {
        ORIGINAL_TYPE_PREFIX + name: weight.original_type
        for name, weight in weights.items()
        if weight.was_quantized
    }
    return {_ORIGINAL_QUANT_KEY: get_effective_quant(weights), **types} if types else {}


def quantize_model(source: Path, quant: str | None) -> Path:
    """Return `source` in the precision `quant`, converted by `llama_model_quantize`."""
    if not quant:
        return source
    file_type = get_file_type(quant)
    subprocess_tasks.validate_model_file(source)
    weights = Weights(source)
    weights.close()  # only the metadata is used
    if quant == _get_stored_quant(weights):
        return source
    if quant not in FLOAT_QUANTS and weights.was_quantized:
        qualifier = " (expanded to floats)" if weights.is_expanded else ""
        raise ModelError(
            f"{source} is already {get_effective_quant(weights)}{qualifier}; "
            f"quantise a float model to {quant} instead, because requantising compounds the error"
        )

    def write_copy(output_path: Path) -> None:
        bits_per_weight = int(re.findall(r"\d+", quant)[0])
        estimated_bytes = weights.n_parameters * bits_per_weight // 8
        limits.check_disk_space(estimated_bytes, output_path.parent, f"the {quant} copy of {source.name}")
        arguments = (str(source), str(output_path), file_type, _build_original_type_metadata(weights))
        with progress.track_task(f"making {quant} from {source.name}", weights.n_bytes) as advance:
            subprocess_tasks.run_in_subprocess(
                subprocess_tasks.quantize_file, f"quantising {source}", *arguments, advance=advance
            )

    name = re.sub(r"-[0-9a-f]{16}\.\w+$", "", source.stem)  # a cache entry's key and quantisation
    return cache.get_entry(name, str(source.resolve()), weights.paths, quant, write_copy)
