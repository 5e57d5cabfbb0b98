"""One contrast on several models. Only one is in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steer.analysis import display
from steer.analysis.contrast import contrast_by_layer
from steer.analysis.lens import LensRecord, build_tracked_tables
from steer.analysis.multi_model import Loader, disambiguate_names, merge_provenance
from steer.errors import InputError
from steer.files import PathLike
from steer.loading import load
from steer.prompts import OneOrMorePrompts, Prompt
from steer.report.charts import Chart
from steer.report.formatting import format_percent
from steer.report.records import group_records
from steer.report.result import Result
from steer.report.tables import Column, Table, build_table
from steer.validation import PositiveInt, validate_arguments
from steer.words import Word


@dataclass(frozen=True, kw_only=True)
class _ModelKey:
    model: str
    depth: float  # (layer + 1) / layer count


@dataclass(frozen=True, kw_only=True)
class AcrossRecord(LensRecord, _ModelKey):
    pass


class AcrossResult(Result[AcrossRecord]):
    kind = "across"

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        depth_column = Column[AcrossRecord]("depth", lambda record: record.depth, format_percent)
        for name, records in group_records(self.records, lambda record: record.model).items():
            yield build_table(name, records, [display.LAYER_COLUMN, depth_column, *display.READOUT_COLUMNS])
            yield from build_tracked_tables(f"Ranks in {name}", records)

    def build_charts(self) -> Iterator[Chart]:
        yield display.build_visibility_chart(
            "depth", ((record.model, record.depth, record) for record in self.records)
        )

    def build_summary_lines(self) -> list[str]:
        return display.build_visibility_legend(self.records)


@validate_arguments
def across(
    specs: Sequence[PathLike],
    prompt: Prompt,
    versus: OneOrMorePrompts,
    *,
    at: int | str = -1,
    top: PositiveInt = 10,
    track: Sequence[Word] = (),
    loader: Loader = load,
) -> AcrossResult:
    """Run one contrast on several models or checkpoints.

    Args:
        specs: The models, as `load` takes them.
        prompt, versus, at, top, track: As in `contrast`.
        loader: Opens each spec.

    Returns:
        A lens row per model and layer. Its `depth` is at most 1, so that layers can be aligned.

    Raises:
        InputError: `specs` has fewer than two models.
    """
    if len(specs) < 2:
        raise InputError("specs must name two or more models")
    results = []
    for spec in specs:
        with loader(spec) as model:
            results.append(contrast_by_layer(model, prompt, versus, at=at, top=top, track=track))
    names = disambiguate_names([result.provenance["model"] for result in results])
    return AcrossResult(
        title=results[0].title,
        records=[
            AcrossRecord(model=name, depth=(record.layer + 1) / len(result.records), **vars(record))
            for name, result in zip(names, results, strict=True)
            for record in result.records
        ],
        notes=[
            f"{name}: {note}" for name, result in zip(names, results, strict=True) for note in result.notes
        ],
        provenance=merge_provenance([result.provenance for result in results]),
    )
