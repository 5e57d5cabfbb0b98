"""Array functions that every layer shares. All operate on the last axis."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from threadpoolctl import ThreadpoolController

Array = NDArray[Any]


class CheckedWriteArray(np.ndarray[Any, Any]):
    """For libraries that call `tofile`: numpy's version ignores a write error in the final block."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(np.ascontiguousarray(self).view(np.uint8).data)


def compute_norm(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, with zero where `denominator` is zero."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def normalize_rows(vectors: Array) -> Array:
    return divide_or_zero(vectors, compute_norm(vectors)[..., None])


def compute_cosine(left: Array, right: Array) -> Array:
    return (normalize_rows(left) * normalize_rows(right)).sum(-1)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def find_top_indices(scores: Array, count: int) -> Array:
    """Return the indices of the `count` highest values of a one-dimensional array, in descending order."""
    count = min(count, len(scores))
    indices = np.argpartition(scores, -count)[-count:]
    return indices[np.lexsort((indices, -scores[indices]))]


def compute_rank(scores: Array, token: int) -> int:
    """Return the one-based rank of `token`: one plus the number of tokens with a higher score."""
    return 1 + int(np.count_nonzero(scores > scores[token]))


def compute_kl_divergence(p_logits: Array, q_logits: Array) -> Array:
    """Return KL(P || Q) in nats, from the logits of P and of Q."""
    log_p, log_q = log_softmax(p_logits), log_softmax(q_logits)
    return np.maximum((np.exp(log_p) * (log_p - log_q)).sum(-1), 0)


@functools.cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def get_blas_architecture() -> str | None:
    """The CPU family whose kernels OpenBLAS has selected, such as `Haswell`. None for another BLAS."""
    return next((library.get("architecture") for library in _get_blas_controller().info()), None)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread, because idle BLAS threads busy-wait on the cores that llama.cpp needs."""
    return _get_blas_controller().limit(limits=1)


def stack_padded(arrays: Sequence[Array], fill: float = 0.0) -> Array:
    """`np.stack`, after each array's axes are extended with `fill` to the largest of their sizes."""
    shape = np.max([array.shape for array in arrays], axis=0)
    return np.stack([
        np.pad(array, [(0, count) for count in shape - array.shape], constant_values=fill) for array in arrays
    ])  # fmt: skip
