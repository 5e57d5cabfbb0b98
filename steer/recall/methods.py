"""Each recall method, as a function from a case and a setting to a `Steering`."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steer.arrays import Array, find_top_indices
from steer.corrections.correction import Correction
from steer.corrections.store import Corrections
from steer.errors import InputError
from steer.model import Layers, Model
from steer.prompts import Chat, Prompt
from steer.recall.cases import Case
from steer.recall.solving import Solution, solve_many
from steer.scoring import ScoreRequest, compute_logits
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector, resolve_steerable_layers, sum_vectors
from steer.training.calibration import scale_to_relative_norm
from steer.training.projector import Projector
from steer.training.token_contrast import SPACES, compute_token_direction
from steer.words import add_leading_space, strip_word

DEFAULT_METHODS = ("none", "random", "svd", "contrastive", "cfg", "prefix", "bias")
SHARES = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16)
WEIGHTS = (0.5, 1.5, 2.0, 3.0, 5.0, 10.0)
BIAS = 100.0  # once the biased token is on top, more changes nothing, so there is nothing to tune

_INFORMATION_GIVEN = {  # from least to most
    "none": "nothing",
    "random": "nothing",
    "svd": "all facts",
    "projector": "its fact",
    "contrastive": "first token",
    "cfg": "first token",
    "prefix": "the answer",
    "bias": "the answer",
    "solved": "the answer",
    "solved-static": "the answer",
    "corrections": "all answers",
}
_OPTIONS = {"contrastive": (*SPACES, "first"), "cfg": (*SPACES, "first"), "projector": ("random",)}
VECTOR_METHODS = ("random", "svd", "projector", "contrastive", "cfg")


class Setting(NamedTuple):
    share: float | None = None  # the vector's size against each layer's residual norm
    cfg: float | None = None  # CFG


@dataclass(frozen=True)
class Method:
    """Parts joined by `+`, each with options after `:`, such as `prefix+contrastive:input:first`."""

    name: str
    parts: tuple[tuple[str, ...], ...]

    @classmethod
    def parse_name(cls, name: str) -> Method:
        name = name.replace(" ", "").lower()
        parts = tuple(tuple(part.split(":")) for part in name.split("+"))
        for part_name, *options in parts:
            if part_name not in _INFORMATION_GIVEN:
                raise InputError(f"unknown method {part_name!r}; choose from {', '.join(_INFORMATION_GIVEN)}")
            if not {*options} <= {*_OPTIONS.get(part_name, ())}:
                choices = ", ".join(_OPTIONS.get(part_name, ["no options"]))
                raise InputError(f"{part_name} takes {choices}, not {':'.join(options)}")
        return cls(name, parts)

    def has_part(self, *part_names: str) -> bool:
        return any(part[0] in part_names for part in self.parts)

    @property
    def told(self) -> str:
        return next(
            told for part_name, told in reversed(_INFORMATION_GIVEN.items()) if self.has_part(part_name)
        )

    def replace_parts(self, part_name: str, replacement: str) -> Method:
        parts = ((replacement, *part[1:]) if part[0] == part_name else part for part in self.parts)
        return Method.parse_name("+".join(map(":".join, parts)))

    def list_settings(self, share: float | None = None) -> list[Setting]:
        shares = [None] if not self.has_part(*VECTOR_METHODS) else [share] if share is not None else SHARES
        return list(
            itertools.starmap(Setting, itertools.product(shares, WEIGHTS if self.has_part("cfg") else [None]))
        )


@dataclass(frozen=True, eq=False)
class TokenizedCase:
    """A case in the tokens of one model."""

    source: Case
    prompt: Prompt
    tokens: list[int]
    fact: str

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    def build_prompt(self, text: str) -> Prompt:
        """Another of the case's prompts, in the same form as its own."""
        return Chat(text) if self.is_chat else text

    @classmethod
    def encode_case(cls, model: Model, case: Case, chat: bool) -> TokenizedCase:
        prompt = Chat(case.prompt) if chat else case.prompt
        sentence = case.prompt + add_leading_space(case.prompt, strip_word(case.target))
        fact = case.fact or sentence + ("" if sentence.endswith((".", "!", "?")) else ".")
        tokens = model.encode_continuation(prompt, case.target)
        model.build_run(prompt, continuation=tokens)  # raises if they exceed the context together
        return cls(case, prompt, tokens, fact)


