"""The layer and threshold at which a vector tells its positive examples from its negative ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steer.arrays import Array, normalize_rows


def fit_condition(
    directions: Mapping[int, Array], positive: Mapping[int, Array], negative: Mapping[int, Array]
) -> dict[str, Any]:
    """`about["condition"]`, from each side's (example, width) last-token states by layer.

    The layer has the highest balanced accuracy, and among equals the highest standardised mean difference.
    """

    def score_layer(layer: int) -> tuple[float, float, int, float]:
        unit = normalize_rows(directions[layer].astype(float))
        above, below = positive[layer] @ unit, negative[layer] @ unit
        accuracy, threshold = _fit_threshold(above, below)
        spread = max(np.sqrt(above.var() + below.var()), 1e-30)
        return accuracy, (above.mean() - below.mean()) / spread, layer, threshold

    *_, layer, threshold = max(map(score_layer, directions))
    return {"layer": layer, "threshold": threshold}


def _fit_threshold(above: Array, below: Array) -> tuple[float, float]:
    """The best balanced accuracy, and the midpoint of the widest gap between projections that reaches it."""
    values = np.unique(np.concatenate([above, below]))
    if len(values) == 1:
        return 0.5, float(values[0])
    thresholds = (values[:-1] + values[1:]) / 2
    true_negative_rate, false_negative_rate = (
        np.searchsorted(np.sort(side), thresholds) / len(side) for side in (below, above)
    )
    accuracies = ((true_negative_rate + 1 - false_negative_rate) / 2).round(9)
    best_index = np.lexsort((np.diff(values), accuracies))[-1]
    return float(accuracies[best_index]), float(thresholds[best_index])
