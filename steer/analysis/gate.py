"""The visibility gate: whether a token's score exceeds what a random direction would give.

A token's energy fraction is f = cos^2(direction, its row of W_U). The paper's threshold,
f* = 2 ln 2V / (d + 2 ln 2V), assumes that the V rows are independent, and even then about a tenth of
random directions exceed it. So the threshold is calibrated on the model's own rows, and is at least f*.
W_U's mean row encodes frequency, not meaning: where a direction lies along it, a token must pass without it.
"""

import contextlib
import hashlib
import math
import weakref

import numpy as np

from steer import files
from steer.arrays import Array, compute_cosine, normalize_rows
from steer.backend.unembedding import Unembedding

_FALSE_POSITIVE_RATE = 0.035  # of random directions; below 5% by the calibration's own error
_SAMPLE_COUNT = 48
_INTEGRATION_POINTS = 20_001
_ROUNDING_MARGIN = 0.999  # so that the sampled row itself passes
_threshold_cache: weakref.WeakKeyDictionary[Unembedding, float] = weakref.WeakKeyDictionary()


def compute_f_star(unembedding: Unembedding) -> float:
    """The paper's threshold f*."""
    log_term = 2 * math.log(2 * unembedding.n_vocab)
    return log_term / (unembedding.width + log_term)


def _compute_independent_threshold(row_count: float, width: int) -> float:
    """The f that the best of `row_count` independent rows exceeds at `_FALSE_POSITIVE_RATE`.

    For a random direction and any row, f follows Beta(1/2, (d - 1) / 2). Its tail is integrated here
    over the angle, because importing scipy takes longer than a lens.
    """
    angles = np.linspace(0, np.pi / 2, _INTEGRATION_POINTS)
    tail = np.cumsum(np.sin(angles) ** (width - 2))
    return float(np.cos(np.interp(_FALSE_POSITIVE_RATE / row_count * tail[-1], tail, angles)) ** 2)


def compute_threshold(unembedding: Unembedding) -> float:
    """The energy fraction that at most 5% of random directions reach, on this model.

    Similar rows pass together, so they count as fewer than V. To count them, sample directions on which
    one random row is known to pass, and average 1 / (rows that pass). That takes dozens of directions
    where rejection sampling takes thousands.
    """
    if unembedding not in _threshold_cache:
        row_count = _get_effective_row_count(unembedding)
        calibrated = _compute_independent_threshold(row_count, unembedding.width)
        _threshold_cache[unembedding] = max(compute_f_star(unembedding), calibrated)
    return _threshold_cache[unembedding]


def _get_effective_row_count(unembedding: Unembedding) -> float:
    """Counting takes longer than a lens, so the count is stored under a hash of the samples and of W_U."""
    n_vocab, width = unembedding.n_vocab, unembedding.width
    threshold, rng = _compute_independent_threshold(n_vocab, width), np.random.default_rng(0)
    rows = normalize_rows(unembedding.gather_rows(rng.integers(n_vocab, size=_SAMPLE_COUNT)))
    noise = rng.standard_normal(rows.shape)
    orthogonal = normalize_rows(noise - rows * (noise * rows).sum(-1, keepdims=True))
    energy = 1 - (1 - threshold) * rng.random((_SAMPLE_COUNT, 1)) ** (2 / width)  # the Beta's upper tail
    directions = np.sqrt(energy) * rows + np.sqrt(1 - energy) * orthogonal

    key = hashlib.sha256(directions.tobytes() + unembedding.mean_direction.tobytes()).hexdigest()[:16]
    record_path = files.get_cache_directory() / "gates" / f"{key}.txt"
    with contextlib.suppress(OSError, ValueError):  # a missing or damaged record
        if 1 <= (row_count := float(record_path.read_text())) <= n_vocab:
            return row_count
    pass_counts = (unembedding.project_unit_rows(directions) ** 2 >= _ROUNDING_MARGIN * threshold).sum(1)
    row_count = float(n_vocab * np.mean(1 / np.maximum(pass_counts, 1)))
    files.write_cache_record(record_path, repr(row_count).encode())
    return row_count


def is_along_mean(unembedding: Unembedding, direction: Array) -> bool:
    """Whether W_U's mean row would itself pass the gate."""
    return float(normalize_rows(direction) @ unembedding.mean_direction) ** 2 >= compute_threshold(
        unembedding
    )


def compute_specific_visibilities(unembedding: Unembedding, direction: Array, rows: Array) -> Array:
    """The visibility of each of these rows of W_U, once its component along the mean row is removed."""
    mean = unembedding.mean_direction
    specific_rows = rows - np.outer(np.vecdot(rows, mean), mean)
    return compute_cosine(specific_rows, direction) ** 2 / compute_threshold(unembedding)
