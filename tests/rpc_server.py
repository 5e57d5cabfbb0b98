"""llama.cpp's RPC backend and server, built from the pinned source against the installed ggml."""

import contextlib
import functools
import hashlib
import os
import socket
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from llama_source import build_once, get_source_directory

from steer.backend import bindings
from steer.backend.devices import list_local_gpus

LIBRARY_DIRECTORY = bindings.LIBRARY_PATH.parent
DEVICE_SOURCE_PATH = Path(__file__).with_name("simulated_device.cpp")
STARTUP_TIMEOUT_SECONDS = 30

bindings.initialize_backend()
requires_no_gpu = pytest.mark.skipif(bool(list_local_gpus()), reason="a local GPU would get some layers")


class Server(NamedTuple):
    address: str
    process: subprocess.Popen

    def kill(self):
        self.process.kill()
        self.process.wait()


def _run_compiler(*arguments):
    ggml_directory = get_source_directory() / "ggml"
    options = ["-std=c++17", "-pthread", f"-I{ggml_directory}/include", f"-I{ggml_directory}/src"]
    libraries = [f"-L{LIBRARY_DIRECTORY}", f"-Wl,-rpath,{LIBRARY_DIRECTORY}", "-lggml", "-lggml-base"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, *arguments, *libraries], check=True)


def _compile_programs(output_directory):
    output_directory.mkdir()
    source_directory = get_source_directory()
    backend_directory = source_directory / "ggml/src/ggml-rpc"
    backend_sources = [backend_directory / f"{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    backend_options = ["-O1", "-shared", "-fPIC", "-DGGML_BACKEND_DL"]
    _run_compiler(*backend_options, *backend_sources, "-o", output_directory / "rpc-backend.so")
    server_sources = [source_directory / "tools/rpc/rpc-server.cpp", DEVICE_SOURCE_PATH]
    _run_compiler(*server_sources, "-o", output_directory / "rpc-server")


@functools.cache
def build_programs():
    """Return the server's path. A llama.cpp without RPC loads the backend through `GGML_BACKEND_PATH`."""
    digest = hashlib.sha256(bytes(LIBRARY_DIRECTORY) + DEVICE_SOURCE_PATH.read_bytes()).hexdigest()
    directory = build_once(f"rpc-{digest[:12]}", _compile_programs)
    if not bindings.ggml.ggml_backend_reg_by_name(b"RPC"):
        os.environ["GGML_BACKEND_PATH"] = str(directory / "rpc-backend.so")
    return directory / "rpc-server"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def start_server(port=None, **variables):
    """Serve the CPU on loopback. `variables` are those of simulated_device.cpp."""
    port = port or find_free_port()
    command = [
        build_programs(),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--threads",
        "1",
        "--device",
        "CPU",
    ]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    server, deadline = Server(f"127.0.0.1:{port}", process), time.monotonic() + STARTUP_TIMEOUT_SECONDS
    try:
        while not _is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, "the RPC server did not start"
            time.sleep(0.01)
        yield server
    finally:
        server.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
