"""Work on ggml's own CPU threads: a Python function, or a product with a quantised matrix.

After each node of a graph those threads busy-wait, so a second pool would compete with them for the cores.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from steer.arrays import Array
from steer.backend import bindings
from steer.backend.bindings import GgmlTensor, ggml

_CONTEXT_BYTES = 2**17  # for the tensor headers and the graph
_WORKSPACE_BYTES_PER_THREAD = 2**20  # the tiled kernel takes half of this
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_CustomOp = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _INT, _INT, _POINTER)


@contextmanager
def _create_context(workspace_bytes: int = 0) -> Iterator[int]:
    """A ggml context whose tensors own no data."""
    with bindings.guard_native_call():
        context = ggml.ggml_init(bindings.InitParams(_CONTEXT_BYTES + workspace_bytes, None, True))
        try:
            yield context
        finally:
            ggml.ggml_free(context)


def _compute_tensor(context: int, tensor: int, thread_count: int) -> None:
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, tensor)
    ggml.ggml_graph_compute_with_ctx(context, graph, thread_count)


def run_in_parallel(function: Callable[[slice], None], item_count: int, thread_count: int) -> None:
    """Call `function` on equal slices of `range(item_count)`, one for each thread, and raise what it raises.

    The calls overlap wherever they release the GIL, as numpy and ctypes do.
    """
    if min(thread_count, item_count) <= 1:
        function(slice(0, item_count))
        return
    errors: list[BaseException] = []

    def run_slice(_result: int, _source: int, thread_index: int, actual_count: int, _data: int) -> None:
        start, stop = (item_count * index // actual_count for index in (thread_index, thread_index + 1))
        try:
            if start < stop:
                function(slice(start, stop))
        except BaseException as error:  # ctypes would print it and continue
            errors.append(error)

    callback = _CustomOp(run_slice)
    with _create_context() as context:
        source = ggml.ggml_new_tensor_2d(context, bindings.F32, 1, 1)
        _compute_tensor(
            context, ggml.ggml_map_custom1(context, source, callback, thread_count, None), thread_count
        )
    if errors:
        raise errors[0]


def multiply_packed(inputs: Array, packed_rows: Array, ggml_type: int, thread_count: int) -> Array:
    """`inputs @ matrix.T`, for the (row, byte) data of a matrix. ggml rounds `inputs` to eight bits."""
    inputs = np.ascontiguousarray(inputs, np.float32)
    product = np.empty((len(inputs), len(packed_rows)), np.float32)
    with _create_context(inputs.nbytes + thread_count * _WORKSPACE_BYTES_PER_THREAD) as context:
        matrix_tensor = ggml.ggml_new_tensor_2d(context, ggml_type, inputs.shape[1], len(packed_rows))
        input_tensor = ggml.ggml_new_tensor_2d(context, bindings.F32, *inputs.shape[::-1])
        product_tensor = ggml.ggml_mul_mat(context, matrix_tensor, input_tensor)
        for tensor, array in (
            (matrix_tensor, packed_rows),
            (input_tensor, inputs),
            (product_tensor, product),
        ):
            GgmlTensor.from_address(tensor).data = array.ctypes.data
        _compute_tensor(context, product_tensor, thread_count)
    return product
