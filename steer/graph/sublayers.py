"""Finds what a block adds to the residual stream, and the heads and neurons that those writes come from."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from steer.architectures.sites import Site
from steer.graph.node import VIEW_OPS, Node, Trace, strip_row_selection
from steer.graph.stream import find_skip_descendants

_MATMUL_OPS = ("MUL_MAT", "MUL_MAT_ID")
_MLP_WEIGHTS = (".ffn_", ".channel_mix_")
_MIXER_WEIGHTS = (".attn_", ".ssm_", ".shortconv.", ".time_mix_")  # attention, or what takes its role


class BlockWrites(NamedTuple):
    nodes: dict[Site, Node]
    is_complete: bool  # the block's output is its input plus these


def _classify_weight(name: str) -> Site | None:
    if any(part in name for part in _MLP_WEIGHTS):
        return Site.MLP_OUT
    return Site.ATTN_OUT if any(part in name for part in _MIXER_WEIGHTS) else None


def _list_additions(block: Trace, block_input: Node) -> tuple[list[Node], bool] | None:
    """What is added to the stream, and whether the sum is then rescaled. None if it is otherwise changed."""
    on_path = find_skip_descendants(block, {block_input})
    node, terms = block.nodes[-1], list[Node]()
    if is_rescaled := node.op == "SCALE" or (node.op == "MUL" and node.sources[1].shape == (1, 1, 1, 1)):
        node = node.sources[0]
    while (node := strip_row_selection(node)) is not strip_row_selection(block_input):
        skipped = [source for source in node.sources if source in on_path]
        if node.op != "ADD" or len(skipped) != 1:
            return None
        terms += [source for source in node.sources if source not in on_path]
        [node] = skipped
    return terms, is_rescaled


def find_writes(block: Trace, block_input: Node) -> BlockWrites | None:
    """None unless each sublayer adds at most one tensor to an otherwise unchanged stream."""
    if not (additions := _list_additions(block, block_input)):
        return None
    block_nodes = set(block.nodes)

    @functools.cache
    def list_origins(node: Node) -> frozenset[Site | None]:
        """The sublayers of the last matrices before `node`."""
        if node.op in _MATMUL_OPS and node.sources[0].is_weight:
            return frozenset({_classify_weight(node.sources[0].name)})
        return frozenset().union(*(list_origins(source) for source in node.sources if source in block_nodes))

    def split_term(node: Node) -> Iterator[Node]:
        """Parallel sublayers are summed before they reach the stream."""
        node = strip_row_selection(node)
        if node.op == "ADD" and {Site.ATTN_OUT, Site.MLP_OUT} <= list_origins(node):
            for source in node.sources:
                yield from split_term(source)
        else:
            yield node

    terms, is_rescaled = additions
    nodes: dict[Site, Node] = {}
    is_complete = not is_rescaled
    for node in (part for term in terms for part in split_term(term)):
        match [site for site in list_origins(node) if site]:
            case []:
                is_complete = False
            case [site] if site not in nodes:
                nodes[site] = node
            case _:
                return None
    return BlockWrites(nodes, is_complete)


def find_pattern(heads: Node, block: Trace) -> Node | None:
    """The softmax whose weighted values reach `heads` with each head still in its own columns."""
    block_nodes, pending = set(block.nodes), [heads]
    for node in pending:
        if node.op == "MUL_MAT":
            matrix, source = node.sources
            if source.op == "SOFT_MAX":
                return source
            if matrix.is_weight and source.op == "MUL_MAT":  # latent attention has a value matrix per head
                pending.append(source)
        else:
            pending += [source for source in node.sources if source in block_nodes and source not in pending]
    return None


def is_activation(node: Node) -> bool:
    """False for the product of a matrix, such as a rotation of the neurons."""
    while node.op in VIEW_OPS:
        node = node.sources[0]
    return node.op not in _MATMUL_OPS
