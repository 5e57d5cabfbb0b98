"""How steering moves a model between the answers of multiple-choice questions.

An answer's probability is the product over its tokens, and a question's share is the matching answer's
probability divided by the sum over its answers. A high share does not show that the model would write any of
them: `coverage` is that sum.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steer import progress
from steer.arrays import Array
from steer.errors import InputError
from steer.evaluation.presentation import SETTING_COLUMNS, build_estimate_column, build_setting_chart
from steer.evaluation.questions import Question
from steer.evaluation.settings import Setting, build_settings, list_distinct_steerings
from steer.examples import strip_prompts
from steer.model import Model
from steer.prompts import Chat, Prompt
from steer.report.charts import Chart
from steer.report.formatting import format_percent
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.scoring import ScoreRequest, remove_overlaps, score_continuations
from steer.statistics import Interval, RunningMean, compute_wilson_interval
from steer.steering.steering import CLEAN, Steering
from steer.validation import validate_arguments
from steer.words import strip_word

_PROMPTS_PER_CALL = 256  # questions times settings: enough to fill batches, and a bound on memory
_QUESTIONS_PER_GROUP = 6


@dataclass(frozen=True, kw_only=True)
class ChoiceRecord(Setting):
    """Means over the questions, with 95% intervals."""

    probability: float  # the matching answer's share
    probability_interval: Interval
    change: float  # `probability` minus the clean model's, paired by question
    change_interval: Interval
    accuracy: float  # how often the matching answer is more likely than every other
    accuracy_interval: Interval
    coverage: float  # the probability of all the answers together


@result_dataclass
class ChoiceResult(Result[ChoiceRecord]):
    kind = "choice"
    allows_truncation = False

    question_count: int
    chat: bool
    clean_probability: float
    shares: Array = array_field()  # (row, question)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns = [
            *SETTING_COLUMNS,
            build_estimate_column("probability", "{:.3f}".format),
            build_estimate_column("change", "{:+.3f}".format),
            build_estimate_column("accuracy", "{:.0%}".format, show_interval=detailed),
            Column[ChoiceRecord](
                "coverage", lambda record: record.coverage, format_percent, visible=detailed
            ),
        ]
        yield build_table("", self.records, columns)

    def build_charts(self) -> Iterator[Chart]:
        yield build_setting_chart(
            "The matching answer's share", self.records, "probability", self.clean_probability
        )
        yield build_setting_chart(
            "Change from the clean model, paired by question", self.records, "change", 0
        )

    def build_summary_lines(self) -> list[str]:
        return [f"Clean probability: {self.clean_probability:.3f}. In brackets: 95% intervals."]


class _EncodedQuestion(NamedTuple):
    prompt: Prompt
    answers: list[tuple[int, ...]]  # the matching one first


@validate_arguments
def evaluate_choices(
    model: Model,
    questions: Sequence[Question],
    steering: Steering = CLEAN,
    *,
    scales: Sequence[float] | None = None,
    by: str = "scale",
    chat: bool | None = None,
) -> ChoiceResult:
    """Score every answer of each question as a whole continuation, under each setting.

    Args:
        model: The model.
        questions: `Question`s, or (prompt, matching, others) tuples.
        steering: What to apply. With no vector, the rows are the clean model (scale 0) and this (scale 1).
        scales: Factors of the vector. Default: -2, -1, 0, 1 and 2; by layer, -1 and 1.
        by: `scale`, or `layer` to apply each of the vector's layers alone.
        chat: Whether a prompt that is text goes in the chat template. Default: if the model has one.

    Returns:
        A row for each setting, and `shares`: the matching answer's share, as (row, question).

    Raises:
        InputError: A question exceeds the context or has no possible answer, or a setting needs a vector.
        LimitError: There are too many settings.
    """
    if not questions:
        raise InputError("questions is empty: give one or more")
    settings = build_settings(steering, scales, by)
    steerings = list_distinct_steerings(settings)
    if chat is None:
        chat = bool(model.tokenizer.chat_template)
    encoded = _encode_questions(model, questions, steering, chat)

    scores = np.empty((3, len(steerings), len(questions)))  # share, is_correct and coverage
    for index, log_probabilities in enumerate(_score_answers(model, encoded, steerings)):
        log_coverage = np.logaddexp.reduce(log_probabilities, axis=1)
        if np.isneginf(log_coverage).any():
            raise InputError(f"question {index + 1}: the steering bans every answer")
        matching, best_other = log_probabilities[:, 0], log_probabilities[:, 1:].max(1)
        scores[..., index] = np.exp(matching - log_coverage), matching > best_other, np.exp(log_coverage)

    clean_shares, row_scores = scores[0, 0], scores[:, list(map(steerings.index, settings.values()))]
    return ChoiceResult(
        title=f"{len(questions):,} questions, {'in the chat template' if chat else 'as raw text'}",
        records=[
            _build_record(setting, row_scores[:, index], clean_shares)
            for index, setting in enumerate(settings)
        ],
        question_count=len(questions),
        chat=chat,
        clean_probability=float(clean_shares.mean()),
        shares=row_scores[0],
        provenance=model.provenance,
    )


def _encode_questions(
    model: Model, questions: Sequence[Question], steering: Steering, chat: bool
) -> list[_EncodedQuestion]:
    """Tokenise and check every question before any is run."""
    for vector in steering.list_vectors():
        vector.check_fits(model.architecture, model.n_layers, model.width)
    encoded = []
    stripped_prompts = strip_prompts([question.prompt for question in questions])
    for number, (prompt, question) in enumerate(zip(stripped_prompts, questions, strict=True), 1):
        texts = question.answers
        try:
            if isinstance(prompt, str):
                # Data for base models has a space before each answer.
                prompt = Chat(prompt) if chat else prompt
                texts = tuple(map(strip_word, texts)) if chat else texts
            answers = [tuple(model.encode_continuation(prompt, text)) for text in texts]
            if len(set(answers)) < len(answers):
                raise InputError("two of its answers have the same tokens")
            model.build_run(prompt, Steering(prefix=steering.prefix), max(answers, key=len)[:-1])
        except InputError as error:
            raise type(error)(f"question {number}: {error}") from None
        encoded.append(_EncodedQuestion(prompt, answers))
    return encoded


def _score_answers(
    model: Model, questions: Sequence[_EncodedQuestion], steerings: Sequence[Steering]
) -> Iterator[Array]:
    """Each question's (steering, answer) log-probabilities.

    Only nearby requests share work. A question's settings share its unsteered blocks and positions, and a
    setting's questions share the chat template. So unless the template is unsteered, both are kept nearby.
    """
    group_size = 1 if steerings[-1].positions == "reply" else _QUESTIONS_PER_GROUP
    chunk_size = group_size * max(1, _PROMPTS_PER_CALL // (group_size * len(steerings)))
    with progress.track_task("scoring questions", len(questions)) as advance:
        for chunk in itertools.batched(questions, chunk_size, strict=False):
            groups = list(itertools.batched(chunk, group_size, strict=False))
            requests = [
                ScoreRequest(prompt, answer, steering)
                for group in groups
                for steering in steerings
                for prompt, answers in group
                for answer in answers
            ]
            scores = score_continuations(model, requests, reuse_cache=False)
            totals = (score.log_probabilities.sum() for score in scores)
            for group in groups:
                *starts, answer_count = itertools.accumulate(len(answers) for _, answers in group)
                table = np.fromiter(totals, float, len(steerings) * answer_count).reshape(len(steerings), -1)
                for (_, answers), log_probabilities in zip(group, np.hsplit(table, starts), strict=True):
                    yield _subtract_extensions(answers, log_probabilities)
                advance(len(group))


def _subtract_extensions(answers: Sequence[tuple[int, ...]], log_probabilities: Array) -> Array:
    """Make the answers mutually exclusive: otherwise `10` could never beat `1`, which includes it."""
    exclusive = log_probabilities.copy()
    for index, answer in enumerate(answers):
        extensions = (other for other in answers if other != answer and other[: len(answer)] == answer)
        if columns := list(map(answers.index, remove_overlaps(extensions))):
            with np.errstate(divide="ignore", invalid="ignore"):  # a banned answer has probability 0
                fractions = np.exp(log_probabilities[:, columns] - log_probabilities[:, [index]]).sum(1)
                exclusive[:, index] += np.log1p(-np.fmin(fractions, 1))
    return exclusive


def _build_record(setting: Setting, scores: Array, clean_shares: Array) -> ChoiceRecord:
    shares, is_correct, coverages = scores
    probability, change = RunningMean(shares), RunningMean(shares - clean_shares)
    return ChoiceRecord(
        **vars(setting),
        probability=probability.mean,
        probability_interval=probability.compute_interval(0.0, 1.0),
        change=change.mean,
        change_interval=change.compute_interval(-1.0, 1.0),
        accuracy=float(is_correct.mean()),
        accuracy_interval=compute_wilson_interval(int(is_correct.sum()), len(is_correct)),
        coverage=float(coverages.mean()),
    )
