"""Aligning prompts for a contrast, and diagnostics of how well they are paired."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import prompts, sink
from steer.alignment import count_common_suffix
from steer.architectures.sites import FINAL_NORM
from steer.arrays import Array, compute_cosine, compute_norm, compute_rank, divide_or_zero, normalize_rows
from steer.engine.request import Run, count_common_prefix
from steer.errors import InputError
from steer.model import Model
from steer.prompts import Chat, Prompt
from steer.states import States, mean
from steer.words import WHITESPACE, add_leading_space

_MAX_CHARACTERS_PER_TOKEN = 64  # bounds the baseline text that is tokenised
_MIN_PREAMBLE_TOKENS = 2
_MAX_SHARED_RANK = 3  # predictions agree if each prompt ranks the other's top token this high


@dataclass(frozen=True, kw_only=True)
class DesignRules:
    """The paper's three conditions for an interpretable pair."""

    shared_preamble: bool
    same_current_token: bool
    same_next_token: bool


@dataclass(frozen=True, kw_only=True)
class CosineRecord:
    layer: int
    first: str
    second: str
    cosine: float


def require_equal_length(model: Model, first: Run, second: Run) -> None:
    if len(first.tokens) != len(second.tokens):
        descriptions = [
            f"{len(run.tokens)} in {prompts.format_tokens(model.tokenizer, run.tokens)!r}"
            for run in (first, second)
        ]
        raise InputError(
            f"the prompts must have the same number of tokens, and there are {' and '.join(descriptions)}"
        )


def build_baseline_runs(model: Model, prompt: Prompt, prompt_run: Run, texts: Sequence[str]) -> list[Run]:
    """Each text truncated to the prompt's length, so that position cancels. A short one joins the next.

    In a chat, each text replaces the last message, inside the same template.
    """
    tokenizer = model.tokenizer
    start, stop = (
        _find_message_span(model, prompt, prompt_run)
        if isinstance(prompt, Chat)
        else (0, len(prompt_run.tokens))
    )
    length = max(0, min(stop, max(prompt_run.read_positions) + 1) - start)
    runs = []
    for index in range(len(texts)):
        joined = ""
        for text in texts[index : index + length + 1]:
            joined = (joined + add_leading_space(joined, text.rstrip(WHITESPACE)))[
                : _MAX_CHARACTERS_PER_TOKEN * length
            ]
            tokens = (
                tokenizer.tokenize(joined, parse_control=False)
                if isinstance(prompt, Chat)
                else tokenizer.encode(joined)
            )
            if len(tokens) >= length:
                runs.append(
                    replace(
                        prompt_run,
                        tokens=[
                            *prompt_run.tokens[:start],
                            *tokens[:length],
                            *prompt_run.tokens[start + length :],
                        ],
                    )
                )
                break
    if not runs:
        raise InputError(f"the baseline has too little text to match the prompt's {length} tokens")
    return runs


def _find_message_span(model: Model, chat: Chat, run: Run) -> tuple[int, int]:
    """The token range of the last message: what differs when the template holds other messages."""
    others = [model.encode(chat.replace_last_message(content)) for content in ("a", "0")]
    start = min(count_common_prefix(run.tokens, other) for other in others)
    suffix_length = min(count_common_suffix(run.tokens, other) for other in others)
    return start, len(run.tokens) - suffix_length


def check_design_rules(model: Model, first: Run, second: Run) -> tuple[DesignRules, list[str]]:
    """Which rules the pair satisfies, and a note if it violates any."""
    runs = [replace(run, read_positions=[run.read_positions[-1]]) for run in (first, second)]
    current = [model.label(run.tokens[run.read_positions[0]]) for run in runs]
    unembedding = model.unembedding  # llama.cpp's own LM head would load all of W_U into memory
    logits = unembedding.apply_bias_and_softcap(
        unembedding.project_rows(model.capture_rows(runs, [FINAL_NORM])[FINAL_NORM])
    )
    predicted = [model.label(token) for token in logits.argmax(1)]
    rules = DesignRules(
        shared_preamble=count_common_prefix(first.tokens, second.tokens) >= _MIN_PREAMBLE_TOKENS,
        same_current_token=current[0] == current[1],
        same_next_token=predicted[0] == predicted[1],
    )
    violations = []
    if not rules.shared_preamble:
        violations.append("they share no preamble")
    if not rules.same_current_token:
        violations.append(f"they are read at different tokens ({current[0]!r}, {current[1]!r})")
    # Two near-tied function words can swap, as they do in the paper's own pair.
    if any(
        compute_rank(row, int(other.argmax())) > _MAX_SHARED_RANK for row, other in (logits, logits[::-1])
    ):
        violations.append(f"they predict different next tokens ({predicted[0]!r}, {predicted[1]!r})")
    hint = f"Hint: a pair reads best when it differs in one thing only. Here, {'; '.join(violations)}."
    return rules, [hint] if violations else []


def compute_shift_control(
    model: Model, runs: Sequence[Run], captured: Sequence[States]
) -> tuple[Array, Array]:
    """How much of a contrast of unequal lengths comes from position, as two (layer, position) arrays.

    Newlines before the shorter prompts bring all to one length. The first array is how far that moves
    the contrast, against its norm. The second is the cosine of the contrast with its matched version.
    """
    tokenizer, max_length = model.tokenizer, max(len(run.tokens) for run in runs)
    padding_token = sink.get_neutral_token(model)

    def pad_run(run: Run) -> Run:
        padding_length = max_length - len(run.tokens)
        start = 1 if tokenizer.adds_bos and run.tokens[0] == tokenizer.bos else 0
        return sink.prepend_tokens(run, [padding_token] * padding_length, index=start)

    matched = model.capture_states(
        [pad_run(run) for run in runs], ["resid"], captured[0].layers, noise=False
    )["resid"]
    original, control = compute_difference(captured).values, compute_difference(matched).values
    return divide_or_zero(compute_norm(original - control), compute_norm(original)), compute_cosine(
        original, control
    )


def compute_difference(captured: Sequence[States]) -> States:
    """The first states minus the mean of the rest, if there are any."""
    return captured[0] - mean(captured[1:]) if len(captured) > 1 else captured[0]


class CosineAccumulator:
    """The mean cosine between all pairs of contrasts, in constant memory."""

    def __init__(self) -> None:
        self._unit_sum = self._self_cosine_sum = np.zeros(())
        self._count = 0

    def add_contrast(self, contrast: Array) -> None:
        direction = normalize_rows(contrast)
        self._unit_sum = self._unit_sum + direction
        self._self_cosine_sum = self._self_cosine_sum + compute_norm(direction) ** 2
        self._count += 1

    def compute_mean(self) -> Array:
        return (compute_norm(self._unit_sum) ** 2 - self._self_cosine_sum) / max(
            1, self._count * (self._count - 1)
        )


def compute_cosine_records(directions: Mapping[str, States]) -> list[CosineRecord]:
    """The cosine of each pair of directions at each layer, at their last position."""
    records = []
    for first, second in itertools.combinations(directions, 2):
        cosines = compute_cosine(directions[first].values[:, -1], directions[second].values[:, -1])
        for layer, value in zip(directions[first].layers, cosines.tolist(), strict=True):
            records.append(CosineRecord(layer=layer, first=first, second=second, cosine=value))
    return records
