"""Limits a scale to one at which the model's own replies to held-out questions stay coherent."""

from collections.abc import Sequence

import numpy as np

from steer import data
from steer.generation import GenerationRequest, run_generations
from steer.model import Model
from steer.prompts import Chat
from steer.repetition import LOOP_WINDOW_TOKENS, has_repeated_ngram
from steer.scoring import ScoreRequest, score_continuations
from steer.steering.steering import CLEAN, Steering

MAX_FLUENCY_LOSS = 1.5  # nats per token, under the clean model
_MAX_BROKEN_FRACTION = 0.2
_STEP, _MAX_STEPS = 0.8, 5


def read_builtin_questions() -> list[str]:
    return data.read_lines("questions.txt")


def _measure_replies(
    model: Model, questions: Sequence[str], steerings: Sequence[Steering]
) -> list[tuple[bool, float]]:
    """Whether each steering's reply to each question loops, and its fluency."""
    jobs = [
        GenerationRequest(Chat(text), each, LOOP_WINDOW_TOKENS) for each in steerings for text in questions
    ]
    replies = [generation.tokens for generation in run_generations(model, jobs)]
    requests = [ScoreRequest(job.prompt, reply) for job, reply in zip(jobs, replies, strict=True) if reply]
    scores = iter(score_continuations(model, requests, exact=False, reuse_cache=False))
    return [
        (has_repeated_ngram(reply), float(next(scores).log_probabilities.mean()) if reply else -np.inf)
        for reply in replies
    ]


def limit_scale(model: Model, steerings: Sequence[Steering], scale: float, questions: Sequence[str]) -> float:
    """`scale`, lowered until each of `steerings` breaks at most a fifth of the replies, as in `sweep`."""
    clean = _measure_replies(model, questions, [CLEAN]) * len(steerings)
    for _ in range(_MAX_STEPS):
        steered = _measure_replies(model, questions, [each.scale_additions(scale) for each in steerings])
        is_broken = [
            (is_looped and not was_looped) or fluency < clean_fluency - MAX_FLUENCY_LOSS
            for (is_looped, fluency), (was_looped, clean_fluency) in zip(steered, clean, strict=True)
        ]
        if np.reshape(is_broken, (len(steerings), -1)).mean(1).max() <= _MAX_BROKEN_FRACTION:
            break
        scale *= _STEP
    return scale
