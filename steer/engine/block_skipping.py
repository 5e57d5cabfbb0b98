"""Starts each variant of a text at the first block that it changes.

Below that block a variant's states are the unmodified text's, which are computed once. Skipped blocks write
no keys or values, so each first layer gets a private call, whose cache no other sequence can reuse.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from steer.architectures.sites import HookPoint, Site
from steer.engine.engine import Engine
from steer.engine.request import (
    BlockInput,
    Capture,
    CaptureBuffer,
    Request,
    Run,
    count_blocks_before,
    count_prefixes,
)
from steer.graph.layout import Capability

type _Groups = Mapping[int, list[Request]]  # by first layer, ascending
type _Text = tuple[int, ...]

_CALL_OVERHEAD_ROWS = 16  # a call reads the weights again, which takes as long as this many rows
_HEAD_FRACTION = 0.25  # the size of a small model's W_U, relative to its blocks
_MAX_STORED_FLOATS = 2**26


def run_with_block_skipping(engine: Engine, requests: Sequence[Request], *, exact: bool) -> None:
    """Run capture requests that all read the same hook points, privately."""
    groups = _plan_groups(engine, requests)
    skipping_groups = {first_layer: group for first_layer, group in groups.items() if first_layer}
    hook_points = [HookPoint(Site.RESID, first_layer - 1) for first_layer in skipping_groups]
    buffers = {
        text: CaptureBuffer(hook_points, len(text), len(text))
        for text in _list_texts(itertools.chain(*skipping_groups.values()))
    }
    unmodified_requests = [
        Request([Run(text)], [Capture(buffer, range(len(text)), 0)]) for text, buffer in buffers.items()
    ]
    engine.run_requests([*groups[0], *unmodified_requests], exact=exact)
    for (first_layer, group), hook_point in zip(skipping_groups.items(), hook_points, strict=True):
        for request in group:
            states = buffers[tuple(request.runs[0].tokens)].arrays[hook_point]
            request.block_input = BlockInput(first_layer, states)
        engine.run_requests(group, exact=exact)


def _list_texts(requests: Iterable[Request]) -> list[_Text]:
    return list(dict.fromkeys(tuple(request.runs[0].tokens) for request in requests))


def _get_unmodified_prefix(run: Run) -> Sequence[int]:
    return run.tokens[: min((each.positions.start for each in run.interventions), default=None)]


def _plan_groups(engine: Engine, requests: Sequence[Request]) -> _Groups:
    """The requests by the layer to start at. All are at layer 0 unless skipping is estimated to be faster."""
    read_points = [point for capture in requests[0].captures for point in capture.buffer.hook_points]
    # The engine configures a call for patterns by its first request, so no other request may join it.
    reads_patterns = any(point.site == Site.PATTERN for point in read_points)
    if reads_patterns or Capability.BLOCK_SKIPPING not in engine.layout.capabilities:
        return {0: list(requests)}
    layer_count, width = engine.model.config.n_layers, engine.model.config.width
    read_depths = [min(layer_count, count_blocks_before(point)) for point in read_points]
    max_first_layer = min(layer_count - 1, *read_depths)  # the last block's output can lack rows
    candidates: dict[int, list[Request]] = defaultdict(list, {0: []})
    for request in requests:
        [run] = request.runs
        first_layer = min(max_first_layer, run.unmodified_block_count) if run.interventions else 0
        candidates[first_layer].append(request)
    texts = _list_texts(request for layer, group in candidates.items() if layer for request in group)
    if not texts:
        return {0: list(requests)}

    max_group_count = _MAX_STORED_FLOATS // (width * sum(map(len, texts)))
    first_layers = _choose_first_layers(candidates, texts, max(read_depths))
    stride = math.ceil(len(first_layers) / (max_group_count + 1))  # layer 0 needs no stored states
    first_layers = first_layers[::stride]
    groups: dict[int, list[Request]] = {first_layer: [] for first_layer in first_layers}
    for layer, group in candidates.items():
        groups[max(each for each in first_layers if each <= layer)] += group
    return groups


def _choose_first_layers(candidates: _Groups, texts: Sequence[_Text], depth: int) -> tuple[int, ...]:
    """The layers, from 0, at which to start a call so that the fewest rows times blocks are computed.

    A request joins the call with the highest first layer that does not exceed its own. Each call computes the
    unmodified prefixes again, and the first also computes `texts`.
    """
    layers = sorted(candidates)
    runs = {layer: [request.runs[0] for request in group] for layer, group in candidates.items()}
    row_counts = [
        count_prefixes(run.row_keys for run in runs[layer])
        - count_prefixes(map(_get_unmodified_prefix, runs[layer]))
        for layer in layers
    ]
    prefix_row_count = count_prefixes(
        _get_unmodified_prefix(run) for layer in layers[1:] for run in runs[layer]
    )
    prefixes = [_get_unmodified_prefix(run) for layer in layers for run in runs[layer]]
    added_row_count = count_prefixes([*prefixes, *texts]) - count_prefixes(prefixes)

    @functools.cache
    def plan_calls(start: int) -> tuple[float, tuple[int, ...]]:
        """The least cost of `layers[start:]`, and its first layers."""
        if start == len(layers):
            return 0, ()
        plans = []
        for stop in range(start + 1, len(layers) + 1):
            row_count = sum(row_counts[start:stop]) + prefix_row_count + _CALL_OVERHEAD_ROWS
            if start == 0 and stop < len(layers):
                row_count += added_row_count
            cost = row_count * (depth - layers[start]) + _CALL_OVERHEAD_ROWS * _HEAD_FRACTION * depth
            later_cost, later_layers = plan_calls(stop)
            plans.append((cost + later_cost, (layers[start], *later_layers)))
        return min(plans)

    return plan_calls(0)[1]
