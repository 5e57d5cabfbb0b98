"""The eval callback's work for one batch: apply interventions, copy rows, and stop when nothing is left."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.backend.context import TokenBatch
from steer.backend.graph_node import GraphNode
from steer.backend.weights import Weights
from steer.engine.adapter_hook import AdapterHook
from steer.engine.batching import Read
from steer.engine.matching import HookPointMatcher
from steer.engine.product_sharing import ProductSharingHook
from steer.engine.quantization_noise import QuantizationNoise
from steer.engine.request import BlockInput, Variant
from steer.errors import InputError, UnsupportedError
from steer.graph.layout import GraphLayout, SiteNode
from steer.interventions import Operation


class HookDispatcher:
    """`checkpoints` are watched only so that Ctrl-C is noticed there. `block_input` has a state for each row.

    Call `restore_graph` after the batch, since llama.cpp can reuse the graph.
    """

    def __init__(
        self,
        batch: TokenBatch,
        variants: Sequence[Variant],
        reads: Sequence[Read],
        *,
        layout: GraphLayout,
        weights: Weights,
        checkpoints: Sequence[HookPoint],
        noise: QuantizationNoise | None,
        block_input: BlockInput | None,
        sharing: ProductSharingHook | None,
    ) -> None:
        self._batch, self._layout, self._architecture = batch, layout, layout.architecture
        self._all_rows = np.arange(len(variants))
        self.output: dict[Read, Array] = {}
        self._needs_logits = any(read.hook_point.site == Site.LOGITS for read in reads)
        self._reads: dict[HookPoint, list[Read]] = defaultdict(list)
        for read in reads:
            if read.hook_point.site != Site.LOGITS:
                self._reads[read.hook_point].append(read)

        rows_by_key: dict[int, list[int]] = defaultdict(list)
        for row_index, variant in enumerate(variants):
            rows_by_key[variant.key].append(row_index)
        self._operations: dict[HookPoint, list[tuple[Array, Operation]]] = defaultdict(list)
        self._adapters = AdapterHook(weights)
        for rows in rows_by_key.values():
            row_indices, variant = np.array(rows), variants[rows[0]]
            for intervention in variant.interventions:
                self._operations[intervention.hook_point].append((row_indices, intervention.operation))
            if variant.adapter:
                self._adapters.add_adapter(row_indices, variant.adapter)
        self._noise_seeds = np.array(noise_seeds := [variant.noise_seed for variant in variants])
        self._noise = noise if any(noise_seeds) else None

        hook_points = {*self._reads, *self._operations, *checkpoints}
        self._sharing, shared_counts = sharing, sharing and sharing.shared_block_counts
        self.watch_key: object = hook_points, self._adapters.weight_names, bool(self._noise), shared_counts
        self._block_input, self._skipped_nodes = block_input, list[GraphNode]()
        if block_input:
            hook_points.add(block_input.hook_point)
            self.watch_key = object()  # every skipped node must be offered
        self._matcher = HookPointMatcher(layout, hook_points)

    def is_watched(self, node: GraphNode) -> bool:
        if self._block_input and node.is_computed:
            self._skipped_nodes.append(node)
            node.is_computed = False
            return self._matcher.match_node(node) == self._block_input.hook_point
        if self._sharing and self._sharing.truncate_product(node):
            return True
        if self._matcher.match_node(node) or self._adapters.is_adapted(node):
            return node.is_computed
        return bool(self._noise and self._noise.is_quantized_product(node.get_source_names()))

    def process_node(self, node: GraphNode) -> bool:
        if self._block_input:
            node.write_rows(self._block_input.states)
            self._block_input = None
        if self._sharing:
            self._sharing.copy_duplicates()
        if self._noise and self._noise.is_quantized_product(sources := node.get_source_names()):
            self._add_noise(self._noise, node, sources[0])
        if self._adapters.is_adapted(node):
            self._adapters.add_products(
                node, self._map_batch_rows(math.prod(node.ne[1:])), self._batch.tokens
            )
        hook_point = self._matcher.match_node(node)
        if hook_point in self._operations or hook_point in self._reads:
            self._process_hook_point(hook_point, node)
        return bool(self._reads) or self._needs_logits

    def restore_graph(self) -> None:
        for node in self._skipped_nodes:
            node.is_computed = True
        if self._sharing:
            self._sharing.restore_graph()

    def check_complete(self) -> None:
        """Raise if the graph had no node for a read, or for an intervention that could affect the logits."""
        if self._block_input:  # every node was skipped
            self._reads.setdefault(self._block_input.hook_point, [])
        if missed := self._reads or (self._operations if self._needs_logits else ()):
            site, layer = min(missed)
            raise UnsupportedError(
                f"the {self._architecture} architecture's graph has no {site} at layer {layer}"
            )

    def _get_present_rows(self, row_count: int) -> Array | None:
        """The batch rows that a tensor holds: all of them, or only the outputs. None if it is neither."""
        if row_count == len(self._batch.tokens):
            return self._all_rows
        output_rows = np.flatnonzero(self._batch.is_output)
        return output_rows if row_count == len(output_rows) else None

    def _map_batch_rows(self, row_count: int) -> Array | None:
        """For each batch row, its index in a tensor of `row_count` rows, or -1."""
        present_rows = self._get_present_rows(row_count)
        if present_rows is None or present_rows is self._all_rows:
            return present_rows
        tensor_indices = np.full(len(self._batch.tokens), -1)
        tensor_indices[present_rows] = np.arange(row_count)
        return tensor_indices

    def _add_noise(self, noise: QuantizationNoise, node: GraphNode, weight_name: bytes) -> None:
        """A product for each head or stream is left out. Those matrices are a small part of a model."""
        expert_count = node.ne[1] if b"_exps" in weight_name else 1
        rows = self._get_present_rows(math.prod(node.ne[1:]) // expert_count)
        is_table_lookup = weight_name.startswith(b"blk.") and node.describe_op() == "GET_ROWS"
        if rows is not None and len(rows) and not is_table_lookup:
            data = node.read_rows().reshape(len(rows), expert_count, -1)
            noise.add_noise(weight_name, node, data, self._noise_seeds[rows], self._batch.tokens[rows])
            node.write_rows(data)

    def _process_hook_point(self, hook_point: HookPoint, node: GraphNode) -> None:
        site_node, values = self._layout.nodes[hook_point], node.read_rows()
        if hook_point.site == Site.PATTERN:
            data = values.reshape(node.ne[2], node.ne[1], node.ne[0]).swapaxes(0, 1)  # (row, head, cell)
        else:
            data = _merge_streams(values, site_node)
        row_count = len(self._batch.tokens)
        if (tensor_indices := self._map_batch_rows(len(data))) is None:
            raise UnsupportedError(
                f"the {self._architecture} architecture does not keep one row per token at {hook_point.site}"
            )
        if operations := self._operations.pop(hook_point, None):
            for row_indices, operation in operations:
                indices = tensor_indices[row_indices]
                _apply_operation(
                    operation, data, indices if len(data) == row_count else indices[indices >= 0]
                )
            if data is not values:  # like a control vector in llama.cpp, the change goes to every stream
                _split_streams(values, site_node)[:] += (data - _merge_streams(values, site_node))[:, None]
            node.write_rows(values)
        for read in self._reads.pop(hook_point, ()):
            if ((indices := tensor_indices[read.row_indices]) < 0).any():
                raise UnsupportedError(
                    f"the {self._architecture} architecture drops rows before {hook_point.site}"
                )
            self.output[read] = data[indices]


def _split_streams(values: Array, node: SiteNode) -> Array:
    """A (row, stream, width) view."""
    if node.stream_order == "by_token":
        return values.reshape(-1, node.stream_count, node.width)
    return values.reshape(node.stream_count, -1, node.width).swapaxes(0, 1)


def _merge_streams(values: Array, node: SiteNode) -> Array:
    """The mean of hyper-connected streams. AltUp's other streams have their own bases, so only its first."""
    if node.stream_count == 1:
        return values
    streams = _split_streams(values, node)
    return streams.mean(1) if node.stream_order == "by_token" else streams[:, 0].copy()


def _apply_operation(operation: Operation, data: Array, indices: Array) -> None:
    if len(indices):
        rows = slice(None) if len(indices) == len(data) else indices  # a slice needs no copy
        transformed, shape = operation.transform_rows(data[rows]), (len(indices), data.shape[1])
        if np.shape(transformed) != shape:
            raise InputError(f"transform_rows must return the shape {shape}, not {np.shape(transformed)}")
        data[rows] = transformed
