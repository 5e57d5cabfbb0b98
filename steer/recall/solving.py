"""Vectors solved to force a target. Like a bias they are given the answer: they force, they do not teach."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from steer import progress, prompts
from steer.architectures.sites import HookPoint, Site
from steer.engine.request import Run
from steer.errors import InputError
from steer.generation import Generation, GenerationRequest, run_generations
from steer.graph.layout import Capability
from steer.model import Model
from steer.prompts import Prompt
from steer.recall.constraint_sampler import ConstraintSampler
from steer.recall.least_distance import MarginConstraint, solve_shortest_vector
from steer.recall.scores import is_exact, is_looped
from steer.recall.spelling import find_alternative_tokenization
from steer.repetition import LOOP_WINDOW_TOKENS
from steer.scoring import ScoreRequest, score_continuations
from steer.steering.steering import CLEAN, Steering
from steer.steering.vector import ControlVector, resolve_steerable_layers
from steer.validation import validate_arguments

# Margins in logits, for the answer and for its continuation. They cover the difference between runs, which is
# larger where llama.cpp rounds activations.
_FLOAT_MARGINS, _QUANTIZED_MARGINS = (0.3, 0.15), (1.0, 0.6)
_MIN_MARGIN = 0.03  # a narrower one is lost to rounding
_MIN_CONFIRMED_MARGIN = 0.05  # with a narrower one, decoding could give another token than teacher forcing
_MAX_SOLVES = 5
_FREE_BATCH_ROWS = 3  # a decoding step is bound by memory, so this many rows cost little more than one
_FORCING_BIAS = 1e4


class _Attempt(NamedTuple):
    """How to plan the text. A plan with a conflict usually loops, so it is completed last."""

    no_repeat_ngram_size: int
    stop_at_conflict: bool


_ATTEMPTS = (_Attempt(0, True), _Attempt(3, True), _Attempt(2, True), _Attempt(1, False), _Attempt(1, False))


@dataclass(frozen=True)
class Solution:
    """What `solve` returns.

    Attributes:
        steering: The solved vector, or one for each token.
        generation: What the real model generates under it.
        reached: Whether that starts with the target exactly.
        looped: Whether it loops.
    """

    steering: Steering = field(repr=False)
    generation: Generation
    reached: bool
    looped: bool


class _SolverState:
    """The attempts for one target."""

    def __init__(self, model: Model, prompt: Prompt, target: str, static: bool) -> None:
        self._model, self.target, self._is_static = model, target, static
        self._prompt, self.prompt_tokens = prompt, model.encode(prompt)
        self._answer = model.encode_continuation(prompt, target)
        margins = _QUANTIZED_MARGINS if model.config.is_quantized else _FLOAT_MARGINS
        self._margin, self._continuation_margin = margins
        self.max_tokens = max(LOOP_WINDOW_TOKENS, len(self._answer) + 1)
        self.min_tokens: int | None = None if static else 0  # the length of the text that a bias gives
        self.best_solution: Solution | None = None
        self._best_quality = (False, False)
        self._attempts = deque(_ATTEMPTS)
        self._plans: dict[_Attempt, ConstraintSampler] = {}
        self._solved_plans: set[tuple[object, ...]] = set()

    @property
    def is_done(self) -> bool:
        return not self._attempts or len(self._solved_plans) == _MAX_SOLVES

    def build_request(self, steering: Steering, known_tokens: Sequence[int] = ()) -> GenerationRequest:
        """The rest of the generation that starts with `known_tokens`."""
        tokens = [*self.prompt_tokens, *known_tokens]
        return GenerationRequest(tokens, steering, self.max_tokens - len(known_tokens))

    def build_plan_requests(self, lookahead: int) -> list[GenerationRequest]:
        """If the next attempt has no plan, a request for it. After a failure, for `lookahead` attempts."""
        if self._attempts[0] in self._plans:
            return []
        count = lookahead if self._is_static and self._attempts[0] != _ATTEMPTS[0] else 1
        # One token past the answer ends its last word.
        max_tokens = self.max_tokens if self._is_static else len(self._answer) + 1
        self._plans = {
            attempt: ConstraintSampler(
                self._model,
                self._answer,
                min_tokens=self.min_tokens or 0,
                max_tokens=max_tokens,
                answer_margin=self._margin,
                continuation_margin=self._continuation_margin,
                static=self._is_static,
                **attempt._asdict(),
            )
            for attempt in itertools.islice(self._attempts, count)
        }
        return [
            GenerationRequest(self.prompt_tokens, CLEAN, max_tokens, plan) for plan in self._plans.values()
        ]

    @property
    def planned_length(self) -> int | None:
        """The next plan's token count, if the model ended it."""
        tokens = self._plans[self._attempts[0]].tokens
        return len(tokens) - 1 if self._model.tokenizer.is_end_token(tokens[-1]) else None

    def pop_plan(self) -> ConstraintSampler | None:
        """The next plan, unless it is not worth solving."""
        ends_early = self.planned_length is not None and self.planned_length < (self.min_tokens or 0)
        if ends_early and self._plans[self._attempts[0]].min_tokens != self.min_tokens:
            self._plans.clear()  # they were made before `min_tokens` was measured
            return None
        attempt = self._attempts.popleft()
        plan = self._plans[attempt]
        if plan.is_truncated:
            self._attempts.append(attempt._replace(stop_at_conflict=False))
        # A conflict within the answer is left to the solver, whose failure relaxes the constraints.
        has_late_conflict = plan.is_truncated and len(plan.tokens) > len(self._answer)
        if has_late_conflict or (key := (self._margin, *plan.tokens)) in self._solved_plans:
            return None
        self._solved_plans.add(key)
        return plan

    def solve_constraints(self, constraints: list[MarginConstraint]) -> Steering | None:
        model = self._model
        about = {
            "method": "solved",
            "prompt": prompts.render_prompt(model.tokenizer, self._prompt),
            "target": self.target,
        }
        vectors = []
        for group in [constraints] if self._is_static else [[constraint] for constraint in constraints]:
            if (direction := solve_shortest_vector(model.unembedding, group)) is None:
                return None
            vectors.append(ControlVector.create_for_model(model, {model.n_layers - 1: direction}, **about))
        return Steering(vectors[0]) if self._is_static else Steering(stepwise=vectors)

    def record_attempt(self, steering: Steering, generation: Generation) -> None:
        """Keep the best attempt. A miss doubles the margin."""
        reached = is_exact(generation.text, self.target)
        looped = is_looped(self._model, generation.tokens, self.target)
        is_short = generation.stop == "end" and len(generation.tokens) < (self.min_tokens or 0)
        quality = reached, not (self._is_static and (looped or is_short))
        if not self.best_solution or quality > self._best_quality:
            self.best_solution, self._best_quality = Solution(steering, generation, reached, looped), quality
        if all(quality):
            self._attempts.clear()
        elif not reached:
            self._margin *= 2
            self._plans.clear()

    def record_infeasible(self) -> None:
        self._attempts = deque(_ATTEMPTS if self._relax_constraints() else ())
        self._plans.clear()

    def _relax_constraints(self) -> bool:
        """Retokenise the answer, or narrow the margin until it is feasible. False if neither helps."""
        while self._margin > _MIN_MARGIN:
            if self._is_static:
                tokens = find_alternative_tokenization(
                    self._model, self.prompt_tokens, self._answer, self._margin
                )
                if tokens and tokens != self._answer:
                    self._answer, self.max_tokens = tokens, max(self.max_tokens, len(tokens) + 1)
                    return True
            self._margin /= 3
            if not self._is_static or self._is_answer_feasible():
                return True
        return False

    def _is_answer_feasible(self) -> bool:
        """The continuation has only soft constraints, so it need not be generated to decide this."""
        tokens, last_block = (
            [*self.prompt_tokens, *self._answer[:-1]],
            HookPoint(Site.RESID, self._model.n_layers - 1),
        )
        run = Run(tokens, range(len(self.prompt_tokens) - 1, len(tokens)))
        states = self._model.capture_rows([run], [last_block])[last_block]
        constraints = [
            MarginConstraint(*each, self._margin) for each in zip(states, self._answer, strict=True)
        ]
        return solve_shortest_vector(self._model.unembedding, constraints) is not None


