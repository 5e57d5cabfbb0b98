"""A prompt and its `Steering`, as the tokens and interventions that the engine runs."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from steer import files, prompts
from steer.corrections.applying import get_query_text, insert_facts
from steer.corrections.calibration import CALIBRATION_VERSION
from steer.corrections.candidates import find_candidates
from steer.corrections.evidence import EvidenceReader
from steer.corrections.matching import CorrectionMatch, CorrectionMatcher
from steer.corrections.store import Corrections
from steer.engine.capture import capture_rows, check_length
from steer.engine.engine import Engine
from steer.engine.request import Run, count_common_prefix
from steer.errors import InputError, UnsupportedError
from steer.hook_points import list_hook_points, resolve_layers
from steer.interventions import Intervention, Replace
from steer.lora.adapter import LoraIntervention
from steer.prompts import At, Chat, Prompt
from steer.steering.ablation import Ablator
from steer.steering.condition import Condition, ConditionEvaluator, ConditionOutcome
from steer.steering.steering import CLEAN, Steering, restrict_positions


class RunBuilder:
    """It caches what steering needs from the model: ablation means, conditions and relation keys."""

    def __init__(self, engine: Engine, context_length: int) -> None:
        self._engine, self._layout, self._context_length = engine, engine.layout, context_length
        self._tokenizer, self._weights = engine.model.tokenizer, engine.model.weights
        self._layer_count = engine.model.config.n_layers
        self._shape = self._weights.architecture, self._layer_count, engine.model.config.width
        capture = functools.partial(capture_rows, engine)  # a bound method would make a reference cycle
        self._ablator = Ablator(self._layout, self._tokenizer, capture, context_length)
        self._condition_evaluator = ConditionEvaluator(capture)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        tokens = prompts.encode_prompt(self._tokenizer, prompt)
        check_length(len(tokens), self._context_length)
        return tokens

    def build_run(self, prompt: Prompt, steering: Steering = CLEAN, continuation: Sequence[int] = ()) -> Run:
        """The steered run over `prompt` and then `continuation`, read wherever a next token is predicted."""
        prompt, steering, _ = self.apply_corrections(prompt, steering)
        steered_prompt = prompts.add_prefix(steering.prefix, prompt)
        prompt_tokens = self.encode_prompt(steered_prompt)
        check_length(len(prompt_tokens) + len(continuation), self._context_length)
        # These are built before the condition is tested, so that an error does not depend on the prompt.
        interventions = self._build_interventions(steering, len(prompt_tokens))
        if steering.when and not self.evaluate_condition(steering.when, [prompt])[0].holds:
            return self.build_run(prompt, CLEAN, continuation)
        if steering.positions != "all":
            positions = steering.get_position_range(self._find_reply_start(steered_prompt, prompt_tokens))
            interventions = restrict_positions(interventions, positions)
        tokens = [*prompt_tokens, *continuation]
        return Run(tokens, range(len(prompt_tokens) - 1, len(tokens)), tuple(interventions))

    def build_runs(self, texts: Sequence[Prompt], at: At = -1, steering: Steering = CLEAN) -> list[Run]:
        """A run for each prompt, read at `at`."""
        if not texts:
            raise InputError("texts is empty: give one or more prompts")
        self.prefetch_steering((text, steering) for text in texts)
        runs = [self.build_run(text, steering) for text in texts]
        return [
            replace(run, read_positions=prompts.resolve_positions(self._tokenizer, run.tokens, at))
            for run in runs
        ]

    def _build_interventions(
        self, steering: Steering, prompt_length: int
    ) -> list[Intervention | LoraIntervention]:
        """Every change to the states, in order of effect, before `positions` and `when` restrict them."""
        for vector in steering.list_vectors():
            vector.check_fits(*self._shape)
        components = [
            each._replace(layer=resolve_layers(self._layer_count, each.layer)[0]) for each in steering.ablate
        ]
        ablations = self._ablator.build_interventions(components, use_mean=steering.ablation == "mean")
        active_range, adaptations = steering.get_active_range(prompt_length), []
        if steering.lora:
            steering.lora.check_fits(self._weights.architecture, self._weights)
            adaptations = [] if steering.lora.is_zero else [LoraIntervention(steering.lora)]
        interventions = [
            *restrict_positions(ablations, active_range),
            *steering.build_vector_interventions(prompt_length),
        ]
        for intervention in interventions:
            self._layout.get_node(intervention.hook_point)
        return [
            *restrict_positions(adaptations, active_range),
            *interventions,
            *map(self._resolve_intervention, steering.interventions),
        ]

    def _resolve_intervention(self, intervention: Intervention) -> Intervention:
        [hook_point] = list_hook_points(self._layout, self._layer_count, *intervention.hook_point)
        if isinstance(intervention.operation, Replace) and self._layout.get_node(hook_point).stream_count > 1:
            raise UnsupportedError(
                "one state cannot replace the several residual streams of this "
                f"{self._weights.architecture} model"
            )
        return (
            intervention
            if hook_point == intervention.hook_point
            else replace(intervention, hook_point=hook_point)
        )

    def _find_reply_start(self, prompt: Prompt, tokens: Sequence[int]) -> int:
        """The position of the reply's first token. A chat's prefilled `reply` is part of the reply."""
        if isinstance(prompt, Chat) and prompt.reply:
            return max(1, count_common_prefix(tokens, self.encode_prompt(replace(prompt, reply=""))))
        return len(tokens)

    def prefetch_steering(self, jobs: Iterable[tuple[Prompt, Steering]]) -> None:
        """Evaluate many jobs' conditions and corrections together, where `build_run` takes one at a time."""
        groups: dict[bytes, tuple[Condition, list[Prompt]]] = {}
        texts_by_store = defaultdict(list)
        for prompt, steering in jobs:
            if steering.corrections:
                texts_by_store[steering.corrections].append(prompt)
            if steering.when:
                groups.setdefault(steering.when.cache_key, (steering.when, []))[1].append(prompt)
        for condition, texts in groups.values():
            with contextlib.suppress(InputError):  # `build_run` raises it for the job that caused it
                self.evaluate_condition(condition, texts)
        for store, texts in texts_by_store.items():
            with contextlib.suppress(InputError):
                self.match_corrections(store, texts)

    def evaluate_condition(self, condition: Condition, texts: Sequence[Prompt]) -> list[ConditionOutcome]:
        condition.vector.check_fits(*self._shape)
        return self._condition_evaluator.evaluate_prompts(condition, list(map(self.encode_prompt, texts)))

    def apply_corrections(
        self, prompt: Prompt, steering: Steering
    ) -> tuple[Prompt, Steering, Sequence[CorrectionMatch]]:
        """The prompt with the facts that it asks for, the rest of the steering, and the matches."""
        if not steering.corrections:
            return prompt, steering, ()
        self.encode_prompt(prompt)  # an overlong prompt is refused before it is searched
        [matches] = self.match_corrections(steering.corrections, [prompt])
        steering = replace(steering, corrections=None)
        if not matches:
            return prompt, steering, ()
        if steering.when:  # it tests the user's prompt, without the facts
            [outcome] = self.evaluate_condition(steering.when, [prompt])
            steering = replace(steering, when=None) if outcome.holds else steering.select_logit_changes()
        return insert_facts(self._tokenizer, prompt, matches), steering, matches

    def match_corrections(
        self, corrections: Corrections, texts: Sequence[Prompt]
    ) -> list[list[CorrectionMatch]]:
        groups = [
            find_candidates(
                corrections, get_query_text(self._tokenizer, text), is_message=isinstance(text, Chat)
            )
            for text in texts
        ]
        return self._correction_matcher.match_prompts(groups) if any(groups) else [[] for _ in groups]

    @functools.cached_property
    def _correction_matcher(self) -> CorrectionMatcher:
        # The keys have an engine of their own, so that the examples which they all start with stay cached.
        key_engine = Engine(self._engine.model, self._layout)
        reader = EvidenceReader(
            self._tokenizer,
            capture_states=functools.partial(capture_rows, key_engine, exact=False, private=False),
            capture_logits=functools.partial(capture_rows, self._engine, exact=False),
            context_length=self._engine.model.config.trained_context_length,
        )
        key = files.compute_fingerprint(self._weights.paths, CALIBRATION_VERSION)
        return CorrectionMatcher(reader, files.get_cache_directory() / "calibrations" / f"{key}.npz")
