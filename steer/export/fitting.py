"""Vectors, projections and clamps as a low-rank change to the matrix that writes last in each steered block.

At a block's output, steering adds `t * u` to each state: `u` is a direction, and the number `t` is constant
for a vector and depends on the state for a projection. Ridge regression finds `a` with `a . x = t`, where `x`
is the matrix's input, and the matrix gains `outer(u, a)`. No earlier block changes, nor the embedding, so the
blocks before a projection still read the component that it removes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy import scipy.linalg

from steer import memory, progress
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, compute_norm, divide_or_zero, normalize_rows
from steer.backend.weights import Weights
from steer.engine.request import Run, count_common_prefix
from steer.errors import InputError, UnsupportedError
from steer.export import corpus
from steer.export.readout_neurons import ReadoutNeurons, build_readout_neurons, read_adapted_matrix
from steer.export.regression import compute_row_weights, fit_coefficients
from steer.graph.layout import Capability
from steer.graph.steps import Step, invert_gain, linearize_steps
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import LoraFactors
from steer.model import Model
from steer.steering.steering import Steering

_MEMORY_FRACTION = 0.25  # of what is available, for the activations of one pass

type _Captured = Mapping[HookPoint, Array]
type _BlockFit = tuple[dict[str, LoraFactors], Array]  # and the (row, width) error that is left


class _Block(NamedTuple):
    """A steered block, and the matrix whose product with `input` reaches the stream through `steps`."""

    input: HookPoint
    steps: tuple[Step, ...]
    addition: Array  # (0 or 1, width)
    removals: Array  # (direction, width), orthonormal

    @property
    def matrix_name(self) -> str:
        return str(self.steps[0].operand)

    @property
    def is_plain_mlp(self) -> bool:
        """Whether it is an MLP whose product is not normalised, and so can write a change of any size."""
        return self.input.site == Site.NEURONS and not any(step.op.endswith("norm") for step in self.steps)

    def get_point(self, site: Site = Site.RESID, offset: int = 0) -> HookPoint:
        return HookPoint(site, self.input.layer + offset)


def _orthonormalize_rows(rows: Array) -> Array:
    return scipy.linalg.orth(normalize_rows(rows).T).T if len(rows) else rows


def _list_blocks(model: Model, steering: Steering) -> Iterator[_Block]:
    removed_vectors = [*steering.project_out, *(vector for vector, _ in steering.clamp)]
    if removed_vectors and Capability.ADDITIVE_BLOCKS not in model.layout.capabilities:
        raise UnsupportedError(
            f"a projection or clamp cannot be exported for this {model.architecture} model, whose blocks do "
            "more than add attention and an MLP to the residual stream"
        )
    for layer in range(model.n_layers):
        addition, removals = (
            np.array(
                [row for each in vectors if np.any(row := each.applied_directions.get(layer, 0))], np.float32
            ).reshape(-1, model.width)
            for vectors in (filter(None, [steering.vector]), removed_vectors)
        )
        if not (addition.size or removals.size):
            continue
        # A mixture of experts has no single output matrix, so attention's takes its role.
        points = [HookPoint(site, layer) for site in (Site.NEURONS, Site.HEADS)]
        if not (point := next(filter(model.layout.nodes.__contains__, points), None)):
            raise UnsupportedError(
                f"block {layer} of this {model.architecture} model has neither a plain MLP nor attention "
                "heads whose weights could hold a vector; restrict the vector to other layers"
            )
        yield _Block(point, model.layout.nodes[point].steps or (), addition, _orthonormalize_rows(removals))


def _linearize_matrix(weights: Weights, block: _Block, inputs: Array) -> tuple[Array, Array]:
    """(features, inverse gain): `outer(u * inverse_gain, a)` in the matrix adds `(features @ a) * u`."""
    row_scales, gain = linearize_steps(inputs, block.steps, weights)
    output_scale = weights.read_vector(f"blk.{block.input.layer}.layer_output_scale.weight")
    if output_scale is not None:
        gain = gain * output_scale
    return inputs * row_scales, invert_gain(gain)


def _fit_addition(weights: Weights, block: _Block, captured: _Captured, error: Array) -> _BlockFit:
    features, inverse_gain = _linearize_matrix(weights, block, captured[block.input])
    targets, basis = block.addition + error, normalize_rows(block.addition)
    row_weights = compute_row_weights(captured[block.get_point()])
    a = fit_coefficients(features * row_weights, targets @ basis.T * row_weights)
    return {block.matrix_name: LoraFactors(a, (basis * inverse_gain).T)}, targets - features @ a.T @ basis


def _fit_projection(
    weights: Weights, lora: LoraAdapter | None, block: _Block, captured: _Captured, error: Array
) -> _BlockFit:
    """The targets are the block's steered output less its terms, so they include a clamp and an addition."""
    states = captured[block.get_point()]
    mlp_input = captured[block.get_point(offset=-1)] + captured.get(block.get_point(Site.ATTN_OUT), 0)
    targets = states - mlp_input - captured.get(block.get_point(Site.MLP_OUT), 0) + error
    features, inverse_gain = _linearize_matrix(weights, block, captured[block.input])
    writes = divide_or_zero(read_adapted_matrix(weights, lora, block.matrix_name).T, inverse_gain)
    row_weights = compute_row_weights(states)
    importances = compute_norm((features * row_weights).T) * compute_norm(writes)
    indices, activations, factors = (
        block.is_plain_mlp
        and build_readout_neurons(weights, lora, block.input.layer, mlp_input, block.removals, importances)
    ) or ReadoutNeurons([], features[:, :0], {})
    # The other neurons reproduce what they can of the rewired ones' writes.
    targets += features[:, indices] @ writes[indices]
    features[:, indices] = activations
    basis = _orthonormalize_rows(np.concatenate([block.removals, block.addition, writes[indices]]))
    # The matrix's own write is removed exactly. Only what was already in the stream needs a fit.
    a = -basis @ block.removals.T @ (block.removals @ writes.T)
    a[:, indices] = 0
    a += fit_coefficients(features * row_weights, (targets @ basis.T - features @ a.T) * row_weights, indices)
    error = targets - features @ a.T @ basis
    a[:, indices] -= basis @ writes[indices].T  # a rewired neuron loses its former write
    return factors | {block.matrix_name: LoraFactors(a, (basis * inverse_gain).T)}, error


