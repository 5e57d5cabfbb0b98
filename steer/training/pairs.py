"""A control vector from pairs of prompts, or from two unpaired sets."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steer import progress, sink
from steer.arrays import Array, compute_norm, divide_or_zero
from steer.engine.request import Run
from steer.errors import InputError
from steer.examples import Pair, UnpairedSets
from steer.model import Layers, Model
from steer.steering.vector import ControlVector, resolve_steerable_layers
from steer.training import calibration
from steer.training.condition import fit_condition
from steer.training.design import build_answer_design, build_unpaired_design
from steer.training.estimators import Estimator
from steer.training.positions import build_example_runs, capture_example_states, resolve_read_mode
from steer.validation import validate_arguments

_CHUNK_RUNS = 512
_SAMPLE_SIZE = 512  # pairs or examples whose states are kept, for the held-out test and the condition
_NOISE_PAIRS = 6
_MIN_TESTED_PAIRS = 4  # fewer cannot show that their accuracy is at chance
_MIN_T_STATISTIC = 3.5  # 2.5 standard deviations, since leave-one-out doubles the variance
_ACCURACY_TOLERANCE = 0.15  # layers this close to the most accurate one are kept


@dataclass(frozen=True)
class _Observation:
    """A pair or an unpaired example, with its states."""

    runs: Sequence[Run]
    design_row: Array
    copy_count: int
    values: Array  # (layer, width): a pair's difference, or an example's state
    last_states: Array  # (layer, run, width)


@validate_arguments
def train_vector(
    model: Model,
    pairs: Sequence[Pair] | UnpairedSets,
    *,
    method: str = "mean",
    read: str = "auto",
    layers: Layers = None,
    calibrate: bool = True,
) -> ControlVector:
    """A vector that points from the negative prompts to the positive ones.

    Args:
        model: The model.
        pairs: (positive, negative) prompts, or `UnpairedSets`.
        method: `mean` of the differences, their first component (`pca`), or that of the states (`svd`).
        read: The `last` token, the `answer` (the last token at which a pair differs), or the `mean` over the
            reply's tokens. `auto` is `answer` for pairs of one-word replies, `mean` for other `Chat` replies
            that differ, and otherwise `last`.
        layers: By default, those from 60% to 75% of the depth that separate held-out examples well.
        calibrate: Scale the vector so that scale 1 has a clear and coherent effect. Otherwise it is the raw
            estimate, by default on every layer.

    Returns:
        The vector. `about["layers"]` gives the held-out accuracy and the quantisation noise of each layer
        that was read, which by default ends at 75% of the depth. `about["condition"]` gives the layer and
        threshold that best separate the sides' last-token states.

    Raises:
        InputError: A prompt cannot be used, the differences cancel out, or their accuracy is at chance.
    """
    estimator, resolved_layers = Estimator(method), resolve_steerable_layers(model, layers)
    if calibrate and layers is None:  # the blocks above the last layer that can be kept need not run
        resolved_layers = resolve_steerable_layers(model, range(1, _get_middle_layers(model).stop))
    read = resolve_read_mode(pairs, read)
    groups = build_example_runs(model, pairs, read)
    if isinstance(pairs, UnpairedSets):
        design = build_unpaired_design(len(pairs.positive), len(pairs.negative))
        _check_unpaired_sets(groups[: len(pairs.positive)], groups[len(pairs.positive) :], method)
    else:
        _check_pairs(groups, method)
        design = build_answer_design(groups) if read == "answer" else np.ones((len(groups), 1))
        if method != "mean" and design.shape[1] > 1:
            raise InputError(f"method {method} would find the answer token, which is on both sides; use mean")
    sample, is_kept = _accumulate_states(model, estimator, groups, design, resolved_layers)
    side_counts = Counter(np.sign(design[is_kept, 0]).tolist())
    if len(side_counts) < len({*design[:, 0]}):
        raise InputError("every example of one set ends at an attention sink; make the prompts longer")

    estimate = estimator.compute_directions()
    if not sample or (compute_norm(estimate) <= 1e-5 * compute_norm(sample[0].last_states[:, 0])).all():
        raise InputError("the differences between the sides cancel out, so there is no direction to learn")
    report, tested_count = _test_held_out(estimator, sample, resolved_layers)
    if model.has_noise:
        errors = _estimate_mean_error(model, sample, resolved_layers, min(side_counts.values()))
        for row, noise in zip(report, divide_or_zero(errors, compute_norm(estimator.mean)), strict=True):
            row["noise"] = float(noise)
    directions = dict(zip(resolved_layers, estimate, strict=True))
    about: dict[str, Any] = {"method": method, "read": read, "layers": report}
    if isinstance(pairs, UnpairedSets):
        about |= {"positives": side_counts[1], "negatives": side_counts[-1]}
    else:
        about["pairs"] = side_counts[1]
    if calibrate:
        candidate_layers = _get_middle_layers(model) if layers is None else resolved_layers
        best_rows = _select_accurate_layers([row for row in report if row["layer"] in candidate_layers])
        _check_above_chance(best_rows, tested_count, "pairs" if "pairs" in about else "examples")
        if layers is None:
            directions = {row["layer"]: directions[row["layer"]] for row in best_rows}
        about["share"] = calibration.calibrate_relative_norm(model, directions)
        directions = calibration.scale_to_relative_norm(model, directions, about["share"])
    about["condition"] = fit_condition(directions, *_split_last_states(sample, resolved_layers))
    return ControlVector.create_for_model(model, directions, **about)


def _check_pairs(pairs: Sequence[Sequence[Run]], method: str) -> None:
    if not pairs:
        raise InputError("there are no pairs to train on")
    if all(first.tokens == second.tokens for first, second in pairs):
        raise InputError("the two sides of every pair are identical, so there is no direction to learn")
    if method != "mean" and len(pairs) < 2:
        raise InputError(f"too few pairs: {method} needs at least two")


def _check_unpaired_sets(
    positive: Sequence[Sequence[Run]], negative: Sequence[Sequence[Run]], method: str
) -> None:
    if method != "mean":
        raise InputError(f"method {method} needs pairs; unpaired sets use mean")
    for name, groups in (("positive", positive), ("negative", negative)):
        if len({tuple(run.tokens) for [run] in groups}) < 2:
            raise InputError(f"too few {name} examples: an unpaired set needs at least two different ones")


def _select_sample(groups: Sequence[Sequence[Run]], design: Array) -> dict[int, int]:
    """The copy count, by index, of up to `_SAMPLE_SIZE` distinct groups, shared equally between the sets."""
    keys = [
        (side, *(tuple(run.tokens) for run in runs)) for side, runs in zip(design[:, 0], groups, strict=True)
    ]
    copy_counts, sides = Counter(keys), np.unique(design[:, 0])
    distinct_indices = np.array([*{key: index for index, key in enumerate(keys)}.values()])
    shuffled = np.random.default_rng(0).permutation(distinct_indices)
    return {
        index: copy_counts[keys[index]]
        for side in sides
        for index in shuffled[design[shuffled, 0] == side][: _SAMPLE_SIZE // len(sides)].tolist()
    }


def _accumulate_states(
    model: Model, estimator: Estimator, groups: Sequence[Sequence[Run]], design: Array, layers: Sequence[int]
) -> tuple[list[_Observation], Array]:
    """Add the states to `estimator`. Returns a sample of them, and which groups are not attention sinks."""
    copy_counts, group_size = _select_sample(groups, design), len(groups[0])
    sample, is_kept = [], np.zeros(len(groups), bool)
    with progress.track_task("training", len(groups)) as advance:
        for chunk in np.array_split(
            np.arange(len(groups)), math.ceil(len(groups) * group_size / _CHUNK_RUNS)
        ):
            states, last_states = capture_example_states(
                model, [*groups[index] for index in chunk.tolist()], layers
            )
            is_kept[chunk] = mask = ~sink.find_sink_states(states).reshape(-1, group_size).any(1)
            if group_size == 1:
                estimator.add_rows(states[:, mask], design[chunk[mask]])
            elif mask.any():
                estimator.add_pairs(states[:, 0::2][:, mask], states[:, 1::2][:, mask], design[chunk[mask]])
            for offset, index in enumerate(chunk.tolist()):
                rows = slice(offset * group_size, (offset + 1) * group_size)
                values = _combine_states(states[:, rows])
                if mask[offset] and index in copy_counts and values.any():
                    sample.append(
                        _Observation(
                            groups[index],
                            design[index],
                            copy_counts[index],
                            values,
                            last_states[:, rows].copy(),
                        )
                    )
            advance(len(chunk))
    sink.report_excluded(int((~is_kept).sum()), len(groups))
    return sample, is_kept


def _combine_states(states: Array) -> Array:
    """(layer, width) from (layer, run, width): a pair's difference, or a copy of an example's state."""
    return states[:, 0] - states[:, 1:].sum(1)


def _test_held_out(
    estimator: Estimator, sample: Sequence[_Observation], layers: Sequence[int]
) -> tuple[list[dict[str, Any]], int]:
    """Each layer's leave-one-out statistics, and the effective sample size.

    Rows are weighted as in the fit, so chance is 50% however unequal the sets or the answer letters are.
    """
    if len(sample) < 2:
        return [{"layer": layer} for layer in layers], len(sample)
    design = np.array([each.design_row for each in sample])
    projections = estimator.project_held_out(
        np.stack([each.values for each in sample], axis=1),
        design,
        np.array([each.copy_count for each in sample]),
    )
    weights = np.abs(np.linalg.pinv(design)[0])
    weights /= weights.sum()
    report = []
    for layer, values, direction in zip(layers, projections, estimator.compute_directions(), strict=True):
        mean = weights @ values
        spread = max(np.sqrt(weights @ (values - mean) ** 2), 1e-3 * compute_norm(direction), 1e-30)
        accuracy = round(float(weights @ (values > 0)), 12)
        report.append({"layer": layer, "accuracy": accuracy, "separation": float(mean / spread)})
    return report, round(1 / (weights @ weights))


def _split_last_states(sample: Sequence[_Observation], layers: Sequence[int]) -> list[dict[int, Array]]:
    """The positive and the negative side's (example, width) last-token states, by layer."""
    positive = [each.last_states[:, 0] for each in sample if each.design_row[0] > 0]
    negative = [each.last_states[:, -1] for each in sample if each.design_row[0] < 0 or len(each.runs) == 2]
    return [dict(zip(layers, np.stack(side, axis=1), strict=True)) for side in (positive, negative)]


