"""The contrastive lens: `(h_c - h_k) @ W_U.T` at each layer, with no final norm and nothing fitted.

The positive pole names what the first prompt has more of, and the negative pole the second. It is a
projection, not a decomposition: a component that aligns with no token does not show.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from steer.analysis import captions, display, gate
from steer.analysis.display import LAYER_AXIS, LAYER_COLUMN, NORM_COLUMN, POSITION_AXIS, READOUT_COLUMNS
from steer.analysis.pairing import CosineRecord, DesignRules
from steer.analysis.readout import Readout, TokenScore, compute_readouts
from steer.arrays import Array, compute_cosine, compute_norm
from steer.errors import InputError
from steer.model import Model
from steer.report.cells import Cell, build_fields_cell, build_rank_cell
from steer.report.charts import Chart, Heatmap, HeatmapAxis, LineChart, build_heatmap, build_series
from steer.report.escaping import escape_token
from steer.report.formatting import format_percent
from steer.report.records import group_records, optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_layer_tables, build_table
from steer.states import States
from steer.validation import PositiveInt, validate_arguments
from steer.words import Word

_RESIDUAL_SITES = ("resid", "embed", "attn_out", "mlp_out")


@dataclass(frozen=True, kw_only=True)
class _Location:
    layer: int
    position: int
    at: str  # the token at `position`
    site: str


@dataclass(frozen=True, kw_only=True)
class LensRecord(Readout, _Location):
    coherence: float | None  # the cosine with the previous layer
    agreement: float | None = optional_field()  # the mean cosine between the contrasts with several prompts
    shift: float | None = optional_field()  # this and the next come from `pairing.compute_shift_control`
    matched_cosine: float | None = optional_field()


_X_AXIS: HeatmapAxis[LensRecord] = POSITION_AXIS  # annotated so that mypy can infer the record type


@result_dataclass
class LensResult(Result[LensRecord]):
    kind = "lens"

    f_star: float
    bar: float  # the gate's threshold
    cosines: Sequence[CosineRecord] | None = optional_field()
    rules: DesignRules | None = optional_field()
    states: States = array_field()
    values: Array = array_field()  # (layer, position, width)
    norm: Array = array_field()  # (layer, position)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[LensRecord]] = [
            LAYER_COLUMN,
            Column("agree", lambda record: record.agreement),
            Column("shift", lambda record: record.shift, format_percent),
            Column("coherence", lambda record: record.coherence, visible=detailed),
            NORM_COLUMN,
            *READOUT_COLUMNS,
        ]
        groups = group_records(self.records, display.describe_position)
        for position, records in groups.items():
            if len(groups) == 1 or any(record.norm for record in records):
                yield build_table(f"At position {position}", records, columns)
                yield from build_tracked_tables(f"Ranks at position {position}", records)

    def build_charts(self) -> Iterator[Chart]:
        last = self.records[-1]
        if last.has_probabilities:
            yield build_heatmap(
                "The likeliest token",
                "probability",
                self.records,
                x_axis=_X_AXIS,
                y_axis=LAYER_AXIS,
                get_value=lambda record: record.positive[0].prob,
                get_label=lambda record: escape_token(record.positive[0].token),
                build_tooltip=_build_tooltip,
                value_range=(0, 1),
            )
        else:
            yield self._build_pole_heatmap("positive", "Oranges", lambda record: record.positive)
            yield self._build_pole_heatmap("negative", "Blues", lambda record: record.negative)
        if series := build_series(
            (escape_token(entry.token), record.layer, entry.rank)
            for record in self.records
            if record.position == last.position
            for entry in record.tracked
        ):
            title = f"Tracked words at position {display.describe_position(last)}"
            yield LineChart(title, "layer", "rank", series, is_rank_scale=True)

    def build_summary_lines(self) -> list[str]:
        return display.build_visibility_legend(self.records)

    def _build_pole_heatmap(
        self, pole: str, colormap: str, get_entries: Callable[[LensRecord], Sequence[TokenScore]]
    ) -> Heatmap:
        def get_label(record: LensRecord) -> str:
            most_visible = max(get_entries(record), key=lambda entry: entry.visibility, default=None)
            return escape_token(most_visible.token) if most_visible else ""

        return build_heatmap(
            f"The most visible token of the {pole} pole",
            "visibility (signal from 1; grey: no difference)",
            self.records,
            x_axis=_X_AXIS,
            y_axis=LAYER_AXIS,
            get_value=lambda record: display.get_max_visibility(get_entries(record)),
            get_label=get_label,
            build_tooltip=_build_tooltip,
            value_range=(0.5, 2),
            colormap=colormap,
        )


def _build_tooltip(record: LensRecord) -> Cell:
    fields = build_fields_cell(
        layer=record.layer,
        position=record.position,
        at=escape_token(record.at),
        norm=record.norm,
        noise=None if record.noise is None else format_percent(record.noise),
    )
    return fields + display.build_gate_cell(record) + display.build_poles_cell(record)


def build_tracked_tables(heading: str, records: Sequence[LensRecord]) -> Iterator[Table]:
    """Each tracked token's rank by layer, styled by its change from the previous record."""
    entries, previous_ranks = [], dict[int, int]()
    for record in records:
        for entry in record.tracked:
            cell = build_rank_cell(entry.rank, previous_ranks.get(entry.id))
            entries.append((record.layer, escape_token(entry.token), cell))
        previous_ranks = {entry.id: entry.rank for entry in record.tracked}
    return build_layer_tables(heading, entries)


