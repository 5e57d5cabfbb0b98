"""Scratch files that do not outlive their writer.

An exception, SIGTERM or SIGHUP removes the file immediately. SIGKILL cannot be handled, so a writer holds a
lock on its file, and a later run removes any file that is not locked.
"""

import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import fcntl

_HAS_FLOCK = sys.platform != "win32"
_MAX_NAME_LENGTH = 50
_SIGNAL_EXIT_OFFSET = 128  # a shell reports termination by a signal as this plus the signal number
GLOB_PATTERN = f".*.steer-{'[0-9a-f]' * 8}.partial"
_TERMINATION_SIGNALS = [
    signal_number for signal_number in signal.Signals if signal_number.name in ("SIGTERM", "SIGHUP")
]


@contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Run the block's cleanup before a signal ends the process. Existing handlers are not replaced."""
    received_signals: list[int] = []

    def raise_exit(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # a second signal must not interrupt the cleanup
            raise SystemExit(_SIGNAL_EXIT_OFFSET + signal_number)

    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in _TERMINATION_SIGNALS:
                    if signal.getsignal(signal_number) is signal.SIG_DFL:
                        stack.callback(signal.signal, signal_number, signal.SIG_DFL)
                        signal.signal(signal_number, raise_exit)
            yield
    finally:
        if received_signals:
            signal.raise_signal(received_signals[0])


def remove_orphaned_files(directory: Path, pattern: str = GLOB_PATTERN) -> None:
    """Remove the scratch files in `directory` whose writers have exited."""
    for path in directory.glob(pattern) if _HAS_FLOCK else ():
        with suppress(OSError), os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def create_sibling_file(target: Path) -> Iterator[Path]:
    """Yield a hidden path in `target`'s directory, and remove it afterwards unless it was renamed."""
    remove_orphaned_files(target.parent)
    path = target.with_name(f".{target.name[:_MAX_NAME_LENGTH]}.steer-{uuid.uuid4().hex[:8]}.partial")
    with _unwind_on_termination(), ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        if _HAS_FLOCK:
            file = stack.enter_context(path.open("xb"))
            with suppress(OSError):  # on a file system without locks, orphaned files are never removed
                fcntl.flock(file, fcntl.LOCK_EX)
        yield path
