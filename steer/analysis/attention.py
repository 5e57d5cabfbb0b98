"""Attention weights for a prompt and its counterpart: which positions a head reads, not what it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steer import limits
from steer.alignment import align_runs
from steer.analysis import captions, pairing
from steer.analysis.display import HEAD_AXIS, LAYER_AXIS, LAYER_COLUMN, POSITION_AXIS
from steer.analysis.sites import select_layers_with_site
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, stack_padded
from steer.model import Layers, Model
from steer.prompts import Prompt
from steer.report.cells import Cell, build_fields_cell
from steer.report.charts import Chart, HeatmapAxis, build_heatmap
from steer.report.escaping import escape_token
from steer.report.records import optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import DETAILED_ROW_LIMIT, SHORT_ROW_LIMIT, Column, Table, build_table
from steer.steering.steering import CLEAN, Steering
from steer.validation import validate_arguments

_MAX_CHARTED_HEADS = 16


@dataclass(frozen=True, kw_only=True)
class AttentionRecord:
    """The optional fields describe the other prompt, and the first prompt minus it."""

    layer: int
    head: int
    position: int
    weights: Sequence[float]
    other_weights: Sequence[float] | None = optional_field()
    difference: Sequence[float] | None = optional_field()
    other_weight: float | None = optional_field()
    change: float | None = optional_field()
    source: int
    source_token: str
    weight: float

    @property
    def primary_value(self) -> float:
        return self.weight if self.change is None else self.change


class _SourceWeight(NamedTuple):
    head_rank: int
    head_name: str
    position: int
    at: str
    value: float


@result_dataclass
class AttentionResult(Result[AttentionRecord]):
    kind = "attention"

    tokens: Sequence[str]
    weights: Array = array_field()  # (prompt, layer, position, head, source)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        records = self.records[: DETAILED_ROW_LIMIT if detailed else SHORT_ROW_LIMIT]
        columns: list[Column[AttentionRecord]] = [
            LAYER_COLUMN,
            Column("head", lambda record: record.head),
            Column("pos", lambda record: record.position),
            Column("source", lambda record: record.source),
            Column("token", lambda record: record.source_token, escape_token),
            Column("weight", lambda record: record.weight),
            Column("other", lambda record: record.other_weight),
            Column("change", lambda record: record.change),
        ]
        yield build_table(f"The first {len(records)} of {len(self.records)}", records, columns)

    def build_charts(self) -> Iterator[Chart]:
        last_position = max(record.position for record in self.records)
        records = [record for record in self.records if record.position == last_position]
        if records[0].change is None:
            title, legend, center = "Each head's largest weight after position 0", "weight", None
        else:
            title, legend, center = "Each head's largest change in attention", "change", 0.0
        x_axis: HeatmapAxis[AttentionRecord] = HEAD_AXIS
        yield build_heatmap(
            title,
            legend,
            records,
            x_axis=x_axis,
            y_axis=LAYER_AXIS,
            get_value=lambda record: record.primary_value,
            build_tooltip=_build_tooltip,
            center=center,
        )
        source_weights = [
            _SourceWeight(rank, f"{record.layer}.{record.head}", source, self.tokens[source], value)
            for rank, record in enumerate(records[:_MAX_CHARTED_HEADS])
            for source, value in enumerate((record.difference or record.weights)[: len(self.tokens)])
        ]
        yield build_heatmap(
            f"Where the leading heads look from position {last_position}",
            legend,
            source_weights,
            x_axis=POSITION_AXIS,
            y_axis=HeatmapAxis[_SourceWeight](
                "layer.head", lambda weight: (-weight.head_rank, weight.head_name)
            ),
            get_value=lambda weight: weight.value,
            build_tooltip=lambda weight: build_fields_cell(
                position=weight.position, at=escape_token(weight.at), **{legend: weight.value}
            ),
            center=center,
        )


def _build_tooltip(record: AttentionRecord) -> Cell:
    return build_fields_cell(
        layer=record.layer,
        head=record.head,
        position=record.position,
        source_token=escape_token(record.source_token),
        weight=record.weight,
        other_weight=record.other_weight,
        change=record.change,
    )


@validate_arguments
def attention(
    model: Model,
    prompt: Prompt,
    other: Prompt | None = None,
    *,
    at: int | str | None = -1,
    layers: Layers = None,
    steering: Steering = CLEAN,
) -> AttentionResult:
    """Each head's weights from a query position to every earlier one.

    Args:
        model: The model.
        prompt: Text, a `Chat` or token ids.
        other: A prompt of the same length to compare with.
        at: The query's token index or word, or None for every position.
        layers: Default: all that have attention.
        steering: Applied while capturing.

    Returns:
        A row per layer, position and head. Its `source` is the position whose weight differs most between
        the prompts or, for one prompt, the most attended after position 0. `result["weights"]` is
        (prompt, layer, position, head, source).

    Raises:
        InputError: The prompts differ in length.
        LimitError: The result would hold too many weights.
    """
    runs = align_runs(model, [prompt] if other is None else [prompt, other], at, steering)
    if other is not None:
        pairing.require_equal_length(model, *runs)
    selected_layers = select_layers_with_site(model, "pattern", layers)
    groups = [[HookPoint(Site.PATTERN, layer)] for layer in selected_layers]
    head_counts = [model.layout.get_node(hook_point).head_count for [hook_point] in groups]
    weight_count = sum(head_counts) * sum(position + 1 for position in runs[0].read_positions)
    limits.check_count(weight_count, limits.MAX_RESULT_TOKENS, "attention weights in one result")
    captured = model.capture_groups(runs, groups, noise=False)
    weights = stack_padded([np.stack([states.values[0] for states in group]) for group in captured]).swapaxes(
        0, 1
    )
    tokens, records = captured[0][0].tokens, []
    for layer_index, position_index, head in np.ndindex(weights.shape[1:4]):
        if head >= head_counts[layer_index]:
            continue
        source_count = max(run.read_positions[position_index] for run in runs) + 1
        head_weights = weights[:, layer_index, position_index, head, :source_count]
        position = runs[0].read_positions[position_index]
        records.append(_build_record(selected_layers[layer_index], head, position, head_weights, tokens))
    return AttentionResult(
        title=captions.build_title("Attention", pairing.compute_difference(captured[0])),
        records=sorted(records, key=lambda record: -abs(record.primary_value)),
        provenance=model.provenance,
        tokens=tokens,
        weights=weights,
    )


def _build_record(
    layer: int, head: int, position: int, weights: Array, tokens: Sequence[str]
) -> AttentionRecord:
    """`weights` is (prompt, source), for one or two prompts."""
    first, last, is_pair = weights[0], weights[-1], len(weights) > 1
    difference = first - last
    if is_pair:
        source = int(np.abs(difference).argmax())
    elif position:
        source = 1 + int(first[1:].argmax())
    else:
        source = 0
    return AttentionRecord(
        layer=layer,
        head=head,
        position=position,
        weights=first.tolist(),
        other_weights=last.tolist() if is_pair else None,
        difference=difference.tolist() if is_pair else None,
        other_weight=float(last[source]) if is_pair else None,
        change=float(difference[source]) if is_pair else None,
        source=source,
        source_token=tokens[source],
        weight=float(first[source]),
    )
