"""The records, validation and output that `axes` and `offsets` share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from steer import limits
from steer.analysis import display
from steer.analysis.lens import LensRecord, compute_lens_records
from steer.analysis.pairing import CosineRecord
from steer.errors import InputError
from steer.model import Model
from steer.report.cells import build_text_cell
from steer.report.charts import Chart, LineChart, build_series
from steer.report.formatting import format_fields, format_number
from steer.report.records import group_records, optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_layer_tables, build_table
from steer.states import States

_MAX_DIRECTIONS = 100


@dataclass(frozen=True, kw_only=True)
class _DirectionKey:
    name: str


@dataclass(frozen=True, kw_only=True)
class DirectionRecord(LensRecord, _DirectionKey):
    projection: float | None = optional_field()  # of a pair's contrast on an axis
    stability: float | None = optional_field()  # the mean cosine between the pairs of an offset


@result_dataclass
class DirectionsResult[BaselineT](Result[DirectionRecord]):
    cosines: Sequence[CosineRecord]
    metric: str | None = optional_field()
    unpatched: BaselineT | None = optional_field()  # the outcome with no injection
    states: dict[str, States] = array_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[DirectionRecord]] = [
            display.LAYER_COLUMN,
            Column("projection", lambda record: record.projection),
            Column("stability", lambda record: record.stability),
            *display.READOUT_COLUMNS,
        ]
        for name, records in group_records(self.records, lambda record: record.name).items():
            yield build_table(name, records, columns)
        entries = (
            (pair.layer, f"{pair.first}/{pair.second}", build_text_cell(format_number(pair.cosine)))
            for pair in self.cosines
        )
        yield from build_layer_tables("Cosines", entries)

    def build_charts(self) -> Iterator[Chart]:
        records = self.records
        yield display.build_visibility_chart(
            "layer", ((record.name, record.layer, record) for record in records)
        )
        if series := build_series((record.name, record.layer, record.projection) for record in records):
            yield LineChart("Projection", "layer", "projection", series)
        if series := build_series((record.name, record.layer, record.stability) for record in records):
            yield LineChart("Stability", "layer", "stability", series)

    def build_summary_lines(self) -> list[str]:
        lines = format_fields(metric=self.metric, unpatched=self.unpatched)
        return lines + display.build_visibility_legend(self.records)


def check_direction_count(directions: Mapping[str, object], parameter: str) -> None:
    limits.check_count(len(directions), _MAX_DIRECTIONS, "axes or offsets")
    if not directions:
        raise InputError(f"{parameter} is empty, so there is nothing to build a direction from")


def compute_direction_records(
    model: Model, directions: Mapping[str, States], top: int
) -> list[DirectionRecord]:
    """A record for each direction and layer. Raises `InputError` for a direction that is zero."""
    for name, states in directions.items():
        if not states.values.any():
            raise InputError(f"the two sides of {name!r} are identical, so it has no direction")
    return [
        DirectionRecord(name=name, **vars(record))
        for name, states in directions.items()
        for record in compute_lens_records(model, states, top=top)
    ]
