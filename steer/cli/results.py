"""The result types of the commands that have no library counterpart which returns a `Result`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import steer
from steer import limits
from steer.report.formatting import format_percentages, format_value
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
lazy from steer.store.inventory import StoredModel


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    path: str
    bytes: int


class SavedModelResult(Result[SavedModel]):
    kind = "saved"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[SavedModel]] = [
            Column("path", lambda model: model.path, elastic=True),
            Column("bytes", lambda model: model.bytes, limits.format_bytes),
        ]
        yield build_table("", self.records, columns)


class StoredModelsResult(Result["StoredModel"]):
    kind = "models"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[StoredModel]] = [
            Column("store", lambda model: model.store),
            Column("bytes", lambda model: model.bytes, limits.format_bytes),
            Column("name", lambda model: model.name, elastic=True),
        ]
        yield build_table("", self.records, columns)


class ModelInfoResult(Result[Mapping[str, Any]]):
    """Its one record is `Model.info()`."""

    kind = "info"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        [info] = self.records
        fields = {
            **info,
            "types": format_percentages(info["types"]),
            "bytes": limits.format_bytes(info["bytes"]),
        }
        columns: list[Column[str]] = [
            Column("", lambda key: key),
            Column("", lambda key: format_value(fields[key]), elastic=True),
        ]
        yield build_table("", list(fields), columns)


@dataclass(frozen=True, kw_only=True)
class EmbeddedText:
    position: int
    text: str


@result_dataclass
class EmbedResult(Result[EmbeddedText]):
    kind = "embed"

    path: str

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[EmbeddedText]] = [
            Column("pos", lambda record: record.position),
            Column("text", lambda record: record.text, elastic=True),
        ]
        yield build_table("", self.records, columns)


class GenerationResult(Result["steer.Generation"]):
    kind = "replies"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[steer.Generation]] = [
            Column("text", lambda generation: generation.text, elastic=True),
            Column("tokens", lambda generation: generation.tokens),
            Column("stop", lambda generation: generation.stop),
        ]
        yield build_table("", self.records, columns)


class PromptRepliesResult(Result[Mapping[str, Any]]):
    """Each record is a `prompt`, and then the fields of its `Generation`."""

    kind = "replies"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[Mapping[str, Any]]] = [
            Column("prompt", lambda record: record["prompt"], elastic=True),
            Column("text", lambda record: record["text"], elastic=True),
            Column("stop", lambda record: record["stop"]),
        ]
        yield build_table("", self.records, columns)


@dataclass(frozen=True, kw_only=True)
class ScaledReply:
    scale: float
    text: str


class ScaledRepliesResult(Result[ScaledReply]):
    kind = "replies"
    allows_truncation = False

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[ScaledReply]] = [
            Column("scale", lambda reply: reply.scale, "{:g}".format),
            Column("text", lambda reply: reply.text, elastic=True),
        ]
        yield build_table("", self.records, columns)


@result_dataclass
class DemoResult(Result[Mapping[str, Any]]):
    """Its records are the rows of `parts`, whose keys differ."""

    kind = "demo"

    parts: Sequence[Result[Any]] = array_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        for part in self.parts:
            yield from part.build_tables(detailed=detailed)