class SteeringFitter:
    """The constructor refuses steering that this model's weights cannot hold, and does no long work."""

    def __init__(self, model: Model, steering: Steering) -> None:
        self._model, self._steering, self._blocks = model, steering, list(_list_blocks(model, steering))
        if not self._blocks and (not steering.lora or steering.lora.is_zero):
            raise InputError("steering is empty or zero, so there is nothing to export")

    def fit_adapter(self) -> LoraAdapter:
        """All of the steering as one adapter, including its own `lora`."""
        weights, lora = self._model.weights, self._steering.lora
        if lora and not self._blocks:
            return lora
        factors, error = dict[str, LoraFactors](), np.zeros((1, 1), np.float32)
        for block, captured in self._capture_blocks(self._build_runs()):
            # Each block also takes over the earlier blocks' error, as if that had reached it unchanged.
            if block.removals.size:
                block_factors, error = _fit_projection(weights, lora, block, captured, error)
            else:
                block_factors, error = _fit_addition(weights, block, captured, error)
            factors |= block_factors
        adapter = LoraAdapter(factors, self._model.architecture)
        return adapter + lora if lora else adapter

    def _build_runs(self) -> list[Run]:
        """Each distinct position of the training texts is read once."""
        runs: list[Run] = []
        for prompt, continuation in corpus.build_training_texts(self._model, self._steering):
            run = self._model.build_run(prompt, self._steering, continuation)
            start = max((count_common_prefix(run.tokens, other.tokens) for other in runs), default=0)
            if start < len(run.tokens):
                runs.append(replace(run, read_positions=range(start, len(run.tokens))))
        return runs

    def _list_points(self, block: _Block) -> list[HookPoint]:
        terms = [block.get_point(offset=-1), block.get_point(Site.ATTN_OUT), block.get_point(Site.MLP_OUT)]
        points = [block.input, block.get_point(), *(terms if block.removals.size else ())]
        return [point for point in points if point in self._model.layout.nodes]

    def _capture_blocks(self, runs: Sequence[Run]) -> Iterator[tuple[_Block, _Captured]]:
        """Each block with its activations, from as few passes as fit in memory."""
        nodes, row_count = self._model.layout.nodes, sum(len(run.read_positions) for run in runs)
        width = max(sum(nodes[point].width for point in self._list_points(block)) for block in self._blocks)
        group_size = max(1, int(_MEMORY_FRACTION * memory.get_available_bytes() / (4 * row_count * width)))
        with progress.track_task("fitting", len(self._blocks)) as advance:
            for group in itertools.batched(self._blocks, group_size, strict=False):
                points = sorted({*self._list_points(block) for block in group})
                captured = self._model.capture_rows(runs, points, exact=False)
                for block in group:
                    yield block, captured
                    advance(1)
                captured.clear()
