"""Design matrices for `Estimator`. The coefficient of column 0 is the direction."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from steer.arrays import Array
from steer.engine.request import Run
from steer.progress import logger

_MAX_ANSWER_TOKENS = 32
_MIN_COUNT_PER_SIDE = 2  # so that one can be held out


def build_unpaired_design(positive_count: int, negative_count: int) -> Array:
    """state = ±direction / 2 + midpoint, whose solution is the difference of the two means."""
    return np.repeat([[0.5, 1], [-0.5, 1]], [positive_count, negative_count], axis=0)


def build_answer_design(pairs: Sequence[Sequence[Run]]) -> Array:
    """difference = direction + effect of the positive answer token - effect of the negative one.

    The state at an answer letter is mostly that letter, which a plain mean cancels only if the letters are
    exactly balanced. A token that is on one side only is part of the behaviour, and gets no column.
    """
    tokens = np.array([[run.tokens[run.read_positions[0]] for run in pair] for pair in pairs])
    positive_counts, negative_counts = (Counter(side.tolist()) for side in tokens.T)
    if len(positive_counts) == 1 < len(pairs):
        logger.warning(
            "every positive reply has the same answer token, so the vector mostly encodes that token"
        )
    design = np.ones((len(pairs), 1))
    for token, count in (positive_counts & negative_counts).most_common(_MAX_ANSWER_TOKENS):
        extended = np.column_stack([design, (tokens == token) @ [1, -1]])
        if count >= _MIN_COUNT_PER_SIDE and np.linalg.matrix_rank(extended) == extended.shape[1]:
            design = extended
    return design
