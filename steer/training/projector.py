"""The SVD of a set of hidden states, as a map from a small state to a vector on every layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import limits, sink
from steer.arrays import Array, compute_norm, normalize_rows
from steer.engine.request import Run
from steer.errors import InputError
from steer.examples import build_text_runs
from steer.model import Layers, Model
from steer.prompts import Prompt
from steer.steering.vector import ControlVector, resolve_steerable_layers
from steer.training.calibration import calibrate_relative_norm, scale_to_relative_norm
from steer.training.estimators import compute_top_components
from steer.validation import NonNegativeInt, PositiveInt, validate_arguments

MAX_TEXTS = 5000
_CHUNK_TEXTS = 256


def _capture_last_states(model: Model, runs: Sequence[Run], layers: Sequence[int]) -> Array:
    """(layer, text, width), filled in chunks so that the states are held only once."""
    shape = len(layers), len(runs), model.width
    limits.check_available_memory(4 * math.prod(shape), f"the states of {len(runs):,} texts")
    hidden = np.empty(shape, np.float32)
    for start in range(0, len(runs), _CHUNK_TEXTS):
        captured = model.capture_states(runs[start : start + _CHUNK_TEXTS], ["resid"], layers, noise=False)[
            "resid"
        ]
        for index, states in enumerate(captured, start):
            hidden[:, index] = states.values[:, 0]
    return hidden


@dataclass(frozen=True, eq=False)
class Projector:
    """A map from a few numbers to a control vector on every layer. Make one with `fit`."""

    model: Model
    layers: tuple[int, ...]
    basis: Array  # (layer, component, width), orthonormal in each layer
    states: Array  # (text, component): the small state of each text that it was fitted to
    centre: Array  # (width): the texts' mean state at the middle layer

    @classmethod
    @validate_arguments
    def fit(
        cls, model: Model, texts: Sequence[Prompt], *, components: PositiveInt = 8, layers: Layers = None
    ) -> Projector:
        """Each layer's top centred singular vectors of the texts' last-token states.

        Singular vectors have no sign or common order of their own. So each layer's are rotated, within
        their span, to match the middle layer's, where the most extreme text on each counts as positive.

        Args:
            model: The model.
            texts: More distinct prompts than `components`.
            components: The size of the small state.
            layers: By default, every layer that can be steered.

        Raises:
            InputError: The texts' states do not span `components` dimensions.
            LimitError: There are over 5,000 texts, or their states would not fit in memory.
        """
        limits.check_count(len(texts), MAX_TEXTS, "texts for an SVD")
        limits.check_count(components, model.width, "components for this model's width")
        runs = build_text_runs(model, texts)
        if (distinct_count := len({tuple(run.tokens) for run in runs})) <= components:
            detail = " once repeats are left out" if distinct_count < len(texts) else ""
            raise InputError(
                f"too few states: an SVD of rank {components} needs {components + 1} different texts, "
                f"and there are {distinct_count}{detail}"
            )
        resolved_layers = resolve_steerable_layers(model, layers)
        hidden = _capture_last_states(model, runs, resolved_layers)
        is_sink = sink.find_sink_states(hidden)
        sink.report_excluded(int(is_sink.sum()), len(runs))
        centers = hidden.mean(1, where=~is_sink[:, None])
        hidden -= centers[:, None]
        hidden[:, is_sink] = 0
        scaled = compute_top_components(hidden, components)
        if (compute_norm(scaled[:, -1]) <= 1e-4 * compute_norm(scaled[:, 0])).any():
            raise InputError(f"the texts' states are too alike to span {components} dimensions")
        basis = normalize_rows(scaled)
        scores = hidden @ basis.swapaxes(1, 2)
        states = scores[len(resolved_layers) // 2]
        states = states * np.sign(states[np.abs(states).argmax(0), range(components)])
        left, _, right = np.linalg.svd(states.T @ scores)
        return cls(model, resolved_layers, left @ right @ basis, states, centers[len(resolved_layers) // 2])

    @validate_arguments
    def state_of(self, text: Prompt) -> Array:
        """(component): the small state of the prompt `text`."""
        middle = len(self.layers) // 2
        [[state]] = _capture_last_states(
            self.model, build_text_runs(self.model, [text]), [self.layers[middle]]
        )
        return self.basis[middle] @ (state - self.centre)

    @validate_arguments
    def randomised(self, seed: NonNegativeInt = 0) -> Projector:
        """The control: the same states through a random orthonormal basis drawn from `seed`."""
        noise = np.random.default_rng(seed).standard_normal(self.basis.swapaxes(1, 2).shape, np.float32)
        return replace(self, basis=np.linalg.qr(noise)[0].swapaxes(1, 2))

    @validate_arguments
    def vector(self, state: Sequence[float], *, share: float | None = None) -> ControlVector:
        """The vector for a (component) `state`, at `share` of each layer's norm; by default calibrated.

        Raises:
            InputError: `state` has the wrong length, or is zero.
        """
        if np.shape(state) != self.basis.shape[1:2] or not np.any(state):
            raise InputError(f"the state must be {self.basis.shape[1]} numbers, not all zero")
        directions = dict(zip(self.layers, np.asarray(state, np.float32) @ self.basis, strict=True))
        share = calibrate_relative_norm(self.model, directions) if share is None else share
        return ControlVector.create_for_model(
            self.model, scale_to_relative_norm(self.model, directions, share), method="svd", share=share
        )


@validate_arguments
def svd_vector(
    model: Model, texts: Sequence[Prompt], *, layers: Layers = None, share: float | None = None
) -> ControlVector:
    """The top centred singular vector of the texts' last-token states, at each layer.

    Args:
        model: The model.
        texts: Two or more distinct prompts.
        layers: By default, every layer that can be steered.
        share: The vector's norm relative to each layer's residual norm. By default it is calibrated.

    Raises:
        InputError: As in `Projector.fit`.
    """
    return Projector.fit(model, texts, components=1, layers=layers).vector([1.0], share=share)
