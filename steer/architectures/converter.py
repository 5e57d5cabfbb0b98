"""How a family's config and tensors differ between transformers and llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steer.arrays import Array

type Config = dict[str, Any]  # config.json, with canonical key names and defaults
type Metadata = dict[str, Any]  # GGUF keys, without the architecture prefix

SILU_ACTIVATIONS = ("silu",)
GELU_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


@dataclass(frozen=True, kw_only=True)
class Converter:
    """The family-specific part of a conversion from safetensors to GGUF."""

    architecture: str  # `general.architecture` in the GGUF file
    model_type: str  # the value in config.json
    # llama.cpp's graph hard-codes these config keys. An empty tuple means that the key must be unset.
    supported_values: frozendict[str, tuple[object, ...]]
    build_metadata: Callable[[Config], Metadata] = lambda config: {}  # overrides the common metadata
    build_extra_tensors: Callable[[Config], dict[str, Array]] = lambda config: {}
    # Takes the GGUF tensor name and must preserve the shape.
    transform_tensor: Callable[[str, Array, Config], Array] = lambda name, tensor, config: tensor
    f32_tensors: tuple[str, ...] = ()  # name substrings of the matrices that stay float32 at any precision
    has_transposed_weights: bool = False  # block matrices are stored as (input, output)
    requires_output_weight: bool = False  # llama.cpp does not fall back to the tied token embedding
