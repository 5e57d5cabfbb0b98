"""Runs for a data set from which directions are learnt: pairs of prompts, or single texts.

The state at the last token is mostly about that token, so a stray trailing space would replace the concept.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from steer import limits, sink
from steer.alignment import align_runs
from steer.engine.request import Run
from steer.errors import InputError
from steer.model import Model
from steer.prompts import Chat, Prompt
from steer.validation import accept_record, validate_fields
from steer.words import WHITESPACE

type Pair = Annotated[tuple[Prompt, Prompt], accept_record(positive=Prompt, negative=Prompt)]

_CONVENTION_FRACTION = 0.75  # whitespace that more of the texts share than this is part of their format


class Dialogue(Chat):
    """A data set's question and reply. Without a chat template, training joins them with newlines."""


@dataclass(frozen=True)
class UnpairedSets:
    """Examples of two classes that do not correspond to each other, for `train_vector`.

    Args:
        positive: Prompts that have the property.
        negative: Any number of prompts that lack it.
    """

    positive: Sequence[Prompt]
    negative: Sequence[Prompt]

    def __post_init__(self) -> None:
        validate_fields(self)


def _get_final_text(prompt: Prompt) -> str:
    if isinstance(prompt, Chat):
        return prompt.reply or prompt.turns[-1]["content"]
    return prompt if isinstance(prompt, str) else ""


def _find_format_whitespace(text: str) -> tuple[str, str]:
    """What could be format: a leading space or newlines, and the newlines that end a multi-line template."""
    leading = text[: len(text) - len(text.lstrip(WHITESPACE))]
    trailing = text[len(text.rstrip(WHITESPACE)) :]
    is_template = "\n" in text.strip(WHITESPACE)
    return leading if re.fullmatch(r" |\n+", leading) else "", "\n" * trailing.count(
        "\n"
    ) if is_template else ""


def strip_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    """`prompts` without surrounding whitespace, except for format that nearly all of them share."""
    whitespace_parts = [_find_format_whitespace(_get_final_text(prompt)) for prompt in prompts]
    leading_counts, trailing_counts = (Counter(each[side] for each in whitespace_parts) for side in (0, 1))
    min_count = _CONVENTION_FRACTION * len(prompts)

    def strip_prompt(prompt: Prompt, leading: str, trailing: str) -> Prompt:
        original = _get_final_text(prompt)
        if not (text := original.strip(WHITESPACE)):
            return prompt
        text = leading + text if leading_counts[leading] > min_count else text
        text = text + trailing if trailing_counts[trailing] > min_count else text
        if text == original:
            return prompt
        if isinstance(prompt, Chat):
            return replace(prompt, reply=text) if prompt.reply else prompt.replace_last_message(text)
        return text

    return [
        strip_prompt(prompt, *whitespace)
        for prompt, whitespace in zip(prompts, whitespace_parts, strict=True)
    ]


def build_pair_runs(model: Model, pairs: Sequence[Pair], at: int | str = -1) -> list[list[Run]]:
    """Two runs for each pair. Every pair is checked before any is run."""
    limits.check_count(len(pairs), limits.MAX_ROWS, "pairs")
    prompts = strip_prompts([*pair for pair in pairs])
    runs = []
    for index in range(len(pairs)):
        try:
            runs.append(sink.avoid_sink(model, align_runs(model, prompts[2 * index : 2 * index + 2], at)))
        except InputError as error:
            raise type(error)(f"pair {index + 1}: {error}") from None
    return runs


def build_text_runs(model: Model, texts: Sequence[Prompt], at: int | str = -1) -> list[Run]:
    """A run for each text. All single words are padded, so that padding does not mark the one-token ones."""
    texts = strip_prompts(texts)
    has_bos = model.tokenizer.adds_bos
    return [
        sink.pad_run(model, run)
        if sink.reads_sink(run) or (isinstance(text, str) and len(text.split()) == 1 and not has_bos)
        else run
        for text, run in zip(texts, model.build_runs(texts, at), strict=True)
    ]
