"""`serve`: run an application in uvicorn, until a signal ends it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI

from steer.errors import InputError
from steer.server.access import is_loopback
from steer.validation import ArgumentError, parse_integer, validate_arguments

_SHUTDOWN_GRACE_SECONDS = 2  # for open requests to finish
_SHUTDOWN_TIMEOUT_SECONDS = 4  # for clients that neither send nor read
# Longer than clients keep an idle connection, so that none sends a request on one that is being closed.
_KEEP_ALIVE_SECONDS = 120
_MAX_PORT = 65535


def _parse_port(value: Any, name: str) -> int:
    if not 0 <= parse_integer(value, name) <= _MAX_PORT:
        raise ArgumentError(name, f"from 0 to {_MAX_PORT}", value)
    return int(value)


def _parse_app(value: Any, name: str) -> FastAPI:
    if not isinstance(value, FastAPI) or not hasattr(value.state, "access_policy"):
        raise ArgumentError(name, "the result of create_app", value)
    return value


@validate_arguments
def bind_socket(host: str, port: Annotated[int, _parse_port], *, has_api_key: bool) -> socket.socket:
    if not is_loopback(host) and not has_api_key:
        raise InputError(
            f"the host {host!r} is reachable from other machines, so it needs an API key: "
            "set STEER_API_KEY or --api-key (api_key in create_app)"
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot listen on host {host!r} and port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


class Server(uvicorn.Server):
    """Setting `should_exit` ends `run`."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], object]) -> None:
        self._engine, self._on_ready = app.state.service.engine, on_ready
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_SHUTDOWN_GRACE_SECONDS, self._engine.reject_requests)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn raises a signal again after its shutdown, and SIGTERM would then kill the process."""
        if sig == signal.SIGTERM:
            self.should_exit = True
        else:
            super().handle_exit(sig, frame)


@validate_arguments
def serve(
    app: Annotated[FastAPI, _parse_app],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve until SIGTERM, and then return. Ctrl-C does the same, but raises `KeyboardInterrupt`.

    Args:
        app: The result of `create_app`.
        host: The address to listen on. Any but loopback needs an application with an `api_key`.
        port: The port to listen on. 0 selects a free one.
        on_ready: Called with the API's base URL once requests are served.

    Raises:
        InputError: The address is in use, or it needs an API key.
    """
    policy = app.state.access_policy
    with bind_socket(host, port, has_api_key=bool(policy.api_key)) as listener:
        policy.allowed_hosts.add(host.lower())
        url_host = f"[{host}]" if ":" in host else host
        base_url = f"http://{url_host}:{listener.getsockname()[1]}/v1"
        Server(app, lambda: on_ready and on_ready(base_url)).run([listener])
