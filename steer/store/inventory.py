"""Lists the models on this machine, and removes the ones that steer wrote."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steer import files
from steer.backend.weights import list_shard_names
from steer.errors import ModelError
from steer.files import PathLike
from steer.store import cache, hub, lookup, selection
from steer.store.spec import AnySource, HubReference, ModelSource, split_spec
from steer.validation import validate_arguments


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """A GGUF on disk. `name` is a spec that loads it, and `bytes` counts all of its shards."""

    name: str
    store: str  # "steer", "hub", "Ollama" or "LM Studio"
    bytes: int
    path: str


def _describe_model(name: str, store: str, path: Path) -> StoredModel:
    shards = filter(Path.is_file, map(path.with_name, list_shard_names(path.name)))
    return StoredModel(
        name=name, store=store, bytes=sum(shard.stat().st_size for shard in shards), path=str(path)
    )


def cached_models() -> list[Path]:
    """Return the sorted paths of the GGUF files that steer has converted, quantised or downloaded."""
    return sorted({*cache.list_entries(), *hub.list_downloaded_ggufs()})


def list_models() -> list[StoredModel]:
    """Return steer's conversions and downloads, then the GGUF models in Ollama's and LM Studio's stores."""
    downloads = sorted(hub.list_downloaded_ggufs().items())
    return [
        *(_describe_model(str(path), "steer", path) for path in sorted(cache.list_entries())),
        *(_describe_model(f"hf://{reference}", "hub", path) for path, reference in downloads),
        *(
            _describe_model(model.name, store.LABEL, model.location)
            for store in lookup.STORES
            for model in store.list_models()
        ),
    ]


@validate_arguments
def remove_model(spec: PathLike) -> list[StoredModel]:
    """Delete conversions and quantisations from steer's cache. No other file is ever deleted.

    Args:
        spec: The path of a cache entry, or a model as `load` names it, which selects every entry made from
            it. With `:QUANT`, only that quantisation. Entries that were made from a deleted one go with it.

    Returns:
        The entries that were deleted.

    Raises:
        ModelError: `spec` selects no entry that steer wrote, or an entry cannot be deleted.
    """
    try:
        entries = _select_entries(spec)
        removed = [_describe_model(str(entry), "steer", entry) for entry in entries]
        cache.remove_entries(entries)
    except OSError as error:
        raise ModelError(f"cannot remove {spec}: {error}") from error
    return removed


def _select_entries(spec: PathLike) -> list[Path]:
    name, suffix = split_spec(os.fspath(spec))
    path = files.expand_home(name)
    source: AnySource
    if not path.exists() and cache.list_derived_entries(str(path.resolve())):
        source = ModelSource(name, path, suffix)  # the origin was deleted or moved
    else:
        source = lookup.locate_model(spec)
    entries = [entry for origin in _list_origins(source) for entry in cache.list_derived_entries(origin)]
    if isinstance(source.location, Path) and (entry := cache.find_entry(source.location)):
        if not cache.read_record(entry):
            raise ModelError(f"{entry} has no record, or changed after steer wrote it; delete it yourself")
        entries.insert(0, entry)
    if not entries:
        raise ModelError(f"steer has no conversion or quantisation of {spec}; {_describe_owner(source)}")
    if not source.quant:
        return entries
    for entry in entries:
        if entry.name.endswith(f".{source.quant}.gguf"):
            return [entry, *cache.list_derived_entries(str(entry.resolve()))]
    raise ModelError(f"steer has no {source.quant} copy of {name}, only {', '.join(map(str, entries))}")


def _list_origins(source: AnySource) -> list[str]:
    """Return the values that the records of `source`'s cache entries can have as their origin."""
    location = source.location
    if isinstance(location, HubReference):
        downloads = {hub.find_download(location, source.quant)}
        if not (location.path or source.quant):
            downloads |= {
                path
                for path, other in hub.list_downloaded_ggufs().items()
                if other._replace(path="") == location
            }
        return [str(location), *sorted({str(path.resolve()) for path in downloads if path})]
    paths = [location.with_name(list_shard_names(location.name)[0]) if location.is_file() else location]
    if source.filename:
        paths = [selection.find_local_model(location, source.filename)]
    elif location.is_dir():
        with suppress(ModelError):
            paths.append(selection.find_local_model(location, source.quant))
    return list(dict.fromkeys(str(path.resolve()) for path in paths))


def _describe_owner(source: AnySource) -> str:
    if isinstance(source.location, HubReference):
        return f"a hub download is removed by `hf cache rm model/{source.location.repo}`"
    for store in lookup.STORES:
        if source.name.startswith(store.PREFIX):
            return f"the model itself belongs to {store.LABEL}, so remove it there"
    return "the model itself is not in steer's cache, so steer never deletes it"
