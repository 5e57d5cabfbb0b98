"""The base class of every analysis result."""

import dataclasses
import functools
import json
import math
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, dataclass_transform

lazy import numpy as np
lazy from matplotlib.figure import Figure

from steer import files
from steer.errors import InputError
from steer.files import PathLike
from steer.report.document import Document
from steer.report.escaping import escape_line
from steer.report.formatting import format_value
from steer.report.records import serialize_value
from steer.report.tables import Table
from steer.validation import validate_arguments
lazy from steer.report.charts import Chart
lazy from steer.report.csv import render_csv
lazy from steer.report.figures import draw_figure, save_figure
lazy from steer.report.html import render_html
lazy from steer.report.terminal import render_text

JSON_FORMAT_VERSION = 1
FILE_KINDS = ("json", "csv", "html", "png", "svg", "pdf")


class MissingFieldError(InputError, KeyError):
    """A result has no field of the requested name."""

    __str__ = InputError.__str__  # KeyError would quote the message


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,))
def result_dataclass[ResultT](cls: type[ResultT]) -> type[ResultT]:
    """Make `cls` a frozen, keyword-only dataclass that keeps `Result.__repr__`."""
    return dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)


def array_field() -> Any:
    """Declare a field of a result that is listed in `arrays`, and is not written to JSON."""
    return field(metadata={"array": True})


@result_dataclass
class Result[RecordT]:
    """Typed `records`, which `rows` gives as dicts. `result[name]` gives one of the `extras` or `arrays`.

    Each field that a subclass adds is an extra, unless it is an `array_field()`. A subclass defines its
    output by overriding `build_tables`, `build_charts` and `build_summary_lines`.
    """

    kind: ClassVar[str] = "generic"
    allows_truncation: ClassVar[bool] = True

    title: str
    records: Sequence[RecordT]
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The records as plain dicts, which `pandas.DataFrame` accepts."""
        return serialize_value(self.records)

    @functools.cached_property
    def extras(self) -> dict[str, Any]:
        """The values that JSON holds in addition to the rows."""
        return self._serialize_extras()

    @property
    def arrays(self) -> dict[str, Any]:
        """The numpy arrays, states and vectors, which JSON does not hold."""
        names = (spec.name for spec in dataclasses.fields(self) if "array" in spec.metadata)
        return {name: getattr(self, name) for name in names}

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str):
            if name in self.arrays:
                return self.arrays[name]
            if name in self.extras:
                return self.extras[name]
            if name == "rows":
                return self.rows
        choices = ", ".join(["rows", *self.extras, *self.arrays])
        raise MissingFieldError(f"a {self.kind} result has no {name!r}; choose from {choices}")

    def __repr__(self) -> str:
        return render_text(self.build_document(detailed=False))

    def _repr_html_(self) -> str:
        return render_html(self.build_document(detailed=False), standalone=False)

    def _serialize_extras(self) -> dict[str, Any]:
        extras = {}
        for spec in dataclasses.fields(self)[len(dataclasses.fields(Result)) :]:
            value = getattr(self, spec.name)
            is_absent = value is None and "optional" in spec.metadata
            if not is_absent and "array" not in spec.metadata:
                extras[spec.name] = serialize_value(value)
        return extras

    def build_tables(self, *, detailed: bool) -> Iterable[Table]:
        """The short tables for a terminal or notebook, or the `detailed` ones for an HTML page."""
        return ()

    def build_charts(self) -> Iterable[Chart]:
        return ()

    def build_summary_lines(self) -> list[str]:
        """Escaped lines that accompany the tables: scalar values and legends."""
        return []

    def build_document(self, *, detailed: bool) -> Document:
        """Describe the result for a renderer. `detailed` is passed to `build_tables`."""
        return Document(
            title=escape_line(self.title),
            build_tables=lambda: [table for table in self.build_tables(detailed=detailed) if table.rows],
            build_charts=self.build_charts,
            get_rows=lambda: self.rows,
            summary_lines=self.build_summary_lines(),
            notes=list(map(escape_line, self.notes)),
            provenance={key: format_value(value) for key, value in _redact_servers(self.provenance).items()},
            allows_truncation=self.allows_truncation,
        )

    def to_json(self) -> str:
        """One JSON object with the rows, extras, notes and provenance. A non-finite number is null."""
        header = {"format": JSON_FORMAT_VERSION, "kind": self.kind, "title": self.title, "rows": self.rows}
        content = header | self.extras | {"notes": self.notes, "provenance": _redact_servers(self.provenance)}
        try:
            return json.dumps(content, allow_nan=False)
        except TypeError, ValueError:  # conversion is slow, and few results need it
            return json.dumps(_convert_to_json_types(content), allow_nan=False)

    def figure(self) -> Figure:
        """The result's charts as one matplotlib figure.

        Raises:
            InputError: The result has no charts.
        """
        if not (charts := list(self.build_charts())):
            raise InputError(f"a {self.kind} result has no figure")
        return draw_figure(charts)

    @validate_arguments
    def save(self, path: PathLike, *, kind: str | None = None) -> None:
        """Write the result to a file, atomically.

        Args:
            path: The file to write.
            kind: json, csv, html, png, svg or pdf. Default: the suffix of `path`.

        Raises:
            InputError: The kind is unknown, `path` cannot be written, or there is no figure to write.
        """
        kind = _infer_file_kind(path) if kind is None else kind
        if kind not in FILE_KINDS:
            raise InputError(f"kind must be one of {', '.join(FILE_KINDS)}, not {kind!r}")
        with files.write_atomically(path) as temporary_path:
            if kind == "json":
                temporary_path.write_bytes(self.to_json().encode())
            elif kind == "csv":
                temporary_path.write_bytes(render_csv(self.build_document(detailed=True)).encode())
            elif kind == "html":
                page = render_html(self.build_document(detailed=True), standalone=True)
                temporary_path.write_bytes(page.encode())
            else:
                save_figure(self.figure(), temporary_path, kind)


def _redact_servers(provenance: dict[str, Any]) -> dict[str, Any]:
    """Remove the addresses from a recorded command. Results get shared, and RPC has no authentication."""
    if "--rpc" not in provenance.get("command", ""):
        return provenance
    arguments = shlex.split(provenance["command"])
    for index, argument in enumerate(arguments):
        if argument.startswith("--rpc="):
            arguments[index] = "--rpc=HOST:PORT"
        elif index and arguments[index - 1] == "--rpc":
            arguments[index] = "HOST:PORT"
    return provenance | {"command": shlex.join(arguments)}


def _infer_file_kind(path: PathLike) -> str:
    if (kind := Path(path).suffix.lower().removeprefix(".")) not in FILE_KINDS:
        suffixes = ", ".join(f".{name}" for name in FILE_KINDS)
        raise InputError(f"cannot tell what to write to {path}; end it in one of {suffixes}")
    return kind


def _convert_to_json_types(value: Any) -> Any:
    """JSON has no numpy types and no infinity, so a banned token's logit becomes null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_types(item) for item in value]
    return _convert_to_json_types(value.item()) if isinstance(value, np.generic) else value
