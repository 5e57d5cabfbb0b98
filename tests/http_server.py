"""Real servers on loopback: in a thread of this process, or as the `steer serve` command."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import httpx2
import openai

import steer
from steer.server.serving import Server, bind_socket

TIMEOUT_SECONDS = 60


class Connection:
    def __init__(self, base_url, api_key="unused"):
        self.base_url, self.port = base_url, httpx2.URL(base_url).port
        self.http = httpx2.Client(
            base_url=base_url.removesuffix("/v1"), trust_env=False, timeout=TIMEOUT_SECONDS
        )
        self.client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=self.http)

    def close(self):
        self.http.close()

    def get_statistics(self):
        return self.http.get("/stats").json()

    def complete(self, prompt, model="base", **options):
        options = {"temperature": 0, "max_tokens": 8} | options
        return self.client.completions.create(model=model, prompt=prompt, **options)

    def chat(self, messages, model="base", **options):
        options = {"temperature": 0, "max_tokens": 8} | options
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=model, messages=messages, **options)


@contextlib.contextmanager
def start_server(model, *arguments, **options):
    """The arguments are those of `create_app`."""
    ready = threading.Event()
    server = Server(steer.create_app(model, *arguments, **options), ready.set)
    with bind_socket("127.0.0.1", 0, has_api_key=False) as listener:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            assert ready.wait(TIMEOUT_SECONDS)
            with contextlib.closing(Connection(base_url)) as connection:
                yield connection
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def start_server_process(*arguments, env=None):
    """Yields the process and a connection to it."""
    command = [sys.executable, "-m", "steer", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving "):
                assert line and not line.startswith("Error"), line
            with contextlib.closing(Connection(line.split()[-1])) as connection:
                yield process, connection
        finally:
            process.kill()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)
