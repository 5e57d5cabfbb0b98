"""Applies adapters in the eval callback, so that rows with different ones can share a batch."""

from collections import defaultdict

from steer.arrays import Array
from steer.backend.graph_node import GraphNode
from steer.backend.weights import Weights
from steer.errors import UnsupportedError
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import EMBEDDING, LoraFactors


class AdapterHook:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._factors: dict[bytes, list[tuple[Array, LoraFactors]]] = defaultdict(list)  # by weight name

    def add_adapter(self, row_indices: Array, adapter: LoraAdapter) -> None:
        for name, factors in adapter.factors.items():
            self._factors[name.encode()].append((row_indices, factors))

    @property
    def weight_names(self) -> set[bytes]:
        return set(self._factors)

    def is_adapted(self, node: GraphNode) -> bool:
        return bool(self._factors) and node.get_ancestor_name((0,)) in self._factors

    def add_products(self, node: GraphNode, tensor_indices: Array | None, tokens: Array) -> None:
        """`tensor_indices` gives the node's row for each batch row, or -1. It is None if no rows match."""
        weight_name = node.get_ancestor_name((0,))
        name, weights = weight_name.decode(), self._weights
        is_lookup = name == EMBEDDING
        is_rotated = "prism.hadamard.version" in weights.metadata
        if (
            tensor_indices is None
            or weights[name].matrix_count > 1
            or is_rotated
            or not (is_lookup or node.describe_op() == "MUL_MAT")
        ):
            raise UnsupportedError(
                f"an adapter on this model's {name} works only when one prompt is generated with no CFG or "
                "other intervention, where llama.cpp applies it"
            )
        data, inputs = node.read_rows(), None if is_lookup else node.get_source(1).read_rows()
        # llama.cpp multiplies the product by the weight's scale after this node, but not the adapter's.
        scale = weights.read_vector(name.removesuffix("weight") + "scale")
        for row_indices, (a, b) in self._factors[weight_name]:
            rows = row_indices[tensor_indices[row_indices] >= 0]
            reduced = a.T[tokens[rows]] if inputs is None else inputs[tensor_indices[rows]] @ a.T
            data[tensor_indices[rows]] += (reduced if scale is None else reduced / scale) @ b.T
        node.write_rows(data)
