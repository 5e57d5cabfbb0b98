"""A control vector's norms, cosines, readout and training statistics."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steer.analysis import display
from steer.analysis.display import GATE_COLUMN, LAYER_COLUMN, TOKENS_COLUMN
from steer.analysis.readout import Readout, compute_readouts
from steer.arrays import compute_cosine, compute_norm
from steer.errors import InputError
from steer.files import PathLike
from steer.model import Model
from steer.report.charts import Chart, LineChart, build_series
from steer.report.formatting import format_fields, format_percent
from steer.report.records import optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.steering.array_formats import is_array_path
from steer.steering.vector import ControlVector
from steer.training.calibration import measure_residual_norms
from steer.validation import PositiveInt, validate_arguments

_SUMMARY_KEYS = (
    "method",
    "instruction",
    "prompts",
    "gain",
    "pairs",
    "positives",
    "negatives",
    "share",
    "width",
    "target",
    "default",
    "reached",
    "looped",
    "text",
    "llama_cpp_flags",
)


@dataclass(frozen=True, kw_only=True)
class _LayerKey:
    layer: int


@dataclass(frozen=True, kw_only=True)
class TrainingRecord(_LayerKey):
    """Statistics on held-out pairs, as stored in the vector's file."""

    accuracy: float | None = optional_field()
    separation: float | None = optional_field()
    noise: float | None = optional_field()
    used: bool


@dataclass(frozen=True, kw_only=True)
class VectorRecord(_LayerKey):
    norm: float
    cosines: Mapping[str, float] | None = optional_field()
    accuracy: float | None = optional_field()
    separation: float | None = optional_field()
    noise: float | None = optional_field()


@dataclass(frozen=True, kw_only=True)
class VectorReadoutRecord(Readout, _LayerKey):
    """Replaces `VectorRecord` when there is a model."""

    share: float
    cosines: Mapping[str, float] | None = optional_field()
    accuracy: float | None = optional_field()
    separation: float | None = optional_field()


@result_dataclass
class VectorResult(Result[VectorRecord | VectorReadoutRecord]):
    kind = "vector"

    metadata: Mapping[str, Any]  # its keys depend on how the vector was made, and each is an extra
    training: Sequence[TrainingRecord]
    path: str | None = optional_field()
    llama_cpp_flags: str | None = optional_field()
    reached: bool | None = optional_field()  # this and the next two describe a solved vector's generation
    looped: bool | None = optional_field()
    text: str | None = optional_field()
    vector: ControlVector = array_field()

    def _serialize_extras(self) -> dict[str, Any]:
        extras = super()._serialize_extras()
        return extras.pop("metadata") | extras

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        norm_column = Column[VectorRecord | VectorReadoutRecord]("norm", lambda record: record.norm)
        cosines_column = Column[VectorRecord | VectorReadoutRecord](
            "cosines", lambda record: record.cosines, elastic=True
        )
        if readouts := self._get_readouts():
            share_column = Column[VectorReadoutRecord]("share", lambda record: record.share, format_percent)
            yield build_table(
                "",
                readouts,
                [LAYER_COLUMN, norm_column, share_column, cosines_column, GATE_COLUMN, TOKENS_COLUMN],
            )
        else:
            yield build_table("", self.records, [LAYER_COLUMN, norm_column, cosines_column])
        training_columns: list[Column[TrainingRecord]] = [
            LAYER_COLUMN,
            Column("accuracy", lambda record: record.accuracy, format_percent),
            Column("separation", lambda record: record.separation),
            Column("noise", lambda record: record.noise, format_percent),
            Column("used", lambda record: record.used),
        ]
        yield build_table(f"Training: {self._held_out_label}", self.training, training_columns)

    def build_charts(self) -> Iterator[Chart]:
        norms = build_series(("vector", record.layer, record.norm) for record in self.records)
        yield LineChart("Norm", "layer", "norm", norms)
        if series := build_series(
            (self._held_out_label, record.layer, record.separation) for record in self.training
        ):
            yield LineChart("Separation", "layer", "mean / spread", series)

    def build_summary_lines(self) -> list[str]:
        values = {key: self.extras.get(key) for key in _SUMMARY_KEYS}
        if isinstance(share := values["share"], float):
            values["share"] = format_percent(share)
        if (read := self.metadata.get("read", "last")) != "last":
            values = {"read": read} | values
        return format_fields(**values) + display.build_visibility_legend(self._get_readouts())

    @property
    def _held_out_label(self) -> str:
        return "held-out examples" if "positives" in self.metadata else "held-out pairs"

    def _get_readouts(self) -> list[VectorReadoutRecord]:
        return [record for record in self.records if isinstance(record, VectorReadoutRecord)]


