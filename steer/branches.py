"""One prompt under its steering, as generation and scoring both need it."""

from collections.abc import Sequence

from steer.corrections.applying import build_answer_processors
from steer.model import Model
from steer.prompts import Prompt
from steer.steering.logits_processors import LogitsProcessor, build_logits_processors
from steer.steering.steering import Steering


class Branches:
    """Its `runs`, one for each CFG branch, cover `prompt` with any matched facts and then `continuation`."""

    def __init__(
        self, model: Model, prompt: Prompt, steering: Steering, continuation: Sequence[int] = ()
    ) -> None:
        self._model = model
        self._prompt, self.steering, self.matches = model.apply_corrections(prompt, steering)
        self.runs = [
            model.build_run(self._prompt, each, continuation) for each in self.steering.get_cfg_branches()
        ]
        self._prompt_tokens = self.runs[0].tokens[: len(self.runs[0].tokens) - len(continuation)]

    def limit_new_tokens(self, max_tokens: int) -> int:
        """As many as fit in the context. The last sampled token is never run, so it needs no position."""
        return min(max_tokens, self._model.context_length + 1 - max(len(run.tokens) for run in self.runs))

    def build_processors(self, max_tokens: int, *, is_argmax: bool = False) -> list[LogitsProcessor]:
        tokenizer, tokens = self._model.tokenizer, self._prompt_tokens
        return [
            *build_answer_processors(tokenizer, self._prompt, tokens, self.matches),
            *build_logits_processors(
                tokenizer, tokens, self.steering, max_tokens=max_tokens, is_argmax=is_argmax
            ),
        ]
