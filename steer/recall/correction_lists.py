"""Importing corrections from a cases file, and listing them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steer.corrections.correction import Correction
from steer.corrections.store import Corrections
from steer.errors import InputError
from steer.files import PathLike
from steer.inputs.case_formats import read_case_rows
from steer.model import Model
from steer.prompts import Chat
from steer.recall.cases import Case
from steer.report.result import Result
from steer.report.tables import Column, Table, build_table
from steer.validation import validate_arguments


@dataclass(frozen=True, kw_only=True)
class CorrectionRecord:
    id: int
    prompt: str
    target: str
    subject: str
    aliases: Sequence[str]
    superseded_by: int | None


class CorrectionsResult(Result[CorrectionRecord]):
    kind = "corrections"

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        is_any_superseded = any(record.superseded_by for record in self.records)
        columns: list[Column[CorrectionRecord]] = [
            Column("id", lambda record: record.id, str),
            Column("prompt", lambda record: record.prompt, elastic=True),
            Column("target", lambda record: record.target, elastic=True),
            Column("subject", lambda record: " | ".join([record.subject, *record.aliases]), elastic=True),
            Column("superseded by", lambda record: record.superseded_by, visible=is_any_superseded),
        ]
        yield build_table("", self.records, columns)


@validate_arguments
def import_corrections(corrections: Corrections, path: PathLike) -> list[Correction]:
    """Add every row of a cases file to a store, or none.

    Args:
        corrections: The store.
        path: A file that `read_cases` reads. Its `subject` and `aliases` are optional.

    Returns:
        The added corrections. Of rows with the same prompt, only the last is kept.

    Raises:
        InputError: A row is invalid. The error names it, and the store is unchanged.
    """
    parsed = []
    for location, cells in read_case_rows(path):
        try:
            parsed.append(Correction.parse_argument(Case.parse_argument(cells, "row"), "row"))
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
    return corrections.add_many(parsed)


@validate_arguments
def show_corrections(corrections: Corrections, model: Model | None = None) -> CorrectionsResult:
    """List a store's corrections.

    Args:
        corrections: The store.
        model: If given, it judges which corrections a newer one rewords.

    Returns:
        A row for each correction. `superseded_by` is the id of the one that `model` applies in its place.
    """
    stored = list(corrections)
    successors = find_successors(model, corrections, list_supersedable(stored)) if model else {}
    return build_corrections_result(f"Corrections in {corrections.path or 'memory'}", stored, successors)


def list_supersedable(corrections: Sequence[Correction]) -> list[Correction]:
    """Those that share a name with another, since only they can be superseded."""
    counts = Counter(name for correction in corrections for name in correction.name_forms)
    return [each for each in corrections if any(counts[name] > 1 for name in each.name_forms)]


def find_successors(model: Model, store: Corrections, corrections: Sequence[Correction]) -> dict[int, int]:
    """For each of `corrections` whose own prompt gets a newer correction, the id of that one."""
    matches = model.match_corrections(store, [Chat(correction.prompt) for correction in corrections])
    matched_ids = ([match.correction.id for match in group] for group in matches)
    return {
        correction.id: ids[-1]
        for correction, ids in zip(corrections, matched_ids, strict=True)
        if ids and correction.id not in ids
    }


def build_corrections_result(
    title: str, corrections: Sequence[Correction], successors: dict[int, int]
) -> CorrectionsResult:
    records = [
        CorrectionRecord(
            id=each.id,
            prompt=each.prompt,
            target=each.target,
            subject=str(each.subject),
            aliases=each.aliases,
            superseded_by=successors.get(each.id),
        )
        for each in corrections
    ]
    return CorrectionsResult(title=title, records=records)
