"""Records the compute graphs that llama.cpp builds for a model."""

from collections.abc import Container
from contextlib import closing

import numpy as np

from steer.backend.context import Context, ContextCapacity, ContextType, TokenBatch
from steer.backend.graph_node import GraphNode
from steer.backend.loaded_model import LoadedModel
from steer.graph.inference import Traces
from steer.graph.node import Node, Trace

# Primes, so that a node's rows are not mistaken for its streams or heads.
_TOKEN_COUNT, _OUTPUT_COUNT = 7, 5
_CAPACITY = ContextCapacity(cell_count=256, sequence_count=2)


class _GraphRecorder:
    def __init__(self, weight_names: Container[str]) -> None:
        self._weight_names = weight_names
        self.watch_key = object()  # it records every node
        self._by_address: dict[int, Node] = {}
        self.nodes: list[Node] = []

    def _record_node(self, tensor: GraphNode) -> Node:
        if tensor.address not in self._by_address:
            name = tensor.name.decode(errors="replace")
            self._by_address[tensor.address] = Node(
                name=name,
                op=tensor.describe_op(),
                op_code=tensor.op,
                shape=tuple(tensor.ne),
                sources=tuple(
                    self._record_node(GraphNode.from_address(each))
                    for each in tensor.src
                    if each not in (None, tensor.address)
                ),  # a cast is its own source
                parameters=tensor.get_float_parameters(),
                is_weight=name in self._weight_names,
            )
        return self._by_address[tensor.address]

    def is_watched(self, node: GraphNode) -> bool:
        if node.is_computed:
            self.nodes.append(self._record_node(node))
        return False

    def process_node(self, node: GraphNode) -> bool:
        return True


def _record_trace(model: LoadedModel, context: Context, token_count: int) -> Trace:
    positions, recorder = np.arange(token_count), _GraphRecorder(model.weights)
    is_output = positions >= token_count - _OUTPUT_COUNT
    context.clear_memory()
    tokens = np.full(token_count, model.config.n_vocab - 1)
    context.decode_batch(TokenBatch(tokens, positions, [[0]] * token_count, is_output), recorder)
    return Trace(recorder.nodes, token_count, int(is_output.sum()))


def record_traces(model: LoadedModel) -> Traces:
    config = model.config
    with closing(Context(model, ContextType(has_callback=True, is_exact=False), _CAPACITY)) as context:
        flash = _record_trace(model, context, _TOKEN_COUNT)
    with closing(Context(model, ContextType(has_callback=True, is_exact=True), _CAPACITY)) as context:
        exact, single = _record_trace(model, context, _TOKEN_COUNT), _record_trace(model, context, 1)
        context.set_steering(dict.fromkeys(range(1, config.n_layers), np.zeros(config.width)), None, key=1)
        return Traces(exact, _record_trace(model, context, _TOKEN_COUNT), single, flash)
