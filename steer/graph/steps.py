"""A chain of nodes with one input, such as a projection with its bias and norm, as steps for numpy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from steer.arrays import Array
from steer.graph.node import Node, strip_row_selection

_MIN_RELATIVE_GAIN = 0.1  # of the RMS


class Matrix(Protocol):
    def read_rows(self) -> Array: ...


type Matrices = Mapping[str, Matrix]  # the model's tensors by name


class Step(NamedTuple):
    op: Literal["matmul", "add", "mul", "rms_norm", "layer_norm", "tanh"]
    operand: str | float = 0.0  # a tensor's name, a constant, or a norm's epsilon

    def read_operand(self, weights: Matrices) -> Array:
        return (
            weights[self.operand].read_rows()
            if isinstance(self.operand, str)
            else np.float32([[self.operand]])
        )


def _parse_step(node: Node) -> tuple[Step, Node] | None:
    """The node's step and its input."""
    match node.op, node.sources:
        case "MUL_MAT", (weight, source) if weight.is_weight and weight.row_count == weight.shape[1]:
            return Step("matmul", weight.name), source
        case "ADD" | "MUL", (source, weight) if weight.is_weight and weight.row_count == 1:
            return Step("add" if node.op == "ADD" else "mul", weight.name), source
        case "SCALE", (source,) if not node.parameters[1]:
            return Step("mul", node.parameters[0]), source
        case "RMS_NORM" | "NORM", (source,):
            return Step("layer_norm" if node.op == "NORM" else "rms_norm", node.parameters[0]), source
        case "TANH", (source,):
            return Step("tanh"), source
    return None


def parse_steps(output: Node, source: Node | None = None) -> tuple[tuple[Step, ...], Node] | None:
    """The steps up to `output`, and their input: `source`, or by default that of the last matmul.

    None if any node between them is not a step.
    """
    steps: list[Step] = []
    node = output
    while not source or strip_row_selection(node) is not strip_row_selection(source):
        if not (parsed := _parse_step(strip_row_selection(node))):
            return None
        step, node = parsed
        steps.insert(0, step)
        if not source and step.op == "matmul":
            break
    return tuple(steps), node


def center_rows(rows: Array, step: Step) -> Array:
    return rows - rows.mean(-1, keepdims=True) if step.op == "layer_norm" else rows


def compute_norm_scale(rows: Array, step: Step) -> Array:
    """What a norm step divides each row by."""
    return np.sqrt((center_rows(rows, step) ** 2).mean(-1, keepdims=True) + float(step.operand))


def apply_steps(rows: Array, steps: Iterable[Step], weights: Matrices) -> Array:
    for step in steps:
        match step.op:
            case "matmul":
                rows = rows @ step.read_operand(weights).T
            case "add":
                rows = rows + step.read_operand(weights)
            case "mul":
                rows = rows * step.read_operand(weights)
            case "tanh":
                rows = np.tanh(rows)
            case _:
                rows = center_rows(rows, step) / compute_norm_scale(rows, step)
    return rows


def fold_affine_steps(steps: Iterable[Step], weights: Matrices) -> tuple[Array, Array]:
    """(factor, offset), each (1, width) or (1, 1), that equal the add and mul steps among `steps`."""
    factor, offset = np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32)
    for step in steps:
        if step.op == "add":
            offset = offset + step.read_operand(weights)
        elif step.op == "mul":
            operand = step.read_operand(weights)
            factor, offset = factor * operand, offset * operand
    return factor, offset


def linearize_steps(inputs: Array, steps: Sequence[Step], weights: Matrices) -> tuple[Array, Array]:
    """(row scales, gain), such that a change d of the first step's product changes the result by about
    `d * row_scales * gain`. A norm counts as a division by its present scale.
    """
    row_scales, gain = np.ones((len(inputs), 1), np.float32), fold_affine_steps(steps, weights)[0]
    for index, step in enumerate(steps):
        if step.op.endswith("norm"):
            row_scales /= compute_norm_scale(apply_steps(inputs, steps[:index], weights), step)
    return row_scales, gain


def invert_gain(gain: Array) -> Array:
    """`1 / gain`, damped where a post-norm's gain is too small to be inverted."""
    return gain / np.maximum(gain**2, _MIN_RELATIVE_GAIN**2 * (gain**2).mean())
