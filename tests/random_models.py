"""A random GGUF model of each llama.cpp architecture, shaped by llama.cpp's own test fixture.

The fixture gives the metadata, and llama.cpp's loader gives the tensors that go with it. The vocabulary and
the values are ours, chosen to resemble a real file.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
import zlib
from pathlib import Path

import gguf
import llama_source
import numpy as np
import tiny

from steer.backend import bindings
from steer.backend.bindings import ggml, llama

CONTEXT_LENGTH = 512

_GENERATOR_SOURCE = Path(__file__).with_suffix(".cpp")
_TENSOR_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(bindings.GgmlTensor), ctypes.c_void_p)
_SCALE_SUFFIXES = (".scale", ".input_scale")  # optional, and present only in FP8 and NVFP4 files
_DRAFT_HEADS = {"dflash", "eagle3", "gemma4-assistant"}  # the fixture lacks their metadata
_VOCABULARY_KEYS = ("vocab_size", "vocab_size_unpadded")


def _write_fixture_metadata(output_directory):
    source, libraries = llama_source.get_source_directory(), bindings.LIBRARY_PATH.parent
    executable = output_directory.with_name("generator")
    includes = [f"-I{source / name}" for name in (".", "include", "common", "ggml/include", "vendor")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries},--gc-sections", "-lllama", "-lggml", "-lggml-base"]
    compiler = ["c++", "-std=c++17", "-ffunction-sections", "-fdata-sections", *includes]
    subprocess.run([*compiler, _GENERATOR_SOURCE, "-o", executable, *linking], check=True)
    output_directory.mkdir()
    subprocess.run([executable, output_directory], check=True)


@functools.cache
def _get_metadata_directory():
    checksum = zlib.crc32(_GENERATOR_SOURCE.read_bytes())
    return llama_source.build_once(f"fixtures-{checksum:08x}", _write_fixture_metadata)


def list_fixtures():
    """Architecture names. `NAME+moe` is the mixture-of-experts variant of one that can also be dense."""
    return sorted({path.stem for path in _get_metadata_directory().glob("*.gguf")} - _DRAFT_HEADS)


def _read_fixture_metadata(name):
    """{key: (value, type, item type)}. The file lists tensors that it does not hold, so they are not read."""

    class MetadataReader(gguf.GGUFReader):
        def _build_tensors(self, *arguments):
            pass

    fields = MetadataReader(_get_metadata_directory() / f"{name}.gguf").fields.values()
    return {
        field.name: (field.contents(), field.types[0], field.types[1] if len(field.types) > 1 else None)
        for field in fields
        if not field.name.startswith(("GGUF.", "tokenizer.", "general.architecture"))
    }


def _add_tokenizer(writer, size):
    """The tokenizer of `tiny`, padded with unused tokens."""
    model = tiny.build_tokenizer()["model"]
    tokens = [*model["vocab"], *(f"[PAD{index}]" for index in range(len(model["vocab"]), size))]
    types = [
        gguf.TokenType.CONTROL if token in tiny.SPECIAL_TOKENS else gguf.TokenType.NORMAL
        for token in model["vocab"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * (size - len(types)))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(tokens.index("<|bos|>"))
    writer.add_eos_token_id(tokens.index("<|end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(tiny.TEMPLATE)


def _write_gguf(path, name, overrides, tensors):
    architecture = name.removesuffix("+moe")
    metadata = _read_fixture_metadata(name)
    added_token_count = max(0, tiny.VOCAB_SIZE - metadata[f"{architecture}.vocab_size"][0])
    added_token_count += 2 * architecture.startswith("inkling2")  # its embedding has two rows of padding
    writer = gguf.GGUFWriter(path, architecture)
    for key, (value, *types) in metadata.items():
        if key.removeprefix(f"{architecture}.") in _VOCABULARY_KEYS:
            value += added_token_count
        elif key.endswith(".token_map"):
            value = np.resize(value, tiny.VOCAB_SIZE).tolist()
        elif key.endswith(".context_length"):
            value = CONTEXT_LENGTH
        elif key.endswith(".logit_scale"):
            value = 8.0  # Granite's. The fixture's 1 would hide a missing factor.
        if key not in overrides:
            writer.add_key_value(key, value, *types)
    for key, value in overrides.items():
        if value is not None:
            item = value[0] if isinstance(value, list) else value
            item_type = gguf.GGUFValueType.UINT32 if type(item) is int else gguf.GGUFValueType.get_type(item)
            types = (item_type,) if item is value else (gguf.GGUFValueType.ARRAY, item_type)
            writer.add_key_value(key, value, *types)
    unpadded_size = metadata[f"{architecture}.vocab_size"][0] - 2 * architecture.startswith("inkling2")
    _add_tokenizer(writer, unpadded_size + added_token_count)
    for tensor_name, tensor in tensors.items():
        writer.add_tensor(tensor_name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _list_tensor_shapes(metadata_path):
    """Every tensor that llama.cpp would load with this metadata, optional ones included."""
    shapes = {}

    @_TENSOR_CALLBACK
    def record_shape(tensor, _):
        shape = np.trim_zeros(np.array(tensor.contents.ne[:]) - 1, "b") + 1
        shapes[tensor.contents.name.decode()] = shape[::-1].tolist() or [1]

    bindings.initialize_backend()
    argument_types = ctypes.c_void_p, _TENSOR_CALLBACK, ctypes.c_void_p, llama.llama_model_params
    init_model = ctypes.CFUNCTYPE(ctypes.c_void_p, *argument_types)(
        ("llama_model_init_from_user", llama._lib)
    )
    params = llama.llama_model_default_params()
    params.n_gpu_layers = 0
    metadata = ggml.gguf_init_from_file(os.fsencode(metadata_path), bindings.GgufParams(True, None))
    with bindings.guard_native_call():
        model = init_model(metadata, record_shape, None, params)
    ggml.gguf_free(metadata)
    assert model, bindings.get_native_error()
    llama.llama_model_free(model)
    return shapes


def _generate_tensor(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if ".ssm_a" in name and "alpha" not in name:
        return -np.abs(noise)  # the state must decay
    if name.endswith(_SCALE_SUFFIXES):
        return 0.25 + 0.02 * noise
    if "rope_f" in name or "ffn.act" in name:
        return 1 + np.abs(noise)  # divisors
    if "exp_probs_b" in name:
        return 2 * np.arange(noise.size, dtype=np.float32).reshape(shape)  # no ties between experts
    if "attn_q_norm" in name:
        return 0.3 + 0.05 * noise  # Gemma does not scale its scores, so a gain of 1 makes it chaotic
    if not name.endswith("bias") and ("norm" in name or len(shape) == 1):
        return 1 + 0.2 * noise
    return noise * (0.5 if "embd" in name else 0.1 if len(shape) == 1 else shape[-1] ** -0.5)


def write_model(name, output_path, *, metadata=None, has_scales=False):
    """Write the fixture `name`. `metadata` sets keys (None drops one). `has_scales` adds weight scales."""
    with tempfile.TemporaryDirectory() as temp_directory:
        hyperparameters = {
            key: value for key, value in (metadata or {}).items() if not key.startswith("prism.")
        }
        _write_gguf(metadata_path := Path(temp_directory, "metadata.gguf"), name, hyperparameters, {})
        shapes = _list_tensor_shapes(metadata_path) | {"output.scale": [1]}
    tensors = {
        tensor_name: _generate_tensor(tensor_name, shape)
        for tensor_name, shape in shapes.items()
        if has_scales or not tensor_name.endswith(_SCALE_SUFFIXES)
    }
    _write_gguf(output_path, name, metadata or {}, tensors)
    return output_path
