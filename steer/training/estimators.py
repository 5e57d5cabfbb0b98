"""Directions from states, a chunk at a time, so that memory does not grow with the examples."""

import numpy as np

from steer.arrays import Array, compute_norm, divide_or_zero, limit_blas_threads, normalize_rows
from steer.errors import InputError

METHODS = ("mean", "pca", "svd")
_SKETCH_RANK = 16


def compute_top_components(rows: Array, count: int) -> Array:
    """(layer, k, width): the top right singular vectors of (layer, n, width), times their values.

    Each layer uses the Gram matrix of its shorter side, so memory is bounded by the smaller of n and width.
    """

    def decompose_matrix(matrix: Array) -> Array:
        is_wide = len(matrix) <= matrix.shape[1]
        values, vectors = np.linalg.eigh((matrix @ matrix.T if is_wide else matrix.T @ matrix).astype(float))
        values, vectors = values[: -count - 1 : -1], vectors[:, : -count - 1 : -1].T.astype(np.float32)
        return (
            vectors @ matrix
            if is_wide
            else vectors * np.sqrt(np.maximum(values, 0), dtype=np.float32)[:, None]
        )

    with limit_blas_threads():
        return np.stack([decompose_matrix(matrix) for matrix in rows])


def _clip_outliers(rows: Array) -> Array:
    """(layer, n, width) rows, shortened where a single one could outweigh the rest in their top component."""
    norms = compute_norm(rows)
    max_norms = np.median(norms, axis=1, keepdims=True) * max(3, rows.shape[1] ** 0.5 / 3)
    return (
        rows * np.where((norms > max_norms) & (max_norms > 0), divide_or_zero(max_norms, norms), 1)[..., None]
    )


class Estimator:
    """`mean` is the first least-squares coefficient under a design matrix: by default, the mean difference.
    `pca` is the differences' first component, uncentred because centring would remove the offset itself.
    `svd` is the first centred component of all the states.

    The last two keep the leading components of the earlier chunks, and merge each new chunk into them.
    """

    def __init__(self, method: str) -> None:
        if method not in METHODS:
            raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
        self._method, self._count = method, 0
        self._gram: Array = np.zeros(())  # X'X of the design matrix X
        self._moments: Array = np.zeros(())  # (layer, column, width): X'Y
        self._center: Array | float = 0.0
        self._sketch: list[Array] = []

    def add_rows(self, rows: Array, design: Array) -> None:
        """Accumulate (layer, row, width) observations, with their (row, column) part of the design matrix."""
        self._gram = self._gram + design.T @ design
        self._moments = self._moments + np.einsum("nk,lnd->lkd", design, rows, dtype=float)

    def add_pairs(self, positive: Array, negative: Array, design: Array | None = None) -> None:
        """Accumulate (layer, pair, width) states."""
        rows, count = positive - negative, positive.shape[1]
        self.add_rows(rows, np.ones((count, 1)) if design is None else design)
        if self._method == "pca":
            rows = _clip_outliers(rows)
        elif self._method == "svd":
            center = (positive + negative).mean(1, keepdims=True) / 2
            weight = count / (self._count + count)
            center_shift = (center - self._center) * (2 * self._count * weight) ** 0.5
            rows = np.concatenate(
                [_clip_outliers(positive - center), _clip_outliers(negative - center), center_shift], axis=1
            )
            self._center = self._center + weight * (center - self._center)
        if self._method != "mean":
            self._sketch = [
                compute_top_components(np.concatenate([*self._sketch, rows], axis=1), _SKETCH_RANK)
            ]
        self._count += count

    @property
    def mean(self) -> Array:
        return np.einsum("k,lkd->ld", np.linalg.pinv(self._gram)[0], self._moments).astype(np.float32)

    def compute_directions(self) -> Array:
        """(layer, width). Each is as long as the mean difference along it, which also fixes its sign."""
        if self._method == "mean":
            return self.mean
        axis = normalize_rows(self._sketch[0][:, 0])
        return axis * (axis * self.mean).sum(-1, keepdims=True)

    def project_held_out(self, rows: Array, design: Array, copy_counts: Array) -> Array:
        """(layer, row): added rows, each projected on the direction fitted without its `copy_counts` copies.

        The other columns' fitted effects are subtracted first, and the sign is positive if the row is on its
        own side. It is 0 for a row without which there is no fit. The axis of `pca` and `svd` does not depend
        on which side of a pair is positive; only its sign does.
        """
        inverse_gram = np.linalg.pinv(self._gram)
        influence = copy_counts[:, None] * design @ inverse_gram
        remaining = (1 - (influence * design).sum(1, keepdims=True)).round(9)  # 1 - leverage
        projections = []
        with limit_blas_threads():
            for layer_index, (observed, moments) in enumerate(zip(rows, self._moments, strict=True)):
                coefficients = inverse_gram @ moments
                residuals = divide_or_zero(observed - design @ coefficients, remaining)
                others = coefficients[0] - influence[:, :1] * residuals
                adjusted = np.sign(design[:, :1]) * (residuals + design[:, :1] * others)
                if self._method != "mean":
                    axis = self._sketch[0][layer_index, 0]
                    others = np.outer(others @ axis, axis)
                projections.append((adjusted * normalize_rows(others)).sum(1) * (remaining[:, 0] > 0))
        return np.array(projections)
