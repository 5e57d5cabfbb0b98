"""Selects one model among the files of a repository or directory, by publishers' naming conventions."""

import re
from collections.abc import Iterable
from pathlib import Path

from steer import model_files
from steer.backend.weights import list_shard_names
from steer.errors import ModelError
from steer.store import checkpoint
from steer.store.spec import is_gguf_name

_PREFERRED_QUANTS = ("q8_0", "q4_k_m", "f16", "bf16", "f32")
_QUANTIZED_LABEL = r"(?<![a-z0-9])([it]?q\d_|(mx|nv)fp4)"
_DRAFT_KINDS = "mtp|dflash|eagle3|dspark"  # the sidecar keywords of llama.cpp's common/download.cpp
_SIDECAR_PATTERN = re.compile(rf"(^|/)(\._|({_DRAFT_KINDS})[-/])|mmproj[^/]*$")
# Elsewhere in a file name, a keyword marks either a sidecar or a full model (`Qwen3.6-27B-MTP-Q8_0.gguf`).
_AMBIGUOUS_KEYWORDS = ("dflash|eagle3|dspark", "mtp")


def is_sidecar(name: str) -> bool:
    """Test for a draft model, a multimodal projector, an importance matrix or macOS's `._` metadata."""
    filename = name.lower().rpartition("/")[2]
    is_imatrix = "imatrix" in filename and not re.search(_QUANTIZED_LABEL, filename)
    return is_imatrix or bool(_SIDECAR_PATTERN.search(name.lower()))


def list_first_shards(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if is_gguf_name(name) and list_shard_names(name)[0] == name)


def _list_main_models(names: Iterable[str]) -> list[str]:
    models = [name for name in list_first_shards(names) if not is_sidecar(name)]
    for keyword in _AMBIGUOUS_KEYWORDS:
        unmarked = _exclude_if_possible(models, rf"(?<![a-z0-9])({keyword})(?![a-z])[^/]*$")
        parts = (name.lower().rpartition("/") for name in unmarked)
        if any(directory in filename for directory, _, filename in parts):  # not only a file in `old/`
            models = unmarked
    return models


def _exclude_if_possible(names: list[str], pattern: str) -> list[str]:
    """Return the `names` that do not match `pattern`, or all of them if they all match."""
    return [name for name in names if not re.search(pattern, name.lower())] or names


def _has_quant_label(name: str, quant: str) -> bool:
    pattern = re.escape(quant)
    if re.fullmatch(r"b?f\d+", quant):
        if re.search(_QUANTIZED_LABEL, name.lower()):  # `X-BF16-Q4_0.gguf` names its source's precision
            return False
        pattern = pattern.replace("f", "fp?")
    return bool(re.search(rf"(^|[-_./]){pattern}(_moe)?($|[-./])", name.lower()))


def _is_variant(name: str, quant: str) -> bool:
    """Test whether `name` is top-level, or in a directory for `quant` such as `Q8_0/` or `model-Q8_0/`."""
    directory, _, filename = name.lower().rpartition("/")
    return directory in ("", quant) or (_has_quant_label(directory, quant) and directory in filename)


def _create_selection_error(problem: str, names: Iterable[str]) -> ModelError:
    choices = ", ".join(name for name in list_first_shards(names) if not Path(name).name.startswith("._"))
    return ModelError(f"{problem}; name one after a colon: {choices}" if choices else problem)


def _find_file(names: list[str], filename: str, source: object) -> str:
    matches = (
        [filename] if filename in names else [name for name in names if name.lower() == filename.lower()]
    )
    if len(matches) != 1:
        raise _create_selection_error(f"{source} has no file {filename}", names)
    return list_shard_names(matches[0])[0]


def choose_gguf(names: Iterable[str], selector: str | None, source: object) -> str | None:
    """Return the first shard of the requested model among `names`, or None to use the checkpoint.

    `selector` is a lower-case quantisation label or a file name. Only a file name selects a sidecar.
    """
    names = sorted(names)
    if selector and is_gguf_name(selector):
        return _find_file(names, selector, source)
    models = _list_main_models(names)
    has_checkpoint = checkpoint.contains_checkpoint(names)
    if not list_first_shards(names) or (has_checkpoint and not selector):
        return None
    top_level_models = [name for name in models if "/" not in name]
    for label in [selector] if selector else _PREFERRED_QUANTS:
        matches = [name for name in models if _has_quant_label(name, label)]
        if top_level_models or has_checkpoint:
            matches = [name for name in matches if _is_variant(name, label)]
        matches = _exclude_if_possible(matches, rf"\bud-{re.escape(label)}")  # Unsloth publishes both
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise _create_selection_error(f"{source} has several {label} models", matches)
    if has_checkpoint:
        return None
    candidates = top_level_models or models
    if not selector and len(candidates) == 1:
        return candidates[0]
    raise _create_selection_error(f"{source} has no {selector or 'default'} model", names)


def list_local_names(directory: Path) -> list[str]:
    """Return the files of `directory` and the GGUFs of its subdirectories, except vectors and adapters."""
    paths = {*directory.glob("*"), *directory.glob("*/*.gguf", case_sensitive=False)}
    return [
        path.relative_to(directory).as_posix()
        for path in paths
        if not (is_gguf_name(path.name) and model_files.is_model_modifier(path))
    ]


def find_local_model(directory: Path, selector: str | None) -> Path:
    """Return the GGUF to use in `directory`, or `directory` itself to use its checkpoint."""
    gguf_name = choose_gguf(list_local_names(directory), selector, directory)
    if not gguf_name and not (directory / "config.json").is_file():
        raise ModelError(f"{directory} contains neither a GGUF file nor a checkpoint's config.json")
    return directory / (gguf_name or "")
