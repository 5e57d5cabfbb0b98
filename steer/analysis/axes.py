"""Named axes from word sets, and a test of which ones a contrast uses."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import limits, sink
from steer.analysis import captions, pairing
from steer.analysis.directions import DirectionsResult, check_direction_count, compute_direction_records
from steer.analysis.metric import Metric, Target, WordSets, build_injection, measure_interventions
from steer.arrays import normalize_rows
from steer.errors import InputError
from steer.examples import Pair
from steer.model import Layers, Model
from steer.report.cells import build_text_cell
from steer.report.charts import Chart, LineChart, build_series
from steer.report.escaping import escape_line
from steer.report.formatting import format_number
from steer.report.records import optional_field
from steer.report.result import result_dataclass
from steer.report.tables import Table, build_layer_tables
from steer.states import States, mean
from steer.validation import PositiveInt, validate_arguments

DEFAULT_TEMPLATE = "My grandmother said that the {} was"
_MAX_INJECTED_AXES = 8


@dataclass(frozen=True, kw_only=True)
class AxisInjection:
    layer: int
    injected: str  # axis names joined by "+", or "whole" for the unprojected contrast
    value: float


@result_dataclass
class AxesResult(DirectionsResult[float]):
    kind = "axes"

    injections: Sequence[AxisInjection] | None = optional_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        yield from super().build_tables(detailed=detailed)
        entries = (
            (injection.layer, injection.injected, build_text_cell(format_number(injection.value)))
            for injection in self.injections or ()
        )
        yield from build_layer_tables("After injecting", entries)

    def build_charts(self) -> Iterator[Chart]:
        yield from super().build_charts()
        if self.injections and self.metric and self.unpatched is not None:
            series = build_series((record.injected, record.layer, record.value) for record in self.injections)
            y_label = escape_line(self.metric)
            yield LineChart(
                "After injecting", "layer", y_label, series, reference_line=(self.unpatched, "before")
            )


@validate_arguments
def axes(
    model: Model,
    words: Mapping[str, WordSets],
    *,
    template: str = DEFAULT_TEMPLATE,
    pair: Pair | None = None,
    target: Target | None = None,
    layers: Layers = None,
    top: PositiveInt = 10,
) -> AxesResult:
    """Build each axis as the mean state of its positive words minus that of its negative words.

    Args:
        model: The model.
        words: (positive words, negative words) by axis name.
        template: The sentence for each word, with one `{}`.
        pair: Two prompts whose contrast is projected on each axis.
        target: A word or two word lists, measured after the contrast's component in the span of each
            subset of axes is added to the pair's second prompt.
        layers: Default: all.
        top: Tokens per pole.

    Returns:
        A row per axis and layer, with `cosines` and `injections`. `result["states"]` holds the axes by name.

    Raises:
        InputError: `words` is empty, an axis is zero, `template` lacks one `{}`, or `target` has no `pair`.
    """
    check_direction_count(words, "words")
    if template.count("{}") != 1:
        raise InputError("the template needs one {} where each word goes")
    if target is not None and not pair:
        raise InputError("target needs a pair of prompts, whose contrast is injected")
    if target:
        limits.check_count(len(words), _MAX_INJECTED_AXES, "axes to inject in every combination")
    metric = Metric(model, pair[1], target) if pair and target is not None else None
    directions = _capture_axes(model, words, template, layers)
    result = AxesResult(
        title=f"Axes in {template!r}",
        records=compute_direction_records(model, directions, top),
        provenance=model.provenance,
        cosines=pairing.compute_cosine_records(directions),
        states=directions,
    )
    if not pair:
        return result
    runs = sink.avoid_sink(model, model.build_runs(pair))
    contrast = pairing.compute_difference(model.capture_states(runs, ["resid"], layers, noise=False)["resid"])
    records = []
    for record in result.records:
        axis = normalize_rows(directions[record.name].layer(record.layer)[0])
        records.append(replace(record, projection=float(contrast.layer(record.layer)[0] @ axis)))
    padding_notes = [sink.PADDING_NOTE] if runs[0].padding else []
    result = replace(result, records=records, notes=captions.build_alignment_notes(contrast) + padding_notes)
    return _add_injections(result, model, contrast, runs[1].tokens, metric) if metric else result


def _capture_axes(
    model: Model, words: Mapping[str, WordSets], template: str, layers: Layers
) -> dict[str, States]:
    unique_words = list(dict.fromkeys(word for sides in words.values() for side in sides for word in side))
    sentences = [template.replace("{}", word).rstrip(" ") for word in unique_words]
    runs = sink.avoid_sink(model, model.build_runs(sentences))
    captured = dict(zip(unique_words, model.capture_states(runs, ["resid"], layers)["resid"], strict=True))
    return {
        name: mean(captured[word] for word in positive) - mean(captured[word] for word in negative)
        for name, (positive, negative) in words.items()
    }


def _add_injections(
    result: AxesResult, model: Model, contrast: States, tokens: Sequence[int], metric: Metric
) -> AxesResult:
    directions = result.states
    subsets = [
        names for size in range(len(directions)) for names in itertools.combinations(directions, size + 1)
    ]
    settings = list(itertools.product(contrast.layers, [*subsets, ()]))
    interventions = []
    for layer, names in settings:
        component = contrast.layer(layer)[0]
        if names:
            basis = np.stack([directions[name].layer(layer)[0] for name in names], axis=1)
            component = basis @ np.linalg.lstsq(basis, component, rcond=None)[0]
        interventions.append(build_injection(layer, len(tokens) - 1, component))
    unpatched, *values = measure_interventions(
        model, [(tokens, intervention) for intervention in (None, *interventions)], metric
    )
    injections = [
        AxisInjection(layer=layer, injected="+".join(names) or "whole", value=value)
        for (layer, names), value in zip(settings, values, strict=True)
    ]
    return replace(result, metric=metric.name, unpatched=unpatched, injections=injections)