class _Candidate(NamedTuple):
    state: _SolverState
    steering: Steering
    planned_tokens: list[int]


def _measure_min_tokens(model: Model, states: Sequence[_SolverState]) -> None:
    """Most texts fill the window, so the text after a bias is generated only for those that end sooner."""
    unmeasured = [state for state in states if state.min_tokens is None]
    requests = [state.build_request(Steering(bias={state.target: _FORCING_BIAS})) for state in unmeasured]
    for state, generation in zip(unmeasured, run_generations(model, requests), strict=True):
        state.min_tokens = len(generation.tokens)


def _confirm_plans(model: Model, candidates: Sequence[_Candidate]) -> list[list[int]]:
    """For each candidate, the planned tokens that greedy decoding gives, found by teacher forcing."""
    requests = [ScoreRequest(state.prompt_tokens, tokens, steering) for state, steering, tokens in candidates]
    return [
        list(score.tokens[: np.cumprod(score.margins > _MIN_CONFIRMED_MARGIN).sum()])
        for score in score_continuations(model, requests, exact=False, reuse_cache=False)
    ]


def _generate_texts(model: Model, candidates: Sequence[_Candidate], *, static: bool) -> list[Generation]:
    """What each candidate generates. Only the tokens after those that are confirmed are decoded."""
    # A quantised model amplifies a batch's rounding, and stepwise vectors count from the prompt.
    can_confirm = static and not model.config.is_quantized
    prefixes = _confirm_plans(model, candidates) if can_confirm else [[] for _ in candidates]
    generations, requests = {}, {}
    for index, ((state, steering, _), tokens) in enumerate(zip(candidates, prefixes, strict=True)):
        if tokens and model.tokenizer.is_end_token(tokens[-1]):
            tokens.pop()
            generations[index] = Generation("", [], "end")
        elif len(tokens) == state.max_tokens:
            generations[index] = Generation("", [], "length")
        else:
            del tokens[model.context_length - len(state.prompt_tokens) :]
            requests[index] = state.build_request(steering, tokens)
    generations |= zip(requests, run_generations(model, list(requests.values())), strict=True)
    texts = [[*tokens, *generations[index].tokens] for index, tokens in enumerate(prefixes)]
    return [
        Generation(model.tokenizer.decode(tokens), tokens, generations[index].stop)
        for index, tokens in enumerate(texts)
    ]


