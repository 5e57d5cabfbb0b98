"""The precision of a device's float matrix products, measured against float64.

The CPU rounds activations to the weights' type, and sums in float32. A GPU may do less: Metal multiplies
float32 in half precision, and CUDA uses TF32 and sums float16 products in 16 bits. An RPC server does not say
what its device is.
"""

from contextlib import ExitStack

import numpy as np

from steer.arrays import Array
from steer.backend import bindings
from steer.backend.bindings import ggml
from steer.backend.devices import Device
from steer.errors import LimitError, ModelError

_OUTPUT_WIDTH = 64
_ROW_COUNTS = (16, 128)  # a backend selects its kernel by the row count
_CONTEXT_BYTES = 2**20  # for three tensor headers and a graph
_FLOAT32_ERROR = 1e-5  # above that of any float32 sum of this length
_TOLERANCE = 1.25


def measure_excess_error(device: Device, ggml_type: int, width: int) -> float:
    """The relative RMS error of `device` on `width` columns of `ggml_type`, or 0 if it is as the CPU's."""
    rng = np.random.default_rng(0)
    matrix = bindings.round_to_type(rng.standard_normal((_OUTPUT_WIDTH, width), np.float32), ggml_type)
    inputs = rng.standard_normal((max(_ROW_COUNTS), width), np.float32)
    expected = inputs.astype(float) @ matrix.T

    def compute_error(product: Array | None) -> float:
        if product is None:
            return 0.0
        reference = expected[: len(product)]
        return float(np.linalg.norm(product - reference) / np.linalg.norm(reference))

    cpu_error = compute_error(bindings.round_to_type(inputs, ggml_type).astype(float) @ matrix.T)
    error = max(compute_error(_multiply(device, matrix, ggml_type, inputs[:count])) for count in _ROW_COUNTS)
    return error if error > _TOLERANCE * cpu_error + _FLOAT32_ERROR else 0.0


def _multiply(device: Device, matrix: Array, ggml_type: int, inputs: Array) -> Array | None:
    """`inputs @ matrix.T` on `device`. None if it has no such kernel: llama.cpp then uses the CPU's."""
    with bindings.guard_native_call(), ExitStack() as stack:
        context = ggml.ggml_init(bindings.InitParams(_CONTEXT_BYTES, None, True))
        stack.callback(ggml.ggml_free, context)
        matrix_tensor = ggml.ggml_new_tensor_2d(context, ggml_type, *matrix.shape[::-1])
        input_tensor = ggml.ggml_new_tensor_2d(context, bindings.F32, *inputs.shape[::-1])
        product_tensor = ggml.ggml_mul_mat(context, matrix_tensor, input_tensor)
        if not ggml.ggml_backend_dev_supports_op(device.pointer, product_tensor):
            return None
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, product_tensor)

        backend = ggml.ggml_backend_dev_init(device.pointer, None)
        stack.callback(ggml.ggml_backend_free, backend)
        buffer = backend and ggml.ggml_backend_alloc_ctx_tensors(context, backend)
        stack.callback(ggml.ggml_backend_buffer_free, buffer)
        if not buffer:
            raise LimitError(f"{device.name} has no free memory; --gpu-layers 0 uses only the CPU")
        for tensor, data in ((matrix_tensor, bindings.pack_rows(matrix, ggml_type)), (input_tensor, inputs)):
            ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        if ggml.ggml_backend_graph_compute(backend, graph):
            raise ModelError(f"{device.name} cannot multiply matrices: {bindings.get_native_error()}")
        product = np.empty((len(inputs), len(matrix)), np.float32)
        ggml.ggml_backend_tensor_get(product_tensor, product.ctypes.data, 0, product.nbytes)
        return product
