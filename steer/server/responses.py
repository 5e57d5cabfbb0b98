"""Generations and embeddings in OpenAI's JSON, whole or as server-sent events."""

import base64
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from steer.arrays import Array, normalize_rows
from steer.server.choice import Delta
from steer.server.errors import ApiError
from steer.server.samplers import TokenScore

type JsonObject = dict[str, Any]

_FINISH_REASONS = frozendict(end="stop", stop="stop", length="length", context="length")


class ResponseWriter(ABC):
    """Formats the deltas of one response."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, model_id: str, prompt_token_count: int) -> None:
        response_id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._header = {"id": response_id, "created": int(time.time()), "model": model_id}
        self._prompt_token_count, self._completion_token_count = prompt_token_count, 0

    async def collect_response(self, deltas: AsyncIterator[Delta]) -> JsonObject:
        """Without streaming, each choice has one delta."""
        ordered = sorted([delta async for delta in deltas], key=lambda delta: delta.choice_index)
        choices = [self._format_choice(delta, is_chunk=False) for delta in ordered]
        return {**self._header, "object": self.object_name, "choices": choices, "usage": self._format_usage()}

    async def stream_events(self, deltas: AsyncIterator[Delta], *, include_usage: bool) -> AsyncIterator[str]:
        header = {**self._header, "object": self.chunk_name}
        try:
            async for delta in deltas:
                yield _format_event({**header, "choices": [self._format_choice(delta, is_chunk=True)]})
        except ApiError as error:  # the status has been sent
            yield _format_event(error.body)
            return
        if include_usage:
            yield _format_event({**header, "choices": [], "usage": self._format_usage()})
        yield "data: [DONE]\n\n"

    def _format_choice(self, delta: Delta, *, is_chunk: bool) -> JsonObject:
        logprobs = None if delta.scores is None else self._format_scores(delta.choice_index, delta.scores)
        text = self._format_text(delta, is_chunk=is_chunk)
        choice = {"index": delta.choice_index, **text, "logprobs": logprobs, "finish_reason": None}
        if generation := delta.generation:
            self._completion_token_count += len(generation.tokens)
            choice["finish_reason"] = _FINISH_REASONS[generation.stop]
            if generation.corrections is not None:
                choice["corrections"] = generation.corrections
        return choice

    def _format_usage(self) -> JsonObject:
        return {
            "prompt_tokens": self._prompt_token_count,
            "completion_tokens": self._completion_token_count,
            "total_tokens": self._prompt_token_count + self._completion_token_count,
        }

    @abstractmethod
    def _format_text(self, delta: Delta, *, is_chunk: bool) -> JsonObject: ...

    @abstractmethod
    def _format_scores(self, choice_index: int, scores: Sequence[TokenScore]) -> JsonObject: ...


class ChatWriter(ResponseWriter):
    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model_id: str, prompt_token_count: int) -> None:
        super().__init__(model_id, prompt_token_count)
        self._started_indices: set[int] = set()

    def _format_text(self, delta: Delta, *, is_chunk: bool) -> JsonObject:
        role = {} if delta.choice_index in self._started_indices else {"role": "assistant"}
        self._started_indices.add(delta.choice_index)
        return {"delta" if is_chunk else "message": {**role, "content": delta.text}}

    def _format_scores(self, choice_index: int, scores: Sequence[TokenScore]) -> JsonObject:
        def format_score(score: TokenScore) -> JsonObject:
            return {
                "token": _format_piece(score),
                "logprob": score.log_probability,
                "bytes": list(score.piece),
            }

        content = [
            {**format_score(score), "top_logprobs": list(map(format_score, score.alternatives))}
            for score in scores
        ]
        return {"content": content}


class CompletionWriter(ResponseWriter):
    id_prefix, object_name, chunk_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, model_id: str, prompt_token_count: int) -> None:
        super().__init__(model_id, prompt_token_count)
        self._character_counts: dict[int, int] = defaultdict(int)  # by choice index

    def _format_text(self, delta: Delta, *, is_chunk: bool) -> JsonObject:
        return {"text": delta.text}

    def _format_scores(self, choice_index: int, scores: Sequence[TokenScore]) -> JsonObject:
        offsets = []
        for score in scores:
            offsets.append(self._character_counts[choice_index])
            # UTF-8 continuation bytes start no character.
            self._character_counts[choice_index] += sum(byte >> 6 != 0b10 for byte in score.piece)
        return {
            "tokens": list(map(_format_piece, scores)),
            "token_logprobs": [score.log_probability for score in scores],
            "top_logprobs": [
                {_format_piece(each): each.log_probability for each in (*score.alternatives, score)}
                for score in scores
            ],
            "text_offset": offsets,
        }


def _format_piece(score: TokenScore) -> str:
    return score.piece.decode(errors="backslashreplace")


def _format_event(data: JsonObject) -> str:
    return f"data: {json.dumps(data)}\n\n"


def format_embeddings(model_id: str, embeddings: Array, token_count: int, *, as_base64: bool) -> JsonObject:
    """`embeddings` is (text, width). Like OpenAI's, each is scaled to unit length."""
    rows = normalize_rows(embeddings).astype("<f4")
    values = [base64.b64encode(row.tobytes()).decode() for row in rows] if as_base64 else rows.tolist()
    return {
        "object": "list",
        "model": model_id,
        "data": [
            {"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)
        ],
        "usage": {"prompt_tokens": token_count, "total_tokens": token_count},
    }
