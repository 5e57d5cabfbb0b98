"""Gemma 3 text models: scaled embeddings, sliding-window attention and a norm after each sublayer."""

import numpy as np

from steer.architectures.converter import GELU_ACTIVATIONS, Config, Converter, Metadata
from steer.arrays import Array
from steer.errors import UnsupportedError

_LAYER_COUNT_27B = 62  # llama.cpp detects the 27B model by its depth and applies a different query scale


def _build_metadata(config: Config) -> Metadata:
    has_default_query_scale = config.get("query_pre_attn_scalar", 256) == config["head_dim"]
    if not has_default_query_scale and config["num_hidden_layers"] != _LAYER_COUNT_27B:
        raise UnsupportedError("llama.cpp needs gemma3's query_pre_attn_scalar to equal its head_dim")
    is_sliding = [layer_type == "sliding_attention" for layer_type in config.get("layer_types", [])]
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": is_sliding or config.get("sliding_window_pattern", 6),
        "rope.freq_base_swa": float(config.get("rope_local_base_freq", 10000)),
        "final_logit_softcapping": float(config.get("final_logit_softcapping", 0)),
    }


def _add_norm_offset(name: str, tensor: Array, config: Config) -> Array:
    """Gemma's RMS norm multiplies by 1 + weight, whereas llama.cpp's multiplies by the weight."""
    return tensor.astype(np.float32) + 1 if name.endswith("norm.weight") else tensor


CONVERTER = Converter(
    architecture="gemma3",
    model_type="gemma3_text",
    supported_values=frozendict(
        hidden_activation=GELU_ACTIVATIONS,
        attn_logit_softcapping=(),
        use_bidirectional_attention=(False,),
    ),
    build_metadata=_build_metadata,
    transform_tensor=_add_norm_offset,
)
