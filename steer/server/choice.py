"""One choice of a response: its engine request, and its output in increments. For the engine's thread."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from steer import limits
from steer.generation import Generation, GenerationRequest, build_request, decode_request
from steer.model import Model
from steer.server.samplers import BiasedSampler, ScoringSampler, TokenScore
from steer.server.schema import GenerationBody
from steer.steering.stop_texts import StopMatcher


class Delta(NamedTuple):
    """The output of a choice since its previous delta. Only the last has `generation`."""

    choice_index: int
    text: str
    scores: Sequence[TokenScore] | None
    generation: Generation | None = None


class Choice:
    """`top_count` is the number of alternatives to score for each token, or None to score nothing."""

    def __init__(
        self, model: Model, job: GenerationRequest, body: GenerationBody, index: int, top_count: int | None
    ) -> None:
        self._model, self._job, self._body, self._index = model, job, body, index
        self.request = build_request(model, job, body.build_sampling(), index, body.stop)
        sampler, tokenizer = self.request.sampler, model.tokenizer
        assert sampler
        if body.logit_bias or body.frequency_penalty or body.presence_penalty:
            bias = {tokenizer.validate_token(int(token)): value for token, value in body.logit_bias.items()}
            sampler = BiasedSampler(sampler, bias, body.frequency_penalty, body.presence_penalty)
        self._scores: list[TokenScore] | None = None
        if top_count is not None:
            sampler = ScoringSampler(sampler, job.steering, top_count, tokenizer.get_piece)
            self._scores = sampler.scores
        self.request.sampler = sampler
        self._stop_matcher = StopMatcher(body.stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._sent_token_count = self._sent_character_count = 0

    def take_delta(self) -> Delta | None:
        """None if there is nothing to send yet. Raises the request's error, if it failed."""
        request, start = self.request, self._sent_token_count
        if request.error:
            raise request.error
        if not request.finish_reason and (not self._body.stream or start == len(request.tokens)):
            return None
        self._sent_token_count = len(request.tokens)
        scores = None if self._scores is None else self._scores[start : len(request.tokens)]
        if request.finish_reason:
            generation = decode_request(self._model, request, self._job.max_tokens, self._body.stop)
            return Delta(self._index, generation.text[self._sent_character_count :], scores, generation)
        pieces = map(self._model.tokenizer.get_piece, request.tokens[start:])
        text = self._decoder.decode(b"".join(map(self._stop_matcher.accept_piece, pieces)))
        self._sent_character_count += len(text)
        return Delta(self._index, text, scores) if text or scores else None


def build_choices(
    model: Model, jobs: Sequence[GenerationRequest], body: GenerationBody, top_count: int | None
) -> list[Choice]:
    """`body.n` consecutive choices for each job."""
    token_count = body.n * sum(job.max_tokens for job in jobs) * (1 + (top_count or 0))
    limits.check_count(token_count, limits.MAX_RESULT_TOKENS, "tokens and top_logprobs for one response")
    repeated = (job for job in jobs for _ in range(body.n))
    return [Choice(model, job, body, index, top_count) for index, job in enumerate(repeated)]
