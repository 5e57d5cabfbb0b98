"""Identifies the files that belong to a model, by content where a name is not enough."""

import re
import struct
from contextlib import suppress
from pathlib import Path

_HEADER_BYTES = 2**16
_GGUF_STRING_TYPE = 8
OLLAMA_MANIFEST_DIRECTORIES = ("manifests", "manifests-v2")  # the second supersedes the first
_OLLAMA_BLOB_PATTERN = re.compile(r"sha256-[0-9a-fA-F]{64}")
_WEIGHTS_PATTERN = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_METADATA_PATTERN = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|.*\.index)\.json"
    r"|chat_template\.jinja|tokenizer\.model|(merges|vocab)\.txt"
)


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _has_gguf_string(path: Path, key: bytes, value: bytes) -> bool:
    header = _read_header(path)
    return (
        header.startswith(b"GGUF")
        and key + struct.pack("<IQ", _GGUF_STRING_TYPE, len(value)) + value in header
    )


def is_control_vector(path: Path) -> bool:
    return _has_gguf_string(path, b"general.architecture", b"controlvector")


def is_lora_adapter(path: Path) -> bool:
    return _has_gguf_string(path, b"general.type", b"adapter")


def is_model_modifier(path: Path) -> bool:
    """Test for a control vector or a LoRA adapter. An unreadable file is neither."""
    with suppress(OSError):
        return is_control_vector(path) or is_lora_adapter(path)
    return False


def is_gguf_model(path: Path) -> bool:
    """Test for any GGUF except a control vector or an adapter of ours.

    A model's later shards declare no architecture, and another tool's adapter may have taken hours to train.
    """
    header = _read_header(path)
    is_own_adapter = is_lora_adapter(path) and b"steer.format" in header
    return header.startswith(b"GGUF") and not is_control_vector(path) and not is_own_adapter


def is_safetensors(path: Path) -> bool:
    """The format has no magic number: it starts with the length of a JSON header, then that header."""
    header = _read_header(path)
    return header[8:9] == b"{" and int.from_bytes(header[:8], "little") <= path.stat().st_size


def _has_checkpoint_name(path: Path) -> bool:
    return bool(_WEIGHTS_PATTERN.fullmatch(path.name) or _METADATA_PATTERN.fullmatch(path.name))


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the weight, config and tokenizer files in `directory`, or nothing if it has no weights."""
    paths = [path for path in directory.glob("*") if _has_checkpoint_name(path)]
    return paths if any(_WEIGHTS_PATTERN.fullmatch(path.name) for path in paths) else []


def is_ollama_file(path: Path) -> bool:
    """Test whether `path` is in the blobs or manifests of an Ollama store, directly or through a link."""
    return any(
        (alias.parent.name == "blobs" and _OLLAMA_BLOB_PATTERN.match(alias.name))
        or any(
            directory.name in OLLAMA_MANIFEST_DIRECTORIES and directory.with_name("blobs").is_dir()
            for directory in alias.parents[3:4]
        )
        for alias in (path.absolute(), path.resolve())
    )


def is_checkpoint_file(path: Path) -> bool:
    """Test whether writing `path` would change a checkpoint, directly or through a symbolic link."""
    target = path.resolve()
    is_hub_blob = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    return is_hub_blob or any(
        _has_checkpoint_name(alias) and list_checkpoint_files(alias.parent) for alias in (path, target)
    )
