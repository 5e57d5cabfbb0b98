"""LFM2: a hybrid in which most blocks have a short convolution instead of attention."""

import math

from steer.architectures.converter import Config, Converter, Metadata


def _compute_mlp_width(config: Config) -> int:
    width: int = config.get("block_ff_dim") or config["intermediate_size"]
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    adjusted_width = int(config.get("block_ffn_dim_multiplier", 1) * (2 * width // 3))
    multiple: int = config.get("block_multiple_of", 256)
    return multiple * math.ceil(adjusted_width / multiple)


def _build_metadata(config: Config) -> Metadata:
    layers = range(config["num_hidden_layers"])
    attention_layers = config.get("full_attn_idxs") or [
        layer for layer in layers if config["layer_types"][layer] != "conv"
    ]
    # llama.cpp treats a block with no KV heads as a convolution block.
    kv_head_counts = [config["num_key_value_heads"] if layer in attention_layers else 0 for layer in layers]
    return {
        "attention.head_count_kv": kv_head_counts,
        "shortconv.l_cache": config["conv_L_cache"],
        "feed_forward_length": _compute_mlp_width(config),
    }


CONVERTER = Converter(
    architecture="lfm2",
    model_type="lfm2",
    supported_values=frozendict(conv_bias=(False,)),
    build_metadata=_build_metadata,
    f32_tensors=("shortconv.conv",),
)
