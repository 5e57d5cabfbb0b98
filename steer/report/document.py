"""The input of every renderer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from steer.report.tables import Table
lazy from steer.report.charts import Chart


@dataclass(frozen=True, kw_only=True)
class Document:
    """All text is escaped, except in rows. Large parts are functions, so that they are built on demand."""

    title: str
    build_tables: Callable[[], Iterable[Table]]
    build_charts: Callable[[], Iterable[Chart]]
    get_rows: Callable[[], Iterable[Mapping[str, object]]]
    summary_lines: Sequence[str]
    notes: Sequence[str]
    provenance: Mapping[str, str]
    allows_truncation: bool  # whether the terminal may cut elastic cells to fit
