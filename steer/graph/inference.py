"""Builds a GraphLayout from traces. It reads structure alone: the self-check then tests it on values."""

from collections.abc import Iterator
from typing import NamedTuple

from steer.architectures.sites import FINAL_NORM, HookPoint, Site
from steer.graph import sublayers
from steer.graph.layout import Capability, GraphLayout, SiteNode
from steer.graph.matcher import GraphIndex, choose_matcher
from steer.graph.node import Node, Trace, strip_row_selection
from steer.graph.steps import Step, parse_steps
from steer.graph.stream import (
    are_blocks_separable,
    are_products_per_token,
    find_stream,
    is_skip_connected,
    split_blocks,
)

_SHORTCUT_PRECONDITIONS = frozendict({
    Capability.BLOCK_SKIPPING: are_blocks_separable,
    Capability.SHARED_PRODUCTS: are_products_per_token,
})  # fmt: skip


class Traces(NamedTuple):
    """llama.cpp builds a different graph for each kind of batch."""

    exact: Trace  # several tokens, of which only some are outputs, without flash attention
    steered: Trace  # the same, with a control vector on every layer
    single: Trace  # one token
    flash: Trace  # with flash attention


class _Location(NamedTuple):
    hook_point: HookPoint
    node: Node
    steps: tuple[Step, ...] | None = None
    head_count: int = 0


def infer_layout(architecture: str, traces: Traces, n_layers: int, width: int) -> GraphLayout:
    trace = traces.exact
    stream = find_stream(trace, n_layers, width)
    final_norm = _find_final_norm(trace)
    locations = [_Location(FINAL_NORM, final_norm, _get_steps(trace.nodes[-1], final_norm))]
    capabilities = _infer_capabilities(traces, stream, final_norm, width)
    if stream:
        locations.append(_Location(HookPoint(Site.EMBED), stream[0]))
        locations += [_Location(HookPoint(Site.RESID, layer), node) for layer, node in enumerate(stream[1:])]
        locations[-1] = locations[-1]._replace(steps=_get_steps(final_norm, stream[-1]))
        flash_stream = find_stream(traces.flash, n_layers, width)
        for capability, is_supported in _SHORTCUT_PRECONDITIONS.items():
            if is_supported(trace, stream) and is_supported(traces.flash, flash_stream):
                capabilities.add(capability)
        blocks = split_blocks(trace, stream)
        writes = list(filter(None, map(sublayers.find_writes, blocks, stream[:-1], strict=True)))
        if len(writes) == n_layers:
            for layer, block_writes in enumerate(writes):
                locations += _locate_sublayers(layer, blocks[layer], block_writes.nodes)
            if all(each.is_complete for each in writes):
                capabilities.add(Capability.ADDITIVE_BLOCKS)

    indices = [GraphIndex(each) for each in (trace, traces.single, traces.flash)]
    nodes = {}
    for location in locations:
        is_pattern = location.hook_point.site == Site.PATTERN  # flash attention has no such node
        if matcher := choose_matcher(location.node, indices[:2] if is_pattern else indices):
            site_node = SiteNode(
                matcher, location.node.shape[0], False, head_count=location.head_count, steps=location.steps
            )
            if described := _describe_rows(site_node, location, trace):
                nodes[location.hook_point] = described
    return GraphLayout(architecture, nodes, frozenset(capabilities))


def _infer_capabilities(traces: Traces, stream: list[Node], final_norm: Node, width: int) -> set[Capability]:
    trace, capabilities = traces.exact, set[Capability]()
    if trace.nodes[-1].row_count == trace.output_count:
        capabilities.add(Capability.OUTPUT_SELECTION)
    if not stream:
        return capabilities
    if is_skip_connected(trace, stream[-1], final_norm, {"DSV4_HC_PRE"}):  # it sums the streams
        capabilities |= {Capability.UNEMBEDDING, Capability.LOGIT_LENS}
    if any(is_skip_connected(trace, node, stream[0]) for node in _list_embedding_lookups(trace)):
        capabilities.add(Capability.TOKEN_EMBEDDING)
    if _list_steered_nodes(traces, width) == list(map(strip_row_selection, stream[2:])):
        capabilities.add(Capability.NATIVE_CONTROL_VECTOR)
    return capabilities


def _get_steps(output: Node, source: Node) -> tuple[Step, ...] | None:
    return parsed[0] if (parsed := parse_steps(output, source)) else None


def _list_embedding_lookups(trace: Trace) -> list[Node]:
    return [
        node for node in trace.nodes if node.op == "GET_ROWS" and node.sources[0].name == "token_embd.weight"
    ]


def _find_final_norm(trace: Trace) -> Node:
    """The node `result_norm`, or else the input of the last matrix."""
    named = [node for node in trace.nodes if node.name == "result_norm"]
    return (named or [node.sources[1] for node in trace.nodes if node.op == "MUL_MAT"])[-1]


def _locate_sublayers(layer: int, block: Trace, writes: dict[Site, Node]) -> Iterator[_Location]:
    for site, write in writes.items():
        yield _Location(HookPoint(site, layer), write)
        if not (parsed := parse_steps(write)) or any(step.op == "tanh" for step in parsed[0]):
            continue
        steps, source = parsed
        if site == Site.MLP_OUT:
            if sublayers.is_activation(source) and ".ffn_down." in str(steps[0].operand):
                yield _Location(HookPoint(Site.NEURONS, layer), source, steps)
        elif pattern := sublayers.find_pattern(source, block):
            head_count = pattern.shape[2]
            yield _Location(HookPoint(Site.PATTERN, layer), pattern, head_count=head_count)
            if not source.shape[0] % head_count:
                yield _Location(HookPoint(Site.HEADS, layer), source, steps, head_count)


def _describe_rows(site_node: SiteNode, location: _Location, trace: Trace) -> SiteNode | None:
    """Add how the node's rows map to tokens. None if they do not."""
    site, shape = location.hook_point.site, location.node.shape
    for row_count in (trace.token_count, trace.output_count):
        site_node = site_node._replace(is_pruned=row_count != trace.token_count)
        if (shape[1] if site == Site.PATTERN else location.node.row_count) == row_count:
            return site_node
        if site == Site.RESID and shape[2:] == (row_count, 1):
            return site_node._replace(stream_count=shape[1])
        if site == Site.RESID and shape[1] == row_count:
            return site_node._replace(stream_count=shape[2], stream_order="by_stream")
    return None


def _list_steered_nodes(traces: Traces, width: int) -> list[Node]:
    """The nodes of the plain graph to which llama.cpp adds a control vector."""

    def is_vector_addition(node: Node) -> bool:
        operand = node.sources[-1] if node.op == "ADD" else node
        return operand.op == "NONE" and not operand.is_weight and operand.shape == (width, 1, 1, 1)

    other_nodes = [node for node in traces.steered.nodes if not is_vector_addition(node)]
    if [node.op for node in other_nodes] != [node.op for node in traces.exact.nodes]:
        return []
    plain_nodes = dict(zip(other_nodes, traces.exact.nodes, strict=True))
    additions = filter(is_vector_addition, traces.steered.nodes)
    return [strip_row_selection(plain_nodes[node.sources[0]]) for node in additions]
