"""Hidden states or logits of many runs, gathered into one array for each hook point."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from steer import limits
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.engine.block_skipping import run_with_block_skipping
from steer.engine.engine import Engine
from steer.engine.request import Capture, CaptureBuffer, Request, Run
from steer.errors import InputError

_MIN_CHECKED_FLOATS = 2**26


def capture_rows(
    engine: Engine,
    runs: Sequence[Run],
    hook_points: Sequence[HookPoint],
    *,
    at_all_positions: Sequence[HookPoint] = (),
    exact: bool = True,
    private: bool = True,
) -> dict[HookPoint, Array]:
    """`hook_points` at each run's read positions, and `at_all_positions` at every position.

    Each array holds the rows of all the runs, concatenated. Nothing is computed past the last position or the
    deepest layer that is read. Only logits may be captured without `private`: other cached rows lack layers.
    """
    config = engine.model.config
    if not at_all_positions:
        runs = [replace(run, tokens=run.tokens[: max(run.read_positions) + 1]) for run in runs]
    max_length = max(len(run.tokens) for run in runs)
    check_length(max_length, config.trained_context_length)

    selections = [(hook_points, [run.read_positions for run in runs])]
    if at_all_positions:
        selections.append((at_all_positions, [range(len(run.tokens)) for run in runs]))
    buffers, captures, float_count = [], [], 0
    for points, positions in selections:
        *offsets, row_count = itertools.accumulate(map(len, positions), initial=0)
        buffers.append(buffer := CaptureBuffer(points, row_count, max_length))
        captures.append([Capture(buffer, *each) for each in zip(positions, offsets, strict=True)])
        float_count += row_count * sum(_count_floats(engine, point, max_length) for point in points)
    if float_count > _MIN_CHECKED_FLOATS:
        limits.check_available_memory(
            2 * 4 * float_count, "reading these positions and layers"
        )  # callers copy them once

    requests = [Request([run], run_captures) for run, *run_captures in zip(runs, *captures, strict=True)]
    if private:
        run_with_block_skipping(engine, requests, exact=exact)
    else:
        engine.run_requests(requests, exact=exact, private=False)
    return {point: array for buffer in buffers for point, array in buffer.arrays.items()}


def check_length(token_count: int, context_length: int) -> None:
    if token_count > context_length:
        raise InputError(f"the text has {token_count:,} tokens, and the context holds {context_length:,}")


def _count_floats(engine: Engine, hook_point: HookPoint, max_length: int) -> int:
    if hook_point.site == Site.LOGITS:
        return engine.model.config.n_vocab
    node = engine.layout.get_node(hook_point)
    return node.head_count * max_length if hook_point.site == Site.PATTERN else node.width
