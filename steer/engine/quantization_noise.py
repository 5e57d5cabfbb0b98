"""A simulation of quantisation error, from the quantised file alone.

The original weights are not in the file, but the size of their rounding error follows from the type and from
each block's largest weight. A noisy run adds a random error of that size to every quantised matrix, the
same one for every prompt. It also rounds its activations differently, as any changed input does. So a noisy
run minus the plain run is a sample of the error: measured for activations, and estimated for weights.

A float matrix gets an error too if a device multiplies it less precisely than the CPU, of the measured size.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from steer.arrays import Array, divide_or_zero
from steer.backend import bindings
from steer.backend.cpu_threads import run_in_parallel
from steer.backend.graph_node import GraphNode
from steer.backend.loaded_model import LoadedModel
from steer.backend.weights import Weight, Weights

type _Block = tuple[slice, Array, Array]  # rows with one seed, and its two projections

_BLOCK_SIZE = 32
_ERROR_RANK = 64  # the error matrix is a random projection to this size and back, which keeps it cheap
_BAND_COUNT, _ROWS_PER_BAND = 12, 4
_OFFSET_COUNT = 4096  # matrices take their random signs from one pool, each at its own offset
_MAX_POOL_LENGTH = 2**16
_TILE_ROWS, _TILE_COLUMNS = 64, 2048
_MIN_PARALLEL_FLOATS = 2**16  # below this, starting the threads takes longer
_EMBEDDING = b"token_embd.weight"
# `measure_relative_error` of the types whose quantiser first builds a lookup table, which takes up to 13 s.
PRECOMPUTED_ERRORS = frozendict(
    iq1_s=0.2031, iq1_m=0.2442, iq2_xxs=0.1429, iq2_xs=0.1252, iq2_s=0.1114, iq3_xxs=0.08948, iq3_s=0.07045
)
_RMS_OVER_BLOCK_MAXIMUM = 0.418  # of normally distributed weights


def _compute_block_maxima(rows: Array) -> Array:
    return np.abs(rows).reshape(len(rows), -1, _BLOCK_SIZE).max(-1)


@functools.cache
def measure_relative_error(ggml_type: int) -> float:
    """A type's RMS rounding error over its blocks' RMS maximum, found by quantising random numbers."""
    sample = np.random.default_rng(0).standard_normal((16, 1024), np.float32)
    error = bindings.round_to_type(sample, ggml_type) - sample
    return float(np.sqrt((error**2).mean() / (_compute_block_maxima(sample) ** 2).mean()))


def _get_relative_error(weight: Weight, device_error: float = 0.0) -> float:
    """The error of quantisation and of the device together, in the unit of `measure_relative_error`."""
    type_name, error = bindings.get_type_traits(weight.original_type).name.decode(), 0.0
    if weight.was_quantized:
        error = PRECOMPUTED_ERRORS.get(type_name) or measure_relative_error(weight.original_type)
    return math.hypot(error, _RMS_OVER_BLOCK_MAXIMUM * device_error)


def _estimate_error_profile(weight: Weight, relative_error: float) -> tuple[Array, Array]:
    """The RMS rounding error of a weight as (factor for its row) x (factor for its column), from a sample.

    Rows are sampled in bands, because a fused matrix holds queries, keys and values of different sizes.
    """
    sample_count = _BAND_COUNT * _ROWS_PER_BAND
    sample = weight.gather_rows((np.arange(sample_count) + 0.5) * weight.height / sample_count)
    squares = _compute_block_maxima(sample) ** 2
    bands = np.median(squares.mean(1).reshape(_BAND_COUNT, -1), axis=1)
    columns = divide_or_zero(squares, squares.mean(1, keepdims=True)).mean(0)
    row_factors = np.sqrt(bands)[np.arange(weight.height) * _BAND_COUNT // weight.height]
    return relative_error * row_factors, np.repeat(np.sqrt(columns), _BLOCK_SIZE)


def _split_range(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def _split_noisy_rows(seeds: Array) -> list[tuple[int, slice]]:
    """Blocks of adjacent rows with one seed above 0."""
    blocks, stop = [], 0
    for seed, rows in itertools.groupby(seeds.tolist()):
        first, stop = stop, stop + len(list(rows))
        if seed:
            blocks += [(seed, block) for block in _split_range(first, stop, _TILE_ROWS)]
    return blocks


class QuantizationNoise:
    """`device_errors` gives the relative error of products with the float matrices that it names."""

    def __init__(self, weights: Weights, device_errors: Mapping[str, float], thread_count: int = 1) -> None:
        self._device_errors, self._thread_count = device_errors, thread_count
        self._weights = {
            name.encode(): weight
            for name, weight in weights.items()
            if (weight.was_quantized or name in device_errors)
            and not weight.width % _BLOCK_SIZE
            and (weight.matrix_count == 1 or "_exps" in name)  # other stacks give no row for each token
        }
        self._error_profiles: dict[bytes, tuple[Array, Array]] = {}

    @functools.cached_property
    def _sign_pool(self) -> Array:
        """Random signs, enough for the largest matrix of a block."""
        matrices = [weight for name, weight in self._weights.items() if name.startswith(b"blk.")]
        lengths = (max(matrix.width, min(matrix.height, _MAX_POOL_LENGTH)) for matrix in matrices)
        shape = _ERROR_RANK, max(lengths, default=_MAX_POOL_LENGTH) + _OFFSET_COUNT
        return (2 * np.random.default_rng(0).integers(0, 2, shape, np.int8) - 1).astype(np.float32)

    def is_quantized_product(self, source_names: list[bytes]) -> bool:
        """Whether a node with these inputs multiplies by an inexact matrix, or looks up embeddings."""
        if len(source_names) < 2 or source_names[0] not in self._weights:
            return False
        return source_names[0].startswith(b"blk.") or source_names == [_EMBEDDING, b"inp_tokens"]

    def add_noise(
        self, weight_name: bytes, node: GraphNode, data: Array, seeds: Array, tokens: Array
    ) -> None:
        """Add the error to those (token, expert, width) rows of `data` whose seed is above 0."""
        if weight_name == _EMBEDDING:
            relative_error = _get_relative_error(self._weights[weight_name])
            for row in np.flatnonzero(seeds):
                sample = np.random.default_rng([seeds[row], tokens[row]]).standard_normal(data.shape[2])
                data[row] += (
                    relative_error * np.repeat(_compute_block_maxima(data[row]), _BLOCK_SIZE) * sample
                )
        elif node.get_source(1).is_contiguous:
            self._add_matrix_noise(weight_name, node.get_source(1).read_rows(), data, seeds)

    def _add_matrix_noise(self, weight_name: bytes, inputs: Array, data: Array, seeds: Array) -> None:
        if weight_name not in self._error_profiles:
            weight = self._weights[weight_name]
            relative_error = _get_relative_error(weight, self._device_errors.get(weight_name.decode(), 0.0))
            self._error_profiles[weight_name] = _estimate_error_profile(weight, relative_error)
        row_factors, column_factors = self._error_profiles[weight_name]
        input_width, output_width = len(column_factors), data.shape[2]
        inputs = inputs.reshape(len(data), -1, input_width)
        output_factors = (row_factors[:output_width] / _ERROR_RANK**0.5).astype(np.float32)
        blocks = [(rows, *self._select_signs(weight_name, seed)) for seed, rows in _split_noisy_rows(seeds)]
        tile_count = math.ceil(input_width / _TILE_COLUMNS)
        partial_sums = np.zeros((tile_count, *inputs.shape[:2], _ERROR_RANK), np.float32)

        def project_down(block: _Block, columns: slice) -> None:
            rows, down, _ = block
            scaled = inputs[rows, :, columns] * column_factors[columns]
            target = partial_sums[columns.start // _TILE_COLUMNS, rows].reshape(-1, _ERROR_RANK)
            np.matmul(scaled.reshape(len(target), -1), down[:, columns].T, out=target)

        def project_up(block: _Block, columns: slice) -> None:
            rows, _, up = block
            error = projected[rows].reshape(-1, _ERROR_RANK) @ up[:, columns] * output_factors[columns]
            data[rows, :, columns] += error.reshape(len(projected[rows]), -1, error.shape[1])

        self._map_tiles(project_down, blocks, input_width)
        projected = partial_sums.sum(0)
        self._map_tiles(project_up, blocks, output_width)

    def _select_signs(self, weight_name: bytes, seed: int) -> tuple[Array, Array]:
        """The projections down from the input and up to the output, with spare columns."""
        checksum = zlib.crc32(weight_name, seed * 0x9E3779B1 % 2**32)
        down_offset, up_offset = divmod(checksum % _OFFSET_COUNT**2, _OFFSET_COUNT)
        return self._sign_pool[:, down_offset:], self._sign_pool[:, up_offset:]

    def _map_tiles(self, function: Callable[[_Block, slice], None], blocks: list[_Block], width: int) -> None:
        """Call `function` on each block and range of columns. The rounding is that of any thread count."""
        tiles = list(itertools.product(blocks, _split_range(0, width, _TILE_COLUMNS)))

        def process_tiles(indices: slice) -> None:
            for tile in tiles[indices]:
                function(*tile)

        float_count = width * sum(rows.stop - rows.start for rows, *_ in blocks)
        run_in_parallel(
            process_tiles, len(tiles), self._thread_count if float_count >= _MIN_PARALLEL_FLOATS else 1
        )


def create_noise(model: LoadedModel) -> QuantizationNoise | None:
    """The model's rounding error, or None if it has none worth estimating."""
    has_error = model.weights.was_quantized or model.device_errors
    return QuantizationNoise(model.weights, model.device_errors, model.config.threads) if has_error else None
