"""`generate`, `stream` and `generate_many`: build the engine's requests, and decode their tokens to text."""

import codecs
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from steer.architectures.sites import LOGITS
from steer.branches import Branches
from steer.corrections.matching import CorrectionMatch
from steer.engine.request import Request, StepOutput, TokenSampler
from steer.errors import InputError
from steer.model import Model
from steer.prompts import Prompt
from steer.report.records import optional_field
from steer.sampling import GREEDY, SamplerChain, Sampling
from steer.steering.logits_processors import LogitsProcessor
from steer.steering.steering import CLEAN, Steering
from steer.steering.stop_texts import StopMatcher, StopTexts
from steer.validation import PositiveInt, validate_arguments


@dataclass(frozen=True)
class Generation:
    """A generated continuation.

    Attributes:
        text: The continuation, without the prompt, up to any stop text.
        tokens: The generated token ids, including those of a stop text.
        stop: "end" if the model ended it, "stop" at a stop text, "length" at `max_tokens`, or "context" if
            the context is full.
        corrections: If the steering has a store of corrections, the ids of those that matched the prompt.
        correction_scores: For each of those, how well: from 0, at the threshold, to 1 for the taught prompt.
    """

    text: str
    tokens: list[int] = field(repr=False)
    stop: Literal["end", "stop", "length", "context", ""]
    corrections: list[int] | None = optional_field()
    correction_scores: list[float] | None = optional_field()

    def __str__(self) -> str:
        return self.text


class GenerationRequest(NamedTuple):
    prompt: Prompt
    steering: Steering
    max_tokens: int
    sampler: TokenSampler | None = None  # replaces the steering's CFG, biases and bans, and the sampling


@dataclass(eq=False)
class MatchedRequest(Request):
    matches: Sequence[CorrectionMatch] | None = None  # None if the steering has no store of corrections


class _SteeredSampler:
    """Blends the CFG branches, applies biases and bans, then samples."""

    hook_points = (LOGITS,)

    def __init__(
        self, steering: Steering, processors: Sequence[LogitsProcessor], chain: SamplerChain
    ) -> None:
        self._steering, self._processors, self._chain = steering, processors, chain

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        logits = self._steering.blend_logits([output[LOGITS] for output in outputs])
        if self._processors:
            logits = logits.copy()
        for processor in self._processors:
            processor.process_logits(logits)
        token = self._chain.sample_token(logits)
        for processor in self._processors:
            processor.accept_token(token)
        return token


class _StoppingSampler:
    """Ends `request` with the token of `sampler` that completes a stop text."""

    def __init__(
        self, sampler: TokenSampler, request: Request, stop: StopTexts, get_piece: Callable[[int], bytes]
    ) -> None:
        self._sampler, self._matcher, self._get_piece = sampler, StopMatcher(stop), get_piece
        self._request = weakref.proxy(request)  # which owns this sampler
        self.hook_points = sampler.hook_points

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        token = self._sampler.sample_token(outputs)
        self._matcher.accept_piece(self._get_piece(token))
        if self._matcher.is_matched:
            self._request.finish_after_next_token()
        return token


def build_request(
    model: Model, job: GenerationRequest, sampling: Sampling, job_index: int, stop: StopTexts = ()
) -> MatchedRequest:
    branches = Branches(model, job.prompt, job.steering)
    max_tokens = branches.limit_new_tokens(job.max_tokens)
    processors = branches.build_processors(max_tokens, is_argmax=sampling.is_argmax)
    chain = SamplerChain(sampling, branches.runs[0].tokens, max_tokens, job_index)
    sampler = job.sampler or _SteeredSampler(branches.steering, processors, chain)
    request = MatchedRequest(branches.runs, max_tokens=max_tokens, on_finish=chain.release_samplers)
    request.matches = branches.matches if job.steering.corrections else None
    request.sampler = _StoppingSampler(sampler, request, stop, model.tokenizer.get_piece) if stop else sampler
    return request


def decode_request(
    model: Model, request: MatchedRequest, max_tokens: int, stop: StopTexts = ()
) -> Generation:
    generation = _decode_tokens(model, request, max_tokens, stop)
    if request.matches is None:
        return generation
    return replace(
        generation,
        corrections=[match.correction.id for match in request.matches],
        correction_scores=[match.score for match in request.matches],
    )


