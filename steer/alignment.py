"""Runs of several prompts, read at positions that correspond."""

from collections.abc import Sequence
from dataclasses import replace

from steer import prompts
from steer.engine.request import Run, count_common_prefix
from steer.errors import InputError
from steer.model import Model
from steer.prompts import Prompt
from steer.steering.steering import CLEAN, Steering


def count_common_suffix(first: Sequence[int], second: Sequence[int]) -> int:
    return count_common_prefix(first[::-1], second[::-1])


def align_runs(
    model: Model, texts: Sequence[Prompt], at: int | str | None, steering: Steering = CLEAN
) -> list[Run]:
    """Runs read at `at`, or with None at every position where the prompts line up.

    Prompts of unequal length line up on their common suffix, or else on their last token.
    """
    model.prefetch_steering((text, steering) for text in texts)
    first, *others = runs = [model.build_run(text, steering) for text in texts]
    if at is None:
        count = len(first.tokens)
        if any(len(run.tokens) != count for run in others):
            count = max(1, min(count_common_suffix(first.tokens, run.tokens) for run in others))
        return [replace(run, read_positions=range(len(run.tokens) - count, len(run.tokens))) for run in runs]
    first_positions = prompts.resolve_positions(model.tokenizer, first.tokens, at)

    def find_positions(run: Run) -> Sequence[int]:
        try:
            return prompts.resolve_positions(model.tokenizer, run.tokens, at)
        except InputError:
            if len(run.tokens) != len(first.tokens):
                raise
            return first_positions  # the word may be the one that differs

    return [replace(run, read_positions=find_positions(run)) for run in runs]
