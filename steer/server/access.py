"""Who may call the server, and how much they may send. It is checked before a request's body is read.

A web page can reach a loopback port, directly or by DNS rebinding. The Origin and Host checks refuse both.
"""

import ipaddress
import re
import secrets
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steer.errors import InputError
from steer.server.errors import ApiError

MAX_BODY_BYTES = 4 * 2**20

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_PUBLIC_PATH = "/health"


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else host == "localhost"


@dataclass
class AccessPolicy:
    """Without `api_key`, only loopback clients are served. With it, Host may also be any IP address."""

    api_key: str | None
    allowed_hosts: set[str]

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("api_key must be one or more printable ASCII characters, with no spaces")
        if self.allowed_hosts and not self.api_key:
            raise InputError("allowed_hosts needs an api_key, since it admits other machines")
        if invalid := [host for host in self.allowed_hosts if not re.fullmatch(r"[\w.-]+", host)]:
            raise InputError(f"allowed_hosts holds host names, with no scheme or port, not {invalid[0]!r}")
        self.allowed_hosts = set(map(str.lower, self.allowed_hosts))

    def check_request(self, request: HTTPConnection) -> None:
        host_header = request.headers.get("host", "").lower()
        if not self._is_allowed_host(host_header):
            message = f"the Host header {host_header!r} is not allowed; --allow-host adds a name"
            raise ApiError(HTTPStatus.FORBIDDEN, message, code="host_not_allowed")
        origin = request.headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host_header:
            raise ApiError(HTTPStatus.FORBIDDEN, "cross-origin requests are not allowed", code="cross_origin")
        if not self.api_key:
            # Another ASGI server may have bound the application to any address.
            if (
                request.client
                and _parse_address(request.client.host)
                and not is_loopback(request.client.host)
            ):
                raise ApiError(HTTPStatus.FORBIDDEN, "a server with no API key serves only its own machine")
        elif request.scope["path"] != _PUBLIC_PATH:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self.api_key.encode()):
                raise ApiError(
                    HTTPStatus.UNAUTHORIZED,
                    "the API key is missing or wrong; send the header Authorization: Bearer KEY",
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _is_allowed_host(self, host_header: str) -> bool:
        if not (match := _HOST_HEADER.fullmatch(host_header)):
            return False
        host = match["ipv6"] or match["name"]
        return is_loopback(host) or host in self.allowed_hosts or bool(self.api_key and _parse_address(host))


class AccessMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = HTTPConnection(scope)
            try:
                self._policy.check_request(request)
                _check_body_size(int(request.headers.get("content-length", 0)))
            except ApiError as error:
                await error.create_response()(scope, receive, send)
                return
        byte_count = 0

        async def receive_limited() -> Message:
            """A chunked body declares no length."""
            nonlocal byte_count
            if body := (message := await receive()).get("body"):
                _check_body_size(byte_count := byte_count + len(body))
            return message

        await self._app(scope, receive_limited, send)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise ApiError(
            HTTPStatus.CONTENT_TOO_LARGE, f"the body exceeds the limit of {MAX_BODY_BYTES:,} bytes"
        )
