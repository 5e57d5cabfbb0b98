"""`create_app`: a model and its named steering as an ASGI application."""

from collections.abc import Mapping, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from steer.errors import SteerError
from steer.lora.adapter import LoraAdapter
from steer.model import Model
from steer.server.access import AccessMiddleware, AccessPolicy
from steer.server.catalog import SteeringCatalog
from steer.server.errors import convert_error
from steer.server.routes import Service, router
from steer.server.worker import EngineThread
from steer.steering.steering import CLEAN, Steering
from steer.steering.vector import ControlVector
from steer.validation import PositiveInt, validate_arguments
from steer.version import __version__


@validate_arguments
def create_app(
    model: Model,
    steering: Steering = CLEAN,
    *,
    vectors: Mapping[str, ControlVector] = frozendict(),
    loras: Mapping[str, LoraAdapter] = frozendict(),
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    max_tokens: PositiveInt = 1024,
    cache_tokens: PositiveInt = 16384,
) -> FastAPI:
    """An OpenAI-compatible API, for `serve` or any ASGI server that runs the application's lifespan.

    Args:
        model: The model. It must stay open while the application runs.
        steering: Applied to every request. Its settings, such as `positions`, cover what a request adds.
        vectors: The control vectors that a request can add, by name.
        loras: The adapters that a request can add, by name.
        api_key: The bearer token that requests need. Without one, only loopback clients are served.
        allowed_hosts: Names to accept in the Host header, besides localhost and IP addresses.
        max_tokens: The most tokens in a chat reply whose request sets no limit.
        cache_tokens: The size that the KV cache can grow to, for running requests and earlier conversations.

    Raises:
        InputError: A name is invalid, a vector or adapter does not fit, or `allowed_hosts` has no `api_key`.
    """
    policy = AccessPolicy(api_key, set(allowed_hosts))
    catalog, engine = SteeringCatalog(model, steering, vectors, loras), EngineThread(model, cache_tokens)
    app = FastAPI(
        title="steer",
        version=__version__,
        lifespan=lambda _: engine.run_thread(),
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, SteerError, Exception), _handle_error
        ),
        docs_url=None,  # these pages load scripts from another origin
        redoc_url=None,
        redirect_slashes=False,
    )
    has_chat_template = bool(model.tokenizer.chat_template)
    app.state.service = Service(
        model, catalog, engine, min(max_tokens, model.context_length), has_chat_template
    )
    app.state.access_policy = policy
    app.add_middleware(AccessMiddleware, policy)
    app.include_router(router)
    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    return convert_error(error).create_response()
