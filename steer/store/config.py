"""Reads and validates a checkpoint's config.json, and maps it to GGUF metadata."""

from pathlib import Path
from typing import NamedTuple

from steer.architectures.converter import Config, Converter, Metadata
from steer.architectures.registry import CONVERTERS
from steer.errors import UnsupportedError
from steer.store import checkpoint

_LEGACY_KEYS = frozendict(
    hidden_size="n_embd",
    num_hidden_layers="n_layer",
    num_attention_heads="n_head",
    max_position_embeddings="n_positions",
    intermediate_size="n_inner",
    hidden_act="activation_function",
    layer_norm_eps="layer_norm_epsilon",
    rms_norm_eps="norm_eps",
    rope_theta="rotary_emb_base",
    partial_rotary_factor="rotary_pct",
)
# `Converter.supported_values` extends and overrides these.
_SUPPORTED_VALUES: frozendict[str, tuple[object, ...]] = frozendict(
    rope_type=("default", "linear"), quantization_config=(), use_sliding_window=(False,)
)


class Conversion(NamedTuple):
    """A checkpoint's normalised config, with the converter that it selects."""

    converter: Converter
    config: Config


def read_config(directory: Path) -> Conversion:
    """Read config.json in `directory`. Raises UnsupportedError if llama.cpp cannot run the model."""
    raw_config = checkpoint.read_json(directory / "config.json")
    model_type = str(raw_config.get("model_type"))
    converter = CONVERTERS.get(model_type)
    if converter is None:
        raise UnsupportedError(
            f"cannot convert a {model_type} checkpoint; use a GGUF of it. "
            f"These convert: {', '.join(CONVERTERS)}"
        )
    config = _normalise_config(raw_config)
    for key, supported_values in (_SUPPORTED_VALUES | converter.supported_values).items():
        if key in config and config[key] not in supported_values:
            raise UnsupportedError(f"cannot convert {directory}: its {key} is {config[key]!r}")
    return Conversion(converter, config)


def _normalise_config(raw_config: Config) -> Config:
    """Return the config with canonical key names, RoPE parameters at the top level, and defaults."""
    config = {key: value for key, value in raw_config.items() if value is not None}
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config |= rope.get("full_attention", rope)
    config |= {
        key: config[legacy_key]
        for key, legacy_key in _LEGACY_KEYS.items()
        if legacy_key in config and key not in config
    }
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    defaults = {
        "rope_type": config.get("type", "default"),
        "rope_theta": 10000.0,
        "intermediate_size": 4 * config["hidden_size"],
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
    }
    return defaults | config


def build_common_metadata(config: Config) -> Metadata:
    """Return the GGUF metadata that every family has."""
    metadata = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "rope.dimension_count": int(config["head_dim"] * config.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(config["rope_theta"]),
    }
    if config["rope_type"] == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(config["factor"])}
    if "rms_norm_eps" in config:
        return metadata | {"attention.layer_norm_rms_epsilon": config["rms_norm_eps"]}
    return metadata | {"attention.layer_norm_epsilon": config["layer_norm_eps"]}
