"""Greedy generation and teacher forcing from one run of a prompt, stopped once the outcome is known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from steer.architectures.sites import LOGITS
from steer.branches import Branches
from steer.engine.request import Request, StepOutput
from steer.model import Model
from steer.prompts import Prompt
from steer.sampling import GREEDY, SamplerChain
from steer.scoring import ContinuationScore, ScoreRequest, score_continuations, score_tokens
from steer.steering.steering import Steering

type Tokens = tuple[int, ...]


@dataclass(eq=False)
class Rollout:
    """A prompt to generate from, and continuations of it to score. `run_rollouts` fills in the results."""

    prompt: Prompt
    steering: Steering
    max_tokens: int
    is_decided: Callable[[list[int]], bool] = lambda tokens: False  # ends the generation with these tokens
    continuations: Sequence[Tokens] = ()

    tokens: list[int] = field(default_factory=list, init=False)
    scores: dict[Tokens, ContinuationScore] = field(default_factory=dict, init=False)
    # Of each of `tokens`, if one of the generation's own runs is the clean model's.
    clean_log_probabilities: list[float] = field(default_factory=list, init=False)


class _RolloutSampler:
    """Follows and scores `forced`. With none, it generates, and scores the continuations of one token."""

    hook_points = (LOGITS,)

    def __init__(self, model: Model, rollout: Rollout, forced: Tokens) -> None:
        branches = Branches(model, rollout.prompt, rollout.steering)
        steering, runs = branches.steering, branches.runs
        if forced:
            model.build_run(rollout.prompt, rollout.steering, forced)  # raises if they exceed the context
        max_tokens = branches.limit_new_tokens(len(forced) or rollout.max_tokens)
        self.request = Request(runs, sampler=self, max_tokens=max_tokens)
        self._processors = branches.build_processors(max_tokens)
        self._chain = SamplerChain(GREEDY, runs[0].tokens, max_tokens)
        self._rollout, self._steering, self._forced = rollout, steering, forced
        self._has_clean_run = not (branches.matches or steering.get_cfg_branches()[-1].changes_states)
        self._is_end_token = model.tokenizer.is_end_token
        self._step_scores: list[ContinuationScore] = []

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        rollout, step = self._rollout, len(self.request.tokens)
        logits = self._steering.blend_logits([output[LOGITS] for output in outputs]).copy()
        for processor in self._processors:
            processor.process_logits(logits)
        token = self._chain.sample_token(logits)  # raises if the logits are not finite
        if self._forced:
            token = self._forced[step]
            self._step_scores.append(score_tokens(logits[None], [token]))
            _, *columns = zip(*self._step_scores, strict=True)
            rollout.scores[self._forced] = ContinuationScore(self._forced, *map(np.concatenate, columns))
        else:
            for tokens in rollout.continuations if step == 0 else ():
                if len(tokens) == 1:
                    rollout.scores[tokens] = score_tokens(logits[None], tokens)
            if not self._is_end_token(token):
                self._accept_generated_token(token, outputs[-1])
        for processor in self._processors:
            processor.accept_token(token)
        return token

    def _accept_generated_token(self, token: int, last_output: StepOutput) -> None:
        rollout = self._rollout
        rollout.tokens.append(token)
        if self._has_clean_run:
            score = score_tokens(last_output[LOGITS][None], [token])
            rollout.clean_log_probabilities.append(float(score.log_probabilities[0]))
        if rollout.is_decided(rollout.tokens):
            self.request.finish_after_next_token()


def run_rollouts(model: Model, rollouts: Sequence[Rollout]) -> None:
    """Run all in shared batches. Adjacent rollouts share their prompt's rows where their steering allows."""
    model.prefetch_steering((rollout.prompt, rollout.steering) for rollout in rollouts)
    # A float model scores with a float32 cache, as in `rank`, and generates with 16 bits, as in `generate`.
    shares_cache = model.config.is_quantized
    requests = []
    for rollout in rollouts:
        longer = [each for each in dict.fromkeys(rollout.continuations) if shares_cache and len(each) > 1]
        requests += [_RolloutSampler(model, rollout, forced).request for forced in ((), *longer)]
    model.run_requests(requests, private=True)
    if not shares_cache:
        jobs = [(rollout, tokens) for rollout in rollouts for tokens in rollout.continuations]
        score_requests = [ScoreRequest(rollout.prompt, tokens, rollout.steering) for rollout, tokens in jobs]
        scores = score_continuations(model, score_requests, reuse_cache=False)
        for (rollout, tokens), score in zip(jobs, scores, strict=True):
            rollout.scores[tokens] = score
