"""The endpoints. They run on the event loop, and leave all use of the model to the engine's thread."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from http import HTTPStatus
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from steer import limits
from steer.generation import GenerationRequest
from steer.model import Model
from steer.prompts import Prompt
from steer.server.catalog import SteeringCatalog
from steer.server.choice import build_choices
from steer.server.errors import ApiError
from steer.server.responses import ChatWriter, CompletionWriter, JsonObject, ResponseWriter, format_embeddings
from steer.server.schema import MAX_CHOICES, ChatBody, CompletionBody, EmbeddingBody, GenerationBody
from steer.server.worker import Channel, EngineThread, Statistics, receive_deltas

MAX_EMBEDDING_TOKENS = 300_000  # in one request, as in OpenAI's API

_EMBEDDING_CHUNK_TOKENS = 512  # generation continues between chunks
_CLIENT_CLOSED_REQUEST = 499


@dataclasses.dataclass(frozen=True)
class Service:
    model: Model
    catalog: SteeringCatalog
    engine: EngineThread
    default_max_tokens: int
    has_chat_template: bool
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))


class _Exchange:
    """One HTTP request's use of the service. `resources` is released once the response has been sent."""

    def __init__(self, request: Request, resources: contextlib.ExitStack) -> None:
        self._request, self._resources = request, resources
        self.service: Service = request.app.state.service

    def open_channel(self, sequence_count: int) -> Channel:
        channel = self.service.engine.open_channel(sequence_count)
        self._resources.callback(self.service.engine.close_channel, channel)
        self._resources.callback(asyncio.create_task(self._close_on_disconnect(channel)).cancel)
        return channel

    async def _close_on_disconnect(self, channel: Channel) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        channel.close(ApiError(_CLIENT_CLOSED_REQUEST, "the client disconnected"))


async def _open_exchange(request: Request) -> AsyncIterator[_Exchange]:
    with contextlib.ExitStack() as resources:
        yield _Exchange(request, resources)


type _ExchangeParameter = Annotated[_Exchange, Depends(_open_exchange)]

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, exchange: _ExchangeParameter) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(HTTPStatus.BAD_REQUEST, "top_logprobs needs logprobs", param="top_logprobs")
    if not exchange.service.has_chat_template:
        raise ApiError(HTTPStatus.BAD_REQUEST, "this model has no chat template; use /v1/completions")
    max_tokens = body.max_completion_tokens or body.max_tokens
    top_count = body.top_logprobs if body.logprobs else None
    return await _generate_response(exchange, body, [body.build_chat()], max_tokens, top_count, ChatWriter)


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, exchange: _ExchangeParameter) -> Response:
    return await _generate_response(
        exchange, body, body.prompt, body.max_tokens, body.logprobs, CompletionWriter
    )


async def _generate_response(
    exchange: _Exchange,
    body: GenerationBody,
    prompts: Sequence[Prompt],
    max_tokens: int | None,
    top_count: int | None,
    writer_type: type[ResponseWriter],
) -> Response:
    service, model = exchange.service, exchange.service.model
    limits.check_count(choice_count := len(prompts) * body.n, MAX_CHOICES, "choices (prompts times n)")
    if max_tokens and max_tokens > model.context_length:
        message = f"max_tokens is {max_tokens:,}, and the context holds {model.context_length:,}"
        raise ApiError(HTTPStatus.BAD_REQUEST, message, param="max_tokens", code="context_length_exceeded")
    steering = service.catalog.resolve_steering(body)
    jobs = [
        GenerationRequest(prompt, steering, max_tokens or service.default_max_tokens) for prompt in prompts
    ]
    channel = exchange.open_channel(choice_count)
    choices = await service.engine.start_choices(channel, lambda: build_choices(model, jobs, body, top_count))
    prompt_token_count = sum(len(choice.request.runs[0].tokens) for choice in choices[:: body.n])
    writer, deltas = writer_type(body.model or model.name, prompt_token_count), receive_deltas(channel)
    if not body.stream:
        return JSONResponse(await writer.collect_response(deltas))
    events = writer.stream_events(deltas, include_usage=body.stream_options.include_usage)
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, exchange: _ExchangeParameter) -> Response:
    """The mean over tokens of the final hidden state, at unit length."""
    service, model = exchange.service, exchange.service.model
    steering = service.catalog.resolve_steering(body)
    call_function = functools.partial(service.engine.call_function, exchange.open_channel(1))
    lengths = await call_function(lambda: [len(model.encode(text)) for text in body.input])
    limits.check_count(sum(lengths), MAX_EMBEDDING_TOKENS, "tokens in input")
    chunks = [
        await call_function(functools.partial(model.embed, body.input[indices], layers=-1, steering=steering))
        for indices in _split_by_total(lengths, _EMBEDDING_CHUNK_TOKENS)
    ]
    embeddings = np.concatenate([chunk.embedding for chunk in chunks])
    as_base64 = body.encoding_format == "base64"
    return JSONResponse(
        format_embeddings(body.model or model.name, embeddings, sum(lengths), as_base64=as_base64)
    )


def _split_by_total(lengths: Sequence[int], max_total: int) -> Iterator[slice]:
    """Consecutive slices of `lengths`, each with one item or a sum of at most `max_total`."""
    start = total = 0
    for index, length in enumerate(lengths):
        if total and total + length > max_total:
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, None)


@router.get("/v1/models")
async def list_models(exchange: _ExchangeParameter) -> JsonObject:
    """The model, and then each vector and adapter at scale 1."""
    model_ids = [exchange.service.model.name, *exchange.service.catalog.names]
    return {"object": "list", "data": [await get_model(model_id, exchange) for model_id in model_ids]}


@router.get("/v1/models/{model_id:path}")
async def get_model(model_id: str, exchange: _ExchangeParameter) -> JsonObject:
    exchange.service.catalog.parse_model_id(model_id)
    return {"id": model_id, "object": "model", "created": exchange.service.created, "owned_by": "steer"}


@router.get("/health")
async def get_health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/stats")
async def get_statistics(exchange: _ExchangeParameter) -> Statistics:
    return exchange.service.engine.statistics