@validate_arguments
def show_vector(
    vector: ControlVector,
    model: Model | None = None,
    *,
    others: Mapping[str, ControlVector] | None = None,
    path: PathLike | None = None,
    top: PositiveInt = 10,
) -> VectorResult:
    """Describe a control vector.

    Args:
        model: Adds the W_U readout, and each direction's `share` of the residual norm.
        others: Vectors by name, with which cosines are computed.
        path: The vector's file, for which the llama.cpp flags are given.
        top: Tokens per pole.

    Returns:
        A row per layer. The extras are `training` and the keys of `vector.about`.

    Raises:
        InputError: `vector` does not fit `model`, or one of `others` has another width.
    """
    if model:
        vector.check_fits(model.architecture, model.n_layers, model.width)
    for name, other in (others or {}).items():
        if other.width != vector.width:
            raise InputError(f"{name} has width {other.width}, and this vector has {vector.width}")
    training = {
        stored["layer"]: TrainingRecord(
            layer=stored["layer"],
            accuracy=stored.get("accuracy"),
            separation=stored.get("separation"),
            noise=stored.get("noise"),
            used=stored["layer"] in vector.layers,
        )
        for stored in vector.about.get("layers", [])
    }
    records = [_build_record(vector, layer, others or {}, training.get(layer)) for layer in vector.directions]
    notes = []
    is_array_file = path is not None and is_array_path(path)
    if is_array_file:
        notes.append(
            "llama.cpp reads only GGUF vectors. `steer vector mix FILE -o NEW.gguf` converts this one."
        )
    elif 0 in vector.layers:
        notes.append(
            "llama.cpp refuses a file with layer 0. `steer vector mix FILE -o NEW` writes it without."
        )
    about = {key: value for key, value in vector.about.items() if key != "layers"}
    return VectorResult(
        title=f"Control vector {path or ''}".strip(),
        records=_add_readouts(model, vector, records, top) if model else records,
        notes=notes,
        provenance=model.provenance if model else {},
        metadata={"width": vector.width, "architecture": vector.architecture} | about,
        training=list(training.values()),
        path=str(path) if path else None,
        llama_cpp_flags=_format_llama_cpp_flags(os.fspath(path)) if path and not is_array_file else None,
        vector=vector,
    )


def _build_record(
    vector: ControlVector, layer: int, others: Mapping[str, ControlVector], training: TrainingRecord | None
) -> VectorRecord:
    direction = vector.directions[layer]
    cosines = {
        name: float(compute_cosine(direction, other.directions[layer]))
        for name, other in others.items()
        if layer in other.directions
    }
    record = VectorRecord(layer=layer, norm=float(compute_norm(direction)), cosines=cosines or None)
    if training:
        return replace(
            record, accuracy=training.accuracy, separation=training.separation, noise=training.noise
        )
    return record


def _add_readouts(
    model: Model, vector: ControlVector, records: Sequence[VectorRecord], top: int
) -> list[VectorReadoutRecord]:
    readouts = compute_readouts(model, np.stack(list(vector.directions.values())), top=top)
    return [
        VectorReadoutRecord(
            **vars(readout) | vars(record),
            share=record.norm / float(measure_residual_norms(model)[record.layer]),
        )
        for record, readout in zip(records, readouts, strict=True)
    ]


def _format_llama_cpp_flags(path: str) -> str:
    """llama.cpp reads the value as a CSV row, and splits each scaled entry at every colon."""
    flag, entry = ("--control-vector", path) if ":" in path else ("--control-vector-scaled", f"{path}:1.0")
    if "," in entry or entry.startswith('"'):
        entry = '"{}"'.format(entry.replace('"', '""'))
    return shlex.join([flag, entry])
