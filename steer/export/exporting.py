"""`export_steering`: fit, write to a scratch path, measure what was written, and only then publish it."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from steer import files, limits
from steer.errors import InputError, UnsupportedError
from steer.export import corpus, modelfile, peft
from steer.export.directory import check_output_directory, write_directory
from steer.export.fitting import SteeringFitter
from steer.export.measurement import Measurement, measure_export
from steer.export.merging import write_merged_model
from steer.files import PathLike
from steer.loading import load
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import write_adapter
from steer.model import Model
from steer.report.formatting import format_fields, format_percent
from steer.report.result import Result, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.steering.steering import CLEAN, Steering
from steer.validation import ArgumentError, validate_arguments

MAX_ERROR = 0.05
_SUPPORTED_FIELDS = ("vector", "lora", "project_out", "clamp")

type _Exported = tuple[Model, Steering]  # what runs the written files


@dataclass(frozen=True, kw_only=True)
class ExportRecord(Measurement):
    format: str
    path: str


@result_dataclass
class ExportResult(Result[ExportRecord]):
    kind = "export"

    changed_weights: list[str]
    usage: str

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[ExportRecord]] = [
            Column("format", lambda record: record.format),
            Column("kl", lambda record: record.kl, "{:.4f}".format),
            Column("noise", lambda record: record.noise, "{:.4f}".format),
            Column("effect", lambda record: record.effect, "{:.4f}".format),
            Column("tokens", lambda record: record.token_count),
        ]
        yield build_table("", self.records, columns)

    def build_summary_lines(self) -> list[str]:
        return format_fields(changed_weights=len(self.changed_weights), usage=self.usage)


class _LoraWriter:
    """Each writer's constructor refuses what it can before the fit. `stack` publishes its files on exit."""

    usage = "llama-server -m MODEL --lora {}"
    notes: Sequence[str] = ()

    def __init__(self, model: Model, path: PathLike) -> None:
        self._model, self._path = model, files.check_output_path(path, model.weights.paths)

    def write_files(self, stack: ExitStack, adapter: LoraAdapter) -> _Exported:
        partial_path = stack.enter_context(files.write_atomically(self._path))
        write_adapter(partial_path, adapter.factors, adapter.architecture, adapter.about)
        return self._model, Steering(lora=LoraAdapter.load(partial_path))


class _GgufWriter:
    usage = "llama-server -m {}"
    notes: Sequence[str] = ()

    def __init__(self, model: Model, path: PathLike) -> None:
        self._model, self._path = model, self._check_path(model, path)
        limits.check_disk_space(model.weights.n_bytes, self._path.parent, "the merged model")

    def _check_path(self, model: Model, path: PathLike) -> Path:
        return files.check_output_path(path, model.weights.paths)

    def _create_model_path(self, stack: ExitStack) -> Path:
        return stack.enter_context(files.write_atomically(self._path))

    def write_files(self, stack: ExitStack, adapter: LoraAdapter) -> _Exported:
        write_merged_model(partial_path := self._create_model_path(stack), self._model.weights, adapter)
        # On the CPU, since the device already holds one copy of the model.
        merged = load(partial_path, threads=self._model.config.threads, gpu_layers=0)
        return stack.enter_context(merged), CLEAN


class _OllamaWriter(_GgufWriter):
    """Merged, since only some of Ollama's releases and engines load an adapter."""

    usage = "ollama create NAME -f {}/Modelfile"

    def _check_path(self, model: Model, path: PathLike) -> Path:
        self._modelfile_text, self.notes = modelfile.build_modelfile(model.tokenizer)
        return check_output_directory(path)

    def _create_model_path(self, stack: ExitStack) -> Path:
        filenames = [modelfile.MODEL_FILENAME, modelfile.MODELFILE_FILENAME]
        model_path, modelfile_path = stack.enter_context(write_directory(self._path, filenames))
        modelfile_path.write_bytes(self._modelfile_text.encode())
        return model_path


