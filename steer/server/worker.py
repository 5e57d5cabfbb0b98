"""The one thread that uses the model, and the channel between it and each HTTP request.

Between any two batches the thread runs the calls that have arrived, so a new request joins the next batch.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from steer.engine.batcher import ContinuousBatcher
from steer.model import Model
from steer.server.choice import Choice, Delta
from steer.server.errors import ApiError, convert_error

MAX_OPEN_SEQUENCES = 512


@dataclass(eq=False)
class Channel:
    """Results and errors for one HTTP request. The engine's thread drops the work of a closed channel."""

    sequence_count: int
    is_closed: bool = False
    _events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def send_event(self, event: object) -> None:
        """Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive_event(self) -> Any:
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event

    def close(self, error: ApiError | None = None) -> None:
        self.is_closed = True
        if error:
            self.send_event(error)


@dataclass
class Statistics:
    """Its fields are the keys of `/stats`. A row is one token of one sequence that the model computed."""

    open_sequences: int = 0
    batches: int = 0
    batches_with_callback: int = 0
    rows: int = 0


class EngineThread:
    """Its public methods are for the event loop's thread."""

    def __init__(self, model: Model, cache_tokens: int) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        self._calls = queue.SimpleQueue[tuple[Channel, Callable[[], object]] | None]()
        self._channels: set[Channel] = set()
        self._choices: dict[Choice, Channel] = {}  # those that are unfinished; for the engine's thread
        self._batcher: ContinuousBatcher
        self._is_accepting = False
        self.statistics = Statistics()

    @contextlib.asynccontextmanager
    async def run_thread(self) -> AsyncIterator[None]:
        with contextlib.closing(self._model.create_batcher(self._cache_tokens)) as self._batcher:
            thread = threading.Thread(target=self._run_loop, name="steer-engine", daemon=True)
            thread.start()
            self._is_accepting = True
            try:
                yield
            finally:
                self.reject_requests()
                self._calls.put(None)
                await asyncio.to_thread(thread.join)

    def reject_requests(self) -> None:
        """End each open request, and each later one, with the status 503."""
        self._is_accepting = False
        for channel in self._channels:
            channel.close(_create_unavailable_error())

    def open_channel(self, sequence_count: int) -> Channel:
        if not self._is_accepting:
            raise _create_unavailable_error()
        if sum(each.sequence_count for each in self._channels) + sequence_count > MAX_OPEN_SEQUENCES:
            message = f"too many sequences are running or waiting: the limit is {MAX_OPEN_SEQUENCES}"
            raise ApiError(
                HTTPStatus.TOO_MANY_REQUESTS,
                message,
                code="rate_limit_exceeded",
                headers={"Retry-After": "1"},
            )
        self._channels.add(channel := Channel(sequence_count))
        return channel

    def close_channel(self, channel: Channel) -> None:
        self._channels.remove(channel)
        channel.close()

    async def call_function[T](self, channel: Channel, function: Callable[[], T]) -> T:
        """The result of `function`, which runs between two batches."""
        self._calls.put((channel, function))
        return await channel.receive_event()

    async def start_choices(
        self, channel: Channel, build: Callable[[], Sequence[Choice]]
    ) -> Sequence[Choice]:
        """Generate the choices that `build` returns. `receive_deltas` then gives their output."""

        def add_choices() -> Sequence[Choice]:
            choices = build()
            for choice in choices:
                self._choices[choice] = channel
                self._batcher.add_request(choice.request)
            return choices

        return await self.call_function(channel, add_choices)

    def _run_loop(self) -> None:
        while True:
            # Calls that arrive meanwhile wait for the next batch, so they cannot starve the running requests.
            for _ in range(self._calls.qsize() if self._choices else max(1, self._calls.qsize())):
                if not (call := self._calls.get()):
                    return
                self._run_call(*call)
            self._drop_closed_choices()
            self._run_batch()
            self._send_deltas()

    def _run_call(self, channel: Channel, function: Callable[[], object]) -> None:
        try:
            if not channel.is_closed:
                channel.send_event(function())
        except Exception as error:
            channel.close(convert_error(error))

    def _drop_closed_choices(self) -> None:
        for choice in [choice for choice, channel in self._choices.items() if channel.is_closed]:
            choice.request.abort()
            del self._choices[choice]

    def _run_batch(self) -> None:
        try:
            row_count = self._batcher.run_step()
        except Exception as error:  # the engine handles those that one request causes
            for channel in set(self._choices.values()):
                channel.close(convert_error(error))
            return
        if row_count:
            self.statistics.batches += 1
            self.statistics.batches_with_callback += self._batcher.has_callback
            self.statistics.rows += row_count

    def _send_deltas(self) -> None:
        for choice, channel in list(self._choices.items()):
            try:
                if not channel.is_closed and (delta := choice.take_delta()):
                    if delta.generation:
                        del self._choices[choice]
                    channel.send_event(delta)
            except Exception as error:
                channel.close(convert_error(error))
        self.statistics.open_sequences = len(self._choices)


async def receive_deltas(channel: Channel) -> AsyncIterator[Delta]:
    """Until each of the channel's choices is finished."""
    for _ in range(channel.sequence_count):
        while not (delta := await channel.receive_event()).generation:
            yield delta
        yield delta


def _create_unavailable_error() -> ApiError:
    return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "the server is shutting down, or has not started")
