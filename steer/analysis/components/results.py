"""The results of a contrast by sub-layer, head and neuron."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steer.analysis import display
from steer.analysis.display import HEAD_AXIS, LAYER_AXIS, LAYER_COLUMN, NORM_COLUMN, READOUT_COLUMNS
from steer.analysis.lens import LensRecord
from steer.analysis.pairing import DesignRules
from steer.analysis.readout import Readout
from steer.arrays import Array
from steer.report.cells import Cell, build_fields_cell
from steer.report.charts import Chart, HeatmapAxis, LineChart, build_heatmap, build_series
from steer.report.formatting import format_fields, format_percent
from steer.report.records import optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import SHORT_ROW_LIMIT, Column, Table, build_table
from steer.states import States


@dataclass(frozen=True, kw_only=True)
class SublayerRecord(LensRecord):
    along: float  # the write's projection on the direction


@result_dataclass
class SublayerResult(Result[SublayerRecord]):
    kind = "sublayer"

    f_star: float
    bar: float
    rules: DesignRules | None = optional_field()
    states: States = array_field()
    attn_out: Array = array_field()  # (layer, width)
    mlp_out: Array = array_field()  # (layer, width)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[SublayerRecord]] = [
            LAYER_COLUMN,
            Column("site", lambda record: record.site),
            Column("along", lambda record: record.along),
            NORM_COLUMN,
            *READOUT_COLUMNS,
        ]
        yield build_table("", self.records, columns)

    def build_charts(self) -> Iterator[Chart]:
        norms = build_series((record.site, record.layer, record.norm) for record in self.records)
        yield LineChart("Size of each write", "layer", "norm", norms)
        projections = build_series((record.site, record.layer, record.along) for record in self.records)
        yield LineChart("Push along the direction", "layer", "along", projections)

    def build_summary_lines(self) -> list[str]:
        return display.build_visibility_legend(self.records)


@dataclass(frozen=True, kw_only=True)
class Component:
    """A head or a neuron, and its write's projection on the direction."""

    layer: int
    position: int
    site: str
    head: int | None = optional_field()
    neuron: int | None = optional_field()
    along: float


@dataclass(frozen=True, kw_only=True)
class ComponentRecord(Readout, Component):
    pass


@dataclass(frozen=True, kw_only=True)
class LayerSummary:
    layer: int
    total: float  # the sum of all projections
    top_ten: float  # the sum of the ten largest positive ones
    top_ten_share: float | None


@result_dataclass
class ComponentResult(Result[ComponentRecord]):
    summary: Sequence[LayerSummary]
    top_ten_share: float | None
    f_star: float
    bar: float
    rules: DesignRules | None = optional_field()
    states: States = array_field()
    along: Array = array_field()  # (layer, component)
    writes: Array = array_field()  # (layer, listed component, width)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        records = self.records if detailed else self.records[:SHORT_ROW_LIMIT]
        heading = (
            "" if len(records) == len(self.records) else f"The first {len(records)} of {len(self.records)}"
        )
        columns: list[Column[ComponentRecord]] = [
            LAYER_COLUMN,
            Column("head", lambda record: record.head),
            Column("neuron", lambda record: record.neuron, str),
            Column("along", lambda record: record.along),
            NORM_COLUMN,
            *READOUT_COLUMNS,
        ]
        yield build_table(heading, records, columns)
        summary_columns: list[Column[LayerSummary]] = [
            LAYER_COLUMN,
            Column("total", lambda summary: summary.total),
            Column("top ten", lambda summary: summary.top_ten),
            Column("ten's share", lambda summary: summary.top_ten_share, format_percent),
        ]
        yield build_table("By layer", self.summary, summary_columns)

    def build_summary_lines(self) -> list[str]:
        share = None if self.top_ten_share is None else format_percent(self.top_ten_share)
        return format_fields(top_ten_share=share) + display.build_visibility_legend(self.records)


class HeadResult(ComponentResult):
    kind = "head"

    def build_charts(self) -> Iterator[Chart]:
        x_axis: HeatmapAxis[ComponentRecord] = HEAD_AXIS
        yield build_heatmap(
            "Each head's push along the direction",
            "push",
            self.records,
            x_axis=x_axis,
            y_axis=LAYER_AXIS,
            get_value=lambda record: record.along,
            build_tooltip=_build_head_tooltip,
            center=0,
        )


class NeuronResult(ComponentResult):
    kind = "neuron"

    def build_charts(self) -> Iterator[Chart]:
        series = {
            "all neurons": [(summary.layer, summary.total) for summary in self.summary],
            "the top ten": [(summary.layer, summary.top_ten) for summary in self.summary],
        }
        yield LineChart("Push along the direction", "layer", "push", series)


def _build_head_tooltip(record: ComponentRecord) -> Cell:
    fields = build_fields_cell(
        layer=record.layer,
        head=record.head,
        position=record.position,
        norm=record.norm,
        noise=None if record.noise is None else format_percent(record.noise),
        along=record.along,
    )
    return fields + display.build_gate_cell(record) + display.build_poles_cell(record)