class SteeringFactory:
    """Builds each method's steering, and caches what cases and methods share."""

    def __init__(self, model: Model, cases: Sequence[TokenizedCase], layers: Layers, components: int) -> None:
        self._model, self._cases, self._layers, self._components = model, cases, layers, components
        self._solutions: dict[tuple[str, TokenizedCase], Solution] = {}
        self._default_tokens: dict[TokenizedCase, int] = {}
        self._indices = {case: index for index, case in enumerate(cases)}
        self._get_vector = functools.lru_cache(256)(self._build_vector)
        self._get_directions = functools.lru_cache(256)(self._build_directions)
        self._get_projector = functools.cache(self._fit_projector)

    def prepare_cases(self, method: Method, cases: Sequence[TokenizedCase]) -> None:
        """Compute, in batches, what the method needs for these cases."""
        if method.has_part("contrastive", "cfg"):
            missing = [case for case in cases if case not in self._default_tokens]
            requests = [ScoreRequest(case.prompt) for case in missing]
            for case, logits in zip(missing, compute_logits(self._model, requests), strict=True):
                self._default_tokens[case] = next(
                    int(token) for token in find_top_indices(logits[0], 2) if token != case.tokens[0]
                )
        for part_name in ("solved", "solved-static"):
            if method.has_part(part_name) and (
                missing := [case for case in cases if (part_name, case) not in self._solutions]
            ):
                jobs = [(case.prompt, case.source.target) for case in missing]
                solutions = solve_many(self._model, jobs, static=part_name == "solved-static")
                self._solutions |= {
                    (part_name, case): solution for case, solution in zip(missing, solutions, strict=True)
                }

    def is_target_reached(self, method: Method, case: TokenizedCase) -> bool | None:
        """Whether the solver reached the target, for the methods that solve."""
        solutions = [
            self._solutions[part_name, case]
            for part_name, *_ in method.parts
            if (part_name, case) in self._solutions
        ]
        return all(solution.reached for solution in solutions) if solutions else None

    def build_steering(self, method: Method, case: TokenizedCase, setting: Setting) -> Steering:
        persistent_vectors: list[ControlVector] = []
        first_step_vectors: list[ControlVector] = []
        stepwise: list[ControlVector] = []
        if method.has_part("corrections"):
            Correction.parse_argument(case.source, "case")  # raises if the store lacks it
        for part in method.parts:
            part_name = part[0]
            if part_name in VECTOR_METHODS:
                vector = self._get_vector(part, None if part_name == "svd" else case, setting.share)
                (first_step_vectors if "first" in part else persistent_vectors).append(vector)
            if solution := self._solutions.get((part_name, case)):
                persistent_vectors += filter(None, [solution.steering.vector])
                stepwise = list(solution.steering.stepwise or stepwise)
        if first_step_vectors and (first := sum_vectors([*first_step_vectors, *stepwise[:1]])):
            stepwise = [first, *stepwise[1:]]
        return Steering(
            sum_vectors(persistent_vectors),
            stepwise=stepwise,
            cfg=setting.cfg or 1.0,
            bias={case.source.target: BIAS} if method.has_part("bias") else {},
            prefix=case.fact if method.has_part("prefix") else "",
            corrections=self._corrections if method.has_part("corrections") else None,
        )

    @functools.cached_property
    def _corrections(self) -> Corrections:
        """All the cases at once, so that a prompt must be matched to its own."""
        corrections = []
        for case in self._cases:
            with contextlib.suppress(InputError):  # reported when the case itself is scored
                corrections.append(Correction.parse_argument(case.source, "case"))
        store = Corrections()
        store.add_many(corrections)
        return store

    def _fit_projector(self, components: int) -> Projector:
        facts = [case.fact for case in self._cases]
        return Projector.fit(self._model, facts, components=components, layers=self._layers)

    def _build_vector(self, part: tuple[str, ...], case: TokenizedCase | None, share: float) -> ControlVector:
        directions = self._get_directions(part, case)
        return ControlVector.create_for_model(
            self._model, scale_to_relative_norm(self._model, directions, share)
        )

    def _build_directions(self, part: tuple[str, ...], case: TokenizedCase | None) -> dict[int, Array]:
        model, layers = self._model, resolve_steerable_layers(self._model, self._layers)
        if case is None:
            return dict(zip(layers, self._get_projector(1).basis[:, 0], strict=True))
        if part[0] == "projector":
            projector = self._get_projector(self._components)
            basis = (projector.randomised() if "random" in part else projector).basis
            state = (
                projector.states[self._indices[case]]
                if case in self._indices
                else projector.state_of(case.fact)
            )
            return dict(zip(layers, state @ basis, strict=True))
        if part[0] == "random":
            return dict.fromkeys(
                layers, np.random.default_rng(self._indices[case]).standard_normal(model.width)
            )
        default = self._default_tokens[case]
        if case.source.default:
            default = model.encode_continuation(case.prompt, case.source.default)[0]
        space = next((option for option in part if option in SPACES), "output")
        return dict.fromkeys(layers, compute_token_direction(model, case.tokens[0], default, space))
