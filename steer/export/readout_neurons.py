"""Rewires a few of an MLP's least used neurons, so that they measure what a projection has to remove.

The MLP's own neurons predict a state's component along a direction only roughly, and they are silent at an
attention sink, whose component is the largest by far. Far from 0, SiLU and GELU equal ReLU, so:

- two neurons per direction output its positive and negative part. The norm before the MLP divides by the
  state's size, which the other factor of a gated MLP restores;
- one neuron fires only on states with massive activations.
"""

from typing import NamedTuple

import numpy as np

from steer.arrays import Array, compute_norm, divide_or_zero
from steer.backend.weights import Weights
from steer.export.regression import fit_coefficients
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import LoraFactors

_SINK_NORM_RATIO = 8  # over the median
_MIN_SINK_SHARE = 0.007  # of the regression's total weight
_MIN_PREACTIVATION = 32.0


class ReadoutNeurons(NamedTuple):
    indices: list[int]
    activations: Array  # (row, neuron)
    factors: dict[str, LoraFactors]  # for the matrices that compute them


def read_adapted_matrix(weights: Weights, lora: LoraAdapter | None, name: str) -> Array:
    factors = lora.factors.get(name) if lora else None
    return weights[name].read_rows() + (factors.b @ factors.a if factors else 0)


def _normalize_states(weights: Weights, layer: int, states: Array) -> tuple[Array, Array, Array] | None:
    """The MLP's input, the norm's gain, and each row's divisor. None if there is no norm before the MLP."""
    for prefix in (f"blk.{layer}.ffn_norm", f"blk.{layer}.attn_norm"):  # parallel sublayers may share one
        if (gain := weights.read_vector(f"{prefix}.weight")) is not None:
            bias = weights.read_vector(f"{prefix}.bias")
            centered = states if bias is None else states - states.mean(1, keepdims=True)
            sizes = np.sqrt((centered**2).mean(1))
            return centered / sizes[:, None] * gain + (0 if bias is None else bias), gain, sizes
    return None


def build_readout_neurons(
    weights: Weights,
    lora: LoraAdapter | None,
    layer: int,
    states: Array,
    directions: Array,
    importances: Array,
) -> ReadoutNeurons | None:
    """Rewire the neurons with the lowest `importances`. None if the MLP has another structure.

    Args:
        lora: The adapter that the export also holds.
        states: (row, width), the residual stream that the MLP reads.
        directions: (direction, width), orthonormal.
    """
    names = [name for kind in ("gate", "up") if (name := f"blk.{layer}.ffn_{kind}.weight") in weights]
    # A fused matrix holds the gate's rows, and then the other factor's.
    parts = [(name, start) for name in names for start in range(0, weights[name].height, len(importances))]
    if len(parts) not in (1, 2) or not (normalized := _normalize_states(weights, layer, states)):
        return None
    inputs, gain, sizes = normalized
    is_sink = sizes > _SINK_NORM_RATIO * np.median(sizes)
    targets = np.stack([np.where(is_sink, 0, sizes / np.median(sizes)), np.where(is_sink, 1, -1)], 1)
    # If all texts start with BOS, the sink is a single row, which the regression would all but ignore.
    sink_weight = np.sqrt(max(1, _MIN_SINK_SHARE * len(states) / max(1, int(is_sink.sum()))))
    row_weights = np.where(is_sink, sink_weight, 1)[:, None]
    size_reader, sink_reader = fit_coefficients(inputs * row_weights, targets * row_weights)
    readers = divide_or_zero(directions, gain)
    readout_scales = np.sqrt(((readers @ inputs.T) ** 2).mean(1, keepdims=True))
    readers = divide_or_zero(_MIN_PREACTIVATION * readers, readout_scales)
    rows = [(sign * reader, size_reader) for reader in readers for sign in (1, -1)]
    if is_sink.any():
        # A large activation keeps the output weights small, and so the precision of their quantised block.
        activation = compute_norm(states[is_sink] @ directions.T).mean()
        rows.append((sink_reader * max(_MIN_PREACTIVATION, activation), sink_reader))
    new_rows = np.array(rows, np.float32).swapaxes(0, 1)[: len(parts)]  # (part, neuron, width)
    gates, *other_factors = inputs @ new_rows.mT
    indices = np.argsort(importances, kind="stable")[: len(rows)]

    factors = {}
    for name in names:
        selected = [index for index, part in enumerate(parts) if part[0] == name]
        row_indices = np.concatenate([parts[index][1] + indices for index in selected])
        change = np.concatenate(new_rows[selected]) - read_adapted_matrix(weights, lora, name)[row_indices]
        selector = np.arange(weights[name].height)[:, None] == row_indices
        factors[name] = LoraFactors(change, selector.astype(np.float32))
    return ReadoutNeurons(indices.tolist(), np.prod([np.maximum(gates, 0), *other_factors], 0), factors)
