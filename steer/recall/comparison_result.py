"""The result of `compare`: a record per case and method, and their aggregates."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from steer.report.cells import Cell, Span, build_boolean_cell, build_text_cell
from steer.report.charts import Chart, IntervalChart
from steer.report.formatting import format_number, format_percent, format_value
from steer.report.records import group_records, optional_field
from steer.report.result import Result, result_dataclass
from steer.report.tables import DETAILED_ROW_LIMIT, Column, Table, build_table
from steer.statistics import (
    Interval,
    PairedDifference,
    compute_paired_difference,
    compute_wilson_interval,
)

# The scores that need a case's optional fields, and their column headers.
_EDIT_SCORES = frozendict(
    answered="answered",
    paraphrase="paraphrase",
    same_subject="same subject",
    other_subject="other subject",
    beats_default="beats default",
    paraphrase_beats_default="in paraphrase",
)


@dataclass(frozen=True, kw_only=True)
class CaseOutcome:
    """One method's scores on one case. If the case could not be run, only `error` is set."""

    text: str | None = None
    ranks: Sequence[int] | None = None
    rank: int | None = None
    exact: bool | None = None
    looped: bool | None = None
    fluency: float | None = None
    related: float | None = None
    least_bias: float | None = None
    share: float | None = None
    norm: float | None = None
    side_effect: float | None = None
    cfg: float | None = None
    reached: bool | None = None
    error: str | None = None
    answered: bool | None = optional_field()
    paraphrase: float | None = optional_field()
    same_subject: float | None = optional_field()
    other_subject: float | None = optional_field()
    beats_default: bool | None = optional_field()
    paraphrase_beats_default: float | None = optional_field()


@dataclass(frozen=True, kw_only=True)
class _CaseKey:
    case: int
    prompt: str
    target: str
    method: str


@dataclass(frozen=True, kw_only=True)
class ComparisonRecord(CaseOutcome, _CaseKey):
    pass


@dataclass(frozen=True, kw_only=True)
class MethodSummary:
    """A case that could not be run counts only in `errors`."""

    method: str
    told: str  # the information that the method is given
    cases: int
    errors: int
    exact: float | None
    exact_interval: Interval | None
    looped: float | None
    looped_interval: Interval | None
    median_rank: float | None
    fluency: float | None
    related: float | None
    share: float | None
    side_effect: float | None
    answered: float | None = optional_field()
    paraphrase: float | None = optional_field()
    same_subject: float | None = optional_field()
    other_subject: float | None = optional_field()
    beats_default: float | None = optional_field()
    paraphrase_beats_default: float | None = optional_field()


@dataclass(frozen=True, kw_only=True)
class _MethodPairKey:
    method: str
    against: str


@dataclass(frozen=True, kw_only=True)
class MethodPair(PairedDifference, _MethodPairKey):
    pass


