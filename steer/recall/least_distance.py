"""The shortest vector that, added after the last block, puts chosen tokens on top.

Such a vector changes no hidden state and no cache entry. With A = W_U times the final norm's gain,
"token t beats token j by m" is `(A[t] - A[j]) . (h + x) >= scale * (m - offset[t] + offset[j])`. That is
linear in x once the norm's scale is fixed, so this is a least-distance problem, solved through
non-negative least squares. Competing tokens are added when they win, and the scale is iterated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import nnls

from steer.arrays import Array, compute_norm, find_top_indices, limit_blas_threads
from steer.backend.unembedding import Unembedding

_COMPETITOR_COUNT = 24  # competing tokens fetched per state and pass over W_U
_MAX_PASSES = 12
_MAX_ITERATIONS = 60
_INEQUALITIES_PER_ITERATION = 32
_MARGIN_TOLERANCE, _SOLVER_TOLERANCE = 0.05, 0.02  # in logits


class MarginConstraint(NamedTuple):
    """After this state, `token` must exceed every other logit by `margin`."""

    state: Array
    token: int
    margin: float
    slack_penalty: float = np.inf  # of missing by one logit, against a vector as long as the state


def solve_shortest_vector(unembedding: Unembedding, constraints: Sequence[MarginConstraint]) -> Array | None:
    """None if no vector can meet the constraints whose slack penalty is infinite."""
    problem = _ActiveSetProblem(unembedding, constraints)
    for _ in range(_MAX_PASSES):
        if not problem.add_competitors():
            break
        with limit_blas_threads():
            if not problem.update_direction():
                return None
    return problem.direction.astype(np.float32)


class _ActiveSetProblem:
    """One linear inequality for each constraint and each competing token found to violate it."""

    def __init__(self, unembedding: Unembedding, constraints: Sequence[MarginConstraint]) -> None:
        self._unembedding = unembedding
        self._states, self._tokens, self._margins, self._penalties = map(
            np.array, zip(*constraints, strict=True)
        )
        gained_states = unembedding.center_rows(self._states) * unembedding.gain
        projections = unembedding.project_rows(np.vstack([gained_states, unembedding.shift]))
        self._scores, self._offsets = projections[:-1], projections[-1] + unembedding.bias
        self._inequalities: dict[tuple[int, int], None] = {}  # (constraint index, competing token), in order
        self._active = np.zeros(0, int)
        self._slack = np.zeros(len(constraints))  # the logits by which each margin may be missed
        self.direction = np.zeros(unembedding.width)

    def _compute_scales(self) -> Array:
        return self._unembedding.compute_norm_scale(self._states + self.direction)[:, 0]

    def add_competitors(self) -> bool:
        """Add the top tokens of each constraint that `direction` violates. False if none of them is new."""
        previous_count, scores = len(self._inequalities), self._scores
        if self.direction.any():
            scores = scores + self._unembedding.project_rows(self.direction[None] * self._unembedding.gain)
        scales = self._compute_scales().astype(np.float32)
        for index, token in enumerate(self._tokens):
            logits = scores[index] / scales[index] + self._offsets
            token_logit, logits[token] = logits[token], -np.inf
            if token_logit - logits.max() < self._margins[index] - self._slack[index] - _MARGIN_TOLERANCE:
                competitors = find_top_indices(logits, _COMPETITOR_COUNT).tolist()
                self._inequalities |= {(index, other): None for other in competitors if other != token}
        return len(self._inequalities) > previous_count

    def update_direction(self) -> bool:
        """Meet the inequalities, iterating the norm's scale. False if they have no solution."""
        unembedding, (indices, competitors) = self._unembedding, np.array(list(self._inequalities)).T
        tokens = self._tokens[indices]
        token_rows = unembedding.gather_rows(self._tokens)[indices]
        row_differences = token_rows - unembedding.gather_rows(competitors)
        normals = unembedding.center_rows(row_differences * unembedding.gain)
        score_gaps = self._scores[indices, tokens] - self._scores[indices, competitors]
        required_gaps = self._margins[indices] - self._offsets[tokens] + self._offsets[competitors]
        # The unknowns are direction / state_norm, then each slack times its penalty.
        state_norm = float(np.median(compute_norm(self._states)))
        self._slack = np.zeros(len(self._tokens))
        for _ in range(_MAX_ITERATIONS):
            scales = self._compute_scales()[indices]
            gaps = (score_gaps + normals @ self.direction.astype(np.float32)) / scales
            violations = required_gaps - self._slack[indices] - gaps
            if violations.max() < _SOLVER_TOLERANCE:
                break
            worst = find_top_indices(violations, _INEQUALITIES_PER_ITERATION)
            active = np.union1d(self._active, worst[violations[worst] > 0])
            slack_columns = np.eye(len(self._tokens))[indices[active]] / self._penalties
            rows = np.hstack([normals[active] * (state_norm / scales[active, None]), slack_columns])
            bounds = required_gaps[active] - score_gaps[active] / scales[active]
            if not (result := _solve_least_distance(rows, bounds)):
                return False
            solution, is_binding = result
            self._active = active[is_binding]
            self.direction = state_norm * solution[: unembedding.width]
            self._slack = solution[unembedding.width :] / self._penalties
        return True


def _solve_least_distance(rows: Array, bounds: Array) -> tuple[Array, Array] | None:
    """The shortest y with `rows @ y >= bounds` (Lawson and Hanson's method), and which rows bind."""
    system = np.vstack([rows.T, bounds])
    system /= compute_norm(system.T)
    right_side = np.eye(1, len(system), len(system) - 1)[0]
    weights, distance = nnls(system, right_side, maxiter=50 * len(bounds))
    if distance < 1e-2:  # 1 / distance is about the length of y: a vector 100 times the state is unusable
        return None
    residual = system @ weights - right_side
    return -residual[:-1] / residual[-1], weights > 0
