"""Columns, cells and chart axes that several result types share."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from steer.analysis.readout import Readout, TokenScore
from steer.report.cells import Cell, Line, Span, build_text_cell
from steer.report.charts import HeatmapAxis, LineChart, build_series
from steer.report.escaping import escape_token
from steer.report.formatting import format_percent, format_position
from steer.report.tables import Column


class HasLayer(Protocol):
    @property
    def layer(self) -> int: ...


class HasHead(Protocol):
    @property
    def head(self) -> int | None: ...


class HasPosition(Protocol):
    @property
    def position(self) -> int: ...
    @property
    def at(self) -> str: ...


def describe_position(record: HasPosition) -> str:
    return format_position(record.position, record.at)


def _build_pole_line(sign: str, style: str, entries: Sequence[TokenScore]) -> Line:
    line = [[Span(sign, style)]]
    for entry in entries:
        if entry.prob is None:
            # Rounded down, so that a token below the threshold never shows 1.0.
            value, is_signal = f"{math.floor(entry.visibility * 10) / 10:.1f}", entry.visibility >= 1
        else:
            value, is_signal = format_percent(entry.prob), True
        token_span = Span(escape_token(entry.token), style if is_signal else f"{style} dim")
        line.append([token_span, Span(f":{value}", "dim")])
    return line


def build_poles_cell(readout: Readout) -> Cell:
    """Both poles, or only the most probable tokens for a logit lens."""
    if not readout.positive:
        return build_text_cell("attention sink" if readout.norm else "no difference", "dim")
    positive = _build_pole_line("+", "positive", readout.positive)
    if readout.has_probabilities:
        return [positive]
    return [positive, _build_pole_line("−", "negative", readout.negative)]


def build_gate_cell(readout: Readout) -> Cell:
    return build_text_cell("signal", "good") if readout.signal else build_text_cell("soup", "dim")


def build_visibility_legend(readouts: Iterable[Readout]) -> list[str]:
    """The line that explains the token column, if that column shows visibilities."""
    if any(readout.positive and not readout.has_probabilities for readout in readouts):
        return ["token:visibility, where 1.0 or more is signal"]
    return []


def get_max_visibility(entries: Iterable[TokenScore]) -> float:
    return max((entry.visibility for entry in entries), default=math.nan)


def build_visibility_chart(x_label: str, points: Iterable[tuple[str, float, Readout]]) -> LineChart:
    """Plot the highest visibility in each (series name, x, readout)."""
    series = build_series(
        (name, x, get_max_visibility([*readout.positive, *readout.negative])) for name, x, readout in points
    )
    return LineChart(
        "The most visible token", x_label, "visibility", series, reference_line=(1, "signal above")
    )


LAYER_COLUMN = Column[HasLayer]("layer", lambda record: record.layer)
NORM_COLUMN = Column[Readout]("norm", lambda readout: readout.norm)
GATE_COLUMN = Column[Readout]("gate", lambda readout: readout.signal, build_cell=build_gate_cell)
TOKENS_COLUMN = Column[Readout](
    "tokens", lambda readout: readout.positive, build_cell=build_poles_cell, elastic=True
)
READOUT_COLUMNS = (
    Column[Readout]("noise", lambda readout: readout.noise, format_percent),
    GATE_COLUMN,
    TOKENS_COLUMN,
)

LAYER_AXIS = HeatmapAxis[HasLayer]("layer", lambda record: (record.layer, str(record.layer)))
HEAD_AXIS = HeatmapAxis[HasHead]("head", lambda record: (record.head or 0, str(record.head)))
# Position 0 holds a massive activation, which would compress the rest of the colour scale.
POSITION_AXIS = HeatmapAxis[HasPosition](
    "position", lambda record: (record.position, describe_position(record)), outlier_key=0
)
