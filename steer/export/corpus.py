"""The texts on which an export is fitted, and the disjoint texts on which it is measured.

Most are the steered model's own replies, since those give the activations that the export will see in use.
"""

from collections.abc import Sequence
from typing import NamedTuple

from steer import data
from steer.errors import SteerError
from steer.generation import generate_many
from steer.model import Model
from steer.prompts import Chat
from steer.sampling import Sampling
from steer.steering.steering import Steering

_HELD_OUT_STRIDE = 4
_SAMPLING = Sampling(temperature=1, top_k=40, seed=0)
# Programs keep the template's default system prompt, replace it or drop it. None stands for the default.
_SYSTEM_PROMPTS = (None, "", None, "You are a helpful assistant.", "Answer the user clearly and honestly.")


class Text(NamedTuple):
    prompt: list[int]
    continuation: list[int]


def _encode_question(model: Model, question: str, system: str | None) -> list[int]:
    if not model.tokenizer.chat_template:
        return model.encode(question)
    if system is not None:
        try:
            messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
            return model.encode(Chat(messages))
        except SteerError:  # the template has no system role
            pass
    return model.encode(Chat(question))


def _build_texts(
    model: Model, steering: Steering, questions: Sequence[str], sentences: Sequence[str], reply_length: int
) -> list[Text]:
    prompts = [
        _encode_question(model, question, _SYSTEM_PROMPTS[index % len(_SYSTEM_PROMPTS)])
        for index, question in enumerate(questions)
    ]
    jobs = [(prompt, steering) for prompt in prompts]
    replies = generate_many(model, jobs, max_tokens=reply_length, sampling=_SAMPLING)
    texts = [Text(prompt, reply.tokens[:-1]) for prompt, reply in zip(prompts, replies, strict=True)]
    return texts + [Text(tokens[:2], tokens[2:]) for tokens in map(model.encode, sentences)]


def _select_lines(filename: str, *, held_out: bool) -> list[str]:
    lines = enumerate(data.read_lines(filename))
    return [line for index, line in lines if (index % _HELD_OUT_STRIDE == 0) == held_out]


def build_training_texts(model: Model, steering: Steering) -> list[Text]:
    questions, sentences = (_select_lines(name, held_out=False) for name in ("questions.txt", "prose.txt"))
    return _build_texts(model, steering, questions, sentences[::2], reply_length=64)


def build_held_out_texts(model: Model, steering: Steering) -> list[Text]:
    questions, sentences = (_select_lines(name, held_out=True) for name in ("questions.txt", "prose.txt"))
    return _build_texts(model, steering, questions, sentences[::4], reply_length=32)