def _decode_tokens(model: Model, request: Request, max_tokens: int, stop: StopTexts) -> Generation:
    finish_reason, tokens, matcher = request.finish_reason, list(request.tokens), StopMatcher(stop)
    data = b"".join(matcher.filter_pieces(map(model.tokenizer.get_piece, tokens)))
    text = data.decode(errors="replace")
    if matcher.is_matched:
        return Generation(text, tokens, "stop")
    match finish_reason:
        case "end":
            return Generation(text, tokens, "end")
        case "length":
            return Generation(text, tokens, "length" if len(tokens) == max_tokens else "context")
    return Generation(data.removesuffix(matcher.withheld).decode(errors="replace"), tokens, "")


def run_generations(model: Model, jobs: Sequence[GenerationRequest]) -> list[Generation]:
    """Greedy generations for a measurement: each has its own length, and none depends on earlier calls."""
    model.prefetch_steering((job.prompt, job.steering) for job in jobs)
    requests = [build_request(model, job, GREEDY, 0) for job in jobs]
    model.run_requests(requests, private=True)
    return [
        decode_request(model, request, job.max_tokens) for request, job in zip(requests, jobs, strict=True)
    ]


class Stream:
    """Text as it is generated, in whole characters and with no part of a stop text. It can be read once."""

    def __init__(self, model: Model, request: MatchedRequest, max_tokens: int, stop: StopTexts = ()) -> None:
        self._model, self._request, self._max_tokens, self._stop = model, request, max_tokens, stop
        self._is_started = False

    def __iter__(self) -> Iterator[str]:
        if self._is_started:
            raise InputError("a stream can be read only once")
        self._is_started = True
        pieces = map(self._model.tokenizer.get_piece, self._model.stream_tokens(self._request))
        return codecs.iterdecode(StopMatcher(self._stop).filter_pieces(pieces), "utf-8", errors="replace")

    @property
    def result(self) -> Generation:
        """The `Generation` so far. Its `stop` is empty until the text is complete."""
        return decode_request(self._model, self._request, self._max_tokens, self._stop)


@validate_arguments
def stream(
    model: Model,
    prompt: Prompt,
    steering: Steering = CLEAN,
    *,
    max_tokens: PositiveInt = 64,
    sampling: Sampling = GREEDY,
    stop: StopTexts = (),
) -> Stream:
    """`generate`, with the same arguments and errors, as a `Stream` of pieces of text."""
    request = build_request(model, GenerationRequest(prompt, steering, max_tokens), sampling, 0, stop)
    return Stream(model, request, max_tokens, stop)


@validate_arguments
def generate(
    model: Model,
    prompt: Prompt,
    steering: Steering = CLEAN,
    *,
    max_tokens: PositiveInt = 64,
    sampling: Sampling = GREEDY,
    stop: StopTexts = (),
) -> Generation:
    """Continue a prompt. A prefix that an earlier call computed under the same steering is reused.

    Args:
        model: The model.
        prompt: Text, a `Chat` or token ids.
        steering: What to apply.
        max_tokens: The most tokens to generate.
        sampling: How to draw each token.
        stop: One or more texts. The first to be generated ends the generation, and is not part of its text.

    Returns:
        The `Generation`.

    Raises:
        InputError: The prompt is empty or too long, a vector does not fit, or the logits are not finite.
    """
    request = build_request(model, GenerationRequest(prompt, steering, max_tokens), sampling, 0, stop)
    model.run_requests([request], private=False)
    return decode_request(model, request, max_tokens, stop)


@validate_arguments
def generate_many(
    model: Model,
    jobs: Iterable[tuple[Prompt, Steering]],
    *,
    max_tokens: PositiveInt = 64,
    sampling: Sampling = GREEDY,
    stop: StopTexts = (),
    return_exceptions: bool = False,
) -> list[Any]:
    """Continue many prompts in shared batches, several times faster than one by one.

    Args:
        model: The model.
        jobs: (prompt, steering) for each continuation.
        max_tokens: The most tokens to generate for each.
        sampling: How to draw each token. Each job has its own random stream.
        stop: As in `generate`. A job that stops leaves its batch.
        return_exceptions: Return the exception of a job that fails in its place, and finish the others.

    Returns:
        A `Generation` for each job, in order.

    Raises:
        InputError: As in `generate`, for the first job that fails.
    """
    model.prefetch_steering(jobs)
    outcomes: list[MatchedRequest | Exception] = []
    for index, job in enumerate(jobs):
        try:
            outcomes.append(build_request(model, GenerationRequest(*job, max_tokens), sampling, index, stop))
        except InputError as error:
            if not return_exceptions:
                raise
            outcomes.append(error)
    requests = [outcome for outcome in outcomes if isinstance(outcome, Request)]
    model.run_requests(requests, private=False, raise_errors=not return_exceptions)
    return [
        (outcome.error or decode_request(model, outcome, max_tokens, stop))
        if isinstance(outcome, Request)
        else outcome
        for outcome in outcomes
    ]