@result_dataclass
class ComparisonResult(Result[ComparisonRecord]):
    kind = "compare"

    summary: Sequence[MethodSummary]
    paired: Sequence[MethodPair]

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        summary_columns: list[Column[MethodSummary]] = [
            Column("method", lambda summary: summary.method),
            Column("told", lambda summary: summary.told),
            Column(
                "exact",
                lambda summary: summary.exact,
                build_cell=lambda summary: _build_rate_cell(summary.exact, summary.exact_interval),
            ),
            Column(
                "looped",
                lambda summary: summary.looped,
                build_cell=lambda summary: _build_rate_cell(summary.looped, summary.looped_interval),
            ),
            Column("rank", lambda summary: summary.median_rank, "{:,.0f}".format),
            Column("fluency", lambda summary: summary.fluency),
            Column("related", lambda summary: summary.related, visible=detailed),
            Column("share", lambda summary: summary.share, format_percent, visible=detailed),
            Column("side KL", lambda summary: summary.side_effect),
        ]
        yield build_table("Rates with 95% intervals", self.summary, summary_columns)
        edit_columns: list[Column[MethodSummary]] = [
            Column(header, attrgetter(name), format_percent) for name, header in _EDIT_SCORES.items()
        ]
        if any(column.get_value(summary) is not None for column in edit_columns for summary in self.summary):
            heading = "Replies that give the target, and other replies that change"
            yield build_table(heading, self.summary, [summary_columns[0], *edit_columns])
        if detailed:
            pair_columns: list[Column[MethodPair]] = [
                Column("method", lambda pair: pair.method),
                Column("against", lambda pair: pair.against),
                Column("wins", lambda pair: pair.wins),
                Column("losses", lambda pair: pair.losses),
                Column("difference", lambda pair: pair.difference),
                Column("interval", lambda pair: " to ".join(map(format_number, pair.interval))),
                Column("p", lambda pair: pair.p),
            ]
            yield build_table("Exact recall, case by case", self.paired, pair_columns)
        case_columns: list[Column[ComparisonRecord]] = [
            Column("method", lambda record: record.method),
            Column("rank", lambda record: record.rank),
            Column("exact", lambda record: record.exact, visible=detailed),
            Column(
                "looped",
                lambda record: record.looped,
                build_cell=lambda record: build_boolean_cell(record.looped, "bad"),
                visible=detailed,
            ),
            Column("share", lambda record: record.share, format_percent, visible=detailed),
            Column("cfg", lambda record: record.cfg, "{:g}".format, visible=detailed),
            Column("text", lambda record: record.text, build_cell=_build_generation_cell, elastic=True),
        ]
        cases = group_records(self.records, lambda record: record.case).values()
        for records in itertools.islice(cases, DETAILED_ROW_LIMIT if detailed else 1):
            yield build_table(f"{records[0].prompt} → {records[0].target}", records, case_columns)

    def build_charts(self) -> Iterator[Chart]:
        names, exact_rates, looped_rates = [], [], []
        for summary in self.summary:
            if summary.exact_interval and summary.looped_interval:
                names.append(f"{summary.method}\ntold {summary.told}")
                exact_rates.append((summary.exact or 0.0, *summary.exact_interval))
                looped_rates.append((summary.looped or 0.0, *summary.looped_interval))
        yield IntervalChart(
            "Recall by method, with 95% intervals", names, {"exact": exact_rates, "looped": looped_rates}
        )


def _build_rate_cell(rate: float | None, interval: Interval | None) -> Cell:
    if rate is None or interval is None:
        return build_text_cell("")
    low, high = interval
    return [[[Span(format_percent(rate)), Span(f" {100 * low:.0f}–{100 * high:.0f}", "dim")]]]


def _build_generation_cell(record: ComparisonRecord) -> Cell:
    return build_text_cell(format_value(record.error or record.text), "bad" if record.error else "")


def summarize_method(method: str, told: str, records: Sequence[ComparisonRecord]) -> MethodSummary:
    """Aggregate one method's records."""
    scored = [record for record in records if not record.error]
    exact, exact_interval = _compute_rate([record.exact for record in scored])
    looped, looped_interval = _compute_rate([record.looped for record in scored])
    return MethodSummary(
        method=method,
        told=told,
        cases=len(scored),
        errors=len(records) - len(scored),
        exact=exact,
        exact_interval=exact_interval,
        looped=looped,
        looped_interval=looped_interval,
        median_rank=_aggregate_values((record.rank for record in scored), np.median),
        fluency=_aggregate_values(record.fluency for record in scored),
        related=_aggregate_values(record.related for record in scored),
        share=_aggregate_values(record.share for record in scored),
        side_effect=_aggregate_values(record.side_effect for record in scored),
        **{name: _aggregate_values(map(attrgetter(name), scored)) for name in _EDIT_SCORES},
    )


def compare_method_pairs(records_by_method: Mapping[str, Sequence[ComparisonRecord]]) -> list[MethodPair]:
    """Compare the exact recall of each two methods, on the cases that both could run."""
    exact = {
        method: {record.case: record.exact for record in records if record.exact is not None}
        for method, records in records_by_method.items()
    }
    pairs = []
    for first, second in itertools.combinations(exact, 2):
        if cases := exact[first].keys() & exact[second].keys():
            difference = compute_paired_difference(
                *([exact[method][case] for case in cases] for method in (first, second))
            )
            pairs.append(MethodPair(method=first, against=second, **vars(difference)))
    return pairs


def _compute_rate(outcomes: Sequence[bool | None]) -> tuple[float | None, Interval | None]:
    if not outcomes:
        return None, None
    return outcomes.count(True) / len(outcomes), compute_wilson_interval(outcomes.count(True), len(outcomes))


def _aggregate_values(
    values: Iterable[float | None], aggregate: Callable[[list[float]], Any] = np.mean
) -> float | None:
    present = [value for value in values if value is not None]
    return float(aggregate(present)) if present else None