def _estimate_mean_error(
    model: Model, sample: Sequence[_Observation], layers: Sequence[int], pair_count: int
) -> Array:
    """Per layer, the quantisation error of a mean over `pair_count` pairs, estimated from a few of them.

    What the sampled pairs' errors share does not average away. The rest shrinks with the number of pairs.
    """
    positive = [each for each in sample if each.design_row[0] > 0]
    negative = [
        each for each in sample if each.design_row[0] < 0
    ]  # any two unpaired examples serve as a pair
    indices = np.unique(
        np.linspace(0, min(len(positive), len(negative) or len(positive)) - 1, _NOISE_PAIRS).astype(int)
    )
    pairs = [[positive[index], *negative[index : index + 1]] for index in indices]
    runs = [replace(run, noise_seed=1) for pair in pairs for each in pair for run in each.runs]
    states, _ = capture_example_states(model, runs, layers)
    clean = [_combine_states(np.stack([each.values for each in pair], axis=1)) for pair in pairs]
    errors = states[:, 0::2] - states[:, 1::2] - np.stack(clean, axis=1)
    independent_variance = errors.var(1, ddof=min(1, len(pairs) - 1)).sum(-1)
    common_variance = np.maximum(compute_norm(errors.mean(1)) ** 2 - independent_variance / len(pairs), 0)
    return np.sqrt(common_variance + independent_variance / pair_count)


