"""A linear probe. It needs labels, and in return it finds distinctions that align with no token."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.model_selection import StratifiedGroupKFold, cross_val_score

from steer import progress, prompts
from steer.analysis.display import LAYER_COLUMN
from steer.arrays import Array, limit_blas_threads
from steer.errors import InputError
from steer.examples import build_text_runs
from steer.model import Layers, Model
from steer.prompts import Prompt
from steer.report.charts import Chart, LineChart, build_series
from steer.report.escaping import escape_line
from steer.report.formatting import format_fields, format_percent
from steer.report.records import group_records
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.validation import ArgumentError, accept_record, require_minimum, validate_arguments
from steer.words import WHITESPACE

_MIN_C = 1e-12
_MAX_ITERATIONS = 2000
_MAX_LEGEND_CHARACTERS = 40


@dataclass(frozen=True, kw_only=True)
class ProbeRecord:
    layer: int
    accuracy: float  # the mean over folds
    spread: float  # the standard deviation over folds


@dataclass(frozen=True, kw_only=True)
class Prediction:
    layer: int
    prompt: str
    label: str
    probability: float
    probabilities: Mapping[str, float]


@result_dataclass
class ProbeResult(Result[ProbeRecord]):
    kind = "probe"

    chance: float  # the frequency of the most common label
    predictions: Sequence[Prediction]
    accuracy: Array = array_field()  # (layer,)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[ProbeRecord]] = [
            LAYER_COLUMN,
            Column("accuracy", lambda record: record.accuracy, format_percent),
            Column("spread", lambda record: record.spread),
        ]
        yield build_table("Cross-validated", self.records, columns)
        prediction_columns: list[Column[Prediction]] = [
            LAYER_COLUMN,
            Column("label", lambda prediction: prediction.label),
            Column("probability", lambda prediction: prediction.probability),
        ]
        for prompt, predictions in group_records(self.predictions, lambda record: record.prompt).items():
            yield build_table(prompt, predictions, prediction_columns)

    def build_charts(self) -> Iterator[Chart]:
        series = build_series(("cross-validated", record.layer, record.accuracy) for record in self.records)
        yield LineChart("Accuracy", "layer", "accuracy", series, reference_line=(self.chance, "chance"))
        if self.predictions:
            label = min(self.predictions[0].probabilities)
            series = build_series(
                (
                    prediction.prompt[-_MAX_LEGEND_CHARACTERS:],
                    prediction.layer,
                    prediction.probabilities[label],
                )
                for prediction in self.predictions
            )
            yield LineChart("New prompts", "layer", escape_line(f"P({label})"), series)

    def build_summary_lines(self) -> list[str]:
        return format_fields(chance=format_percent(self.chance))


def _parse_label(value: Any, name: str) -> str:
    label = str(value).strip(WHITESPACE)
    if not label or not isinstance(value, str | int | np.integer | np.bool):
        raise ArgumentError(name, "a label: text, an integer or a boolean", value)
    return label


type Label = Annotated[str, _parse_label]
type Example = Annotated[tuple[Prompt, Label], accept_record(text=Prompt, label=Label)]


@validate_arguments
def probe(
    model: Model,
    examples: Sequence[Example],
    new: Sequence[Prompt] = (),
    *,
    at: int | str = -1,
    layers: Layers = None,
    folds: Annotated[int, require_minimum(2)] = 5,
    c: float = 0.5,
) -> ProbeResult:
    """Fit logistic regression to the residual states of labelled texts, at each layer.

    Args:
        model: The model.
        examples: (text, label) pairs.
        new: Prompts to classify.
        at: The token index or word to read.
        layers: Default: all.
        folds: The maximum number of cross-validation folds.
        c: The inverse strength of the penalty, on unscaled states.

    Returns:
        A row per layer with the cross-validated `accuracy`, and `predictions` for `new`.

    Raises:
        InputError: There are fewer than two labels, or a label has fewer than two distinct texts.
    """
    texts, labels = [text for text, _ in examples], np.array([label for _, label in examples])
    runs = build_text_runs(model, [*texts, *new], at) if texts else []
    groups = [str(run.tokens) for run in runs[: len(texts)]]  # copies of a text stay in one fold
    counts = Counter(label for _, label in set(zip(groups, labels.tolist(), strict=True)))
    if len(counts) < 2 or min(counts.values()) < 2:
        raise InputError(
            f"examples needs two labels with two different texts each, and there are {dict(counts)}"
        )
    if c < _MIN_C:
        raise ArgumentError("c", f"at least {_MIN_C}", c)
    captured = model.capture_states(runs, ["resid"], layers, noise=False)["resid"]
    splitter = StratifiedGroupKFold(min(folds, *counts.values()))
    classifier = LogisticRegression(alpha=1 / c, max_iter=_MAX_ITERATIONS)
    records, predictions = [], []
    with progress.track_task("probing", len(captured[0].layers)) as advance, limit_blas_threads():
        for layer in captured[0].layers:
            states = np.stack([capture.layer(layer)[0] for capture in captured]).astype(float)
            states -= states[: len(texts)].mean(0)
            if len(texts) < model.width:  # the weights lie in the examples' span, so the fit can stay there
                states = states @ np.linalg.qr(states[: len(texts)].T)[0]
            training_states, new_states = states[: len(texts)], states[len(texts) :]
            scores = cross_val_score(classifier, training_states, labels, groups=groups, cv=splitter)
            records.append(
                ProbeRecord(layer=layer, accuracy=float(scores.mean()), spread=float(scores.std()))
            )
            if new:
                classifier.fit(training_states, labels)
                class_names = classifier.classes_.tolist()
                predictions += [
                    Prediction(
                        layer=layer,
                        prompt=prompts.render_prompt(model.tokenizer, prompt),
                        label=class_names[probabilities.argmax()],
                        probability=float(probabilities.max()),
                        probabilities=dict(zip(class_names, probabilities.tolist(), strict=True)),
                    )
                    for prompt, probabilities in zip(new, classifier.predict_proba(new_states), strict=True)
                ]
            advance(1)
    return ProbeResult(
        title=f"Probe: {' against '.join(sorted(counts))}, {len(texts)} examples",
        records=records,
        provenance=model.provenance,
        chance=max(Counter(labels).values()) / len(labels),
        predictions=predictions,
        accuracy=np.array([record.accuracy for record in records]),
    )
