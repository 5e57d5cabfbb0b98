"""Stock llama-server and Ollama, each on a free loopback port."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
import urllib.request

_TIMEOUT_SECONDS = 120
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _start_server(command, port, health_path, env=None):
    """Yield a function that sends a JSON request and returns the JSON response."""

    def send_request(path, body):
        data = json.dumps(body).encode()
        with _OPENER.open(f"http://127.0.0.1:{port}{path}", data, _TIMEOUT_SECONDS) as response:
            return json.load(response)

    def is_healthy():
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
        ):
            connection.request("GET", health_path)
            return connection.getresponse().status == 200
        return False

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not is_healthy():
                assert server.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.1)
            yield send_request
        finally:
            server.terminate()


def start_llama_server(*arguments):
    port = _find_free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "512", "-np", "1"]
    return _start_server(["llama-server", *options, *arguments], port, "/health")


@contextlib.contextmanager
def start_ollama(home):
    """Yield functions that run the `ollama` client, and send a request. The store is `home / "store"`."""
    port = _find_free_port()
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "store"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }

    def run_ollama(*arguments):
        return subprocess.check_output(
            ["ollama", *arguments], env=env, cwd=home, text=True, timeout=_TIMEOUT_SECONDS
        )

    with _start_server(["ollama", "serve"], port, "/api/version", env) as send_request:
        yield run_ollama, send_request
