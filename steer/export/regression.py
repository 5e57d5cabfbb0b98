"""The weighted ridge regression that every fit of an export uses."""

from collections.abc import Sequence

import numpy as np
lazy from sklearn.linear_model import ridge_regression

from steer.arrays import Array, compute_norm, divide_or_zero

_RIDGE = 0.01  # relative to a scaled feature's mean square
_UNPENALIZED_SCALE = 0.01


def compute_row_weights(states: Array) -> Array:
    """(row, 1). Later blocks normalise a state, so an error counts in proportion to the state's norm."""
    norms = compute_norm(states)[:, None]
    return divide_or_zero(np.median(norms, keepdims=True), norms)


def fit_coefficients(features: Array, targets: Array, unpenalized_columns: Sequence[int] = ()) -> Array:
    """(target, feature) coefficients for (row, feature) `features` and (row, target) `targets`."""
    column_scales = np.sqrt((features**2).mean(0))
    column_scales += np.median(column_scales)  # a feature that is rare here may be large on other text
    column_scales[list(unpenalized_columns)] *= _UNPENALIZED_SCALE
    scaled = divide_or_zero(features, column_scales).astype(float)
    coefficients = ridge_regression(scaled, targets, _RIDGE * len(features), solver="cholesky")
    return divide_or_zero(np.atleast_2d(coefficients), column_scales).astype(np.float32)
