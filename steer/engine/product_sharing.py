"""Multiplies by each weight once for the rows of a batch that still have equal states.

Rows with the same tokens, such as CFG's two, are equal below the first block that is modified in either. The
duplicates go to the end of the batch. In those blocks each product omits them, and they get a copy of their
source's result. Every other node sees all rows, so the KV cache is complete and any sequence can reuse it.
"""

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from steer.backend.config import MemoryType, ModelConfig
from steer.backend.graph_node import GraphNode, ProductTruncation
from steer.backend.weights import Weights
from steer.engine.batching import Row
from steer.graph.layout import Capability, GraphLayout
from steer.graph.node import parse_block_index


def can_share_products(config: ModelConfig, layout: GraphLayout) -> bool:
    """Recurrent memory fixes the order of the rows, and another backend would not see a truncated node."""
    return (
        {Capability.SHARED_PRODUCTS, Capability.SHARED_BATCHES} <= layout.capabilities
        and config.memory_type is MemoryType.ATTENTION
        and config.can_stop_early
    )


def sort_duplicates_last(rows: list[Row]) -> list[Row]:
    """Set each row's `shared_block_count`, and sort by it. Parents still precede their children."""
    sources = _find_sources(rows)
    if len(sources) == len(rows):
        return rows
    child_counts: dict[int, int] = {}  # by sequence id
    for row in reversed(rows):
        node = row.node
        count = 0 if sources[node.text_digest] is row else node.unmodified_block_count
        row.shared_block_count = min(count, *(child_counts.get(each, count) for each in node.sequence_ids))
        child_counts |= dict.fromkeys(node.sequence_ids, row.shared_block_count)
    return sorted(rows, key=lambda row: row.shared_block_count)


def _find_sources(rows: Sequence[Row]) -> dict[bytes, Row]:
    """For each text, the first of the rows that stay unmodified longest."""
    ordered = sorted(rows, key=lambda row: -row.node.unmodified_block_count)
    return {row.node.text_digest: row for row in reversed(ordered)}


def list_block_matrices(weights: Weights, min_saved_multiplications: int) -> dict[bytes, tuple[int, int]]:
    """For each matrix of a block: its layer, and the fewest rows that are worth omitting."""
    return {
        name.encode(): (layer, 1 + min_saved_multiplications // (weight.height * weight.width))
        for name, weight in weights.items()
        if (layer := parse_block_index(name)) is not None and weight.height > 1
    }


class ProductSharingHook:
    """`rows` are from `sort_duplicates_last`, and `matrices` from `list_block_matrices`."""

    def __init__(self, rows: Sequence[Row], matrices: Mapping[bytes, tuple[int, int]]) -> None:
        self.shared_block_counts, self._matrices = [row.shared_block_count for row in rows], matrices
        indices, sources = {row: index for index, row in enumerate(rows)}, _find_sources(rows)
        self._source_indices = np.array([indices[sources[row.node.text_digest]] for row in rows])
        self._truncation: ProductTruncation | None = None

    def truncate_product(self, node: GraphNode) -> bool:
        """Omit the duplicate rows from `node` before it is computed, if it is a product that has enough."""
        self._truncation = node.truncation = node.truncation or self._create_truncation(node)
        if self._truncation:
            self._truncation.truncate_node()
        return bool(self._truncation)

    def _create_truncation(self, node: GraphNode) -> ProductTruncation | None:
        if not node.is_product or not (matrix := self._matrices.get(node.get_source(0).name)):
            return None
        (layer, min_omitted_count), row_count = matrix, len(self.shared_block_counts)
        distinct_count = bisect.bisect(self.shared_block_counts, layer)
        if row_count - distinct_count < min_omitted_count or node.ne[1:] != [row_count, 1, 1]:
            return None
        return ProductTruncation(node, distinct_count) if node.is_computed else None

    def copy_duplicates(self) -> None:
        """Complete the truncated product, if there is one."""
        if truncation := self._truncation:
            self.restore_graph()
            indices = self._source_indices[len(truncation.computed_rows) :]
            truncation.computed_rows.take(indices, 0, truncation.omitted_rows, "clip")  # "raise" would buffer

    def restore_graph(self) -> None:
        if self._truncation:
            self._truncation.restore_node()
            self._truncation = None
