"""A sampler that emits an answer, then the clean model's best tokens that one vector can also put on top."""

import itertools
from collections.abc import Sequence

import numpy as np

from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.arrays import Array, find_top_indices
from steer.engine.request import StepOutput
from steer.model import Model
from steer.recall.difference_constraints import DifferenceConstraints
from steer.recall.least_distance import MarginConstraint
from steer.recall.scores import ends_word, is_looped

_CANDIDATE_COUNT = 2000
_CONTINUATION_SLACK_PENALTY = 0.5


class ConstraintSampler:
    """Records, in `constraints`, what each step requires of the vector.

    With `no_repeat_ngram_size`, no n-gram of that size may recur, since a model that has begun to copy
    itself soon leaves no feasible alternative. The text has from `min_tokens` to `max_tokens` tokens.
    With `stop_at_conflict`, it ends at the first token that no vector can put on top with those before it.
    """

    def __init__(
        self,
        model: Model,
        answer: list[int],
        *,
        min_tokens: int,
        max_tokens: int,
        answer_margin: float,
        continuation_margin: float,
        static: bool,
        no_repeat_ngram_size: int,
        stop_at_conflict: bool,
    ) -> None:
        self._last_block = HookPoint(Site.RESID, model.n_layers - 1)
        self.hook_points = (LOGITS, self._last_block)
        self.constraints: list[MarginConstraint] = []
        self._model, self._answer, self._target = model, answer, model.tokenizer.decode(answer)
        self.min_tokens, self._max_tokens = min_tokens, max_tokens
        self._answer_margin, self._continuation_margin = answer_margin, continuation_margin
        self._is_static, self._no_repeat_ngram_size = static, no_repeat_ngram_size
        self._can_stop = stop_at_conflict and model.tokenizer.is_end_token(model.tokenizer.eos)
        self.is_truncated = False
        self.tokens: list[int] = []  # with the end token, if the model chose one
        self._offsets = DifferenceConstraints()

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        logits, state = outputs[0][LOGITS], outputs[0][self._last_block]
        norm_scale = float(self._model.unembedding.compute_norm_scale(state)[0])
        scores = logits * norm_scale  # before the final norm, where an offset is the same at every step
        is_answer = len(self.tokens) < len(self._answer)
        margin = self._answer_margin if is_answer else self._continuation_margin
        token = (
            self._answer[len(self.tokens)] if is_answer else self._select_token(scores, margin * norm_scale)
        )
        if self._is_static:
            if (
                self._can_stop
                and self._offsets.compute_violations(np.array([token]), scores, margin * norm_scale)[0]
            ):
                self.is_truncated = True
            self._offsets.add_step(token, scores, margin * norm_scale)
        slack_penalty = _CONTINUATION_SLACK_PENALTY if self._is_static and not is_answer else np.inf
        self.constraints.append(MarginConstraint(state, token, margin, slack_penalty))
        self.tokens.append(token)
        if self.is_truncated:
            token = self._model.tokenizer.eos
        if len(self.tokens) == self._max_tokens or self._model.tokenizer.is_end_token(token):
            self._offsets = DifferenceConstraints()  # frees a row of scores for each step
        return token

    def _select_token(self, scores: Array, margin: float) -> int:
        """The likeliest feasible token that repeats no n-gram, or else the least violating one."""
        suppressed = self._model.tokenizer.suppressed_tokens
        candidates = find_top_indices(scores, _CANDIDATE_COUNT + len(suppressed))
        candidates = candidates[~np.isin(candidates, suppressed)][:_CANDIDATE_COUNT]
        violations = self._offsets.compute_violations(candidates, scores, margin)
        preferred = (
            token for token in candidates[violations == 0].tolist() if not self._repeats_ngram(token)
        )
        ranked = candidates[np.argsort(violations, kind="stable")].tolist()
        return next(filter(self._is_allowed, itertools.chain(preferred, ranked)), ranked[0])

    def _repeats_ngram(self, token: int) -> bool:
        tokens, size = [*self.tokens, token], self._no_repeat_ngram_size
        return size > 0 and any(
            tokens[start : start + size] == tokens[-size:] for start in range(len(tokens) - size)
        )

    def _is_allowed(self, token: int) -> bool:
        if self._model.tokenizer.is_end_token(token):  # ending early would only hide a loop
            return len(self.tokens) >= self.min_tokens
        if len(self.tokens) == len(self._answer) and not ends_word(self._model, self._target, token):
            return False
        return not is_looped(self._model, [*self.tokens, token], self._target)
