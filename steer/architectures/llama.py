"""Llama, and the models that share its graph, such as SmolLM2."""

import math

import numpy as np

from steer.architectures.converter import SILU_ACTIVATIONS, Config, Converter
from steer.arrays import Array


def _interleave_rotary_dimensions(name: str, tensor: Array, config: Config) -> Array:
    """llama.cpp rotates adjacent dimensions of a head, whereas transformers pairs its two halves."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return tensor
    halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _build_rope_factors(config: Config) -> dict[str, Array]:
    """Llama 3 scales its low rotary frequencies, which llama.cpp reads as one divisor per frequency."""
    if config["rope_type"] != "llama3":
        return {}
    head_dim = config["head_dim"]
    wavelengths = 2 * math.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    rotations = config["original_max_position_embeddings"] / wavelengths
    unscaled_weight = np.interp(rotations, [config["low_freq_factor"], config["high_freq_factor"]], [0, 1])
    return {"rope_freqs.weight": 1 / (unscaled_weight + (1 - unscaled_weight) / config["factor"])}


CONVERTER = Converter(
    architecture="llama",
    model_type="llama",
    supported_values=frozendict(hidden_act=SILU_ACTIVATIONS, rope_type=("default", "linear", "llama3")),
    build_extra_tensors=_build_rope_factors,
    transform_tensor=_interleave_rotary_dimensions,
)
