"""Activation patching: replace one run's state with the other's, a cell at a time, and measure the effect.

Other components can compensate for a patched one, so the grid locates an effect and does not apportion it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steer import prompts
from steer.analysis.display import HEAD_AXIS, LAYER_AXIS, LAYER_COLUMN, POSITION_AXIS, describe_position
from steer.analysis.metric import Target, generate_with_interventions
from steer.analysis.patch_grid import PatchGrid, PatchSites, check_token_count
from steer.arrays import Array
from steer.model import Layers, Model
from steer.prompts import ALL, At, Prompt
from steer.report.cells import Cell, build_fields_cell, build_text_cell
from steer.report.charts import Chart, Heatmap, HeatmapAxis, build_heatmap
from steer.report.escaping import escape_line, escape_token
from steer.report.formatting import format_fields, format_number
from steer.report.records import group_records, optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import (
    DETAILED_ROW_LIMIT,
    SHORT_ROW_LIMIT,
    Column,
    Table,
    build_layer_tables,
    build_table,
)
from steer.validation import NonNegativeInt, validate_arguments

_MAX_CHARTED_POSITIONS = 4
_LARGE_EFFECT, _NEGLIGIBLE_EFFECT = 0.25, 0.02  # as fractions of the metric's difference between the prompts


@dataclass(frozen=True, kw_only=True)
class PatchRecord:
    layer: int
    position: int
    at: str
    head: int | None = optional_field()
    value: float
    interval: tuple[float, float] | None = optional_field()  # this and the next two are over many pairs
    effect: float | None = optional_field()  # `value` minus the unpatched one
    effect_interval: tuple[float, float] | None = optional_field()
    text: str | None = optional_field()


def _format_interval(interval: tuple[float, float]) -> str:
    return " to ".join(map(format_number, interval))


_COLUMNS: Sequence[Column[PatchRecord]] = (
    LAYER_COLUMN,
    Column("head", lambda record: record.head),
    Column("pos", lambda record: record.position),
    Column("at", lambda record: record.at, escape_token),
    Column("value", lambda record: record.value),
    Column("effect", lambda record: record.effect),
    Column("95% interval of effect", lambda record: record.effect_interval, _format_interval),
    Column("text", lambda record: record.text, elastic=True),
)


@result_dataclass
class PatchResult(Result[PatchRecord]):
    kind = "patch"

    metric: str
    unpatched: float
    source: float  # the metric on the source prompt
    values: Array = array_field()  # (layer, position), or (layer, position, head)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        groups = group_records(self.records, describe_position).values()
        affected_groups = (group for group in groups if any(map(self._compute_effect, group)))
        records = [*group for group in affected_groups] or self.records
        row_limit = DETAILED_ROW_LIMIT if detailed else SHORT_ROW_LIMIT
        strongest = sorted(records, key=self._compute_effect, reverse=True)[:row_limit]
        if records[0].head is not None:
            yield build_table("The strongest heads", strongest, _COLUMNS)
            return
        entries = (
            (record.layer, describe_position(record), self._build_value_cell(record)) for record in records
        )
        yield from build_layer_tables("", entries)
        if records[0].interval:
            yield build_table("The strongest cells", strongest, _COLUMNS)
        if records[0].text is not None:
            yield build_table("Continuations", records, _COLUMNS)

    def build_charts(self) -> Iterator[Chart]:
        if self.records[0].head is None:
            title = f"After patching (unpatched: {format_number(self.unpatched)})"
            yield self._build_heatmap(title, self.records, by_head=False)
            return
        strongest = sorted(filter(self._compute_effect, self.records), key=self._compute_effect, reverse=True)
        positions = list(dict.fromkeys(record.position for record in strongest))
        for position in sorted(positions[:_MAX_CHARTED_POSITIONS]):
            records = [record for record in self.records if record.position == position]
            title = f"After patching a head at position {describe_position(records[0])}"
            yield self._build_heatmap(title, records, by_head=True)

    def build_summary_lines(self) -> list[str]:
        return format_fields(metric=self.metric, unpatched=self.unpatched, source=self.source)

    def _compute_effect(self, record: PatchRecord) -> float:
        return abs(record.value - self.unpatched)

    def _build_value_cell(self, record: PatchRecord) -> Cell:
        fraction = self._compute_effect(record) / (abs(self.source - self.unpatched) or 1)
        style = "negative" if fraction > _LARGE_EFFECT else "dim" if fraction < _NEGLIGIBLE_EFFECT else ""
        return build_text_cell(format_number(record.value), style)

    def _build_heatmap(self, title: str, records: Sequence[PatchRecord], *, by_head: bool) -> Heatmap:
        x_axis: HeatmapAxis[PatchRecord] = HEAD_AXIS if by_head else POSITION_AXIS
        return build_heatmap(
            title,
            escape_line(self.metric),
            records,
            x_axis=x_axis,
            y_axis=LAYER_AXIS,
            get_value=lambda record: record.value,
            get_label=None if by_head else lambda record: format_number(record.value),
            build_tooltip=_build_tooltip,
            center=self.unpatched,
        )


def _build_tooltip(record: PatchRecord) -> Cell:
    return build_fields_cell(
        layer=record.layer,
        head=record.head,
        position=record.position,
        at=escape_token(record.at),
        value=record.value,
        interval=record.interval and _format_interval(record.interval),
        text=record.text,
    )


@validate_arguments
def patch(
    model: Model,
    prompt: Prompt,
    source: Prompt,
    target: Target,
    *,
    site: str = "resid",
    at: At = ALL,
    layers: Layers = None,
    max_tokens: NonNegativeInt = 0,
) -> PatchResult:
    """Patch the states of `source` into `prompt`, at each layer and position.

    Args:
        model: The model.
        target: A word, for its log-probability, two word lists, for the first one's probability share,
            or a `LogitDifference`.
        site: resid, attn_out, mlp_out, or heads to patch each head separately.
        at: Token indices or a word. Default: every position.
        layers: Default: all.
        max_tokens: If positive, also generate this many tokens for each cell.

    Returns:
        A row per cell. `result["values"]` is (layer, position), or (layer, position, head).

    Raises:
        InputError: `site` is unknown, or the prompts differ in length.
        LimitError: The grid would run too many tokens.
    """
    sites = PatchSites(model, site, layers)
    grid = PatchGrid(model, prompt, source, target, sites)
    positions = list(dict.fromkeys(prompts.resolve_positions(model.tokenizer, grid.tokens, at)))
    check_token_count(grid.count_tokens(positions))
    interventions = grid.build_interventions(positions)
    measurement = grid.measure_cells(interventions)
    texts = {}
    if max_tokens:
        distinct = list(dict.fromkeys(interventions))
        generated = generate_with_interventions(model, [(grid.tokens, each) for each in distinct], max_tokens)
        texts = dict(zip(distinct, generated, strict=True))
    records = [
        PatchRecord(
            layer=layer,
            position=position,
            at=model.label(grid.tokens[position]),
            head=head,
            value=value,
            text=texts.get(intervention),
        )
        for (layer, position, head), intervention, value in zip(
            sites.list_cells(positions), interventions, measurement.values, strict=True
        )
    ]
    source_excerpt, prompt_excerpt = (
        prompts.format_excerpt(model.tokenizer, text) for text in (source, prompt)
    )
    return PatchResult(
        title=f"Patching {site} from {source_excerpt} into {prompt_excerpt}",
        records=records,
        provenance=model.provenance,
        metric=grid.metric.name,
        unpatched=measurement.unpatched,
        source=measurement.source,
        values=sites.arrange_values(measurement),
    )
