"""Directions projected through W_U to tokens: the last step of most analyses.

Scores are computed a block of rows at a time, so memory never holds a (row, vocabulary) array.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steer import limits, progress
from steer.analysis import gate
from steer.arrays import Array, compute_norm, compute_rank, divide_or_zero, find_top_indices, log_softmax
from steer.errors import InputError
from steer.graph.layout import Capability
from steer.model import Model
from steer.report.records import optional_field

_REFERENCE_RANK = 20  # under noise, a token must outscore the one at this rank, or at twice its own
_NOISE_MARGIN = 1.5  # by this multiple of the noise in their scores


@dataclass(frozen=True, kw_only=True)
class TokenScore:
    token: str
    id: int
    rank: int
    score: float  # the dot product with the token's row of W_U; in a logit lens, the logit
    energy: float  # the energy fraction divided by f*
    visibility: float  # the energy fraction divided by the threshold; 1 or more is signal
    prob: float | None = optional_field()  # in a logit lens


@dataclass(frozen=True, kw_only=True)
class Readout:
    """One direction's extreme tokens. The token lists of a zero direction are empty."""

    norm: float
    noise: float | None = None  # the quantisation error's norm, relative to `norm`
    signal: bool = False
    positive: Sequence[TokenScore] = ()
    negative: Sequence[TokenScore] = ()
    tracked: Sequence[TokenScore] = ()

    @property
    def has_probabilities(self) -> bool:
        return bool(self.positive) and self.positive[0].prob is not None


def compute_readouts(
    model: Model,
    directions: Array,
    errors: Array | None = None,
    *,
    top: int = 10,
    tracked_tokens: Sequence[Sequence[int]] | None = None,
    apply_final_norm: bool = False,
) -> list[Readout]:
    """A readout for each row of `directions`.

    Args:
        directions: (row, width).
        errors: (sample, row, width) samples of their quantisation error.
        top: Tokens per pole.
        tracked_tokens: Token ids to score, for each row.
        apply_final_norm: Treat each row as a hidden state, so that its scores are logits.
    """
    tracked = tracked_tokens or [()] * len(directions)
    if directions.shape[-1] != model.width:
        raise InputError(f"W_U reads vectors of width {model.width}, not {directions.shape[-1]}")
    token_count = len(directions) * (2 * top + len(tracked[0]))
    limits.check_count(token_count, limits.MAX_RESULT_TOKENS, "tokens in one result")
    model.layout.require_capability(Capability.LOGIT_LENS if apply_final_norm else Capability.UNEMBEDDING)
    unembedding = model.unembedding
    readouts = [Readout(norm=float(length)) for length in compute_norm(directions)]
    if apply_final_norm:
        normalized = unembedding.apply_final_norm(directions)
        errors = None if errors is None else unembedding.apply_final_norm(directions + errors) - normalized
        directions = normalized

    nonzero_indices = np.flatnonzero(compute_norm(directions))
    with progress.track_task("reading through W_U", len(nonzero_indices)) as advance:
        for start in range(0, len(nonzero_indices), unembedding.rows_per_block):
            block = nonzero_indices[start : start + unembedding.rows_per_block]
            if apply_final_norm or any(tracked):  # a probability or a rank depends on every score
                block_products = unembedding.project_rows(directions[block])
            else:
                block_products = unembedding.project_extremes(directions[block], _count_compared_tokens(top))
            for index, products in zip(block.tolist(), block_products, strict=True):
                row_errors = None if errors is None else errors[:, index]
                scores = _DirectionScores(model, directions[index], row_errors, products, apply_final_norm)
                readouts[index] = scores.build_readout(readouts[index].norm, top, tracked[index])
            advance(len(block))
    return readouts


def _count_compared_tokens(listed_count: int) -> int:
    """The tokens of a pole that the noise test of its first `listed_count` reads."""
    return max(_REFERENCE_RANK, 2 * listed_count) + 1


