"""Tiny random checkpoints, built with numpy alone so that transformers and steer load identical weights."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCE_DIRECTORY = Path(__file__).with_name("reference")
WORDS = ["the", "hot", "cold", "dog", "was", "cat", "mar", "mal", "ade", "and", "fried", "red", "blue"]
SPECIAL_TOKENS = ["<|end|>", "<|user|>", "<|bot|>", "<|bos|>"]
VOCAB_SIZE = 320
TEXT = "the hot dog was fried and the cold cat was red"
TEMPLATE = (
    "{% for m in messages %}{{ '<|user|>' if m.role != 'assistant' else '<|bot|>' }}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


def build_byte_alphabet():
    """Return GPT-2's byte-to-Unicode mapping, indexed by byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    unprintable = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + unprintable.index(byte)) for byte in range(256)]


def build_tokenizer(*, bos=False, sentencepiece=False):
    """Build a tokenizer.json with a token for every byte, and for each of `WORDS` with a leading space."""
    space = "▁" if sentencepiece else "Ġ"
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*byte_tokens, space, *"thedog"] if sentencepiece else build_byte_alphabet()
    merges = []
    for word in ("the", "dog") if sentencepiece else WORDS:
        for end in range(len(word)):
            if (prefix := space + word[: end + 1]) not in pieces:
                pieces.append(prefix)
                merges.append([prefix[:-1], prefix[-1]])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added_tokens = [
        {"id": len(pieces) + index, "content": text, **flags} for index, text in enumerate(SPECIAL_TOKENS)
    ]
    pre_tokenizer = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    if sentencepiece:
        pre_tokenizer = {"type": "Metaspace", "replacement": space, "prepend_scheme": "first", "split": False}
    single_template = [
        {"SpecialToken": {"id": "<|bos|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    bos_post_processor = {
        "type": "TemplateProcessing",
        "single": single_template,
        "pair": [*single_template, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            "<|bos|>": {"id": "<|bos|>", "ids": [added_tokens[-1]["id"]], "tokens": ["<|bos|>"]}
        },
    }
    vocab = {piece: index for index, piece in enumerate([*pieces, *SPECIAL_TOKENS])}
    return {
        "version": "1.0",
        "added_tokens": added_tokens,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": bos_post_processor if bos else None,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": sentencepiece},
    }


def generate_weight(name, shape, seed=0):
    """Generate a seeded tensor. Gains and biases are far from 1 and 0, so that omitting one fails a test."""
    noise = np.random.RandomState(zlib.crc32(name.encode(), seed)).standard_normal(shape).astype(np.float32)
    if len(shape) == 1:
        mean = 1 if name.endswith("weight") else 0
        return 0.3 * noise + mean
    return noise * (0.5 if "embed" in name or ".wte" in name else 0.15)


def generate_directions(n_layers, width):
    return {layer: generate_weight(f"direction.{layer}", [width]) * 3 for layer in range(1, n_layers)}


def write_checkpoint(directory, family, *, seed=0, config=None, **tokenizer_options):
    """Write the family's checkpoint, from the config and shapes that were recorded from transformers."""
    layout = json.loads((REFERENCE_DIRECTORY / f"{family}.json").read_text())
    directory.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: generate_weight(name, shape, seed) for name, shape in layout["shapes"].items()},
        directory / "model.safetensors",
    )
    tokenizer_config = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (directory / "config.json").write_text(json.dumps(layout["config"] | (config or {})))
    (directory / "tokenizer.json").write_text(json.dumps(build_tokenizer(**tokenizer_options)))
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory
