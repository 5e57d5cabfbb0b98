"""Rewrites the reference values beside this file, from transformers in float32.

It needs torch and transformers, and not steer: `scripts/bench/peers python tests/reference/regenerate.py`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open

REFERENCE_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(REFERENCE_DIRECTORY.parent))
import tiny  # noqa: E402

BASE_CONFIG = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MLP_CONFIG = {"intermediate_size": 64}
GQA_CONFIG = MLP_CONFIG | {"num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
FAMILIES = {
    "llama": ("llama", GQA_CONFIG),
    "llama3": (
        "llama",
        GQA_CONFIG
        | {
            "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64},
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "gpt2": ("gpt2", {}),
    "gptneox": ("gpt_neox", MLP_CONFIG),
    "gptneox-sequential": ("gpt_neox", MLP_CONFIG | {"use_parallel_residual": False}),
    "phi2": ("phi", MLP_CONFIG),
    "qwen2": ("qwen2", GQA_CONFIG),
    "qwen3": ("qwen3", GQA_CONFIG | {"head_dim": 16}),
    "qwen3moe": (
        "qwen3_moe",
        GQA_CONFIG
        | {
            "head_dim": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "gemma3": (
        "gemma3_text",
        GQA_CONFIG
        | {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 4,
            "final_logit_softcapping": 9.0,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "lfm2": (
        "lfm2",
        GQA_CONFIG
        | {"layer_types": ["conv", "full_attention", "full_attention", "conv"], "block_multiple_of": 32},
    ),
}
REAL_MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia-410m": "EleutherAI/pythia-410m",
}
REAL_TEXT = "My grandmother said that the hot dog was"
# For each site: the submodules that may compute it, and whether it is their input or output.
SITE_MODULES = {
    "attn_out": (["self_attn", "attn", "attention", "conv"], "output"),
    "mlp_out": (["mlp", "feed_forward"], "output"),
    "heads": (
        ["self_attn.o_proj", "self_attn.dense", "self_attn.out_proj", "attn.c_proj", "attention.dense"],
        "input",
    ),
    "neurons": (["mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "feed_forward.w2"], "input"),
}
POST_NORM_MODULES = {
    "attn_out": (["post_attention_layernorm"], "output"),
    "mlp_out": (["post_feedforward_layernorm"], "output"),
}


def unwrap_tuple(value):
    return value[0] if isinstance(value, tuple) else value


def record_activations(model, tokens, vector):
    activations, handles = {}, []
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    hook_tables = (
        [SITE_MODULES, POST_NORM_MODULES] if model.config.model_type == "gemma3_text" else [SITE_MODULES]
    )

    def create_hook(key, side):
        def hook(module, inputs, output):
            activations[key] = unwrap_tuple(inputs if side == "input" else output)[0].numpy().copy()
            if key.startswith("attn_out") and isinstance(output, tuple):
                activations[key.replace("attn_out", "pattern")] = output[1][0].numpy().swapaxes(0, 1)

        return hook

    for layer, block in enumerate(blocks):
        if layer in vector:
            direction = torch.from_numpy(vector[layer])
            handles.append(
                block.register_forward_hook(
                    lambda module, inputs, output, direction=direction: output + direction
                )
            )
        handles.append(block.register_forward_hook(create_hook(f"resid.{layer}", "output")))
        submodules = dict(block.named_modules())
        for hooks in hook_tables:
            for site, (names, side) in hooks.items():
                handles += [
                    submodules[name].register_forward_hook(create_hook(f"{site}.{layer}", side))
                    for name in names
                    if name in submodules
                ]
    handles.append(blocks[0].register_forward_hook(create_hook("embed.0", "input")))
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)
    for handle in handles:
        handle.remove()
    return activations | {
        "logits": output.logits[0, -2:].numpy(),
        "pooled": output.hidden_states[-1][0].mean(0).numpy(),
    }


def load_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def regenerate_tiny(family, model_type, options, directory):
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **BASE_CONFIG, **options)
    ).save_pretrained(directory)
    with safe_open(directory / "model.safetensors", "numpy") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    layout = {"config": json.loads((directory / "config.json").read_text()), "shapes": shapes}
    (REFERENCE_DIRECTORY / f"{family}.json").write_text(json.dumps(layout) + "\n")
    model = load_model(tiny.write_checkpoint(directory, family))
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))(
        tiny.TEXT
    ).input_ids
    runs = {
        "clean": record_activations(model, tokens, {}),
        "steered": record_activations(model, tokens, tiny.generate_directions(4, 32)),
    }
    # The last two positions depend on all the others, so they are enough.
    values = {
        f"{run}.{key}": value if key == "pooled" else value[-2:]
        for run, activations in runs.items()
        for key, value in activations.items()
    }
    np.savez_compressed(REFERENCE_DIRECTORY / f"{family}.npz", tokens=tokens, **values)


def regenerate_real(name, repo):
    tokens = transformers.AutoTokenizer.from_pretrained(repo)(REAL_TEXT).input_ids
    activations = record_activations(load_model(repo), tokens, {})
    hidden = np.stack([value[-1] for key, value in activations.items() if key.startswith("resid")])
    np.savez_compressed(
        REFERENCE_DIRECTORY / f"real-{name}.npz", tokens=tokens, hidden=hidden, pooled=activations["pooled"]
    )


if __name__ == "__main__":
    for family, (model_type, options) in FAMILIES.items():
        with tempfile.TemporaryDirectory() as directory:
            regenerate_tiny(family, model_type, options, Path(directory))
    for name, repo in REAL_MODELS.items():
        regenerate_real(name, repo)
