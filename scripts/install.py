"""Runs `pip install ARGUMENTS` with brief progress, and logs its output in the virtual environment."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

LOG_PATH = Path(sys.prefix, "setup.log")
LOG_TAIL_LINES = 25
POLL_SECONDS = 0.5
CLEANUP_TIMEOUT_SECONDS = 3
CLEAR_LINE = "\r\033[K"
STEPS = {  # the log line that starts each step, last step first
    "Installing collected packages": "Installing packages",
    " *Building wheel for llama-cpp-python": "Compiling llama.cpp",
}


def get_step(log: str) -> str:
    matches = (step for pattern, step in STEPS.items() if re.search(f"(?m)^{pattern}", log))
    return next(matches, "Downloading packages")


def report_progress(pip: subprocess.Popen[bytes], start_time: float) -> None:
    """Until `pip` exits, update one line on a terminal, or else print a line for each step."""
    previous_step = None
    while pip.poll() is None:
        log = LOG_PATH.read_text(errors="replace")
        step, elapsed = get_step(log), f"({time.monotonic() - start_time:.0f} s)"
        if sys.stderr.isatty():
            counts = re.findall(r"\[(\d+/\d+| *\d+%)\] ", log) if step.startswith("Compiling") else []
            print(CLEAR_LINE + step, *counts[-1:], elapsed, end="", file=sys.stderr, flush=True)
        elif step != previous_step:
            print(step, elapsed, file=sys.stderr)
        previous_step = step
        time.sleep(POLL_SECONDS)


def install_packages(arguments: list[str]) -> int:
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--disable-pip-version-check", *arguments]
    start_time = time.monotonic()
    with LOG_PATH.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as pip:
        try:
            report_progress(pip, start_time)
        finally:
            with suppress(subprocess.TimeoutExpired):  # after Ctrl-C, pip deletes its build directories
                pip.wait(CLEANUP_TIMEOUT_SECONDS)
            pip.terminate()
            if sys.stderr.isatty():
                print(CLEAR_LINE, end="", file=sys.stderr)
    if pip.returncode:
        tail = LOG_PATH.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        print(*tail, f"pip failed. The full log is {LOG_PATH}", sep="\n", file=sys.stderr)
    else:
        print(f"Installed in {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return pip.returncode


if __name__ == "__main__":
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    sys.exit(install_packages(sys.argv[1:]))
