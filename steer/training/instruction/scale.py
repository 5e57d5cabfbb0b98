"""Chooses scale 1. A fit shrinks towards zero and copies a teacher that often disobeys, so it is too weak."""

from collections.abc import Sequence

import numpy as np

from steer.model import Model
from steer.scoring import ScoreRequest, score_continuations
from steer.steering.steering import Steering
from steer.training.chat_calibration import limit_scale
from steer.training.instruction.teacher import Demonstration

_CANDIDATES = (1.0, 1.6, 2.2, 2.8)
# The likelihood is flat near its peak, while the behaviour keeps growing past it.
_MAX_LIKELIHOOD_LOSS = 0.08  # nats per token


def choose_scale(model: Model, steering: Steering, held_out: Sequence[Demonstration]) -> float:
    """The largest scale that predicts the held-out replies nearly best, and whose own are coherent."""
    likelihoods = []
    for scale in _CANDIDATES:
        scaled = steering.scale_additions(scale)
        requests = [ScoreRequest(each.prompt, each.reply, scaled) for each in held_out]
        scores = score_continuations(model, requests, exact=False, reuse_cache=False)
        likelihoods.append(np.concatenate([score.log_probabilities for score in scores]).mean())
        if likelihoods[-1] < max(likelihoods) - _MAX_LIKELIHOOD_LOSS:
            break
    losses = max(likelihoods) - np.array(likelihoods[-2:])
    scales = _CANDIDATES[: len(likelihoods)][-2:]
    scale = (
        float(np.interp(_MAX_LIKELIHOOD_LOSS, losses, scales))
        if losses[1] > _MAX_LIKELIHOOD_LOSS
        else scales[1]
    )
    return limit_scale(model, [steering], scale, [each.question for each in held_out])