def _get_middle_layers(model: Model) -> range:
    """Early layers change the topic, and the last ones only the words. The style is set in between."""
    return range(3 * model.n_layers // 5, 3 * model.n_layers // 4 + 1)


def _select_accurate_layers(report: list[dict[str, Any]]) -> list[dict[str, Any]]:
    best_accuracy = max(row.get("accuracy", 1) for row in report)
    return [row for row in report if row.get("accuracy", 1) >= best_accuracy - _ACCURACY_TOLERANCE]


def _check_above_chance(report: list[dict[str, Any]], example_count: int, noun: str) -> None:
    """Calibration would scale noise up to a visible effect.

    Leave-one-out accuracy on random pairs has a standard deviation of about 0.7 / sqrt(example_count). The
    margin is two of those, capped so that a few good pairs can pass. Accuracy ignores the size of each
    projection, so a significant mean projection passes too.
    """
    if example_count < _MIN_TESTED_PAIRS:
        return
    accuracy = np.mean([row["accuracy"] for row in report])
    required = 0.5 + min(0.24, 1.4 / math.sqrt(example_count))
    t_statistic = np.mean([row["separation"] for row in report]) * math.sqrt(example_count)
    if accuracy < required and t_statistic < _MIN_T_STATISTIC:
        raise InputError(
            f"the {noun} share no direction: held-out accuracy is {accuracy:.0%} on {example_count} {noun}, "
            f"where chance is 50% and calibration needs {required:.0%}. Use more {noun} whose sides "
            "differ in the same way, or calibrate=False (--no-calibrate) for the raw estimate"
        )
