"""What steering costs on ordinary text: perplexity, and the KL divergence from the clean model.

The windows are those of `llama-perplexity`: they do not overlap, the tokens after the middle of each are
scored, and a partial last window is dropped. It refuses a text of under two windows; here such a text is
scored in full, in windows that overlap by half.
"""

import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from steer import progress
from steer.arrays import Array, log_softmax
from steer.errors import InputError
from steer.evaluation.corpus import Window, read_blocks, read_window, tokenize_blocks, write_tokens
from steer.evaluation.presentation import SETTING_COLUMNS, build_estimate_column, build_setting_chart
from steer.evaluation.settings import Setting, build_settings, list_distinct_steerings
from steer.model import Model
from steer.report.charts import Chart
from steer.report.formatting import format_number
from steer.report.result import Result, result_dataclass
from steer.report.tables import Table, build_table
from steer.scoring import ScoreRequest, compute_logits
from steer.statistics import Interval, RunningMean
from steer.steering.steering import CLEAN, Steering
from steer.validation import PositiveInt, require_minimum, validate_arguments
from steer.words import tokenize_continuation

DEFAULT_WINDOW = 512  # llama-perplexity's


@dataclass(frozen=True, kw_only=True)
class PerplexityRecord(Setting):
    """Over the scored tokens, with 95% intervals that treat them as independent."""

    perplexity: float
    perplexity_interval: Interval
    standard_error: float  # of `perplexity`: the +/- that llama-perplexity prints
    kl: float  # the mean of KL(clean || steered), in nats
    kl_interval: Interval


@result_dataclass
class PerplexityResult(Result[PerplexityRecord]):
    kind = "perplexity"
    allows_truncation = False

    window: int
    window_count: int
    token_count: int  # those that were scored
    clean_perplexity: float

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        estimates = [build_estimate_column(field, format_number) for field in ("perplexity", "kl")]
        yield build_table("", self.records, [*SETTING_COLUMNS, *estimates])

    def build_charts(self) -> Iterator[Chart]:
        yield build_setting_chart(
            "Perplexity", self.records, "perplexity", self.clean_perplexity, is_log_scale=True
        )
        yield build_setting_chart("KL divergence from the clean model, in nats", self.records, "kl", 0)

    def build_summary_lines(self) -> list[str]:
        return [f"Clean perplexity: {self.clean_perplexity:,.4f}. In brackets: 95% intervals."]


@validate_arguments
def evaluate_perplexity(
    model: Model,
    text: str | os.PathLike[str],
    steering: Steering = CLEAN,
    *,
    scales: Sequence[float] | None = None,
    by: str = "scale",
    window: Annotated[int, require_minimum(4)] | None = None,
    max_windows: PositiveInt | None = None,
) -> PerplexityResult:
    """Measure the perplexity of a text, and the KL divergence from the clean model, under each setting.

    Args:
        model: The model.
        text: The text, or the `Path` of a UTF-8 file of any size, or of a table with a `text` column.
        steering: What to apply. A window's unscored tokens are its prompt, and the scored ones its reply.
            With no vector, the rows are the clean model (scale 0) and this (scale 1).
        scales: Factors of the vector. Default: -2, -1, 0, 1 and 2; by layer, -1 and 1.
        by: `scale`, or `layer` to apply each of the vector's layers alone.
        window: The tokens in a window, as `llama-perplexity -c`. Default: 512, or the context if smaller.
        max_windows: Score only this many windows, as `llama-perplexity --chunks`.

    Raises:
        InputError: The text is unreadable or too short, `window` exceeds the context, or a setting needs a
            vector.
        LimitError: There are too many settings.
    """
    settings = build_settings(steering, scales, by)
    steerings = list_distinct_steerings(settings)
    window = window or min(DEFAULT_WINDOW, model.context_length)
    if not 4 <= window <= model.context_length:
        raise InputError(f"window must be from 4 to the context of {model.context_length:,}, not {window:,}")

    losses, divergences = ({each: RunningMean() for each in steerings} for _ in range(2))
    # Spooling finds a fault anywhere in the text before the long work, even if it comes from a pipe.
    with tempfile.TemporaryFile() as file:
        pieces = tokenize_blocks(model.tokenizer, read_blocks(text))
        token_count = write_tokens(pieces, file, max_windows and window * max(2, max_windows))
        first_target = 2 if steering.prefix and model.tokenizer.adds_bos else 1  # a prefix needs some text
        window_count, bounds = _plan_windows(token_count, window, first_target)
        window_count = min(window_count, max_windows or window_count)
        with progress.track_task("scoring windows", window_count * len(steerings)) as advance:
            for window_bounds in itertools.islice(bounds, window_count):
                scores = _score_window(model, read_window(model.tokenizer, file, *window_bounds), steerings)
                for each, (token_losses, token_divergences) in zip(steerings, scores, strict=True):
                    losses[each].add_values(token_losses)
                    divergences[each].add_values(token_divergences)
                    advance(1)

    records = [_build_record(setting, losses[each], divergences[each]) for setting, each in settings.items()]
    has_infinity = any(math.isinf(record.kl) for record in records)
    return PerplexityResult(
        title=f"{losses[CLEAN].count:,} tokens scored, in windows of {window:,}",
        records=records,
        window=window,
        window_count=window_count,
        token_count=losses[CLEAN].count,
        clean_perplexity=_exponentiate(losses[CLEAN].mean),
        notes=["A ban gives tokens a probability of 0, so kl is infinite."] if has_infinity else [],
        provenance=model.provenance,
    )


