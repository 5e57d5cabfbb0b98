"""Fits an adapter or a vector so that the student's residual stream follows the teacher's.

Blocks are fitted in stages, from the input up. Each stage runs the student with what is fitted so far, so it
corrects what earlier stages left. Within a stage, a write is assumed to reach the next block unchanged.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy import scipy.linalg
lazy from sklearn.utils.extmath import randomized_svd

from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, divide_or_zero
from steer.engine.request import Run, count_common_prefix
from steer.graph.steps import invert_gain, linearize_steps
from steer.interventions import Intervention
from steer.lora.adapter import LoraAdapter, LoraIntervention
from steer.lora.gguf_format import LoraFactors
from steer.model import Model
from steer.steering.vector import ControlVector
from steer.training.instruction.teacher import Demonstration

_STAGE_COUNT = 4
_PROMPT_WEIGHT = 0.5
_OPENING_WEIGHT, _OPENING_TOKENS = 4.0, 3  # once a reply has begun in a style, the model itself continues it
_MAX_PROMPT_ROWS = 32  # of each prompt, so that the regression's size does not depend on their length


class _Rows(NamedTuple):
    """The student's rows: each distinct prompt position, and each reply position."""

    runs: list[Run]
    is_reply: Array
    is_first: Array  # position 0
    weights: Array


def _list_rows(demonstrations: Sequence[Demonstration]) -> _Rows:
    runs, offsets, positions = [], list[int](), list[int]()
    for index, demonstration in enumerate(demonstrations):
        reply_start, tokens = demonstration.reply_positions.start, demonstration.tokens
        shared_count = min(reply_start, count_common_prefix(tokens, demonstrations[0].tokens)) if index else 1
        read_positions = [
            *([] if index else [0]),
            *range(max(shared_count, reply_start - _MAX_PROMPT_ROWS), len(tokens)),
        ]
        runs.append(Run(tokens, read_positions))
        positions += read_positions
        offsets += [position - reply_start for position in read_positions]
    reply_offsets = np.array(offsets)
    weights = np.select(
        [reply_offsets < 0, reply_offsets < _OPENING_TOKENS], [_PROMPT_WEIGHT, _OPENING_WEIGHT], 1
    )
    return _Rows(runs, reply_offsets >= 0, np.array(positions) == 0, weights.astype(np.float32))


def _capture_stage(
    model: Model,
    rows: _Rows,
    hook_points: Sequence[HookPoint],
    interventions: Sequence[Intervention | LoraIntervention],
) -> dict[HookPoint, Array]:
    runs = [Run(run.tokens, run.read_positions, tuple(interventions)) for run in rows.runs]
    return model.capture_rows(runs, hook_points, exact=False)


def _split_stages(count: int) -> list[list[int]]:
    return [stage.tolist() for stage in np.array_split(np.arange(count), min(_STAGE_COUNT, count))]


def fit_vector(
    model: Model, demonstrations: Sequence[Demonstration], layers: Sequence[int]
) -> dict[int, Array]:
    """At each layer, the mean of what the reply's states still lack."""
    rows, directions = _list_rows(demonstrations), dict[int, Array]()
    rows = rows._replace(runs=[Run(each.tokens, each.reply_positions) for each in demonstrations])
    teacher_states = np.concatenate([each.states for each in demonstrations], axis=1)
    for stage in _split_stages(len(layers)):
        hook_points = [HookPoint(Site.RESID, layers[index]) for index in stage]
        captured = _capture_stage(
            model, rows, hook_points, ControlVector(directions).interventions if directions else ()
        )
        added = np.zeros(model.width, np.float32)
        for index, hook_point in zip(stage, hook_points, strict=True):
            gap = np.average(teacher_states[index] - captured[hook_point], 0, rows.weights[rows.is_reply])
            directions[hook_point.layer], added = gap - added, gap
    return directions


def fit_adapter(
    model: Model,
    demonstrations: Sequence[Demonstration],
    inputs: Sequence[HookPoint],
    rank: int,
    previous: Mapping[str, LoraFactors] = frozendict(),
) -> dict[str, LoraFactors]:
    """Factors for the matrix that reads each of `inputs`, which are neurons or heads.

    With `previous`, its `b` is kept, so that the fits on several groups of prompts can be averaged.
    """
    rows, factors = _list_rows(demonstrations), dict[str, LoraFactors]()
    teacher_states = np.concatenate([each.states for each in demonstrations], axis=1)
    for stage in _split_stages(len(inputs)):
        outputs = {index: HookPoint(Site.RESID, inputs[index].layer) for index in stage}
        interventions = [LoraIntervention(LoraAdapter(factors, model.architecture))] if factors else []
        captured = _capture_stage(
            model, rows, [*outputs.values(), *(inputs[index] for index in stage)], interventions
        )
        added = np.zeros((len(rows.weights), model.width), np.float32)
        for index, output in outputs.items():
            targets = np.zeros_like(added)  # the prompt's states are to stay as they are
            targets[rows.is_reply] = teacher_states[index] - (captured[output] + added)[rows.is_reply]
            steps = model.layout.get_node(inputs[index]).steps or ()
            name, features = str(steps[0].operand), captured.pop(inputs[index])
            row_scales, gain = linearize_steps(features, steps, model.weights)
            features *= row_scales
            inverse_gain = invert_gain(gain)
            basis = previous[name].b * gain.T if name in previous else None
            a, b = _fit_low_rank(features, targets, rows, rank, basis)
            added += features @ a.T @ b.T
            factors[name] = LoraFactors(a, b * inverse_gain.T)
    return factors


def _fit_low_rank(
    features: Array, targets: Array, rows: _Rows, rank: int, basis: Array | None
) -> LoraFactors:
    """Reduced-rank ridge regression, solved in the dual since there are fewer rows than features."""
    # Position 0 has massive activations. It is fitted, so that it stays unchanged, but sets no scale.
    column_scales = np.sqrt((features[~rows.is_first] ** 2).mean(0))
    column_scales += np.median(column_scales)
    root_weights = np.sqrt(rows.weights)[:, None]
    scaled = divide_or_zero(features, column_scales) * root_weights
    kernel, weighted_targets = scaled @ scaled.T, targets * root_weights
    # The mean variance of a feature.
    ridge = kernel.diagonal()[~rows.is_first].sum() / features.shape[1]
    kernel[np.diag_indices_from(kernel)] += ridge
    coefficients = scipy.linalg.solve(kernel, weighted_targets, assume_a="pos", overwrite_a=True)
    if basis is None:
        basis = randomized_svd(weighted_targets - ridge * coefficients, rank, random_state=0)[2].T
    return LoraFactors(divide_or_zero((coefficients @ basis).T @ scaled, column_scales), basis)
