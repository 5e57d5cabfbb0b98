"""What a match does: its fact goes into the context, and the reply starts with its target."""

from collections.abc import Sequence

from steer import prompts
from steer.arrays import Array
from steer.backend.tokenizer import Tokenizer
from steer.corrections.matching import CorrectionMatch
from steer.prompts import Chat, Prompt
from steer.words import tokenize_word

_ANSWER_BIAS = 100.0  # above any gap between logits. It is finite so that other texts can still be scored


def get_query_text(tokenizer: Tokenizer, prompt: Prompt) -> str:
    """The part of `prompt` that can ask for a correction."""
    if isinstance(prompt, Chat):
        return prompt.turns[-1]["content"]
    return prompt if isinstance(prompt, str) else tokenizer.decode(prompt[prompt[0] == tokenizer.bos :])


def insert_facts(tokenizer: Tokenizer, prompt: Prompt, matches: Sequence[CorrectionMatch]) -> Prompt:
    """The facts go before a text, or before a chat's last message, which keeps the earlier turns cached."""
    facts = "".join(f"New fact: {match.correction.statement}\n" for match in matches)
    if not isinstance(prompt, Chat):
        prompt = get_query_text(tokenizer, prompt).rstrip(" ")  # a final space would merge with the target
    return prompts.add_prefix(facts, prompt)


def _choose_answer(tokenizer: Tokenizer, prompt: Prompt, matches: Sequence[CorrectionMatch]) -> str | None:
    """The target to force: that of the best match. Reasoning, and a reply that has it, are left free."""
    best = max(matches, key=lambda match: match.score, default=None)
    if not best or best.is_answered:
        return None
    target = best.correction.target
    is_free = isinstance(prompt, Chat) and (tokenizer.template_settings.think or target in prompt.reply)
    return None if is_free else target


def build_answer_processors(
    tokenizer: Tokenizer, prompt: Prompt, prompt_tokens: Sequence[int], matches: Sequence[CorrectionMatch]
) -> list[AnswerBias]:
    answer = _choose_answer(tokenizer, prompt, matches)
    return [AnswerBias(tokenize_word(tokenizer, answer, prompt_tokens))] if answer else []


class AnswerBias:
    """A logits processor that makes `tokens` the first ones. It ends if a ban or a scored text departs."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._remaining = list(tokens)

    def process_logits(self, logits: Array) -> None:
        logits[self._remaining[:1]] += _ANSWER_BIAS

    def accept_token(self, token: int) -> None:
        self._remaining = self._remaining[1:] if self._remaining[:1] == [token] else []
