"""Finds the residual stream: the path from the embedding through every block that crosses no matrix."""

import itertools
from collections.abc import Set

from steer.graph.node import VIEW_OPS, Node, Trace, parse_block_index, strip_row_selection

_NORM_OPS = frozenset({"RMS_NORM", "NORM"})
_MERGE_OPS = frozenset({"ADD", "DSV4_HC_POST"})  # the second updates the streams of a hyper-connection
_SKIP_OPS = VIEW_OPS | _NORM_OPS | _MERGE_OPS | {"MUL", "SCALE", "GET_ROWS", "REPEAT", "CONCAT"}
_ALIAS_OPS = VIEW_OPS - {"CONT", "CPY"}


def find_skip_descendants(trace: Trace, starts: Set[Node], extra_ops: Set[str] = frozenset()) -> set[Node]:
    """`starts`, and the nodes that hold their values after elementwise operations alone."""
    reached, ops = set(starts), _SKIP_OPS | set(extra_ops)
    for node in trace.nodes:
        if node.op in ops and not reached.isdisjoint(node.sources):
            reached.add(node)
    return reached


def is_skip_connected(trace: Trace, first: Node, last: Node, extra_ops: Set[str] = frozenset()) -> bool:
    return last in find_skip_descendants(trace, {first}, extra_ops)


def _compute_depths(trace: Trace, n_layers: int) -> dict[Node, int]:
    """The last block that each node depends on: -1 before the first, and `n_layers` in the output head."""
    depths: dict[Node, int] = {}
    for node in trace.nodes:
        names = [source.name for source in node.sources if source.is_weight]
        layers = [layer for layer in map(parse_block_index, names) if layer is not None]
        layers += [n_layers for name in names if name.startswith("output")]
        depths[node] = max([-1, *layers, *(depths.get(source, -1) for source in node.sources)])
    return depths


def find_stream(trace: Trace, n_layers: int, width: int) -> list[Node]:
    """The input of block 0, then each block's output. Empty if no skip connection links them."""
    depths = _compute_depths(trace, n_layers)
    embeddings = [
        node
        for node in trace.nodes
        if depths[node] < 0
        and node.op not in VIEW_OPS - {"RESHAPE"}
        and (node.shape[0], node.row_count) == (width, trace.token_count)
    ]
    reached = find_skip_descendants(trace, set(embeddings))
    on_path = [node for node in trace.nodes if node in reached and node.shape[0] == width]
    # `l_out` is the block's output unless it is off the path. Where it is missing, the last write is.
    by_name = {node.name: node for node in on_path}
    last_merges = {depths[node]: node for node in on_path if node.op in _MERGE_OPS}
    outputs = [by_name.get(f"l_out-{layer}") or last_merges.get(layer) for layer in range(n_layers)]
    stream = list(filter(None, outputs))
    if len(stream) < n_layers:
        return []
    inputs = (node for node in reversed(embeddings) if is_skip_connected(trace, node, stream[0]))
    stream.insert(0, strip_row_selection(next(inputs)))
    is_linked = all(map(is_skip_connected, split_blocks(trace, stream), stream[:-1], stream[1:], strict=True))
    return stream if is_linked else []


def split_blocks(trace: Trace, stream: list[Node]) -> list[Trace]:
    """For each block, the nodes after its input, up to its output."""
    indices = {node: index for index, node in enumerate(trace.nodes)}
    return [
        trace._replace(nodes=trace.nodes[indices[first] + 1 : indices[last] + 1])
        for first, last in itertools.pairwise(stream)
    ]


def are_blocks_separable(trace: Trace, stream: list[Node]) -> bool:
    """Whether a block's output is all that later nodes read of what is computed or cached before it."""
    block_outputs, block_index = set(stream[1:-1]), 0
    block_indices: dict[Node, int] = {}  # where each tensor is computed; for a cache, where it is first used
    for node in trace.nodes:
        for source in node.sources:
            while source.op in _ALIAS_OPS and source not in block_outputs:
                source = source.sources[0]
            if source.op == "NONE" and source.name.startswith("cache_"):
                block_indices.setdefault(source, block_index)
            if block_indices.get(source, block_index) < block_index:
                return False
        block_index += node in block_outputs
        block_indices[node] = block_index
    return bool(block_outputs)


def are_products_per_token(trace: Trace, stream: list[Node]) -> bool:
    """Whether each matrix product of a block's weight has a row for each token, and is in no later block."""
    block_outputs, block_index = set(stream[1:]), 0
    for node in trace.nodes:
        is_matrix_product = (
            node.op == "MUL_MAT" and node.sources[0].is_weight and node.row_count == node.shape[1]
        )
        layer = parse_block_index(node.sources[0].name) if is_matrix_product else None
        if layer is not None and (
            layer < block_index or node.row_count not in (trace.token_count, trace.output_count)
        ):
            return False
        block_index += node in block_outputs
    return bool(block_outputs)
