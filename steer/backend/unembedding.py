"""W_U and the final norm, in numpy. A large W_U is read from the file a chunk at a time, never held."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from steer.architectures.sites import FINAL_NORM
from steer.arrays import Array, divide_or_zero, find_top_indices, limit_blas_threads, normalize_rows
from steer.backend.bindings import get_type_traits
from steer.backend.cpu_threads import multiply_packed, run_in_parallel
from steer.backend.weights import Weights
from steer.graph import steps
from steer.graph.layout import Capability, GraphLayout
from steer.graph.steps import Step, fold_affine_steps

_MAX_CACHED_BYTES = 160 * 2**20
_CHUNK_BYTES = 4 * 2**20
_MAX_UNCACHED_PASSES = 4
_MEAN_ROWS = 2048
_SCORE_BYTES = 48 * 2**20
_SUPER_BLOCK_SIZE = 256  # of K-quants and I-quants
_PACKED_CHUNK_ROWS = 8192
_ERROR_MARGIN = 4  # times the largest error among a pole's tokens: about eight standard deviations


class Unembedding:
    """W_U includes any constant by which the graph scales the logits, so that its products are in logits."""

    def __init__(self, weights: Weights, layout: GraphLayout, threads: int) -> None:
        layout.require_capability(Capability.UNEMBEDDING)
        head_steps = layout.nodes[FINAL_NORM].steps or ()
        [self._weight] = (weights[str(step.operand)] for step in head_steps if step.op == "matmul")
        self.n_vocab, self.width = self._weight.height, self._weight.width
        self.rows_per_block = max(1, _SCORE_BYTES // (4 * self.n_vocab))  # of scores held at once
        self._threads, self._pass_count = threads, 0
        self._is_large = 4 * self.n_vocab * self.width > _MAX_CACHED_BYTES
        self._cached_matrix: Array | None = None

        # softcap * tanh(x / softcap) has the slope 1 at 0, so all the steps fold into what precedes it.
        scale, bias = fold_affine_steps(head_steps, weights)
        self._scale, self.bias = scale[0, 0], np.broadcast_to(bias[0], self.n_vocab)
        has_softcap = any(step.op == "tanh" for step in head_steps)
        self.softcap = float(head_steps[-1].operand) if has_softcap else 0.0

        self._norm, *affine_steps = layout.final_norm_steps or [Step("rms_norm")]
        self.gain, self.shift = (
            np.broadcast_to(row, self.width) for [row] in fold_affine_steps(affine_steps, weights)
        )

    def gather_rows(self, tokens: Any) -> Array:
        """(token, width): rows of W_U."""
        return self._weight.gather_rows(tokens) * self._scale

    def project_rows(self, directions: Array) -> Array:
        """`directions @ W_U.T` for a block of rows."""
        directions = np.ascontiguousarray(directions, np.float32) * self._scale
        scores = np.empty((len(directions), self.n_vocab), np.float32)
        self._visit_chunks(lambda tokens, rows: np.matmul(directions, rows.T, out=scores[:, tokens]))
        return scores

    def project_unit_rows(self, directions: Array) -> Array:
        """`project_rows`, with each row of W_U at length 1. A zero row scores 0."""
        directions = np.ascontiguousarray(directions, np.float32) * np.sign(self._scale)
        scores = np.empty((len(directions), self.n_vocab), np.float32)

        def project_chunk(tokens: slice, rows: Array) -> None:
            scores[:, tokens] = divide_or_zero(directions @ rows.T, np.sqrt(np.vecdot(rows, rows)))

        self._visit_chunks(project_chunk)
        return scores

    def project_extremes(self, directions: Array, count: int) -> Array:
        """`project_rows`, where only each direction's `count` highest and lowest scores need to be exact.

        Expanding a K-quant takes longer than ggml's product with it, which rounds `directions`. So that
        product finds the tokens that could be extreme, and only their rows are expanded.
        """
        has_super_blocks = get_type_traits(self._weight.ggml_type).block == _SUPER_BLOCK_SIZE
        rescored_count = 2 * _ERROR_MARGIN * count * len(directions)
        if not (self._is_large and has_super_blocks and rescored_count < self.n_vocab):
            return self.project_rows(directions)
        scaled = directions * self._scale
        scores = np.empty((len(directions), self.n_vocab), np.float32)
        for start in range(0, self.n_vocab, _PACKED_CHUNK_ROWS):
            packed_rows = self._weight.map_rows(start, stop := start + _PACKED_CHUNK_ROWS)
            scores[:, start:stop] = multiply_packed(
                scaled, packed_rows, self._weight.ggml_type, self._threads
            )

        def rescore_rows(rows: slice) -> None:
            for direction, row_scores in zip(directions[rows], scores[rows], strict=True):
                for sign in (1, -1):
                    self._rescore_pole(direction, row_scores, sign, count)

        with limit_blas_threads():
            run_in_parallel(rescore_rows, len(directions), self._threads)
        return scores

    def _rescore_pole(self, direction: Array, scores: Array, sign: int, count: int) -> None:
        """Make `scores` exact for every token that could be among the `count` highest of `sign * scores`."""
        top_tokens = find_top_indices(sign * scores, count)
        exact_scores = self.gather_rows(top_tokens) @ direction
        margin = _ERROR_MARGIN * np.abs(exact_scores - scores[top_tokens]).max()
        is_candidate = sign * scores >= (sign * exact_scores).min() - margin
        scores[top_tokens], is_candidate[top_tokens] = exact_scores, False
        candidates = np.flatnonzero(is_candidate)
        for tokens in np.array_split(candidates, 1 + 4 * self.width * len(candidates) // _CHUNK_BYTES):
            scores[tokens] = self.gather_rows(tokens) @ direction

    def _visit_chunks(self, function: Callable[[slice, Array], object]) -> None:
        """Call `function` on each range of tokens and its unscaled rows. Each thread reads its own."""
        self._pass_count += 1
        if self._cached_matrix is None and self._pass_count > _MAX_UNCACHED_PASSES and not self._is_large:
            self._cached_matrix = self._weight.read_rows()  # small, and read repeatedly
        # The chunks are the same for any thread count and with the cached matrix, so the rounding is too.
        chunk_rows = _CHUNK_BYTES // (4 * self.width)
        starts = range(0, self.n_vocab, chunk_rows)

        def visit_range(chunk_indices: slice) -> None:
            buffer = np.empty((chunk_rows, self.width), np.float32)
            for start in starts[chunk_indices]:
                tokens = slice(start, start + chunk_rows)
                if self._cached_matrix is None:
                    function(tokens, self._weight.read_rows(tokens.start, tokens.stop, buffer))
                else:
                    function(tokens, self._cached_matrix[tokens])

        with limit_blas_threads():
            run_in_parallel(visit_range, len(starts), self._threads)

    @functools.cached_property
    def mean_direction(self) -> Array:
        """The unit vector along the mean row, from evenly spaced rows."""
        return normalize_rows(
            self.gather_rows(range(0, self.n_vocab, max(1, self.n_vocab // _MEAN_ROWS))).mean(0)
        )

    def center_rows(self, hidden: Array) -> Array:
        return steps.center_rows(hidden, self._norm)

    def compute_norm_scale(self, hidden: Array) -> Array:
        """What the final norm divides each state by."""
        return steps.compute_norm_scale(hidden, self._norm)

    def apply_final_norm(self, hidden: Array) -> Array:
        return self.center_rows(hidden) / self.compute_norm_scale(hidden) * self.gain + self.shift

    def apply_bias_and_softcap(self, scores: Array) -> Array:
        """Logits, from the projections of normalised states."""
        logits = scores + self.bias
        return self.softcap * np.tanh(logits / self.softcap) if self.softcap else logits

    def compute_logits(self, hidden: Array) -> Array:
        """What the model would predict if each of these rows were its last state."""
        return self.apply_bias_and_softcap(self.project_rows(self.apply_final_norm(hidden)))