class _PeftWriter:
    usage = "vllm serve MODEL --enable-lora --lora-modules NAME={}"
    notes: Sequence[str] = ()

    def __init__(self, model: Model, path: PathLike) -> None:
        self._model, self._path = model, check_output_directory(path)
        self._format = peft.PeftFormat(model.weights)

    def write_files(self, stack: ExitStack, adapter: LoraAdapter) -> _Exported:
        filenames = [peft.WEIGHTS_FILENAME, peft.CONFIG_FILENAME]
        weights_path, config_path = stack.enter_context(write_directory(self._path, filenames))
        self._format.write_adapter(weights_path, config_path, adapter)
        return self._model, Steering(lora=self._format.read_adapter(weights_path, adapter.factors))


_WRITERS: frozendict[str, type[_LoraWriter | _GgufWriter | _PeftWriter]] = frozendict(
    lora=_LoraWriter, gguf=_GgufWriter, ollama=_OllamaWriter, peft=_PeftWriter
)


def _check_steering(model: Model, steering: Steering) -> None:
    unsupported = [
        field.name
        for field in dataclasses.fields(steering)
        if field.name not in _SUPPORTED_FIELDS and getattr(steering, field.name) != field.default
    ]
    if unsupported:
        raise InputError(
            f"steering has {' and '.join(unsupported)}, which cannot be exported as weights; "
            f"an export takes only {', '.join(_SUPPORTED_FIELDS)}"
        )
    model.build_run([0], steering)  # refuses a vector or an adapter for another model


def _check_measurement(measurement: Measurement) -> None:
    if not measurement.effect:
        raise InputError("steering changes no prediction, so there is nothing to export")
    if not measurement.error <= MAX_ERROR:  # also if it is NaN
        raise UnsupportedError(
            f"the export differs from the steered model by a KL of {measurement.kl:.3g} nats; beyond "
            f"{measurement.noise:.3g} of rounding noise, that is {format_percent(measurement.error)} of the "
            f"effect of {measurement.effect:.3g}, and the limit is {MAX_ERROR:.0%}, so nothing was written; "
            "try another scale or other layers"
        )


@validate_arguments
def export_steering(model: Model, steering: Steering, path: PathLike, *, format: str) -> ExportResult:
    """Write steering as weights that other programs load, and measure the written file on held-out text.

    Args:
        model: The model.
        steering: Any of `vector`, `lora`, `project_out` and `clamp`.
        path: The file to write; for `ollama` and `peft`, a new or empty directory.
        format: `lora` (a GGUF adapter), `gguf` (a merged model), `ollama` or `peft`.

    Returns:
        One row, with the KL divergence from the steered model to the export (`kl`), to the clean model
        (`effect`), and to itself rounded differently (`noise`).

    Raises:
        InputError: `steering` has any other field or no effect, or `path` cannot be written.
        UnsupportedError: `kl - noise` exceeds 5% of `effect`, or the format cannot hold this model's weights.
            Nothing is written.
    """
    if format not in _WRITERS:
        raise ArgumentError("format", f"one of {', '.join(_WRITERS)}", format)
    _check_steering(model, steering)
    if model.weights.paths[0] != model.path:
        raise InputError("model was loaded with precise, but an export is for the file as it is stored")
    writer, fitter = _WRITERS[format](model, path), SteeringFitter(model, steering)
    about = {"method": "export", "model": model.name, "quant": model.quant}
    adapter = replace(fitter.fit_adapter(), about=about)
    texts = corpus.build_held_out_texts(model, steering)
    with ExitStack() as stack:
        measurement = measure_export(model, steering, *writer.write_files(stack, adapter), texts)
        _check_measurement(measurement)
    return ExportResult(
        title=f"Wrote {path}",
        records=[ExportRecord(format=format, path=os.fspath(path), **vars(measurement))],
        changed_weights=list(adapter.factors),
        usage=writer.usage.format(shlex.quote(os.fspath(path))),
        notes=list(writer.notes),
        provenance=model.provenance,
    )
