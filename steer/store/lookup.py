"""Decides which model a spec names, without a network request or a write.

A name can be a path, a model in another tool's store, or a hub id. One that matches several is an error.
"""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from steer import files, progress
from steer.errors import ModelError
from steer.files import PathLike
from steer.store import hub, lmstudio, ollama
from steer.store.spec import AnySource, HubReference, ModelSource, is_gguf_name, parse_hub_spec, split_spec

STORES = (ollama, lmstudio)
_MAX_NEAR_MATCHES = 5


def locate_model(spec: PathLike, quant: str | None = None) -> AnySource:
    """Return the source that `spec` names. `quant` overrides a `:QUANT` suffix."""
    text = os.fspath(spec)
    if not text:
        raise ModelError("no model was named")
    name, suffix = split_spec(text)
    quant = quant.lower() if quant else None
    path = files.expand_home(name)
    for store in STORES:
        if text.startswith(store.PREFIX):
            matches = store.find_models(text.removeprefix(store.PREFIX).removeprefix("//"), quant)
            if not matches:
                directories = ", ".join(map(str, store.list_directories()))
                raise ModelError(f"{text} is not in {directories}{format_near_matches(text)}")
            return _get_only_match(text, matches)

    is_explicit_path = not isinstance(spec, str) or path.is_absolute() or name.startswith(".")
    matches = []
    if not is_explicit_path:
        matches = [match for store in STORES for match in store.find_models(text, quant)]
    if path.exists():
        if suffix and is_gguf_name(suffix):
            local = ModelSource(f"./{text}", path, quant, filename=suffix)
        else:
            local = ModelSource(f"./{text}", path, quant or suffix)
        return _get_only_match(text, [local, *matches])
    if hub_source := _find_hub_source(text, quant):
        return _choose_hub_or_store(text, hub_source, matches)
    if not matches:
        raise ModelError(
            f"{text}: no such file or directory, and no such model in Ollama or LM Studio "
            f"(a hub id looks like org/repo){format_near_matches(text)}"
        )
    return _get_only_match(text, matches)


def _get_only_match(spec: str, matches: Sequence[AnySource]) -> AnySource:
    if len(matches) > 1:
        names = ", ".join(match.name for match in matches)
        raise ModelError(f"{spec} names {len(matches)} models; write one of: {names}")
    return matches[0]


def _find_hub_source(spec: str, quant: str | None) -> ModelSource[HubReference] | None:
    if re.match(r"(https?://)?ollama\.com/", spec) or not (parsed := parse_hub_spec(spec)):
        return None
    reference, suffix = parsed
    if reference.is_file and spec.startswith(reference.repo) and Path(spec.partition("/")[0]).is_dir():
        return None  # a mistyped local path is not sent to the hub
    quant = quant or suffix
    return ModelSource(f"hf://{reference}{f':{quant}' if quant else ''}", reference, quant)


def _choose_hub_or_store(
    spec: str, hub_source: ModelSource[HubReference], matches: list[ModelSource[Path]]
) -> AnySource:
    """A store's copy saves a download, but never displaces a different file that was already downloaded."""
    if not matches or "://" in spec:
        return hub_source
    if download := hub.find_download(hub_source.location, hub_source.quant):
        size = download.stat().st_size
        others = [match for match in matches if match.location.stat().st_size != size]
        return _get_only_match(spec, [hub_source, *others])
    match = _get_only_match(spec, matches)
    progress.logger.warning(f"using {match.name}; the hub's model is {hub_source.name}")
    return match


def format_near_matches(spec: str) -> str:
    """Return a clause for an error message that lists the models with similar names, or an empty string."""
    stem = _get_name_stem(spec)
    names = [model.name for store in STORES for model in store.list_models()]
    names += map(str, files.expand_home(split_spec(spec)[0]).parent.glob("*.gguf"))

    def compute_similarity(name: str) -> float:
        other_stem = _get_name_stem(name)
        is_substring = len(stem) > 2 and stem in other_stem
        return is_substring + difflib.SequenceMatcher(None, stem, other_stem).ratio()

    ranked = sorted(sorted(names), key=compute_similarity, reverse=True)[:_MAX_NEAR_MATCHES]
    near_matches = [name for name in ranked if compute_similarity(name) > 0.7]
    return f"; similar names: {', '.join(near_matches)}" if near_matches else ""


def _get_name_stem(spec: str) -> str:
    """Return the last component of `spec`, without a store prefix, a tag or a GGUF suffix."""
    for store in STORES:
        spec = spec.removeprefix(store.PREFIX)
    return re.sub(r"[-.]gguf$", "", spec.lower().rpartition("/")[2].partition(":")[0])
