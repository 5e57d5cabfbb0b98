"""Offsets: contrasts averaged over many pairs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import sink
from steer.analysis import pairing
from steer.analysis.directions import DirectionsResult, check_direction_count, compute_direction_records
from steer.analysis.display import LAYER_COLUMN
from steer.analysis.metric import (
    InterventionTrial,
    Metric,
    Target,
    build_injection,
    generate_with_interventions,
    measure_interventions,
)
from steer.arrays import Array
from steer.engine.request import Run
from steer.errors import InputError
from steer.examples import Pair, build_pair_runs
from steer.model import Layers, Model
from steer.prompts import Prompt
from steer.report.records import optional_field
from steer.report.result import result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.states import States, mean
from steer.validation import PositiveInt, validate_arguments

_PAIRS_PER_BATCH = 64  # whose states are in memory at once
_DEFAULT_MAX_TOKENS = 12


@dataclass(frozen=True, kw_only=True)
class OffsetInjection:
    name: str
    layer: int
    scale: float
    value: float | None = optional_field()  # with a target
    text: str | None = optional_field()  # without one


@result_dataclass
class OffsetsResult(DirectionsResult[float | str]):
    kind = "offsets"

    injections: Sequence[OffsetInjection] | None = optional_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        yield from super().build_tables(detailed=detailed)
        columns: list[Column[OffsetInjection]] = [
            Column("name", lambda injection: injection.name),
            LAYER_COLUMN,
            Column("scale", lambda injection: injection.scale, "{:g}".format),
            Column("value", lambda injection: injection.value),
            Column("text", lambda injection: injection.text, elastic=True),
        ]
        yield build_table("After injecting", self.injections or (), columns)


@validate_arguments
def offsets(
    model: Model,
    pairs: Mapping[str, Sequence[Pair]],
    *,
    at: int | str = -1,
    layers: Layers = None,
    top: PositiveInt = 10,
    inject: Prompt | None = None,
    scale: float | None = None,
    target: Target | None = None,
    max_tokens: PositiveInt | None = None,
) -> OffsetsResult:
    """Average each named list of pairs into an offset.

    Args:
        model: The model.
        pairs: Two or more (positive, negative) prompts by offset name.
        at: The token index or word at which states are read and offsets are injected.
        layers: Default: all.
        top: Tokens per pole.
        inject: A prompt to which each offset is added and from which it is subtracted, a layer at a time.
        scale: The factor of each injected offset. Default: 1.
        target: A word or two word lists to measure after each injection.
        max_tokens: Tokens to generate after each injection, if there is no `target`. Default: 12.

    Returns:
        A row per offset and layer, whose `stability` is the mean cosine between its pairs, with `cosines`
        and `injections`. `result["states"]` holds the offsets by name.

    Raises:
        InputError: An offset is zero or has fewer than two pairs, or an argument would have no effect.
    """
    check_direction_count(pairs, "pairs")
    if inject is None and (target, scale, max_tokens) != (None, None, None):
        raise InputError("target, scale and max_tokens need inject, the prompt to add each offset to")
    if target is not None and max_tokens:
        raise InputError(
            "give target or max_tokens, not both: nothing is generated when a target is measured"
        )
    if too_short := [name for name, offset_pairs in pairs.items() if len(offset_pairs) < 2]:
        raise InputError(f"the offset {too_short[0]!r} needs at least two pairs")
    injection_run = None if inject is None else model.build_runs([inject], at)[0]
    metric = None if inject is None or target is None else Metric(model, inject, target)
    runs = {name: build_pair_runs(model, offset_pairs, at) for name, offset_pairs in pairs.items()}
    directions, stability = {}, {}
    for name, pair_runs in runs.items():
        directions[name], cosines = _average_pairs(model, pair_runs, layers)
        stability[name] = dict(zip(directions[name].layers, cosines.tolist(), strict=True))
    result = OffsetsResult(
        title=f"Offsets: {', '.join(directions)}",
        records=[
            replace(record, stability=stability[record.name][record.layer])
            for record in compute_direction_records(model, directions, top)
        ],
        provenance=model.provenance,
        cosines=pairing.compute_cosine_records(directions),
        states=directions,
    )
    if injection_run is None:
        return result
    scale = 1.0 if scale is None else scale
    return _add_injections(result, model, injection_run, scale, metric, max_tokens or _DEFAULT_MAX_TOKENS)


def _average_pairs(model: Model, pair_runs: Sequence[Sequence[Run]], layers: Layers) -> tuple[States, Array]:
    """The pairs' mean difference, and per layer the mean cosine between their differences."""
    totals, pair_count, stability = list[States](), 0, pairing.CosineAccumulator()
    for batch in itertools.batched(pair_runs, _PAIRS_PER_BATCH, strict=False):
        captured = model.capture_states([*pair for pair in batch], ["resid"], layers)["resid"]
        is_sink = sink.find_sink_states(np.stack([states.values[:, 0] for states in captured], axis=1))
        valid_indices = np.flatnonzero(~is_sink.reshape(-1, 2).any(1))
        differences = [captured[2 * index] - captured[2 * index + 1] for index in valid_indices]
        for difference in differences:
            stability.add_contrast(difference.values[:, 0])
        if differences:
            totals = [sum(totals, mean(differences) * len(differences))]
        pair_count += len(differences)
    sink.report_excluded(len(pair_runs) - pair_count, len(pair_runs))
    return totals[0] / pair_count, stability.compute_mean()


def _add_injections(
    result: OffsetsResult, model: Model, run: Run, scale: float, metric: Metric | None, max_tokens: int
) -> OffsetsResult:
    injections = [
        OffsetInjection(name=record.name, layer=record.layer, scale=signed_scale)
        for record in result.records
        for signed_scale in (scale, -scale)
    ]
    trials: list[InterventionTrial] = [(run.tokens, None)]
    for injection in injections:
        offset = injection.scale * result.states[injection.name].layer(injection.layer)[0]
        trials.append((run.tokens, build_injection(injection.layer, run.read_positions[0], offset)))
    if metric:
        unpatched_value, *values = measure_interventions(model, trials, metric)
        injections = [
            replace(injection, value=value) for injection, value in zip(injections, values, strict=True)
        ]
        return replace(result, metric=metric.name, unpatched=unpatched_value, injections=injections)
    unpatched_text, *texts = generate_with_interventions(model, trials, max_tokens)
    injections = [replace(injection, text=text) for injection, text in zip(injections, texts, strict=True)]
    return replace(result, unpatched=unpatched_text, injections=injections)
