"""An adapter in PEFT's format, for the transformers checkpoint that a GGUF was converted from."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
lazy import safetensors.numpy

from steer.architectures.registry import CONVERTERS
from steer.arrays import Array
from steer.backend.weights import Weights
from steer.errors import UnsupportedError
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import EMBEDDING, LoraFactors, pad_rank

WEIGHTS_FILENAME, CONFIG_FILENAME = "adapter_model.safetensors", "adapter_config.json"

# By GGUF tensor, its module in transformers. `blk` is the list of blocks.
_LLAMA_MODULES = frozendict(
    blk="model.layers",
    token_embd="model.embed_tokens",
    output="lm_head",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_output="self_attn.o_proj",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_MODULES = frozendict.fromkeys(("llama", "qwen2", "qwen3", "qwen3moe", "gemma3"), _LLAMA_MODULES) | {
    "phi2": _LLAMA_MODULES | {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "lfm2": _LLAMA_MODULES
    | {
        "attn_output": "self_attn.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
    "gpt2": frozendict(
        blk="transformer.h",
        attn_qkv="attn.c_attn",
        attn_output="attn.c_proj",
        ffn_up="mlp.c_fc",
        ffn_down="mlp.c_proj",
    ),
    "gptneox": frozendict(  # the name of its output matrix depends on the release of transformers
        blk="gpt_neox.layers",
        token_embd="gpt_neox.embed_in",
        attn_qkv="attention.query_key_value",
        attn_output="attention.dense",
        ffn_up="mlp.dense_h_to_4h",
        ffn_down="mlp.dense_4h_to_h",
    ),
}


class PeftFormat:
    """Maps one model's GGUF tensors to transformers' modules and row order."""

    def __init__(self, weights: Weights) -> None:
        if weights.architecture not in _MODULES:
            raise UnsupportedError(
                f"the format peft does not know the module names of {weights.architecture} models, only "
                f"those of {', '.join(sorted(_MODULES))}; use the format lora or gguf"
            )
        self._weights, self._modules = weights, _MODULES[weights.architecture]
        self._converter = next(
            each for each in CONVERTERS.values() if each.architecture == weights.architecture
        )

    def get_module_name(self, name: str) -> str:
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*)\.weight", name)
        if not match or match[2] not in self._modules:
            raise UnsupportedError(f"the format peft has no module for {name}; use the format lora or gguf")
        module = self._modules[match[2]]
        return f"{self._modules['blk']}.{match[1]}.{module}" if match[1] else module

    def _get_keys(self, name: str) -> list[str]:
        suffix = "lora_embedding_{}" if name == EMBEDDING else "lora_{}.weight"
        return [f"base_model.model.{self.get_module_name(name)}.{suffix.format(factor)}" for factor in "AB"]

    def _convert_rows(self, name: str, rows: Array) -> Array:
        """Reorder a checkpoint's rows as its conversion to GGUF does."""
        get_value = self._weights.get_hyperparameter
        head_dim = get_value("attention.key_length") or (
            get_value("embedding_length") // get_value("attention.head_count")
        )
        return self._converter.transform_tensor(name, rows, {"head_dim": head_dim})

    def write_adapter(self, weights_path: Path, config_path: Path, adapter: LoraAdapter) -> None:
        """Every module gets the same rank, since vLLM ignores `rank_pattern`."""
        tensors: dict[str, Array] = {}
        for name, factors in adapter.factors.items():
            keys, (a, b) = self._get_keys(name), pad_rank(factors, adapter.rank)
            checkpoint_order = np.argsort(self._convert_rows(name, np.arange(len(b))))
            tensors |= zip(keys, map(np.ascontiguousarray, (a, b[checkpoint_order])), strict=True)
        weights_path.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": None,  # a GGUF does not record it
            "r": adapter.rank,
            "lora_alpha": adapter.rank,
            "target_modules": list(map(self.get_module_name, adapter.factors)),
            "fan_in_fan_out": self._converter.has_transposed_weights,
            "bias": "none",
            "inference_mode": True,
        }
        config_path.write_text(json.dumps(config, indent=2) + "\n")

    def read_adapter(self, weights_path: Path, names: Iterable[str]) -> LoraAdapter:
        """The factors that `write_adapter` stored for the tensors `names`."""
        tensors, factors = safetensors.numpy.load_file(weights_path), {}
        for name in names:
            a, b = (tensors[key] for key in self._get_keys(name))
            factors[name] = LoraFactors(a, self._convert_rows(name, b))
        return LoraAdapter(factors, self._weights.architecture)
