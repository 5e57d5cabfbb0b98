"""The attention sink: a state with about 100 times the usual norm, which says little about its token.

It lies at position 0, so without a BOS token a one-token prompt is read there. A direction that includes
such a state is the sink's direction. Whatever learns or compares directions therefore pads those prompts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steer.arrays import Array, compute_norm
from steer.engine.request import Run
from steer.errors import InputError
from steer.model import Model
from steer.progress import logger

PADDING_NOTE = "Position 0 is the attention sink, so the prompts were run after a newline."
_SINK_NORM_RATIO = 15  # against the median norm. A sink is at 20 to 100; " the" reaches 10 in SmolLM2


def get_neutral_token(model: Model) -> int:
    return model.tokenizer.encode("the\n")[-1]


def reads_sink(run: Run) -> bool:
    return 0 in run.read_positions


def pad_run(model: Model, run: Run) -> Run:
    """`run` after a neutral token. An intervention that starts at position 0 covers that token too."""
    return prepend_tokens(run, [get_neutral_token(model)], index=0)


def prepend_tokens(run: Run, tokens: Sequence[int], *, index: int) -> Run:
    """`run` with `tokens` inserted at `index`, which is 0 or just after the BOS."""

    def shift_range(positions: range) -> range:
        return range(
            positions.start and positions.start + len(tokens), positions.stop and positions.stop + len(tokens)
        )

    return replace(
        run,
        tokens=[*run.tokens[:index], *tokens, *run.tokens[index:]],
        read_positions=[position + len(tokens) for position in run.read_positions],
        interventions=tuple(
            replace(each, positions=shift_range(each.positions)) for each in run.interventions
        ),
        padding=run.padding + len(tokens),
    )


def avoid_sink(model: Model, runs: Sequence[Run]) -> list[Run]:
    """Runs that are compared with each other: all padded if any of them reads position 0."""
    return [pad_run(model, run) for run in runs] if any(map(reads_sink, runs)) else list(runs)


def find_sink_states(states: Array) -> Array:
    """(example): which of the (layer, example, width) states are sinks, as after a repeated first token."""
    norms = compute_norm(states)
    typical = np.quantile(norms, 0.5, axis=1, keepdims=True, method="lower")
    return (norms > _SINK_NORM_RATIO * typical).any(0)


def report_excluded(excluded_count: int, total_count: int) -> None:
    """Log how many examples `find_sink_states` ruled out. Raises `InputError` if none is left."""
    message = f"{excluded_count} of {total_count} examples end at an attention sink"
    if excluded_count == total_count:
        raise InputError(f"{message}, so there is no direction to learn; make the prompts longer")
    if excluded_count:
        logger.warning(f"{message}, and are left out")
