"""From a model spec to a loaded `Model`."""

import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from steer import limits, progress
from steer.backend.chat_template import TemplateSettings
from steer.backend.loaded_model import LoadedModel
from steer.backend.placement import check_placement, is_offload_requested
from steer.backend.weights import Weights
from steer.engine.engine import Engine
from steer.errors import InputError
from steer.files import PathLike
from steer.model import Model
from steer.store.quantization import quantize_model
from steer.store.resolve import resolve_model_path
from steer.store.subprocess_tasks import validate_model_file
from steer.validation import ArgumentError, PositiveInt, parse_as, validate_arguments
lazy from steer.inputs import read_text


def _parse_variables(value: Any, name: str) -> Mapping[str, Any]:
    """A deep copy, so that the caller cannot change a prompt later."""
    variables = dict(parse_as(Mapping[str, Any], value, name))
    try:
        return frozendict(json.loads(json.dumps(variables, allow_nan=False)))
    except TypeError, ValueError, RecursionError:
        raise ArgumentError(name, "a mapping of JSON values", value) from None


def _parse_date(value: Any, name: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(f"{value:%F}" if isinstance(value, datetime.date) else value)
    except TypeError, ValueError:
        raise ArgumentError(name, "a date, or text such as 2026-01-31", value) from None


type TemplateVariables = Annotated[Mapping[str, Any], _parse_variables]
type Date = Annotated[datetime.date | str, _parse_date]


@validate_arguments
def load(
    spec: PathLike,
    *,
    quant: str | None = None,
    threads: PositiveInt | None = None,
    context: PositiveInt | None = None,
    gpu_layers: int = -1,
    rpc: str | Sequence[str] = (),
    precise: bool = False,
    think: bool = False,
    chat_template_file: PathLike | None = None,
    chat_template_kwargs: TemplateVariables | None = None,
    chat_template_date: Date | None = None,
) -> Model:
    """Load a model, after fetching, converting or quantising it as needed.

    Args:
        spec: A GGUF file, a directory, a hub id or URL, or an Ollama or LM Studio model. `:QUANT` may follow.
        quant: A precision such as `q8_0`, in place of `:QUANT`.
        threads: By default, the physical cores.
        context: The most tokens in one text. By default, the model's trained length.
        gpu_layers: How many layers to offload. By default all, if there is a GPU. With 0, only the CPU runs.
        rpc: One or more llama.cpp RPC servers, each as `HOST:PORT`, to offload the layers to.
        precise: Run a quantised model's weights as floats, so that llama.cpp does not round the activations.
        think: Start each `Chat`'s turn in the model's reasoning. By default, it starts in the answer.
        chat_template_file: A Jinja template to use in place of the model's own.
        chat_template_kwargs: Variables for the template, as JSON values.
        chat_template_date: The date that the template takes for today. By default, 2024-07-26.

    Returns:
        The `Model`, which is a context manager.

    Raises:
        ModelError: The model cannot be found, converted or loaded.
        InputError: A chat argument would have no effect on this template.
        LimitError: It does not fit in memory or on the disk.
    """
    settings = TemplateSettings(
        think,
        chat_template_kwargs or frozendict(),
        str(chat_template_date or ""),
        *(() if chat_template_file is None else _read_template(chat_template_file)),
    )
    is_offloaded = is_offload_requested(gpu_layers, rpc)
    path = resolve_model_path(spec, quant)
    check_placement(path, gpu_layers, rpc)  # before the self-check, which pages a large model in
    layout = validate_model_file(path, threads=threads)
    stored = None
    if precise:
        path, stored = _expand_weights(path, is_offloaded)
    loaded = LoadedModel(path, threads=threads, gpu_layers=gpu_layers, rpc=rpc)
    if settings != TemplateSettings():
        loaded.tokenizer.template_settings = settings
        loaded.tokenizer.require_chat_template().validate_settings()
    return Model(Engine(loaded, layout), stored or loaded.weights, context)


def _read_template(path: PathLike) -> tuple[str, str]:
    """The file's name and its content."""
    if not (source := read_text(path)).strip():
        raise InputError(f"{path}: the chat template is empty")
    return Path(path).name, source


def _expand_weights(path: Path, is_offloaded: bool) -> tuple[Path, Weights | None]:
    """The float file to run, and the description of `path` if that is another file."""
    stored = Weights(path)
    stored.close()
    if not any(weight.is_quantized for weight in stored.values()):
        return path, None
    byte_count = 2 * stored.n_parameters
    progress.logger.warning(
        f"precise mode needs {limits.format_bytes(byte_count)} of memory, and as much disk in the cache"
    )
    if not is_offloaded:
        limits.check_available_memory(byte_count, "precise mode")
    expanded = quantize_model(path, "f16")
    for file in stored.files:
        file.check_path()
    return expanded, stored
