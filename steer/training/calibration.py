"""How strong a vector is. llama.cpp adds it unnormalised, so strength has to be measured on the model.

A vector's size is its norm relative to each layer's usual residual norm, which the manual calls its share.
One relative norm has different effects on different models, so calibration fixes the KL divergence on prose.
"""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from steer import data
from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.arrays import Array, compute_kl_divergence, compute_norm, normalize_rows
from steer.engine.request import Run
from steer.errors import InputError
from steer.model import Model
from steer.steering.vector import ControlVector

TARGET_KL = 0.5  # nats per token
_PROSE_TOKENS = 32
_MAX_ITERATIONS = 12
_residual_norms: weakref.WeakKeyDictionary[Model, Array] = weakref.WeakKeyDictionary()


def encode_calibration_text(model: Model) -> list[int]:
    return model.tokenizer.encode(" ".join(data.read_lines("prose.txt")[:2]))[:_PROSE_TOKENS]


def measure_residual_norms(model: Model) -> Array:
    """Each layer's median norm on prose, leaving out position 0 and its massive activation."""
    if model not in _residual_norms:
        tokens, hook_points = (
            encode_calibration_text(model),
            [HookPoint(Site.RESID, layer) for layer in model.resolve_layers()],
        )
        captured = model.capture_rows([Run(tokens, range(1, len(tokens)))], hook_points)
        _residual_norms[model] = np.array(
            [np.median(compute_norm(captured[hook_point])) for hook_point in hook_points]
        )
    return _residual_norms[model]


def scale_to_relative_norm(
    model: Model, directions: Mapping[int, Array], relative_norm: float
) -> dict[int, Array]:
    """Each direction at `relative_norm` times its layer's norm."""
    norms = measure_residual_norms(model)
    return {
        layer: normalize_rows(direction) * np.float32(relative_norm * norms[layer])
        for layer, direction in directions.items()
    }


def compute_relative_norm(model: Model, directions: Mapping[int, Array]) -> float:
    """The mean fraction of the residual norm, over the layers that are steered."""
    norms = measure_residual_norms(model)
    return float(np.mean([compute_norm(direction) / norms[layer] for layer, direction in directions.items()]))


def measure_divergences(model: Model, candidates: Sequence[Mapping[int, Array]]) -> Array:
    """For each candidate's directions, the mean KL divergence from the clean model's predictions on prose."""
    tokens = encode_calibration_text(model)
    positions = range(3, len(tokens), 2)
    interventions = [(), *(ControlVector(directions).interventions for directions in candidates)]
    runs = [Run(tokens, positions, each) for each in interventions]
    clean, *steered = np.split(model.capture_rows(runs, [LOGITS], exact=False)[LOGITS], len(runs))
    return np.array([compute_kl_divergence(clean, logits).mean() for logits in steered])


def calibrate_relative_norm(model: Model, directions: Mapping[int, Array]) -> float:
    """The relative norm at which the vector and its negation, on average, reach `TARGET_KL`.

    The divergence is modelled as a power of the norm: a square at first, then fitted to the last two samples.
    """
    relative_norm, exponent, previous = 0.4 / len(directions), 2.0, None
    for _ in range(_MAX_ITERATIONS):
        candidates = [scale_to_relative_norm(model, directions, sign * relative_norm) for sign in (1, -1)]
        divergence = float(measure_divergences(model, candidates).mean())
        if divergence <= 0:
            raise InputError("the vector does not move this model's predictions, so it cannot be calibrated")
        if previous:
            exponent = float(
                np.clip(np.log(divergence / previous[1]) / np.log(relative_norm / previous[0]), 0.5, 4)
            )
        previous = relative_norm, divergence
        factor = float(np.clip((TARGET_KL / divergence) ** (1 / exponent), 0.2, 5))
        relative_norm = min(relative_norm * factor, 1.0)
        if 0.75 < factor < 1.33 or relative_norm == previous[0]:
            break
    return relative_norm
