"""Connections to llama.cpp RPC servers.

llama.cpp's client has no timeout, accepts a server whose operations are numbered differently, and aborts on a
socket error. So each server is first queried from Python, and the client's socket is checked before each use.
"""

import ctypes
import itertools
import os
import re
import shlex
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from steer import limits
from steer.backend import bindings
from steer.backend.bindings import ggml
from steer.errors import InputError, ModelError

PROTOCOL_VERSION = (10, 0, 2)  # ggml-rpc.h. The patch number changes with the list of operations
TIMEOUT_SECONDS = 10.0
_MAX_SERVERS = 16  # GGML_RPC_MAX_SERVERS
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]+):([0-9]{1,5})")
_HELLO_COMMAND = 14
_CAPABILITY_BYTES = 24  # all zero selects plain TCP
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

_lock = threading.RLock()
_connections: dict[Address, Connection] = {}
_connection_ids = itertools.count()


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_addresses(rpc: str | Sequence[str]) -> list[Address]:
    """Each string holds one or more comma-separated `HOST:PORT`. Raises `InputError` for any other form."""
    addresses = []
    for text in (part for value in ([rpc] if isinstance(rpc, str) else rpc) for part in value.split(",")):
        if not (match := _ADDRESS.fullmatch(text.strip())) or not 0 < int(match[2]) < 2**16:
            raise InputError(
                f"rpc must be HOST:PORT, with a host name or IPv4 address and a port from 1 to 65535, "
                f"not {text!r}"
            )
        addresses.append(Address(match[1], int(match[2])))
    limits.check_count(len(addresses), _MAX_SERVERS, "RPC servers")
    return addresses


class Connection:
    """llama.cpp's connection to one server. A server has one client at a time, so all models share it."""

    def __init__(self, address: Address, resolved: Address) -> None:
        self.address, self.user_count = address, 0
        add_server = _get_add_server_function()
        _check_server(address, resolved)
        # llama.cpp caches a server's devices and socket by this string, and ignores what follows the port.
        # The server is not added to ggml's registry, where it would reach every later load.
        with bindings.guard_native_call():
            registry = add_server(f"{resolved}/{next(_connection_ids)}".encode())
            count = ggml.ggml_backend_reg_dev_count(registry) if registry else 0
            self.device_pointers = [ggml.ggml_backend_reg_dev_get(registry, index) for index in range(count)]
            self._backend = count and ggml.ggml_backend_dev_init(self.device_pointers[0], None)
        if not self._backend:  # it holds the socket open
            raise ModelError(f"cannot use the RPC server {address}: {bindings.get_native_error()}")
        self._socket = _duplicate_client_socket(resolved)
        ggml.ggml_set_abort_callback(_report_abort)

    @property
    def is_lost(self) -> bool:
        try:
            return bool(self._socket and not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        """The shutdown releases the server even if a model that could not be freed still holds the socket."""
        ggml.ggml_backend_free(self._backend)
        if self._socket:
            with self._socket, suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def open_connection(address: Address) -> Iterator[Connection]:
    """Raises `ModelError` unless a server of the pinned protocol version answers at `address`."""
    try:
        resolved = Address(socket.gethostbyname(address.host), address.port)
    except OSError, UnicodeError:
        raise ModelError(f"cannot resolve the host of the RPC server {address}") from None
    with _lock:
        if resolved not in _connections or _connections[resolved].is_lost:
            _connections[resolved] = Connection(address, resolved)
        connection = _connections[resolved]
        connection.user_count += 1
    try:
        yield connection
    finally:
        with _lock:
            connection.user_count -= 1
            if not connection.user_count:
                if _connections.get(resolved) is connection:
                    del _connections[resolved]
                connection.close()


def _get_add_server_function() -> Callable[[bytes], int | None]:
    registry = ggml.ggml_backend_reg_by_name(b"RPC")
    # llama.cpp reads this variable itself only if it was built with no backend linked in.
    if not registry and (library_path := os.environ.get("GGML_BACKEND_PATH")):
        ggml.ggml_backend_load(os.fsencode(library_path))
        registry = ggml.ggml_backend_reg_by_name(b"RPC")
    if not registry:
        raise ModelError(
            "this build of llama.cpp has no RPC backend; rebuild it with: CMAKE_ARGS=-DGGML_RPC=ON "
            f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir "
            f"llama-cpp-python=={bindings.VERSION}"
        )
    function_address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_rpc_add_server")
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(function_address)


def _check_server(address: Address, resolved: Address) -> None:
    expected = ".".join(map(str, PROTOCOL_VERSION))
    advice = f"build the server from the llama.cpp in llama-cpp-python {bindings.VERSION}"
    try:
        client = socket.create_connection(resolved, TIMEOUT_SECONDS)
    except OSError as error:
        raise ModelError(f"cannot connect to the RPC server {address}: {error.strerror or error}") from None
    with client, client.makefile("rb") as stream:
        try:
            client.sendall(struct.pack(f"<BQ{_CAPABILITY_BYTES}x", _HELLO_COMMAND, _CAPABILITY_BYTES))
            size, *version = struct.unpack("<Q3B", stream.read(11))
        except TimeoutError:
            # Reset the connection. After a normal close, the server's late reply would kill it with SIGPIPE.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ModelError(
                f"the RPC server {address} did not answer in {TIMEOUT_SECONDS:g} s; "
                "it serves one client at a time, so another process may be using it"
            ) from None
        except OSError, struct.error:
            size = 0
    if size != 4 + _CAPABILITY_BYTES:
        raise ModelError(f"{address} is not a llama.cpp RPC server of protocol version {expected}; {advice}")
    if tuple(version) != PROTOCOL_VERSION:
        actual = ".".join(map(str, version))
        raise ModelError(f"the RPC server {address} has protocol version {actual}, not {expected}; {advice}")


def _duplicate_client_socket(resolved: Address) -> socket.socket | None:
    """A second descriptor of llama.cpp's socket, or None where the system does not list descriptors."""
    for entry in psutil.Process().net_connections("tcp4"):
        if entry.raddr == resolved and entry.status == psutil.CONN_ESTABLISHED and entry.fd >= 0:
            duplicate = socket.socket(fileno=os.dup(entry.fd))
            duplicate.setblocking(True)  # both descriptors have this mode, whatever the default timeout is
            # Without keepalive, a read from a host that lost power would block forever.
            duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE_OPTIONS.items():
                if hasattr(socket, name):
                    duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            return duplicate
    return None


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _report_abort(message: bytes) -> None:
    """ggml calls `abort` once this returns. A lost server ends the process with status 1 instead."""
    if b"RPC server crashed" not in message:
        os.write(2, message + b"\n")
        return
    connections = list(_connections.values())
    addresses = [each.address for each in connections if each.is_lost] or [
        each.address for each in connections
    ]
    text = f"lost the RPC server {', '.join(map(str, addresses))} during a call, and llama.cpp cannot resume"
    os.write(2, f"Error: {text}\n".encode())
    os._exit(1)
