"""Several quantisations of one model, compared with the first. Only one is in memory at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import limits
from steer.analysis.contrast import contrast_by_layer
from steer.analysis.display import build_visibility_legend
from steer.analysis.lens import LensRecord, LensResult
from steer.analysis.multi_model import Loader, disambiguate_names, merge_provenance
from steer.arrays import Array, compute_cosine, log_softmax
from steer.errors import InputError
from steer.examples import Pair
from steer.files import PathLike
from steer.loading import load
from steer.model import Model
from steer.prompts import OneOrMorePrompts, Prompt
from steer.report.cells import build_text_cell
from steer.report.charts import Chart, LineChart, build_series
from steer.report.formatting import format_percentages
from steer.report.records import optional_field
from steer.report.result import Result, result_dataclass
from steer.report.tables import Column, Table, build_layer_tables, build_table
from steer.scoring import ScoreRequest, compute_logits, score_continuations
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector
from steer.training.calibration import encode_calibration_text
from steer.training.pairs import train_vector
from steer.training.persona import persona_pairs
from steer.validation import PositiveInt, validate_arguments


@dataclass(frozen=True, kw_only=True)
class _Similarity:
    quant: str
    cosine: float  # with the first quantisation's contrast
    overlap: float  # the fraction of its positive tokens that this one also lists


@dataclass(frozen=True, kw_only=True)
class QuantRecord(LensRecord, _Similarity):
    pass


@dataclass(frozen=True, kw_only=True)
class _QuantProfile:
    """What is measured on one quantisation alone."""

    quant: str
    bytes: int
    types: Mapping[str, float]
    ranks: Sequence[int] | None = optional_field()
    least_bias: float | None = optional_field()


@dataclass(frozen=True, kw_only=True)
class QuantSummary(_QuantProfile):
    mean_cosine: float
    worst_cosine: float


@dataclass(frozen=True, kw_only=True)
class TransferRecord:
    trained_on: str
    applied_on: str
    cosine: float  # between the two models' vectors
    effect: float  # the cosine between the changes that they make to the logits


@result_dataclass
class QuantsResult(Result[QuantRecord]):
    kind = "quants"

    summary: Sequence[QuantSummary]
    transfer: Sequence[TransferRecord]

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        summary_columns: list[Column[QuantSummary]] = [
            Column("quant", lambda summary: summary.quant),
            Column("bytes", lambda summary: summary.bytes, limits.format_bytes),
            Column("worst cosine", lambda summary: summary.worst_cosine),
            Column("ranks", lambda summary: summary.ranks),
            Column("least bias", lambda summary: summary.least_bias),
            Column("types", lambda summary: summary.types, format_percentages, elastic=True),
        ]
        yield build_table("", self.summary, summary_columns)
        entries = (
            (record.layer, record.quant, build_text_cell(f"{record.cosine:.3f} {record.overlap:4.0%}"))
            for record in self.records
        )
        yield from build_layer_tables("Cosine and top-token overlap with the first", entries)
        transfer_columns: list[Column[TransferRecord]] = [
            Column("trained on", lambda record: record.trained_on),
            Column("applied on", lambda record: record.applied_on),
            Column("cosine", lambda record: record.cosine),
            Column("effect", lambda record: record.effect),
        ]
        yield build_table("A vector trained on one, applied on another", self.transfer, transfer_columns)

    def build_charts(self) -> Iterator[Chart]:
        cosines = build_series((record.quant, record.layer, record.cosine) for record in self.records)
        yield LineChart("Cosine with the first", "layer", "cosine", cosines)
        overlaps = build_series((record.quant, record.layer, record.overlap) for record in self.records)
        yield LineChart("Top tokens shared with the first", "layer", "overlap", overlaps)

    def build_summary_lines(self) -> list[str]:
        return build_visibility_legend(self.records)


@validate_arguments
def quants(
    specs: Sequence[PathLike],
    prompt: Prompt,
    versus: OneOrMorePrompts,
    *,
    target: str | None = None,
    pairs: Sequence[Pair] | None = None,
    at: int | str = -1,
    top: PositiveInt = 10,
    loader: Loader = load,
) -> QuantsResult:
    """Compare quantisations of one model with the first, which should be the most precise.

    Args:
        specs: The models, as `load` takes them.
        prompt, versus, at, top: As in `contrast`.
        target: A continuation whose ranks and least bias are added to `summary`.
        pairs: Training pairs for `transfer`. Default: happy against sad.
        loader: Opens each spec.

    Returns:
        A lens row per quantisation and layer. `transfer` trains a vector on each and applies it on all; its
        `effect` is the cosine between the logit changes, on prose, from that vector and the model's own.

    Raises:
        InputError: `specs` has fewer than two models, their shapes differ, or `pairs` is empty.
    """
    if len(specs) < 2:
        raise InputError("specs must name two or more quantisations")
    if pairs is not None and not pairs:
        raise InputError("pairs is empty")
    results, profiles, vectors = list[LensResult](), list[_QuantProfile](), list[ControlVector]()
    for spec in specs:
        with loader(spec) as model:
            if vectors:
                vectors[0].check_fits(model.architecture, model.n_layers, model.width)
            results.append(contrast_by_layer(model, prompt, versus, at=at, top=top))
            profiles.append(_profile_model(model, prompt, target))
            layers = vectors[0].layers if vectors else None
            vectors.append(train_vector(model, pairs or persona_pairs(model, "happy", "sad"), layers=layers))
    names = disambiguate_names([profile.quant for profile in profiles])
    vectors_by_name = dict(zip(names, vectors, strict=True))

    records, summary, transfer = [], [], list[TransferRecord]()
    for name, result, profile, spec in zip(names, results, profiles, specs, strict=True):
        cosines = compute_cosine(result.values, results[0].values)[:, 0]
        records += [
            QuantRecord(quant=name, cosine=value, overlap=_compute_overlap(record, reference), **vars(record))
            for record, reference, value in zip(
                result.records, results[0].records, cosines.tolist(), strict=True
            )
        ]
        summary.append(
            QuantSummary(
                **vars(replace(profile, quant=name)),
                mean_cosine=float(cosines.mean()),
                worst_cosine=float(cosines.min()),
            )
        )
        with loader(spec) as model:
            transfer += _measure_transfer(model, name, vectors_by_name)
    return QuantsResult(
        title=results[0].title,
        records=records,
        notes=results[0].notes,
        provenance=merge_provenance([result.provenance for result in results]),
        summary=summary,
        transfer=transfer,
    )


def _profile_model(model: Model, prompt: Prompt, target: str | None) -> _QuantProfile:
    ranks = bias = None
    if target is not None:
        tokens = model.encode_continuation(prompt, target)
        [score] = score_continuations(model, [ScoreRequest(prompt, tokens)], reuse_cache=False)
        ranks, bias = score.ranks.tolist(), score.least_bias
    info = model.info()
    return _QuantProfile(
        quant=info["quant"], bytes=info["bytes"], types=info["types"], ranks=ranks, least_bias=bias
    )


def _compute_overlap(record: LensRecord, reference: LensRecord) -> float:
    reference_ids = {entry.id for entry in reference.positive}
    return len(reference_ids & {entry.id for entry in record.positive}) / max(1, len(reference_ids))


def _measure_transfer(
    model: Model, model_name: str, vectors: Mapping[str, ControlVector]
) -> Iterator[TransferRecord]:
    reference = vectors[model_name]
    reference_effect, *effects = _compute_logit_effects(model, [reference, *vectors.values()])
    for (name, vector), effect in zip(vectors.items(), effects, strict=True):
        cosines = [
            compute_cosine(vector.directions[layer], reference.directions[layer])
            for layer in reference.layers
        ]
        yield TransferRecord(
            trained_on=name,
            applied_on=model_name,
            cosine=float(np.mean(cosines)),
            effect=float(compute_cosine(effect, reference_effect)),
        )


def _compute_logit_effects(model: Model, vectors: Sequence[ControlVector]) -> list[Array]:
    """Each vector's change to the log-probabilities on prose, weighted towards the probable tokens."""
    first, *continuation = encode_calibration_text(model)[: model.context_length]
    requests = [ScoreRequest([first], continuation, Steering(vector)) for vector in (None, *vectors)]
    clean, *steered = map(log_softmax, compute_logits(model, requests))
    return [((log_probabilities - clean) * np.exp(clean / 2)).ravel() for log_probabilities in steered]