@validate_arguments
def lens(model: Model, states: States, *, top: PositiveInt = 10, track: Sequence[Word] = ()) -> LensResult:
    """Read a difference of states through W_U.

    Args:
        states: From `model.capture`, usually one prompt's minus another's.
        top: Tokens per pole.
        track: Words or token ids whose ranks are reported at every layer.

    Returns:
        A row per layer and position, and the arrays `values` (layer, position, width) and `norm`.

    Raises:
        InputError: `states` come from another model, or from a site outside the residual stream.
    """
    records = compute_lens_records(model, states, top=top, track=track)
    return _build_result(model, states, "Contrastive lens", records, track)


@validate_arguments
def logit_lens(
    model: Model, states: States, *, top: PositiveInt = 10, track: Sequence[Word] = ()
) -> LensResult:
    """Read one prompt's states through the final norm and W_U. The last layer gives the model's logits.

    The arguments, result and errors are those of `lens`, and each token entry also has `prob`.
    """
    records = compute_lens_records(model, states, top=top, track=track, apply_final_norm=True)
    return _build_result(model, states, "Logit lens", records, track)


def compute_lens_records(
    model: Model, states: States, *, top: int, track: Sequence[Word] = (), apply_final_norm: bool = False
) -> list[LensRecord]:
    """A record for each layer and position, in that order."""
    states.check_model(model.name, model.fingerprint)
    if states.site not in _RESIDUAL_SITES:
        raise InputError(
            f"W_U cannot read states of the site {states.site}, only those of {', '.join(_RESIDUAL_SITES)}; "
            'use contrast with by="head" or by="neuron"'
        )
    values = states.values if apply_final_norm else np.where(states.sink_mask[:, None], 0, states.values)
    directions = values.reshape(-1, values.shape[-1])
    tracked_tokens = [
        [tokens[0] for tokens in captions.tokenize_words(model, states, track, position)]
        for position in states.positions
    ]
    readouts = compute_readouts(
        model,
        directions,
        None if states.errors is None else states.errors.reshape(-1, *directions.shape),
        top=top,
        tracked_tokens=tracked_tokens * len(states.layers),
        apply_final_norm=apply_final_norm,
    )
    norms = compute_norm(states.values)  # unlike a readout's norm, this includes the attention sink
    coherence = compute_cosine(states.values[1:], states.values[:-1])
    return [
        LensRecord(
            layer=states.layers[layer_index],
            position=(position := states.positions[position_index]),
            at=states.tokens[position],
            site=states.site,
            coherence=float(coherence[layer_index - 1, position_index]) if layer_index else None,
            **dict(vars(readout), norm=norms.item(layer_index, position_index)),
        )
        for (layer_index, position_index), readout in zip(np.ndindex(norms.shape), readouts, strict=True)
    ]


def _build_result(
    model: Model, states: States, name: str, records: Sequence[LensRecord], track: Sequence[Word]
) -> LensResult:
    notes = captions.build_alignment_notes(states) + captions.build_tracking_notes(model, states, track)
    if any(record.norm and not record.positive for record in records):
        notes.append("Position 0 is the attention sink, so it is not read. `contrast` avoids the sink.")
    return LensResult(
        title=captions.build_title(name, states),
        records=records,
        notes=notes,
        provenance=model.provenance,
        f_star=gate.compute_f_star(model.unembedding),
        bar=gate.compute_threshold(model.unembedding),
        states=states,
        values=states.values,
        norm=np.reshape([record.norm for record in records], states.values.shape[:2]),
    )
