"""Run recall methods over cases, and score them all the same way."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from steer import limits, progress
from steer.errors import InputError
from steer.model import Layers, Model
from steer.recall import tuning
from steer.recall.case_scoring import CaseScorer, Trial
from steer.recall.cases import Case, example_cases
from steer.recall.comparison_result import (
    CaseOutcome,
    ComparisonRecord,
    ComparisonResult,
    compare_method_pairs,
    summarize_method,
)
from steer.recall.methods import (
    DEFAULT_METHODS,
    VECTOR_METHODS,
    Method,
    Setting,
    SteeringFactory,
    TokenizedCase,
)
from steer.repetition import LOOP_WINDOW_TOKENS
from steer.report.records import group_records
from steer.training.projector import MAX_TEXTS
from steer.validation import PositiveInt, validate_arguments

_CASES_PER_BATCH = 50  # cases whose vectors are held at once
_DEFAULT_COMPONENTS = 8
_MAX_NOTES = 20
_MAX_CASES_PER_NOTE = 5


@validate_arguments
def compare(
    model: Model,
    cases: Sequence[Case],
    methods: Sequence[str] = DEFAULT_METHODS,
    *,
    layers: Layers = None,
    share: float | None = None,
    components: PositiveInt | None = None,
    max_tokens: PositiveInt = LOOP_WINDOW_TOKENS,
    chat: bool = False,
) -> ComparisonResult:
    """Score each recall method on each case. Strengths are tuned on the other half of the cases.

    Args:
        model: The model.
        cases: What to recall.
        methods: Method names, which may be joined by `+` and take options after `:`.
        layers: The vectors' layers. Default: all.
        share: Fixes the vectors' norm relative to the residual's, instead of tuning it.
        components: The size of the projector's state. Default: 8.
        max_tokens: The most tokens to generate for each case. A text ends where it is known to loop.
        chat: Apply the model's chat template to each prompt.

    Returns:
        A row per case and method, `summary` per method and `paired` per two methods. A case that cannot
        be run has its `error` in its rows. A case with `default`, `paraphrases`, `same_subject` or
        `other_subject` is also scored on those.

    Raises:
        InputError: A method is unknown, an argument applies to none of `methods`, or no case can be run.
    """
    limits.check_count(len(cases), limits.MAX_ROWS, "cases")
    if not cases or not methods:
        raise InputError("cases and methods must each have at least one item")
    parsed_methods = list(dict.fromkeys(map(Method.parse_name, methods)))
    if any(method.has_part("svd", "projector") for method in parsed_methods):
        limits.check_count(len(cases), MAX_TEXTS, "cases for the methods svd and projector")
    if (layers is not None or share is not None) and not any(
        method.has_part(*VECTOR_METHODS) for method in parsed_methods
    ):
        raise InputError(f"layers and share need one of the methods {', '.join(VECTOR_METHODS)}")
    if components and not any(method.has_part("projector") for method in parsed_methods):
        raise InputError("components needs the method projector")
    layers = None if layers is None else model.resolve_layers(layers)
    tokenized_cases: dict[TokenizedCase, int] = {}
    outcomes: dict[tuple[int, Method], CaseOutcome] = {}
    for case_index, case in enumerate(cases):
        try:
            tokenized_cases[TokenizedCase.encode_case(model, case, chat)] = case_index
        except InputError as error:
            outcomes |= {(case_index, method): CaseOutcome(error=str(error)) for method in parsed_methods}

    fallback_tuning_cases = []
    for case in example_cases():
        with contextlib.suppress(InputError):
            fallback_tuning_cases.append(TokenizedCase.encode_case(model, case, chat))
    factory = SteeringFactory(model, list(tokenized_cases), layers, components or _DEFAULT_COMPONENTS)
    settings: dict[TokenizedCase, Mapping[Method, Setting]] = {}
    for test_cases, tuning_cases in tuning.split_folds(list(tokenized_cases), fallback_tuning_cases):
        if test_cases:
            tuner = tuning.Tuner(model, factory, parsed_methods, tuning_cases)
            tuned = frozendict((method, tuner.tune_setting(method, share)) for method in parsed_methods)
            settings |= dict.fromkeys(test_cases, tuned)
    scorer = CaseScorer(model, max_tokens)
    with progress.track_task("comparing", len(tokenized_cases)) as advance:
        for batch in itertools.batched(tokenized_cases, _CASES_PER_BATCH, strict=False):
            for (tokenized, method), outcome in _score_batch(factory, scorer, batch, settings).items():
                outcomes[tokenized_cases[tokenized], method] = outcome
            advance(len(batch))

    records = [
        ComparisonRecord(
            case=case_index,
            prompt=case.prompt,
            target=case.target,
            method=method.name,
            **vars(outcomes[case_index, method]),
        )
        for case_index, case in enumerate(cases)
        for method in parsed_methods
    ]
    if all(record.error for record in records):
        raise InputError(records[0].error)
    records_by_method = group_records(records, lambda record: record.method)
    told = {method.name: method.told for method in parsed_methods}
    return ComparisonResult(
        title="Recall of 1 case" if len(cases) == 1 else f"Recall of {len(cases)} cases",
        records=records,
        notes=_build_failure_notes(records),
        provenance=model.provenance,
        summary=[summarize_method(name, told[name], group) for name, group in records_by_method.items()],
        paired=compare_method_pairs(records_by_method),
    )


def _build_failure_notes(records: Sequence[ComparisonRecord]) -> list[str]:
    failures = (record for record in records if record.error or record.reached is False)
    groups = group_records(failures, lambda record: record.error or "the solver could not reach the target")
    notes = []
    for cause, group in groups.items():
        methods = dict.fromkeys(record.method for record in group)
        cases = list(dict.fromkeys(str(record.case) for record in group))
        if len(cases) > _MAX_CASES_PER_NOTE:
            cases[_MAX_CASES_PER_NOTE:] = ["…"]
        notes.append(f"Case {', '.join(cases)} ({', '.join(methods)}): {cause}.")
    return notes[:_MAX_NOTES]


def _score_batch(
    factory: SteeringFactory,
    scorer: CaseScorer,
    cases: Sequence[TokenizedCase],
    settings: Mapping[TokenizedCase, Mapping[Method, Setting]],
) -> dict[tuple[TokenizedCase, Method], CaseOutcome]:
    """Score every method on `cases` in shared batches."""

    def build_trials(method: Method, group: Sequence[TokenizedCase]) -> list[Trial]:
        factory.prepare_cases(method, group)
        return [Trial(case, factory.build_steering(method, case, settings[case][method])) for case in group]

    methods = settings[cases[0]]
    columns = [_isolate_failures(functools.partial(build_trials, method), cases) for method in methods]
    # A case's methods are adjacent, so that those that leave the prompt unsteered share its rows.
    trials = dict(
        zip(itertools.product(cases, methods), (*row for row in zip(*columns, strict=True)), strict=True)
    )
    valid = {key: trial for key, trial in trials.items() if isinstance(trial, Trial)}
    results = trials | dict(
        zip(valid, _isolate_failures(scorer.score_trials, [*valid.values()]), strict=True)
    )
    return {
        (case, method): (
            replace(result, cfg=settings[case][method].cfg, reached=factory.is_target_reached(method, case))
            if isinstance(result, CaseOutcome)
            else CaseOutcome(error=str(result))
        )
        for (case, method), result in results.items()
    }


def _isolate_failures[T, R](
    process_items: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]
) -> list[R | InputError]:
    """Each item's result or error. A batch that fails is bisected."""
    try:
        return [*process_items(items)]
    except InputError as error:
        if len(items) <= 1:
            return [error] * len(items)
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [*_isolate_failures(process_items, half) for half in halves]
