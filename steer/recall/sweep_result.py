"""The result of `sweep`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from steer.recall.scores import GenerationScore
from steer.report.cells import build_boolean_cell
from steer.report.charts import Chart, LineChart, build_series
from steer.report.formatting import format_fields
from steer.report.records import optional_field
from steer.report.result import Result, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.steering.condition import ConditionOutcome


@dataclass(frozen=True, kw_only=True)
class SweepSetting:
    scale: float
    layers: str | None
    cfg: float
    bias: float


@dataclass(frozen=True, kw_only=True)
class SweepRecord(GenerationScore, SweepSetting):
    effect: float  # the mean KL divergence from the clean run
    rank: int | None = optional_field()  # this and the next two need a target
    ranks: Sequence[int] | None = optional_field()
    least_bias: float | None = optional_field()
    usable: bool


_SCALE = Column[SweepSetting]("scale", lambda setting: setting.scale, "{:g}".format)
_LAYERS = Column[SweepSetting]("layers", lambda setting: setting.layers)
_CFG = Column[SweepSetting]("cfg", lambda setting: setting.cfg, "{:g}".format)
_BIAS = Column[SweepSetting]("bias", lambda setting: setting.bias, "{:g}".format)


@result_dataclass
class SweepResult(Result[SweepRecord]):
    kind = "sweep"

    usable_scales: tuple[float, float] | None
    condition: ConditionOutcome | None = optional_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[SweepRecord]] = [
            *(self._select_varying(_SCALE, _LAYERS, _CFG, _BIAS) or [_SCALE]),
            Column("rank", lambda record: record.rank),
            Column("least bias", lambda record: record.least_bias, visible=detailed),
            Column(
                "looped",
                lambda record: record.looped,
                build_cell=lambda record: build_boolean_cell(record.looped, "bad"),
                visible=detailed,
            ),
            Column("effect", lambda record: record.effect),
            Column("fluency", lambda record: record.fluency),
            Column("usable", lambda record: record.usable),
            Column("text", lambda record: record.text, elastic=True),
        ]
        yield build_table("", self.records, columns)

    def build_charts(self) -> Iterator[Chart]:
        yield from self._build_chart(
            "The target's rank", "rank", lambda record: record.rank, is_rank_scale=True
        )
        yield from self._build_chart("Effect", "KL from the clean run", lambda record: record.effect)
        yield from self._build_chart("Fluency", "mean log-probability", lambda record: record.fluency)

    def build_summary_lines(self) -> list[str]:
        return format_fields(usable_scales=self.usable_scales and "{:g} to {:g}".format(*self.usable_scales))

    def _select_varying(self, *columns: Column[SweepSetting]) -> list[Column[SweepSetting]]:
        return [column for column in columns if len(set(map(column.get_value, self.records))) > 1]

    def _build_chart(
        self,
        title: str,
        y_label: str,
        get_y: Callable[[SweepRecord], float | None],
        *,
        is_rank_scale: bool = False,
    ) -> Iterator[LineChart]:
        """The first numeric setting that varies is the x axis, and the others name the series."""
        x_column, *series_columns = self._select_varying(_SCALE, _BIAS, _CFG) or [_SCALE]
        series_columns += self._select_varying(_LAYERS)
        points, unusable_points = [], []
        for record in self.records:
            name = ", ".join(
                f"{column.header} {column.format(column.get_value(record))}" for column in series_columns
            )
            x, y = getattr(record, x_column.header), get_y(record)
            points.append((name or "steered", x, y))
            if not record.usable and y is not None:
                unusable_points.append((x, y))
        if series := build_series(points):
            x_values = [x for _, x, _ in points]
            yield LineChart(
                title,
                x_column.header,
                y_label,
                series,
                is_rank_scale=is_rank_scale,
                unusable_points=unusable_points,
                x_range=(min(x_values), max(x_values)),
            )
