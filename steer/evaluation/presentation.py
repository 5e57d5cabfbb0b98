"""Columns and charts for evaluation records, in which a field `x` has its interval in `x_interval`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from steer.evaluation.settings import Setting
from steer.report.cells import Cell, build_text_cell
from steer.report.charts import Band, LineChart
from steer.report.tables import Column

SETTING_COLUMNS: tuple[Column[Any], ...] = (
    Column("layer", lambda setting: setting.layer),
    Column("scale", lambda setting: setting.scale, "{:g}".format),
)


def build_estimate_column(
    field: str, format_number: Callable[[float], str], *, show_interval: bool = True
) -> Column[Any]:
    def build_cell(record: Setting) -> Cell:
        low, high = map(format_number, getattr(record, f"{field}_interval"))
        interval = f" [{low}, {high}]" if show_interval else ""
        return build_text_cell(format_number(getattr(record, field)) + interval)

    return Column(field, lambda record: getattr(record, field), build_cell=build_cell)


def build_setting_chart(
    title: str, records: Sequence[Setting], field: str, clean_value: float, *, is_log_scale: bool = False
) -> LineChart:
    """`field` against the scale, or against the layer with a line for each scale."""
    series: dict[str, list[tuple[float, float]]] = {}
    bands: dict[str, list[Band]] = {}
    for record in sorted(records, key=lambda record: (record.scale, record.layer)):
        name, x = (
            ("steered", record.scale) if record.layer is None else (f"scale {record.scale:g}", record.layer)
        )
        if math.isfinite(y := getattr(record, field)):
            series.setdefault(name, []).append((x, y))
            bands.setdefault(name, []).append(Band(x, *getattr(record, f"{field}_interval")))
    x_label = "scale" if records[0].layer is None else "layer"
    return LineChart(
        title,
        x_label,
        field,
        series,
        reference_line=(clean_value, "clean"),
        bands=bands,
        is_log_scale=is_log_scale,
    )
