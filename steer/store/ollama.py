"""Ollama's store, read in place: `manifests/HOST/NAMESPACE/MODEL/TAG` lists layers in `blobs/`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from steer import files, model_files, progress
from steer.errors import ModelError
from steer.store.checkpoint import read_json
from steer.store.spec import ModelSource

LABEL = "Ollama"
PREFIX = "ollama:"
_DEFAULT_DIRECTORIES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",  # the Linux service, then distributions' packages of it
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
_NAME_PATTERN = re.compile(
    r"(?:https?://)?(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)"
    r"(?::(?P<tag>\w[\w.-]*)(?::(?P<quant>\w+))?)?"
)
_LAYER_TYPE_PREFIX = "application/vnd.ollama.image."
_PROMPT_LAYERS = {"system", "messages"}
# These do not change the logits for a given sequence of text tokens.
_IGNORED_LAYERS = {"template", "prompt", "params", "license", "projector", "draft", "embed", *_PROMPT_LAYERS}
_GGUF_RUNNERS = ("llamacpp", "ggml")  # in order of preference


def list_directories() -> list[Path]:
    configured = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # Ollama strips quotes too
    return [
        files.expand_home(name).absolute() for name in ([configured] if configured else _DEFAULT_DIRECTORIES)
    ]


def _format_name(host: str | None, namespace: str | None, model: str, tag: str | None) -> str:
    """Return the shortest form of a name, as `ollama list` prints it."""
    parts = [host, namespace, model]
    if not host or host.lower() in _DEFAULT_HOSTS:
        parts = [model] if (namespace or "library").lower() == "library" else [namespace, model]
    return f"{'/'.join(map(str, parts))}:{tag or 'latest'}"


def _list_manifests() -> Iterator[tuple[str, Path]]:
    """Yield each model's name and manifest path. A name repeats if several stores have it."""
    for store in list_directories():
        manifests = {}
        for directory in model_files.OLLAMA_MANIFEST_DIRECTORIES:
            for path in filter(Path.is_file, sorted(store.glob(f"{directory}/*/*/*/[!.]*"))):
                host, namespace, model, tag = path.parts[-4:]
                name = _format_name(unquote(host), namespace, model, tag)
                manifests[name.lower()] = name, path
        yield from manifests.values()


def _get_blob_path(descriptor: dict[str, Any], manifest_path: Path) -> Path:
    digest = descriptor.get("digest")
    if not isinstance(digest, str) or not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise ModelError(f"{manifest_path} has the invalid digest {digest!r}")
    return manifest_path.parents[4] / "blobs" / digest.replace(":", "-")


def _get_descriptors(manifest: dict[str, Any], key: str, manifest_path: Path) -> list[dict[str, Any]]:
    descriptors = manifest.get(key) or []
    if not isinstance(descriptors, list) or not all(isinstance(item, dict) for item in descriptors):
        raise ModelError(f"{manifest_path} is not an Ollama manifest: {key} is not a list of objects")
    return descriptors


def _read_layers(manifest_path: Path) -> list[tuple[str, Path]]:
    """Return each layer's type and blob. Of a manifest list, use the first GGUF variant that was pulled."""
    manifest = read_json(manifest_path)
    children = _get_descriptors(manifest, "manifests", manifest_path)
    for child in (child for runner in _GGUF_RUNNERS for child in children if child.get("runner") == runner):
        if "layers" in child or _get_blob_path(child, manifest_path).is_file():
            manifest = child if "layers" in child else read_json(_get_blob_path(child, manifest_path))
            break
    return [
        (str(layer.get("mediaType")).removeprefix(_LAYER_TYPE_PREFIX), _get_blob_path(layer, manifest_path))
        for layer in _get_descriptors(manifest, "layers", manifest_path)
    ]


def _get_model_blob(name: str, layers: list[tuple[str, Path]]) -> Path:
    blobs = [path for layer_type, path in layers if layer_type == "model"]
    if len(blobs) != 1:
        reason = f"has {len(blobs)} model layers" if blobs else "is a cloud or safetensors model"
        raise ModelError(f"Ollama's {name} {reason}; steer needs exactly one GGUF layer")
    if unsupported := {layer_type for layer_type, _ in layers} - {"model", *_IGNORED_LAYERS}:
        raise ModelError(
            f"Ollama's {name} has a layer of type {', '.join(sorted(unsupported))}, which steer cannot "
            f"apply; the base model without it is {blobs[0]}"
        )
    if not blobs[0].is_file():
        raise ModelError(f"Ollama's {name} needs {blobs[0]}, which is missing; run `ollama pull {name}`")
    return blobs[0]


def find_models(spec: str, quant: str | None) -> list[ModelSource[Path]]:
    """Return the model `NAME[:TAG[:QUANT]]`, if a store has it. A single suffix is always a tag."""
    if not (match := _NAME_PATTERN.fullmatch(spec)):
        return []
    name = _format_name(*match.group("host", "namespace", "model", "tag"))
    manifests = {
        path: _read_layers(path) for other, path in _list_manifests() if other.lower() == name.lower()
    }
    if not manifests:
        return []
    blobs = [_get_model_blob(name, layers) for layers in manifests.values()]
    if len({blob.name for blob in blobs}) > 1:
        stores = " and ".join(str(path.parents[4]) for path in manifests)
        raise ModelError(f"{stores} hold different models named {name}; set OLLAMA_MODELS to one of them")
    if any(layer_type in _PROMPT_LAYERS for layers in manifests.values() for layer_type, _ in layers):
        progress.logger.warning(f"the SYSTEM and MESSAGE lines of Ollama's {name} are not applied")
    return [ModelSource(PREFIX + name, blobs[0], quant or (match["quant"] or "").lower() or None)]


def list_models() -> list[ModelSource[Path]]:
    """Return the models whose weights are one GGUF."""
    models: dict[tuple[str, str], ModelSource[Path]] = {}
    for name, manifest_path in _list_manifests():
        with suppress(ModelError):
            blob = _get_model_blob(name, _read_layers(manifest_path))
            models.setdefault((name, blob.name), ModelSource(PREFIX + name, blob))
    return list(models.values())
