"""Converts a checkpoint's tokenizer to GGUF metadata, and verifies that llama.cpp tokenises identically."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer

from steer.errors import ModelError, UnsupportedError
from steer.store import subprocess_tasks
from steer.store.checkpoint import read_json

_SAMPLES = [
    "The hot dog was",
    "I'll say it's 1234567.89, WON'T you? CamelCase x2y 'quoted' (a+b)!!",
    "Two  spaces,\ttab,\n\nblank line\r\n    indent  ",
    "naïve café Привет 你好 こんにちは 한국어 😀",
]
# Decomposed letters, Hangul jamo and compatibility characters: each Unicode normal form gives another string.
_NORMALIZATION_SAMPLE = "cafe\u0301 caf\u00e9 \u1112\u1161\u11ab \ufb01ne \uff21"
_UNMERGED_SCORE = -1e9  # of a token that no merge produces


def load_reference_tokenizer(directory: Path) -> Any:
    """Load the checkpoint's tokenizer with the `tokenizers` library."""
    path = directory / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no more specific type
        raise ModelError(f"{path} cannot be read: {error}") from None
    # tokenizers 0.x, which transformers requires, has no `compile`.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _detect_pre_tokenizer(pre_tokenizer_json: str) -> str:
    """Return llama.cpp's name for a pre-tokenizer. `verify_conversion` detects a wrong result."""
    groups_three_digits = "{1,3}" in pre_tokenizer_json
    if "p{Lu}" in pre_tokenizer_json:
        return "gpt-4o" if groups_three_digits else "tekken"
    if '"Split"' in pre_tokenizer_json:
        return "llama-bpe" if groups_three_digits else "qwen2"
    return "smollm" if '"Digits"' in pre_tokenizer_json else "gpt-2"


def _list_normal_forms(normalizer: dict[str, Any] | None) -> list[str]:
    """Return the Unicode normal forms that a normaliser applies, in order."""
    if not normalizer:
        return []
    if normalizer.get("type") in ("NFC", "NFD", "NFKC", "NFKD"):
        return [normalizer["type"]]
    return [form for step in normalizer.get("normalizers", []) for form in _list_normal_forms(step)]


def add_metadata(writer: gguf.GGUFWriter, directory: Path, vocab_size: int) -> None:
    """Add the tokenizer in `directory` to `writer`, padded to `vocab_size` tokens."""
    definition = read_json(directory / "tokenizer.json")
    reference = load_reference_tokenizer(directory)
    model = definition["model"]
    if "merges" not in model:
        raise UnsupportedError(f"only BPE tokenizers convert, and {directory} has {model.get('type')}")
    tokens, token_types = _build_vocabulary(definition, vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types([int(token_type) for token_type in token_types])

    first_text_id = reference.encode("a", add_special_tokens=False).ids[0]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        # SentencePiece merges the pair with the highest score first, so a score is a negated rank.
        scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(text, _UNMERGED_SCORE) for text in tokens])
        writer.add_add_space_prefix(tokens[first_text_id].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_detect_pre_tokenizer(json.dumps(definition.get("pre_tokenizer"))))
        writer.add_token_merges([" ".join(merge) for merge in merges])

    if forms := _list_normal_forms(definition.get("normalizer")):
        # A compatibility mapping cannot be undone, and the last form decides whether to compose.
        compatibility = "K" if any("K" in form for form in forms) else ""
        writer.add_string("steer.tokenizer.normalization", f"NF{compatibility}{forms[-1][-1]}")

    special_vocab = gguf.SpecialVocab(directory, n_vocab=vocab_size)
    first_id = reference.encode("a").ids[0]
    adds_bos = first_id != first_text_id
    special_vocab.add_special_token = {"bos": adds_bos}
    if adds_bos:
        special_vocab.special_token_ids["bos"] = first_id
    special_vocab.add_to_gguf(writer, quiet=True)


def _build_vocabulary(definition: dict[str, Any], vocab_size: int) -> tuple[list[str], list[gguf.TokenType]]:
    """Return the text and the type of each token id. The embedding often has padding rows without a token."""
    model = definition["model"]
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    token_types = [gguf.TokenType.UNUSED] * vocab_size
    for text, token_id in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[token_id] = text
        token_types[token_id] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added_token in definition.get("added_tokens", []):
        if (token_id := added_token["id"]) < vocab_size:
            text, is_special = added_token["content"], added_token["special"]
            tokens[token_id] = text if is_special else text.replace("▁", " ")
            token_types[token_id] = gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
    return tokens, token_types


def verify_conversion(converted: Path, directory: Path) -> None:
    """Raise UnsupportedError unless the GGUF and the checkpoint tokenise the samples identically."""
    reference = load_reference_tokenizer(directory)
    has_normalizer = read_json(directory / "tokenizer.json").get("normalizer")
    samples = [*_SAMPLES, _NORMALIZATION_SAMPLE] if has_normalizer else _SAMPLES
    actual = subprocess_tasks.run_in_subprocess(
        subprocess_tasks.encode_texts, f"loading the conversion of {directory}", str(converted), samples
    )
    for text, actual_ids in zip(samples, actual, strict=True):
        if actual_ids != (expected_ids := list(reference.encode(text).ids)):
            raise UnsupportedError(
                f"llama.cpp would not tokenise as {directory} does, so it was not converted: "
                f"{text!r} gives {actual_ids}, expected {expected_ids}"
            )
