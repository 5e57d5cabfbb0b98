"""A document as HTML with no scripts and no external resources."""

import base64
import functools
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex

from steer.report import figures
from steer.report.charts import Chart, Heatmap
from steer.report.document import Document
from steer.report.formatting import format_number

_GRADIENT_STOP_COUNT = 9


@functools.cache
def _load_template() -> jinja2.Template:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)


def _build_chart_context(chart: Chart) -> dict[str, Any]:
    """A heatmap becomes a table, so that each cell can take hover and keyboard focus. Others become SVG."""
    if not isinstance(chart, Heatmap):
        return {"title": chart.title, "svg": base64.b64encode(figures.render_svg(chart).encode()).decode()}
    colors = figures.compute_colors(chart, chart.values)
    is_dark = figures.is_dark(colors)
    grid = [
        [
            {
                "color": to_hex(colors[row, column]),
                "is_dark": is_dark[row, column],
                "label": chart.labels.get((row, column), ""),
                "tooltip": chart.build_tooltip((row, column)),
            }
            for column in range(len(chart.column_names))
        ]
        for row in range(len(chart.row_names))
    ]
    stop_colors = figures.compute_colors(chart, np.linspace(*chart.legend_range, _GRADIENT_STOP_COUNT))
    return {
        "heatmap": chart,
        "grid": grid,
        "gradient": ",".join(map(to_hex, stop_colors)),
        "limits": list(map(format_number, chart.legend_range)),
    }


def render_html(document: Document, *, standalone: bool) -> str:
    """A complete page if `standalone`, else a fragment for a notebook."""
    return _load_template().render(
        standalone=standalone,
        document=document,
        charts=list(map(_build_chart_context, document.build_charts())),
        tables=document.build_tables(),
    )
