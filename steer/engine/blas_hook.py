"""Replaces a batch's weight products in the eval callback: ggml skips the node, and BLAS fills it."""

from typing import Self

from steer.backend.blas import BlasMultiplier
from steer.backend.context import NodeObserver
from steer.backend.graph_node import GraphNode


class BlasHook:
    """Wraps `observer`, which sees the same nodes as it would alone. Use it as a context manager."""

    def __init__(self, observer: NodeObserver, multiplier: BlasMultiplier) -> None:
        self._observer, self._multiplier = observer, multiplier
        self.watch_key = object()  # every node must be offered
        self._skipped_node: GraphNode | None = None
        self._is_observed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._restore_node()  # after Ctrl-C no `process_node` follows, and the next batch may reuse the graph

    def is_watched(self, node: GraphNode) -> bool:
        self._is_observed = self._observer.is_watched(node)
        if self._multiplier.supports_node(node) and node.is_computed:
            node.is_computed = False
            self._skipped_node = node
            return True
        return self._is_observed

    def process_node(self, node: GraphNode) -> bool:
        if self._skipped_node:
            self._restore_node()
            self._multiplier.compute_node(node)
        return not self._is_observed or self._observer.process_node(node)

    def _restore_node(self) -> None:
        if self._skipped_node:
            self._skipped_node.is_computed = True
            self._skipped_node = None
