"""Another way to split an answer into tokens, for when one vector cannot put the usual ones on top.

If " Fre" is likelier against " Axel" before that name than after it, no constant offset orders both steps.
The same letters in other pieces often have no such conflict.
"""

import numpy as np

from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.engine.request import Run
from steer.model import Model
from steer.recall.difference_constraints import DifferenceConstraints

_BEAM_WIDTH = 12


def find_alternative_tokenization(
    model: Model, prompt: list[int], answer: list[int], margin: float
) -> list[int] | None:
    """A beam search, longest pieces first, for tokens that spell `answer` and are feasible together."""
    tokenizer, last_block = model.tokenizer, HookPoint(Site.RESID, model.n_layers - 1)
    beam: list[tuple[bytes, list[int]]] = [(b"".join(map(tokenizer.get_piece, answer)), [])]
    for length in range(1, model.context_length - len(prompt)):
        runs = [
            Run([*prompt, *tokens], range(len(prompt) - 1, len(prompt) + len(tokens))) for _, tokens in beam
        ]
        states = model.capture_rows(runs, [last_block])[last_block].reshape(len(beam), length, -1)
        extended = [
            (remaining_bytes[end:], [*tokens, token])
            for (remaining_bytes, tokens), step_states in zip(beam, states, strict=True)
            for end in range(1, len(remaining_bytes) + 1)
            if (token := tokenizer.tokens_by_piece.get(remaining_bytes[:end])) is not None
            and _is_feasible(model, step_states, [*tokens, token], margin)
        ]
        beam = sorted(extended, key=lambda entry: len(entry[0]))[:_BEAM_WIDTH]
        if not beam or not beam[0][0]:
            break
    return beam[0][1] if beam and not beam[0][0] else None


def _is_feasible(model: Model, states: Array, tokens: list[int], margin: float) -> bool:
    unembedding, (distinct, indices) = model.unembedding, np.unique(tokens, return_inverse=True)
    scales = unembedding.compute_norm_scale(states)
    scores = (
        unembedding.apply_final_norm(states) @ unembedding.gather_rows(distinct).T
        + unembedding.bias[distinct]
    ) * scales
    constraints = DifferenceConstraints()
    for index, row, scale in zip(indices[:-1], scores, scales[:, 0], strict=False):
        constraints.add_step(index, row, margin * scale)
    return not constraints.compute_violations(indices[-1:], scores[-1], margin * scales[-1, 0])[0]
