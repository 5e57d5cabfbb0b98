"""Resolves a model spec to a GGUF file on disk, by downloading, converting and quantising as needed."""

import filecmp
import os
import shutil
from pathlib import Path

from steer import files, model_files
from steer.backend.weights import find_shards, list_shard_names
from steer.errors import ModelError
from steer.files import PathLike
from steer.store import cache, checkpoint, hub, lookup, selection, subprocess_tasks
from steer.store.quantization import FLOAT_QUANTS, QUANTS, get_file_type, quantize_model
from steer.store.spec import HubReference, is_gguf_name, split_spec
from steer.validation import validate_arguments
lazy from steer.store.convert import convert_checkpoint


def resolve_model_path(spec: PathLike, quant: str | None = None, *, refresh: bool = False) -> Path:
    """Return the GGUF for `spec`, which is any of the names in docs/models.md."""
    try:
        cache.remove_partial_files()
        source = lookup.locate_model(spec, quant)
        location = source.location
        if isinstance(location, HubReference):
            return _resolve_hub_reference(location, source.quant, refresh=refresh)
        if source.filename:
            location = selection.find_local_model(location, source.filename)
        if location.is_dir():
            return _resolve_directory(location, source.quant)
        return quantize_model(find_shards(location)[0], source.quant)
    except OSError as error:
        raise ModelError(f"cannot get the model {spec}: {error}") from error


def _resolve_hub_reference(reference: HubReference, quant: str | None, *, refresh: bool) -> Path:
    try:
        path = hub.fetch_model(reference, quant, refresh=refresh)
    except ModelError as error:
        raise type(error)(f"{error}{lookup.format_near_matches(str(reference))}") from None
    if path.is_dir():
        return _convert_cached(path, quant, reference.repo, origin=str(reference))
    return quantize_model(path, quant) if reference.is_file else path


def _resolve_directory(directory: Path, quant: str | None) -> Path:
    """A checkpoint takes precedence, because a GGUF beside it may have stale weights."""
    resolved_directory = directory.resolve()
    has_checkpoint = checkpoint.contains_checkpoint({path.name for path in directory.iterdir()})
    if has_checkpoint and quant in QUANTS:
        try:
            return _convert_cached(directory, quant, resolved_directory.name, origin=str(resolved_directory))
        except ModelError:
            if selection.find_local_model(directory, quant) == directory:
                raise
    model_path = selection.find_local_model(directory, quant)
    if model_path == directory:
        return _convert_cached(directory, quant, resolved_directory.name, origin=str(resolved_directory))
    if has_checkpoint and not is_gguf_name(quant):
        for weights_path in directory.glob("*.safetensors"):
            if weights_path.stat().st_mtime_ns > model_path.stat().st_mtime_ns:
                raise ModelError(
                    f"{model_path} is older than {weights_path}, which cannot be converted to {quant}; "
                    "pass the GGUF's own path to use it"
                )
    return model_path


def _convert_cached(directory: Path, quant: str | None, name: str, *, origin: str) -> Path:
    precision = quant if quant in FLOAT_QUANTS else None
    if quant:
        get_file_type(quant)  # reject an unknown quantisation before converting

    def write_gguf(output_path: Path) -> None:
        convert_checkpoint(directory, output_path, precision, name)

    sources = checkpoint.list_source_files(directory)
    converted_path = cache.get_entry(name, origin, sources, precision or "float", write_gguf)
    return converted_path if precision else quantize_model(converted_path, quant)


@validate_arguments
def get_model(
    spec: PathLike, *, quant: str | None = None, output: PathLike | None = None, refresh: bool = True
) -> Path:
    """Download, convert or quantise a model as needed, without loading it.

    Args:
        spec: A GGUF file, a directory, a hub id or URL, or a model in Ollama's or LM Studio's store, with an
            optional `:QUANT` or `:FILE.gguf`.
        quant: A quantisation such as `q8_0`. It overrides the `:QUANT` of `spec`.
        output: A path to copy the GGUF to. The shards of a split model are merged.
        refresh: Whether to fetch a repository's latest revision. `load` uses the cached one.

    Returns:
        `output` if it is given, or else the path of the GGUF file or of its first shard.

    Raises:
        ModelError: The model cannot be found, downloaded, converted or quantised.
        InputError: `quant` is unknown, or `output` is unwritable, an input or a different model.
        LimitError: There is not enough disk space.
    """
    if output:
        source = files.expand_home(split_spec(os.fspath(spec))[0])
        inputs = [source.parent / name for name in list_shard_names(source.name)]
        files.check_output_path(output, inputs, allow_gguf=True)
    path = resolve_model_path(spec, quant, refresh=refresh)
    subprocess_tasks.validate_model_file(path)
    if not output:
        return path
    target = files.check_output_path(output, shard_paths := find_shards(path), allow_gguf=True)
    if len(shard_paths) > 1:
        with files.write_atomically(target, allow_identical=True) as partial_path:
            subprocess_tasks.run_in_subprocess(
                subprocess_tasks.quantize_file, f"joining {path}", str(path), str(partial_path), None, {}
            )
    elif not (model_files.is_gguf_model(target) and filecmp.cmp(path, target, shallow=False)):
        with files.write_atomically(target) as partial_path:
            shutil.copyfile(path, partial_path)
    return target
