"""Which tokens can one last-layer vector put on top together?

Such a vector adds the same offset to a token's score at every step. If the target must overtake " the" by ten
at the first step, it overtakes " the" wherever it is within ten, and the text loops. These are difference
constraints on the offsets, and they can all be met exactly when their graph has no positive cycle.
"""

import numpy as np

from steer.arrays import Array


class DifferenceConstraints:
    """The constraints that the steps so far put on the tokens' offsets."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._bounds: list[Array] = []  # per step: how far its token's offset must exceed each other token's
        self._longest_paths = np.zeros((0, 0))  # (step, step), between the steps' tokens

    def _compute_implied_bounds(self, tokens: Array) -> Array:
        """(step, token): how far the offset of each earlier step's token must exceed those of `tokens`."""
        return (self._longest_paths[:, :, None] + np.array([bounds[tokens] for bounds in self._bounds])).max(
            1
        )

    def compute_violations(self, candidates: Array, scores: Array, margin: float) -> Array:
        """For each candidate token, the weight of the positive cycle that choosing it would close, or 0."""
        if not self._tokens:
            return np.zeros(len(candidates))
        earlier = np.array(self._tokens)[:, None]
        deficits = np.where(earlier == candidates, 0, scores[earlier] - scores[candidates] + margin)
        return np.maximum((self._compute_implied_bounds(candidates) + deficits).max(0) - 1e-3 * margin, 0)

    def add_step(self, token: int, scores: Array, margin: float) -> None:
        bounds = scores - scores[token] + margin
        bounds[token] = 0
        paths = np.zeros((1, 1))
        if self._tokens:
            incoming = self._compute_implied_bounds(np.array([token]))
            # A violation that had to be accepted is clipped, so that it does not affect the later steps.
            outgoing = np.minimum((bounds[self._tokens][:, None] + self._longest_paths).max(0), -incoming.T)
            paths = np.block(
                [[np.maximum(self._longest_paths, incoming + outgoing), incoming], [outgoing, 0]]
            )
        self._longest_paths = paths
        self._tokens.append(token)
        self._bounds.append(bounds)
