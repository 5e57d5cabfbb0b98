"""Request bodies: OpenAI's fields, llama.cpp's sampling fields, and `steering`.

An unknown field is refused, since ignoring a misspelt one would give a reply with the wrong steering.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from steer.prompts import Chat
from steer.sampling import Sampling

MAX_CHOICES = 64  # prompts times `n`
MAX_SCALE = 10_000

_MAX_MESSAGES = 2048
_MAX_EMBEDDING_INPUTS = 2048
_MAX_BIASED_TOKENS = 1024
_MAX_TOP_LOGPROBS = 20
_MAX_STOP_TEXTS, _MAX_STOP_CHARACTERS = 16, 256
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_MIN_TOP_P = 1e-9  # keeps only the likeliest token, as 0 does in OpenAI's API


def _wrap_single_text(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _wrap_single_prompt(value: Any) -> Any:
    is_token_list = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_list else _wrap_single_text(value)


def _join_text_parts(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    texts = []
    for part in value:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError("only parts of type text are supported")
    return "\n".join(texts)


type _Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)]
type _Penalty = Annotated[float, Field(ge=-2, le=2)]
type _TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
type _StopText = Annotated[str, Field(min_length=1, max_length=_MAX_STOP_CHARACTERS)]
type _TokenIds = Annotated[list[int], Field(fail_fast=True)]
_PROMPT_LIST = BeforeValidator(
    _wrap_single_prompt, json_schema_input_type=str | list[int] | list[str | list[int]]
)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """Clients send null for a field that is not set."""
        is_object = isinstance(value, dict)
        return {key: item for key, item in value.items() if item is not None} if is_object else value


class SteeringField(_Object):
    """The scale of each vector and adapter, by the name that the server gave it, and the CFG weight."""

    vectors: dict[str, _Scale] = {}
    loras: dict[str, _Scale] = {}
    cfg: _Scale | None = None


class SteeredBody(_Object):
    model: str = Field("", max_length=1024, description="The model's id, or steering such as happy:-1+pirate")
    steering: SteeringField = SteeringField()
    user: str = Field("", description="Ignored")


class StreamOptions(_Object):
    include_usage: bool = False


class GenerationBody(SteeredBody):
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        list[_StopText],
        Field(max_length=_MAX_STOP_TEXTS),
        BeforeValidator(_wrap_single_text, json_schema_input_type=str | list[str]),
    ] = []
    temperature: float = Field(1.0, ge=0, le=2)
    seed: int | None = None
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float = Field(0.0, ge=0, le=1)
    repeat_penalty: float = Field(1.0, gt=0)
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=_MAX_BIASED_TOKENS
    )

    def build_sampling(self) -> Sampling:
        return Sampling(
            self.temperature,
            max(self.top_p, _MIN_TOP_P),
            None if self.seed is None else self.seed % 2**64,
            top_k=self.top_k,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
        )


class Message(_Object):
    model_config = ConfigDict(extra="ignore")  # clients send a reply's message back with fields of their own

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[dict[str, str]])
    ]


class ResponseFormat(_Object):
    type: Literal["text"]


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_TOP_LOGPROBS)
    # Clients send these by default. Only the values that ask for nothing are accepted.
    response_format: ResponseFormat | None = None
    tools: list[Any] = Field([], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"
    store: Literal[False] = False

    def build_chat(self) -> Chat:
        roles = {"developer": "system"}
        return Chat(
            [{"role": roles.get(each.role, each.role), "content": each.content} for each in self.messages]
        )


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | _TokenIds], Field(min_length=1, max_length=MAX_CHOICES), _PROMPT_LIST]
    max_tokens: int = Field(_DEFAULT_COMPLETION_TOKENS, ge=1)
    logprobs: int | None = Field(None, ge=0, le=_MAX_TOP_LOGPROBS)
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class EmbeddingBody(SteeredBody):
    input: Annotated[
        list[str | _TokenIds], Field(min_length=1, max_length=_MAX_EMBEDDING_INPUTS), _PROMPT_LIST
    ]
    encoding_format: Literal["float", "base64"] = "float"
