"""Where training examples are read, and their states there."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steer import limits, sink
from steer.alignment import count_common_suffix
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.engine.request import Capture, CaptureBuffer, Request, Run, count_common_prefix
from steer.errors import InputError
from steer.examples import Dialogue, Pair, UnpairedSets, build_text_runs, strip_prompts
from steer.model import Model
from steer.prompts import Chat, Prompt

READ_MODES = ("auto", "last", "answer", "mean")
_MIN_BULK_TOKENS = 1000


def resolve_read_mode(examples: Sequence[Pair] | UnpairedSets, read: str) -> str:
    """With `auto`: `answer` for pairs of one-word replies, `mean` for other replies, and otherwise `last`."""
    if read not in READ_MODES:
        raise InputError(f"unknown read {read!r}; choose from {', '.join(READ_MODES)}")
    is_unpaired = isinstance(examples, UnpairedSets)
    if read == "answer" and is_unpaired:
        raise InputError("read=answer finds where two replies differ, so it needs pairs, not unpaired sets")
    if read != "auto":
        return read
    replies = [prompt.reply if isinstance(prompt, Chat) else "" for prompt in _list_prompts(examples)]
    if not all(replies) or replies[0::2] == replies[1::2]:
        return "last"
    return "mean" if is_unpaired or any(len(reply.split()) > 1 for reply in replies) else "answer"


def _list_prompts(examples: Sequence[Pair] | UnpairedSets) -> list[Prompt]:
    if isinstance(examples, UnpairedSets):
        return [*examples.positive, *examples.negative]
    return [*pair for pair in examples]


def build_example_runs(model: Model, examples: Sequence[Pair] | UnpairedSets, read: str) -> list[list[Run]]:
    """Two runs for each pair, or one for each unpaired example. All are checked before any is run."""
    prompts, contexts = strip_prompts(_list_prompts(examples)), []
    group_size = 1 if isinstance(examples, UnpairedSets) else 2
    limits.check_count(len(prompts) // 2, limits.MAX_ROWS, "pairs")
    for index, prompt in enumerate(prompts):
        context: Prompt | None = (
            replace(prompt, reply="") if isinstance(prompt, Chat) and prompt.reply else None
        )
        if isinstance(prompt, Dialogue) and not model.tokenizer.chat_template:
            question = "\n".join(turn["content"] for turn in prompt.turns)
            prompts[index], context = (
                (f"{question}\n{prompt.reply}", f"{question}\n") if context else (question, None)
            )
        contexts.append(context)

    groups = []
    for start in range(0, len(prompts), group_size):
        group = prompts[start : start + group_size]
        try:
            runs = build_text_runs(model, group) if group_size == 1 else model.build_runs(group)
            if read == "answer":
                runs = _select_answer_tokens(*runs)
            runs = sink.avoid_sink(model, runs)
            if read == "mean":
                runs = [
                    _select_reply_tokens(model, run, contexts[index]) for index, run in enumerate(runs, start)
                ]
        except InputError as error:
            raise type(error)(f"{_describe_group(examples, start)}: {error}") from None
        groups.append(runs)
    if _count_tokens([*runs for runs in groups]) < _MIN_BULK_TOKENS:
        return groups
    return [[replace(run, uses_blas=True) for run in runs] for runs in groups]


def _count_tokens(runs: Sequence[Run]) -> int:
    return sum(len(run.tokens) for run in runs)


def _describe_group(examples: Sequence[Pair] | UnpairedSets, prompt_index: int) -> str:
    if not isinstance(examples, UnpairedSets):
        return f"pair {prompt_index // 2 + 1}"
    negative_index = prompt_index - len(examples.positive)
    return (
        f"positive example {prompt_index + 1}"
        if negative_index < 0
        else f"negative example {negative_index + 1}"
    )


def _select_answer_tokens(first: Run, second: Run) -> list[Run]:
    """Read at the last token that differs: the letter of `(A)`, not the parenthesis."""
    suffix_length = count_common_suffix(first.tokens, second.tokens)
    if suffix_length == min(len(first.tokens), len(second.tokens)):
        return [first, second]
    return [replace(run, read_positions=[len(run.tokens) - suffix_length - 1]) for run in (first, second)]


def _select_reply_tokens(model: Model, run: Run, context: Prompt | None) -> Run:
    """Read at every token after `context`. Without a reply, that is every token but the attention sink."""
    start = 0 if context is None else count_common_prefix(model.encode(context), run.tokens[run.padding :])
    return replace(
        run, read_positions=range(min(max(start + run.padding, 1), len(run.tokens) - 1), len(run.tokens))
    )


class _PoolingBuffer(CaptureBuffer):
    """Adds each captured row to the sum of its span, so that the rows themselves are never kept."""

    def __init__(self, hook_points: Sequence[HookPoint], span_lengths: Sequence[int], width: int) -> None:
        self.hook_points, self.offsets = hook_points, [*itertools.accumulate(span_lengths, initial=0)]
        self.arrays = {point: np.zeros((len(span_lengths), width), np.float32) for point in hook_points}
        self._is_stored = {point: np.zeros(self.offsets[-1], bool) for point in hook_points}

    def store_rows(self, hook_point: HookPoint, indices: Sequence[int], rows: Array) -> None:
        is_new = ~self._is_stored[hook_point][indices]  # a preempted request delivers its rows again
        self._is_stored[hook_point][indices] = True
        span_indices = np.searchsorted(self.offsets, indices, side="right") - 1
        np.add.at(self.arrays[hook_point], span_indices[is_new], rows[is_new])


def capture_example_states(model: Model, runs: Sequence[Run], layers: Sequence[int]) -> tuple[Array, Array]:
    """Two (layer, run, width) arrays: the mean state over the read positions, and the last token's state."""
    hook_points = [HookPoint(Site.RESID, layer) for layer in layers]
    last_spans = [[len(run.tokens) - 1] for run in runs]
    spans = [run.read_positions for run in runs]
    spans_per_run = 1 if spans == last_spans else 2
    if spans_per_run == 2:
        spans = [span for both in zip(spans, last_spans, strict=True) for span in both]
    run_spans = [*itertools.batched(spans, spans_per_run, strict=True)]
    span_lengths = [len(span) for span in spans]
    if max(span_lengths) == 1:
        # Over many prompts a 16-bit cache's error averages out, and the time that it saves begins to matter.
        captured = model.capture_rows(
            [
                replace(run, read_positions=[*span for span in each])
                for run, each in zip(runs, run_spans, strict=True)
            ],
            hook_points,
            exact=_count_tokens(runs) < _MIN_BULK_TOKENS,
        )
    else:
        buffer = _PoolingBuffer(hook_points, span_lengths, model.width)
        offsets = iter(buffer.offsets)
        requests = [
            Request([run], [Capture(buffer, span, next(offsets)) for span in each])
            for run, each in zip(runs, run_spans, strict=True)
        ]
        model.run_requests(requests, private=True)
        captured = buffer.arrays
    states = np.stack([captured.pop(hook_point) for hook_point in hook_points])
    states /= np.array(span_lengths, np.float32)[:, None]
    return states[:, ::spans_per_run], states[:, spans_per_run - 1 :: spans_per_run]