def _run_round(model: Model, states: Sequence[_SolverState], *, static: bool) -> None:
    """Make one attempt for each of `states`."""
    lookahead = max(1, _FREE_BATCH_ROWS // len(states))
    run_generations(model, [*state.build_plan_requests(lookahead) for state in states])
    _measure_min_tokens(model, [state for state in states if state.planned_length is not None])
    candidates = []
    for state in states:
        if not (plan := state.pop_plan()):
            continue
        if steering := state.solve_constraints(plan.constraints):
            candidates.append(_Candidate(state, steering, plan.tokens))
        else:
            state.record_infeasible()
    results = list(zip(candidates, _generate_texts(model, candidates, static=static), strict=True))
    _measure_min_tokens(model, [each.state for each, generation in results if generation.stop == "end"])
    for (state, steering, _), generation in results:
        state.record_attempt(steering, generation)


def solve_many(model: Model, jobs: Sequence[tuple[Prompt, str]], *, static: bool) -> list[Solution]:
    """Solve each (prompt, target), confirm it in the real model, and retry where it fails."""
    model.layout.require_capability(Capability.LOGIT_LENS)
    resolve_steerable_layers(model, -1)
    states = [_SolverState(model, prompt, target, static) for prompt, target in jobs]
    with progress.track_task("solving", len(states)) as advance:
        while active := [state for state in states if not state.is_done]:
            _run_round(model, active, static=static)
            advance(sum(state.is_done for state in active))
    unsolved = [state for state in states if not state.best_solution]
    generations = run_generations(model, [state.build_request(CLEAN) for state in unsolved])
    for state, generation in zip(unsolved, generations, strict=True):
        state.best_solution = Solution(
            CLEAN, generation, False, is_looped(model, generation.tokens, state.target)
        )
    return [state.best_solution for state in states if state.best_solution]


@validate_arguments
def solve(model: Model, prompt: Prompt, target: str, *, static: bool = True) -> Solution:
    """The smallest last-layer steering that makes the model continue `prompt` with `target`.

    Args:
        model: The model.
        prompt: Text, a `Chat` or token ids.
        target: The continuation to force.
        static: Give one ordinary vector, `solution.steering.vector`, that also keeps the rest of the text
            close to what follows a bias. Otherwise there is one vector for each of the target's tokens.

    Returns:
        A `Solution` that reached the target.

    Raises:
        InputError: No such vector exists.
        UnsupportedError: The architecture's logits cannot be reproduced outside llama.cpp.
    """
    [solution] = solve_many(model, [(prompt, target)], static=static)
    if not solution.reached:
        tokens = prompts.format_tokens(model.tokenizer, model.encode_continuation(prompt, target))
        cause = (
            f"no single vector puts all of its tokens {tokens!r} on top. Solve for one vector per token with "
            "static=False (`steer compare --methods solved`), or use"
            if static
            else f"no vector puts its tokens {tokens!r} on top. Use"
        )
        raise InputError(
            f"the target {target!r} cannot be reached from this prompt: {cause} a logit bias (--bias)"
        )
    return solution
