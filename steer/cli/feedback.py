"""Progress and notes, on stderr."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from steer import progress
from steer.report.escaping import escape_control_characters, escape_line

# In seconds. A task that ends within the delay shows no progress.
_TERMINAL_DELAY = 0.6
_LOG_DELAY = 2.0
_LOG_INTERVAL = 5.0
_REFRESH_INTERVAL = 0.2


def print_to_stderr(message: str) -> None:
    with suppress(OSError):  # an unwritable stderr must not abort the work
        click.echo(escape_control_characters(message), err=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_to_stderr(record.getMessage())


@dataclass(eq=False)
class _Task:
    label: str
    total: int | None
    completed: int = 0

    def advance(self, steps: int) -> None:
        self.completed += steps


class _ProgressDisplay:
    """A thread polls the active tasks, so that the bar moves while llama.cpp is busy."""

    def __init__(self) -> None:
        self._active_tasks: list[_Task] = []
        self._logged_lines: set[str] = set()

    @contextmanager
    def __call__(self, label: str, total: int | None) -> Iterator[progress.ProgressCallback]:
        task, finished = _Task(escape_line(label), total), threading.Event()
        thread = (
            None
            if self._active_tasks
            else threading.Thread(target=self._poll_progress, args=(task, finished), daemon=True)
        )
        self._active_tasks.append(task)
        if thread:
            thread.start()
        try:
            yield task.advance
        finally:
            self._active_tasks.remove(task)
            finished.set()
            if thread:
                thread.join()

    def _log_progress(self, task: _Task) -> None:
        line = f"{task.label}: {task.completed / task.total:.0%}" if task.total else f"{task.label}…"
        if line not in self._logged_lines:
            self._logged_lines.add(line)
            print_to_stderr(line)

    def _poll_progress(self, task: _Task, finished: threading.Event) -> None:
        if finished.wait(_TERMINAL_DELAY if sys.stderr.isatty() else _LOG_DELAY):
            return
        if not sys.stderr.isatty():
            self._log_progress(task)
            while not finished.wait(_LOG_INTERVAL):
                self._log_progress(task)
            return
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        with Progress(
            *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
        ) as progress_bar:
            progress_bar.console.show_cursor()  # a fatal signal would leave it hidden
            task_id = progress_bar.add_task(task.label, total=task.total)
            while not finished.wait(_REFRESH_INTERVAL):
                progress_bar.update(
                    task_id,
                    completed=task.completed,
                    description=": ".join(active.label for active in self._active_tasks[:2]),
                    refresh=True,
                )


@contextmanager
def report_progress() -> Iterator[None]:
    progress.logger.addHandler(handler := _StderrHandler())
    try:
        with progress.install_listener(_ProgressDisplay()):
            yield
    finally:
        progress.logger.removeHandler(handler)
