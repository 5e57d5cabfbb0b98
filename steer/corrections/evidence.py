"""The two things that a model is asked about a phrasing, in which X stands for the subject.

Its state: the last hidden state of a prompt that asks which property of X the phrasing is about.
Its recall: the log-probability that the model gives a fact's answer after it, with that fact in the context.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steer.architectures.sites import FINAL_NORM, LOGITS
from steer.arrays import Array, log_softmax, normalize_rows
from steer.backend.tokenizer import Tokenizer
from steer.corrections.queries import is_complete_sentence
from steer.engine.request import RowCapture, Run
from steer.words import tokenize_word

_MIN_RECALL = -8.0  # nats. Below it, the value says more about the answer's frequency than about the phrasing
_LOGIT_ROWS_PER_CAPTURE = 128
_EXAMPLES = (
    "Each line asks for one property of X.\n"
    "Which town saw the birth of X? Property: birthplace\n"
    "X is manufactured by ___ Property: manufacturer\n"
    "The tongue that X uses is ___ Property: language\n"
    "In what year did X open? Property: opening year\n"
    "X, who is employed as ___ Property: occupation\n"
    "What is the name of the woman who bore X? Property: mother\n"
    "X can be visited in ___ Property: location\n"
    "Who is X's trainer? Property: coach\n"
)


class RecallTest(NamedTuple):
    taught_phrasing: str
    answer: str
    phrasing: str
    subject: str


class EvidenceReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        capture_states: RowCapture,
        capture_logits: RowCapture,
        context_length: int,
    ) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        self._capture_states, self._capture_logits = capture_states, capture_logits

    def compute_states(self, phrasings: Sequence[str]) -> Array:
        """(phrasing, width), of unit length."""
        texts = (
            f"{_EXAMPLES}{phrasing}{'' if is_complete_sentence(phrasing) else ' ___'} Property:"
            for phrasing in phrasings
        )
        return normalize_rows(
            self._capture_states(list(map(self._build_run, texts)), [FINAL_NORM])[FINAL_NORM]
        )

    def compute_recalls(self, tests: Sequence[RecallTest]) -> Array:
        """(test): the log-probability of each answer's first token."""
        recalls = []
        for chunk in itertools.batched(tests, _LOGIT_ROWS_PER_CAPTURE, strict=False):
            runs = [self._build_run(_format_recall_prompt(test)) for test in chunk]
            for test, run, logits in zip(
                chunk, runs, self._capture_logits(runs, [LOGITS])[LOGITS], strict=True
            ):
                recalls.append(
                    log_softmax(logits)[tokenize_word(self._tokenizer, test.answer, run.tokens)[0]]
                )
        return np.maximum(recalls, _MIN_RECALL)

    def _build_run(self, text: str) -> Run:
        tokens = self._tokenizer.tokenize(text, parse_control=False)
        tokens = self._tokenizer.add_bos(tokens[1 - self._context_length :])
        return Run(tokens, [len(tokens) - 1])


def _format_recall_prompt(test: RecallTest) -> str:
    taught, asked = (each.replace("X", test.subject) for each in (test.taught_phrasing, test.phrasing))
    fact = (
        f"Q: {taught}\nA: {test.answer}"
        if is_complete_sentence(taught)
        else f"New fact: {taught} {test.answer}."
    )
    return f"{fact}\nQ: {asked}\nA:" if is_complete_sentence(asked) else f"{fact}\n{asked}"