class _DirectionScores:
    """One direction's score for every token. `products` holds its dot products with the rows of W_U."""

    def __init__(
        self, model: Model, direction: Array, errors: Array | None, products: Array, as_logits: bool
    ) -> None:
        self._model, self._unembedding = model, model.unembedding
        self._direction, self._errors, self._products = direction, errors, products
        self._norm = float(compute_norm(direction))
        self._scores = self._unembedding.apply_bias_and_softcap(products) if as_logits else products
        self._probabilities = np.exp(log_softmax(self._scores)) if as_logits else None
        self._threshold = gate.compute_threshold(self._unembedding)
        self._f_star = gate.compute_f_star(self._unembedding)
        self._is_along_mean = gate.is_along_mean(self._unembedding, direction)

    def build_readout(self, input_norm: float, top: int, tracked_tokens: Sequence[int]) -> Readout:
        positive, negative = self._select_extreme_tokens(1, top), self._select_extreme_tokens(-1, top)
        listed_scores = {entry.id: entry for entry in positive + negative}
        errors = self._errors
        return Readout(
            norm=input_norm,
            noise=None if errors is None else float(np.sqrt((compute_norm(errors) ** 2).mean())) / self._norm,
            signal=any(entry.visibility >= 1 for entry in listed_scores.values()),
            positive=positive,
            negative=negative,
            tracked=[
                listed_scores.get(token) or self._score_unlisted_token(token) for token in tracked_tokens
            ],
        )

    def _score_unlisted_token(self, token: int) -> TokenScore:
        """Score a token outside both poles. Above the threshold, it takes the same noise test as they do."""
        rows = self._unembedding.gather_rows([token])
        [entry] = self._score_tokens([token], rows, [compute_rank(self._scores, token)], np.zeros(1))
        if entry.visibility < 1 or self._errors is None:
            return entry
        sign = 1 if self._products[token] > 0 else -1
        count = int(np.count_nonzero(sign * self._scores >= sign * self._scores[token]))
        return next(entry for entry in self._select_extreme_tokens(sign, count) if entry.id == token)

    def _select_extreme_tokens(self, sign: int, count: int) -> list[TokenScore]:
        tokens = find_top_indices(sign * self._scores, _count_compared_tokens(count))
        sorted_scores = sign * self._scores[tokens]
        rows = self._unembedding.gather_rows(tokens[: max(count, _REFERENCE_RANK)])
        noise_floors = np.zeros(len(tokens))
        if self._errors is not None:
            # Only the variance between tokens counts: an error that they all share changes no rank.
            score_errors = self._errors @ rows[:_REFERENCE_RANK].T
            deviation = np.sqrt(score_errors.var(1).mean())
            reference_ranks = np.maximum(_REFERENCE_RANK, 2 * np.arange(1, len(tokens) + 1))
            margins = sorted_scores - sorted_scores[np.minimum(reference_ranks, len(tokens) - 1)]
            noise_floors = np.maximum(sign * self._products[tokens] - margins + _NOISE_MARGIN * deviation, 0)
        # Tied tokens share a rank.
        offsets = (negated := -sorted_scores).searchsorted(negated, "left" if sign > 0 else "right")
        ranks = 1 + offsets if sign > 0 else 1 + len(self._scores) - offsets
        return self._score_tokens(
            tokens[:count].tolist(), rows[:count], ranks[:count].tolist(), noise_floors[:count]
        )

    def _score_tokens(
        self, tokens: list[int], rows: Array, ranks: list[int], noise_floors: Array
    ) -> list[TokenScore]:
        """`rows` holds the tokens' rows of W_U."""
        scales = self._norm * compute_norm(rows).astype(float)
        energies = divide_or_zero(self._products[tokens], scales) ** 2
        visibilities = energies / np.maximum(self._threshold, divide_or_zero(noise_floors, scales) ** 2)
        if self._is_along_mean:
            specific = gate.compute_specific_visibilities(self._unembedding, self._direction, rows)
            visibilities = np.minimum(visibilities, specific)
        return [
            TokenScore(
                token=self._model.tokenizer.get_label(token),
                id=token,
                rank=rank,
                score=self._scores.item(token),
                energy=energy / self._f_star,
                visibility=visibility,
                prob=None if self._probabilities is None else self._probabilities.item(token),
            )
            for token, rank, energy, visibility in zip(
                tokens, ranks, energies.tolist(), visibilities.tolist(), strict=True
            )
        ]