def _plan_windows(
    token_count: int, size: int, first_target: int
) -> tuple[int, Iterator[tuple[int, int, int]]]:
    """The number of windows, and the token indices (start, first target, stop) of each."""
    if token_count >= 2 * size:
        starts = range(0, token_count - size + 1, size)
        return len(starts), ((start, start + size // 2 + 1, start + size) for start in starts)
    if token_count <= first_target:
        raise InputError(f"text is too short: it needs at least {first_target + 1} tokens, not {token_count}")
    edges = [first_target, *range(size, token_count, size // 2), token_count]
    return len(edges) - 1, ((max(0, stop - size), first, stop) for first, stop in itertools.pairwise(edges))


def _score_window(model: Model, window: Window, steerings: Sequence[Steering]) -> Iterator[Array]:
    """For each steering, (2, target): the negative log-likelihood, and the KL divergence from the first."""
    requests = [_build_request(model, window, steering) for steering in steerings]
    # One window's logits can fill a block, so only the cache lets the settings share an unsteered context.
    outputs = compute_logits(model, requests, reuse_cache=len(steerings) > 1)
    all_logits = (logits[-len(window.targets) :] for logits in outputs)
    clean = next(all_logits)
    for row in clean:  # a row at a time, since each temporary array would be as large as the logits
        row[:] = log_softmax(row)
    clean_losses = -clean[range(len(clean)), window.targets]
    yield np.stack([clean_losses, np.zeros_like(clean_losses)])
    for logits in all_logits:
        yield np.array(list(map(_score_position, clean, logits, window.targets, strict=True))).T


def _build_request(model: Model, window: Window, steering: Steering) -> ScoreRequest:
    """A prefix and a bias treat the prompt as text, so it then ends at the last token where text can."""
    tokenizer, context = model.tokenizer, window.context
    lengths = range(len(context), 0, -1) if steering.prefix or steering.bias else ()
    length = next(
        (each for each in lengths if _can_end_prompt(model, context[:each], steering)), len(context)
    )
    prompt = tokenizer.decode(context[tokenizer.adds_bos : length]) if steering.prefix else context[:length]
    return ScoreRequest(prompt, context[length:] + window.targets[:-1], steering)


def _can_end_prompt(model: Model, tokens: Sequence[int], steering: Steering) -> bool:
    """Whether `tokens` end with a whole character, which no biased text would merge with."""
    try:
        for text in steering.bias:
            tokenize_continuation(model.tokenizer, tokens, text)
    except InputError:
        return False
    return not model.tokenizer.decode(tokens[-4:]).endswith("\ufffd")


def _score_position(clean_log_probabilities: Array, logits: Array, target: int) -> tuple[float, float]:
    log_probabilities = log_softmax(logits)
    with np.errstate(invalid="ignore"):  # a token that both runs suppress gives NaN, and contributes 0
        terms = np.exp(clean_log_probabilities) * (clean_log_probabilities - log_probabilities)
    return -float(log_probabilities[target]), max(0.0, float(np.nansum(terms)))


def _exponentiate(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))


def _build_record(setting: Setting, loss: RunningMean, divergence: RunningMean) -> PerplexityRecord:
    low, high = loss.compute_interval(0.0, math.inf)
    return PerplexityRecord(
        **vars(setting),
        perplexity=_exponentiate(loss.mean),
        perplexity_interval=(_exponentiate(low), _exponentiate(high)),
        standard_error=_exponentiate(loss.mean) * loss.standard_error,
        kl=divergence.mean,
        kl_interval=divergence.compute_interval(0.0, math.inf),
    )
