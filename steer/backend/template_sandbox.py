"""Calls into `template_worker`.

A template is code from a stranger. Jinja's sandbox keeps it from files and from Python, but only a process
can bound its time and memory. One child serves all models, and ends when its standard input closes.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from steer.errors import InputError, ModelError

TIMEOUT_SECONDS = 10


class TemplateError(ModelError):
    """The template raised an error, as opposed to exceeding a limit."""


class _Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop_process)

    def stop_process(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def send_request(self, request: bytes) -> Any:
        with self._lock:
            if self._process and self._process.poll() is not None:
                self.stop_process()
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("template_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
            )
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # the exit status reports it
                    process.stdin.write(request)
                    process.stdin.flush()
                if response := process.stdout.readline():
                    return json.loads(response)
                if process.wait() == -signal.SIGALRM:
                    raise ModelError(f"the chat template failed: it ran for over {TIMEOUT_SECONDS} seconds")
                raise ModelError(f"the chat template failed: its process ended with {process.returncode}")
            except BaseException:
                self.stop_process()  # an unread response would answer the next request
                raise


@functools.cache
def _get_sandbox(process_id: int) -> _Sandbox:
    """A forked process must not share its parent's pipes."""
    return _Sandbox()


def call_worker(function_name: str, *arguments: Any) -> Any:
    """Return the result of a function of `template_worker`. `arguments` must be JSON values."""
    try:
        request = json.dumps([TIMEOUT_SECONDS, function_name, *arguments])
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages must hold only JSON values: {error}") from None
    response = _get_sandbox(os.getpid()).send_request(f"{request}\n".encode())
    if "limit" in response:
        raise ModelError(f"the chat template failed: {response['limit']}")
    if "error" in response:
        raise TemplateError(f"the chat template failed: {response['error']}")
    return response["value"]
