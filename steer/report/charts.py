"""Chart descriptions. They hold escaped text and numbers, and do not depend on matplotlib."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steer.arrays import Array
from steer.report.cells import Cell
from steer.report.escaping import escape_line

_DIVERGING_COLORMAP = "RdBu_r"

type Point = tuple[float, float]
type CellIndex = tuple[int, int]  # (row, column)


@dataclass(frozen=True, kw_only=True)
class Heatmap:
    title: str
    legend: str
    x_label: str
    y_label: str
    column_names: Sequence[str]
    row_names: Sequence[str]
    values: Array  # (row, column); NaN for a missing cell
    value_range: tuple[float, float]
    colormap: str  # a matplotlib name
    labels: Mapping[CellIndex, str]
    build_tooltip: Callable[[CellIndex], Cell]

    @property
    def legend_range(self) -> tuple[float, float]:
        """The part of `value_range` in the legend. A symmetric range can include impossible values."""
        low, high = self.value_range
        values = np.clip([*self.values[np.isfinite(self.values)], (low + high) / 2], low, high)
        if self.colormap == _DIVERGING_COLORMAP and np.ptp(values):
            return float(values.min()), float(values.max())
        return low, high


class Band(NamedTuple):
    """The interval around a series at one x."""

    x: float
    low: float
    high: float


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Point]]
    is_rank_scale: bool = False  # logarithmic, with rank 1 at the top
    reference_line: tuple[float, str] | None = None  # (y, name)
    unusable_points: Sequence[Point] = ()
    x_range: tuple[float, float] | None = None
    bands: Mapping[str, Sequence[Band]] = frozendict()  # by series name
    is_log_scale: bool = False  # if the values span a wide range


@dataclass(frozen=True)
class IntervalChart:
    title: str
    row_names: Sequence[str]
    series: Mapping[str, Sequence[tuple[float, float, float]]]  # (rate, low, high)


type Chart = Heatmap | LineChart | IntervalChart


@dataclass(frozen=True)
class HeatmapAxis[RecordT]:
    """`get_tick` gives a record's (sort key, name) on this axis. Keys ascend rightwards and upwards."""

    label: str
    get_tick: Callable[[RecordT], tuple[int, str]]
    outlier_key: int | None = None  # a column that does not count towards the colour range


def build_heatmap[RecordT](
    title: str,
    legend: str,
    records: Sequence[RecordT],
    *,
    x_axis: HeatmapAxis[RecordT],
    y_axis: HeatmapAxis[RecordT],
    get_value: Callable[[RecordT], float | None],
    build_tooltip: Callable[[RecordT], Cell],
    get_label: Callable[[RecordT], str] | None = None,
    center: float | None = None,
    value_range: tuple[float, float] | None = None,
    colormap: str = "Oranges",
) -> Heatmap:
    """A cell for each record. With `center`, a diverging colormap shows the signed distance from it."""
    columns = dict(sorted(set(map(x_axis.get_tick, records))))
    rows = dict(sorted(set(map(y_axis.get_tick, records)), reverse=True))
    row_indices, column_indices = ({key: index for index, key in enumerate(keys)} for keys in (rows, columns))
    cells = {
        (row_indices[y_axis.get_tick(record)[0]], column_indices[x_axis.get_tick(record)[0]]): record
        for record in records
    }
    values = np.full((len(rows), len(columns)), np.nan)
    for index, record in cells.items():
        values[index] = get_value(record)
    inliers = values[:, [key != x_axis.outlier_key for key in columns]] if len(columns) > 1 else values
    return Heatmap(
        title=title,
        legend=legend,
        x_label=x_axis.label,
        y_label=y_axis.label,
        column_names=list(map(escape_line, columns.values())),
        row_names=list(map(escape_line, rows.values())),
        values=values,
        value_range=value_range or _compute_value_range(inliers, center),
        colormap=colormap if center is None else _DIVERGING_COLORMAP,
        labels={index: get_label(record) for index, record in cells.items()} if get_label else {},
        build_tooltip=lambda index: build_tooltip(cells[index]) if index in cells else [],
    )


def _compute_value_range(values: Array, center: float | None) -> tuple[float, float]:
    radius = float(np.abs(np.nan_to_num(values - (center or 0))).max()) or 1.0
    return (0, radius) if center is None else (center - radius, center + radius)


def build_series(points: Iterable[tuple[str, float, float | None]]) -> dict[str, list[Point]]:
    """Group (name, x, y) points by escaped name, sorted by x. A point whose y is None is dropped."""
    series: dict[str, list[Point]] = {}
    for name, x, y in points:
        if y is not None:
            series.setdefault(escape_line(name), []).append((x, y))
    return {name: sorted(series_points) for name, series_points in series.items()}
