"""Several clamps at one layer, as the smallest change that satisfies all of them.

Applied in turn, a clamp would undo part of an earlier one unless their directions are orthogonal. So each
direction is first orthogonalised against the earlier ones (Gram-Schmidt), and its value is adjusted to match.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.errors import InputError
from steer.interventions import Clamp, Intervention
from steer.steering.vector import ControlVector

_TOLERANCE = 1e-4  # relative; above the rounding of a float32 direction


def build_clamp_interventions(clamps: Sequence[tuple[ControlVector, float]]) -> tuple[Intervention, ...]:
    """Interventions that set the residual's component along each vector to its value times that vector."""
    clamps_by_layer = defaultdict(list)
    for vector, value in clamps:
        directions = {layer: row for layer, row in vector.applied_directions.items() if row.any()}
        if not directions:
            raise InputError("a vector in project_out or clamp is zero, so it has no direction")
        for layer, direction in directions.items():
            clamps_by_layer[layer].append((direction.astype(float), value))
    return tuple(
        Intervention(HookPoint(Site.RESID, layer), operation)
        for layer, layer_clamps in clamps_by_layer.items()
        for operation in _orthogonalize_clamps(layer_clamps, layer)
    )


def _orthogonalize_clamps(clamps: Sequence[tuple[Array, float]], layer: int) -> Iterator[Clamp]:
    basis: list[tuple[Array, float]] = []  # orthonormal directions, and the state's component along each
    for direction, value in clamps:
        norm = float(np.linalg.norm(direction))
        remainder, component = direction / norm, value * norm
        for unit, unit_component in basis:
            overlap = float(remainder @ unit)
            remainder, component = remainder - overlap * unit, component - overlap * unit_component
        if (remainder_norm := float(np.linalg.norm(remainder))) > _TOLERANCE:
            basis.append((remainder / remainder_norm, component / remainder_norm))
            yield Clamp(*basis[-1])
        elif abs(component) > _TOLERANCE * max(abs(each) for _, each in basis):
            raise InputError(
                f"project_out and clamp give one direction two different values at layer {layer}"
            )
