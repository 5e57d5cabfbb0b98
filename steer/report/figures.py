"""Charts drawn with matplotlib, with no global state and no window."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.typing import ColorType

from steer.arrays import Array
from steer.report.charts import Band, Chart, Heatmap, IntervalChart, LineChart

_STYLE: Any = frozendict(
    {
        "text.parse_math": False,  # a token such as "$x$" is text
        "svg.fonttype": "none",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titleweight": "bold",
        "legend.frameon": False,
    }
)
_MAX_LABELLED_COLUMNS = 16
_MAX_LABEL_LENGTH = 12
_MAX_HORIZONTAL_TICK_LENGTH = 3
_MAX_TICKS = 50
_MAX_LEGEND_ENTRIES = 16
_MIN_LOG_RATIO = 20  # a narrower range has too few logarithmic ticks
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_INTERVAL_STYLES = ((-0.14, "seagreen", "o"), (0.14, "crimson", "s"))  # (y offset, colour, marker)


def _get_colormap(chart: Heatmap) -> mpl.colors.Colormap:
    return mpl.colormaps[chart.colormap].with_extremes(bad="#e4e4e4")


def compute_colors(chart: Heatmap, values: Array) -> Array:
    """The RGBA of each of `values` on the chart's scale, as (..., 4)."""
    low, high = chart.value_range
    return _get_colormap(chart)((values - low) / (high - low))


def is_dark(colors: Array) -> Array:
    """Whether each RGBA background needs light text."""
    return colors[..., :3] @ np.array(_LUMA_WEIGHTS) < 0.5


def _has_cell_labels(chart: Heatmap) -> bool:
    return bool(chart.labels) and len(chart.column_names) <= _MAX_LABELLED_COLUMNS


def _compute_size(chart: Chart) -> tuple[float, float]:
    """(width, height) in inches."""
    match chart:
        case Heatmap():
            cell_width = 0.95 if _has_cell_labels(chart) else 0.35
            width = float(np.clip(2.4 + cell_width * len(chart.column_names), 4, 18))
            return width, 1.6 + 0.24 * min(len(chart.row_names), 60)
        case IntervalChart():
            return 7.5, 1.3 + 0.5 * len(chart.row_names)
        case LineChart():
            return 7.5, 3.2


def _draw_heatmap(axes: Axes, chart: Heatmap) -> None:
    low, high = chart.value_range
    image = axes.imshow(chart.values, cmap=_get_colormap(chart), vmin=low, vmax=high, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=chart.legend, aspect=30).ax.set_ylim(*chart.legend_range)
    names = chart.column_names
    step = math.ceil(len(names) / _MAX_TICKS)
    is_rotated = max(map(len, names)) > _MAX_HORIZONTAL_TICK_LENGTH and not _has_cell_labels(chart)
    rotation, alignment = (45, "right") if is_rotated else (0, "center")
    axes.set_xticks(range(0, len(names), step), names[::step], rotation=rotation, ha=alignment)
    axes.set_yticks(range(len(chart.row_names)), chart.row_names)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    if _has_cell_labels(chart):
        dark_mask = is_dark(compute_colors(chart, chart.values))
        for (row, column), label in chart.labels.items():
            text = label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
            color = "white" if dark_mask[row, column] else "black"
            axes.text(column, row, text, ha="center", va="center", size=8, color=color)


def _draw_band(axes: Axes, bands: Sequence[Band], color: ColorType) -> None:
    x, low, high = np.array(bands).T
    if len(bands) > 1:
        axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
    else:  # a band of one point has no area
        axes.vlines(x, low, high, color=color)


def _set_log_scale(axes: Axes) -> None:
    """The default tick labels are math text, which `_STYLE` turns off."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: ""))


def _draw_lines(axes: Axes, chart: LineChart) -> None:
    handles = [
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4)[0] for points in chart.series.values()
    ]
    names = list(chart.series)
    for name, line in zip(names, handles, strict=True):
        if name in chart.bands:
            _draw_band(axes, chart.bands[name], line.get_color())
    if chart.reference_line:
        y, name = chart.reference_line
        handles.append(axes.axhline(y, color="grey", linestyle="--", linewidth=1))
        names.append(name)
    if chart.unusable_points:
        handles += axes.plot(*zip(*chart.unusable_points, strict=True), "x", color="crimson", markersize=9)
        names.append("not usable")
    if chart.is_log_scale and axes.dataLim.y1 > _MIN_LOG_RATIO * axes.dataLim.y0:
        _set_log_scale(axes)
    if chart.is_rank_scale:
        _set_log_scale(axes)
        axes.set_ylim(max(10, axes.get_ylim()[1]), 0.8)
    if chart.x_range:
        axes.update_datalim([(x, 1) for x in chart.x_range], updatey=False)
        axes.autoscale(axis="x")
    if chart.x_label == "layer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(alpha=0.25)
    # matplotlib drops a label that starts with "_", so each one starts with a zero-width space.
    labels = [f"\u200b{name}" for name in names[:_MAX_LEGEND_ENTRIES]]
    axes.legend(handles[:_MAX_LEGEND_ENTRIES], labels, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_intervals(axes: Axes, chart: IntervalChart) -> None:
    for (offset, color, marker), (name, points) in zip(_INTERVAL_STYLES, chart.series.items(), strict=True):
        rate, low, high = 100 * np.array(points).T
        y = np.arange(len(rate)) + offset
        axes.errorbar(rate, y, xerr=[rate - low, high - rate], fmt=marker, capsize=3, color=color, label=name)
    axes.set_yticks(range(len(chart.row_names)), chart.row_names)
    axes.set(xlim=(-3, 103), ylim=(len(chart.row_names) - 0.5, -0.5), xlabel="% of cases")
    axes.grid(axis="x", alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def draw_figure(charts: Sequence[Chart]) -> Figure:
    """One figure with `charts` stacked vertically."""
    widths, heights = zip(*map(_compute_size, charts), strict=True)
    with mpl.rc_context(_STYLE):
        figure = Figure((max(widths), sum(heights)), layout="constrained")
        subfigures = figure.subfigures(len(charts), height_ratios=heights, squeeze=False)[:, 0]
        for subfigure, chart in zip(subfigures, charts, strict=True):
            axes = subfigure.subplots()
            axes.set_title(chart.title)
            match chart:
                case Heatmap():
                    _draw_heatmap(axes, chart)
                case LineChart():
                    _draw_lines(axes, chart)
                case IntervalChart():
                    _draw_intervals(axes, chart)
    return figure


def save_figure(figure: Figure, destination: Path | io.StringIO, file_format: str) -> None:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # SVG keeps the text; other formats draw a box
        metadata = {"Date": None} if file_format == "svg" else None
        figure.savefig(destination, format=file_format, dpi=200, metadata=metadata)


def render_svg(chart: Chart) -> str:
    save_figure(draw_figure([chart]), buffer := io.StringIO(), "svg")
    return buffer.getvalue()
