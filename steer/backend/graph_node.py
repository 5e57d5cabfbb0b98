"""A node of llama.cpp's compute graph, as the eval callback sees it."""

import ctypes
from collections.abc import Iterable

import numpy as np

from steer.arrays import Array
from steer.backend.bindings import F32, GgmlTensor, find_op_code, ggml
from steer.errors import UnsupportedError

_FLAG_COMPUTE = 16
_HostMemory = ctypes.c_char * 2**40  # one array type for all sizes, since ctypes is slow to create them


class GraphNode(GgmlTensor):
    """Valid only during the callback: llama.cpp reuses the memory for later nodes."""

    truncation: ProductTruncation | None = None  # kept for later batches that reuse the graph

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    @property
    def is_computed(self) -> bool:
        """False for an input branch that this batch does not select."""
        return bool(self.flags & _FLAG_COMPUTE)

    @is_computed.setter
    def is_computed(self, value: bool) -> None:
        self.flags: int = self.flags | _FLAG_COMPUTE if value else self.flags & ~_FLAG_COMPUTE

    @property
    def source_name(self) -> bytes:
        """The tensor's name. For a copy from another backend, named `backend#name#0`, the original's."""
        name = self.name
        return name.split(b"#")[1] if b"#" in name else name

    @property
    def is_product(self) -> bool:
        return self.op == find_op_code("MUL_MAT")

    def describe_op(self) -> str:
        return ggml.ggml_op_desc(self.address).decode()

    def get_float_parameters(self) -> tuple[float, ...]:
        return tuple((ctypes.c_float * 2).from_buffer_copy(self.op_params))

    def get_source_names(self) -> list[bytes]:
        """The names of the first two inputs."""
        return [GraphNode.from_address(source).source_name for source in self.src[:2] if source]

    def get_ancestor_name(self, path: Iterable[int]) -> bytes:
        """The name of the tensor reached through `src[i]` for each i in `path`, or empty if there is none."""
        node = self
        for index in path:
            if not node.src[index]:
                return b""
            node = node.get_source(index)
        return node.source_name

    def get_source(self, index: int) -> GraphNode:
        return GraphNode.from_address(self.src[index])

    @property
    def is_contiguous(self) -> bool:
        return ggml.ggml_is_contiguous(self.address)

    def read_rows(self) -> Array:
        """A (row, width) copy of the computed values, from any device."""
        if self.type != F32 or not self.is_contiguous:
            raise UnsupportedError(f"the tensor {self.name.decode()} is not plain float32 rows in this model")
        width, *outer = self.ne
        rows = np.empty((outer[0] * outer[1] * outer[2], width), np.float32)
        if rows.size:
            ggml.ggml_backend_tensor_get(self.address, rows.ctypes.data, 0, rows.nbytes)
        return rows

    def view_rows(self) -> Array:
        """A (row, width) view of a contiguous float32 tensor in host memory."""
        width, *outer = self.ne
        return np.ndarray(
            (outer[0] * outer[1] * outer[2], width), np.float32, _HostMemory.from_address(self.data)
        )

    def write_rows(self, rows: Array) -> None:
        """Store the array from `read_rows`, after it was changed in place."""
        if rows.size:
            ggml.ggml_backend_tensor_set(self.address, rows.ctypes.data, 0, rows.nbytes)


class ProductTruncation:
    """Makes the CPU compute only the first `row_count` rows of a matrix product, until it is restored."""

    def __init__(self, node: GraphNode, row_count: int) -> None:
        rows = node.view_rows()
        self.computed_rows, self.omitted_rows = rows[:row_count], rows[row_count:]
        self._header = memoryview(_HostMemory.from_address(node.address)).cast("B")[: ctypes.sizeof(node)]
        # The input may not be computed yet, so the product gets a truncated copy of its header.
        truncated, self._input = map(GraphNode.from_buffer_copy, (node, node.get_source(1)))
        for tensor in (truncated, self._input):
            tensor.ne[1] = row_count
            tensor.nb[2] = tensor.nb[3] = tensor.nb[1] * row_count
        truncated.src[1] = self._input.address
        self._original_header, self._truncated_header = bytes(node), bytes(truncated)

    def truncate_node(self) -> None:
        self._header[:] = self._truncated_header

    def restore_node(self) -> None:
        self._header[:] = self._original_header
