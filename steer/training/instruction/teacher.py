"""The replies that the model gives under the instruction, with the states that it has while giving them.

A small model often ignores an instruction, so its replies are decoded with CFG against the plain prompt.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.arrays import Array, log_softmax
from steer.engine.request import Request, Run, StepOutput
from steer.errors import SteerError
from steer.model import Model
from steer.prompts import Chat

REPLY_TOKENS = 24
_GUIDANCE = 2.5
_PLAUSIBLE_NATS = 2.3  # guidance would otherwise favour tokens that are merely even less likely without it
_NGRAM_SIZE = 3  # a reply repeats no n-gram of its own, and should not repeat one of the instruction
_MIN_FULL_TOKENS = 14
_KEPT_FRACTION = 0.75


class Demonstration(NamedTuple):
    question: str
    prompt: list[int]  # without the instruction
    reply: list[int]
    states: Array  # (layer, reply token, width), where each token is predicted
    evidence: float  # the reply's log-probability with the instruction, minus without

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply[:-1]

    @property
    def reply_positions(self) -> range:
        return range(len(self.prompt) - 1, len(self.tokens))


def encode_instructed_prompt(model: Model, instruction: str, question: str) -> list[int]:
    """As a system message where the template has one: in the user's turn, small models tend to quote it."""
    try:
        return model.encode(Chat(question, system=instruction))
    except SteerError:
        return model.encode(Chat(f"{instruction}\n\n{question}"))


class _TeacherSampler:
    def __init__(self, layers: Sequence[int]) -> None:
        self._state_points = [HookPoint(Site.RESID, layer) for layer in layers]
        self.hook_points = (LOGITS, *self._state_points)
        self.tokens: list[int] = []
        self.states: list[Array] = []
        self.evidence = 0.0

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        instructed, plain = (log_softmax(output[LOGITS]) for output in outputs)
        is_plausible = instructed > instructed.max() - _PLAUSIBLE_NATS
        scores = np.where(is_plausible, plain + _GUIDANCE * (instructed - plain), instructed - 1e3)
        context = self.tokens[1 - _NGRAM_SIZE :]
        for end in range(_NGRAM_SIZE - 1, len(self.tokens)):
            if self.tokens[end - len(context) : end] == context:
                scores[self.tokens[end]] = -np.inf
        self.tokens.append(token := int(scores.argmax()))
        self.states.append(np.stack([outputs[0][point] for point in self._state_points]))
        self.evidence += float(instructed[token] - plain[token])
        return token


def generate_demonstrations(
    model: Model, instruction: str, questions: Sequence[str], layers: Sequence[int]
) -> list[Demonstration]:
    """The best three quarters of the replies, best first."""
    requests, samplers = [], [_TeacherSampler(layers) for _ in questions]
    for question, sampler in zip(questions, samplers, strict=True):
        runs = [
            Run(encode_instructed_prompt(model, instruction, question)),
            Run(model.encode(Chat(question))),
        ]
        requests.append(Request(runs, sampler=sampler, max_tokens=REPLY_TOKENS))
    model.run_requests(requests, private=True)
    demonstrations = [
        Demonstration(
            question,
            list(request.runs[1].tokens),
            sampler.tokens,
            np.stack(sampler.states, axis=1),
            sampler.evidence,
        )
        for question, request, sampler in zip(questions, requests, samplers, strict=True)
    ]
    instruction_ngrams = _list_word_ngrams(instruction)

    def rate_demonstration(each: Demonstration) -> tuple[bool, bool, float]:
        """These only rank, since an instruction may ask for its own words, or for a short reply."""
        is_original = instruction_ngrams.isdisjoint(_list_word_ngrams(model.tokenizer.decode(each.reply)))
        return is_original, len(each.reply) >= _MIN_FULL_TOKENS, each.evidence

    return sorted(demonstrations, key=rate_demonstration, reverse=True)[
        : round(_KEPT_FRACTION * len(questions))
    ]


def _list_word_ngrams(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold())
    return {tuple(words[start : start + _NGRAM_SIZE]) for start in range(len(words) - _NGRAM_SIZE + 1)}
