"""A graph's weight products, computed by numpy's BLAS where that is faster than llama.cpp on large batches.

On x86, llama.cpp has cache-blocked kernels for K-quants, but only register-blocked ones for floats and for
types with blocks of 32. On hundreds of rows, it is faster to expand such a matrix and multiply with BLAS.
Activations then stay in float32, so the result is also nearer to the float model's.
"""

import functools

import numpy as np

from steer.arrays import get_blas_architecture
from steer.backend.bindings import F32, llama
from steer.backend.config import MemoryType
from steer.backend.cpu_threads import run_in_parallel
from steer.backend.graph_node import GraphNode
from steer.backend.loaded_model import LoadedModel
from steer.backend.weights import Weight

_CHUNK_ROWS = 768
# Each type, with the CPU feature that gives llama.cpp a faster kernel for it.
_TYPES = frozendict(
    F32=None, F16="AMX_INT8", BF16="AVX512_BF16", Q8_0="AMX_INT8", Q5_1=None, Q5_0=None, Q4_1="AMX_INT8"
)
_AVX512_ARCHITECTURES = frozenset({"SkylakeX", "Cooperlake", "SapphireRapids"})
_AVX2_ARCHITECTURES = _AVX512_ARCHITECTURES | {"Haswell", "Zen"}


@functools.cache
def list_faster_types() -> frozenset[str]:
    """The weight types for BLAS. They follow from the CPU, since a timing would make results vary by run."""
    features = llama.llama_print_system_info().decode().split()
    architectures = _AVX512_ARCHITECTURES if "AVX512" in features else _AVX2_ARCHITECTURES
    if get_blas_architecture() not in architectures:
        return frozenset()
    return frozenset(name for name, feature in _TYPES.items() if feature not in features)


class BlasMultiplier:
    """The caller limits BLAS to one thread, since ggml's threads divide the work."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    @functools.cached_property
    def _weights(self) -> dict[bytes, Weight]:
        config = self._model.config
        # With a second backend a tensor may not be on the host, and recurrent memory takes small batches.
        is_supported = config.can_stop_early and config.memory_type is MemoryType.ATTENTION
        types = list_faster_types() if is_supported else frozenset()
        return {
            name.encode(): weight
            for name, weight in self._model.weights.items()
            if name.startswith("blk.") and weight.type_name in types
        }

    def supports_node(self, node: GraphNode) -> bool:
        """Whether `node` is a plain product of float32 rows with a whole matrix of the file."""
        if not node.is_product or not (weight := self._weights.get((matrix := node.get_source(0)).name)):
            return False
        inputs = node.get_source(1)
        return matrix.ne[:] == [weight.width, weight.height, 1, 1] and all(
            each.type == F32 and each.is_contiguous and all(each.ne) for each in (node, inputs)
        )

    def compute_node(self, node: GraphNode) -> None:
        weight = self._weights[node.get_source(0).name]
        inputs, outputs = node.get_source(1).view_rows(), node.view_rows()

        def multiply_rows(weight_rows: slice) -> None:
            for start in range(weight_rows.start, weight_rows.stop, _CHUNK_ROWS):
                stop = min(start + _CHUNK_ROWS, weight_rows.stop)
                np.matmul(inputs, weight.read_rows(start, stop).T, out=outputs[:, start:stop])

        run_in_parallel(multiply_rows, weight.height, self._model.config.threads)
