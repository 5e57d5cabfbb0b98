"""Random-weight GGUFs in the shapes of large models. Their blocks repeat, so they are quick to make."""

import sys
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from steer.backend.bindings import ggml

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from tiny import build_byte_alphabet

TensorType = gguf.GGMLQuantizationType
SAMPLE_BLOCK_COUNT = 1024  # the distinct quantised blocks in each tensor


class Shape(NamedTuple):
    architecture: str
    layer_count: int
    width: int
    mlp_width: int
    head_count: int
    kv_head_count: int
    vocab_size: int
    attention_layers: Container[int]


SHAPES = {
    "LFM2.5-1.2B": Shape("lfm2", 16, 2048, 8192, 32, 8, 65536, (2, 5, 8, 10, 12, 14)),
    "Qwen2.5-1.5B": Shape("qwen2", 28, 1536, 8960, 12, 2, 151936, range(28)),
    "llama-8B": Shape("llama", 32, 4096, 14336, 32, 8, 128256, range(32)),
}


def _list_tensor_shapes(name: str) -> dict[str, tuple[int, ...]]:
    architecture, layer_count, width, mlp_width, head_count, kv_head_count, vocab_size, attention_layers = (
        SHAPES[name]
    )
    kv_width = width // head_count * kv_head_count
    attention = {
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
    }
    attention |= (
        {"attn_q_norm": (width // head_count,), "attn_k_norm": (width // head_count,)}
        if architecture == "lfm2"
        else {}
    )
    convolution = {
        "shortconv.conv": (width, 3),
        "shortconv.in_proj": (3 * width, width),
        "shortconv.out_proj": (width, width),
    }
    common = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "ffn_gate": (mlp_width, width),
        "ffn_up": (mlp_width, width),
        "ffn_down": (width, mlp_width),
    }
    shapes = {
        "token_embd": (vocab_size, width),
        "token_embd_norm" if architecture == "lfm2" else "output_norm": (width,),
    }
    shapes |= {"output": (vocab_size, width)} if architecture == "llama" else {}
    for layer in range(layer_count):
        shapes |= {
            f"blk.{layer}.{key}": shape
            for key, shape in (common | (attention if layer in attention_layers else convolution)).items()
        }
    return shapes


def _select_tensor_type(
    name: str, shape: tuple[int, ...], quant: str, has_tied_embeddings: bool
) -> TensorType:
    """Q4_K_M keeps W_U, and half of the value and down projections, at six bits."""
    if shape[-1] % gguf.QK_K or len(shape) == 1:
        return TensorType.F32
    uses_six_bits = name == ("token_embd" if has_tied_embeddings else "output") or (
        name.endswith(("attn_v", "ffn_down")) and int(name.split(".")[1]) % 2
    )
    return TensorType.Q8_0 if quant == "q8_0" else TensorType.Q6_K if uses_six_bits else TensorType.Q4_K


def _generate_tensor(shape: tuple[int, ...], tensor_type: TensorType, rng: np.random.Generator) -> np.ndarray:
    if tensor_type == TensorType.F32:
        mean = 1 if len(shape) == 1 else 0  # one-dimensional tensors are norm weights
        return (0.1 * rng.standard_normal(shape) + mean).astype(np.float32)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    sample = 0.02 * rng.standard_normal((SAMPLE_BLOCK_COUNT, block_size), np.float32)
    packed = np.empty((SAMPLE_BLOCK_COUNT, block_bytes), np.uint8)
    ggml.ggml_quantize_chunk(tensor_type, sample.ctypes.data, packed.ctypes.data, 0, *sample.shape, None)
    return packed[rng.integers(SAMPLE_BLOCK_COUNT, size=shape[0] * shape[1] // block_size)]


def write_model(name: str, quant: str, path: Path) -> Path:
    architecture, layer_count, width, mlp_width, head_count, kv_head_count, vocab_size, attention_layers = (
        SHAPES[name]
    )
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_file_type(
        gguf.LlamaFileType.MOSTLY_Q8_0 if quant == "q8_0" else gguf.LlamaFileType.MOSTLY_Q4_K_M
    )
    writer.add_block_count(layer_count)
    writer.add_context_length(32768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(head_count)
    writer.add_head_count_kv(
        [kv_head_count if layer in attention_layers else 0 for layer in range(layer_count)]
    )
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_shortconv_l_cache(3)
    # Words of up to three letters are one token, so that prompts have about their real length.
    letters, pieces, merges = "abcdefghijklmnopqrstuvwxyz", build_byte_alphabet(), []
    stems = ["Ġ"]
    for _ in range(3):
        merges += [f"{stem} {letter}" for stem in stems for letter in letters]
        stems = [stem + letter for stem in stems for letter in letters]
        pieces += stems
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces + [f"<{index}>" for index in range(len(pieces), vocab_size)])
    writer.add_token_merges(merges)
    tensors = {
        key: (shape, _select_tensor_type(key, shape, quant, architecture != "llama"))
        for key, shape in _list_tensor_shapes(name).items()
    }
    for key, (shape, tensor_type) in tensors.items():
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
        writer.add_tensor_info(
            f"{key}.weight",
            shape,
            np.dtype(np.float32),
            int(np.prod(shape)) // block_size * block_bytes,
            tensor_type,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape, tensor_type in tensors.values():
        writer.write_tensor_data(_generate_tensor(shape, tensor_type, rng))
    writer.close()
    return path
