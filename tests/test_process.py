"""Signals, standard streams, progress and memory limits."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import tiny
from conftest import run_cli_process

import steer
from steer import files, limits, memory, progress
from steer.cli import feedback


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


def is_running(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_child_and_no_partial_file(tmp_path, signal_number):
    os.mkfifo(fifo := tmp_path / "fifo")  # the quantiser blocks when it opens this
    script = """
import sys, steer
from steer.store.subprocess_tasks import quantize_file, run_in_subprocess
with steer.files.write_atomically(sys.argv[1] + ".gguf"):
    run_in_subprocess(quantize_file, "quantising", sys.argv[2], sys.argv[1], 7, {})
"""
    source = steer.get_model(tiny.write_checkpoint(tmp_path / "source", "llama"))
    command = [sys.executable, "-c", script, fifo, source]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as parent:
        [child] = wait_until(psutil.Process(parent.pid).children)
        wait_until(lambda: any(file.path == str(source) for file in child.open_files()))
        parent.send_signal(signal_number)
    assert parent.returncode == -signal_number
    wait_until(lambda: not is_running(child))
    if signal_number == signal.SIGKILL:
        assert list(tmp_path.glob(".*.partial"))
        steer.Result(title="title", records=[]).save(tmp_path / "next.json")
    assert not list(tmp_path.glob(".*.partial"))


def test_partial_file_of_an_active_writer_is_not_removed(tmp_path):
    with files.write_atomically(tmp_path / "first.txt") as partial:
        partial.write_text("content")
        steer.Result(title="title", records=[]).save(tmp_path / "second.json")
    assert (tmp_path / "first.txt").read_text() == "content"


@pytest.mark.parametrize(
    ("redirection", "arguments", "expected_status", "expected_stderr"),
    [
        (">&-", "tokens the", 0, ""),
        ("2>&-", "tokens the", 0, ""),
        ("<&- >&- 2>&-", "tokens the", 0, ""),
        ("<&-", "tokens -", 1, "Error: the prompt is empty\n"),
        (">/dev/full", "tokens the", 1, "Error: [Errno 28] No space left on device\n"),
        (">/dev/full", "--help", 1, "Error: [Errno 28] No space left on device\n"),
    ],
)
def test_closed_or_full_standard_streams(model, redirection, arguments, expected_status, expected_stderr):
    if "/dev/full" in redirection and sys.platform != "linux":
        pytest.skip("only Linux has /dev/full")
    command = ["sh", "-c", f'"$0" -m steer {arguments} {redirection}', sys.executable]
    environment = os.environ | {"STEER_MODEL": str(model.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (expected_status, expected_stderr)


def test_a_usage_error_escapes_control_characters():
    result = run_cli_process("tokens", "the", "extra\x1b]0;title\x07")
    assert result.returncode == 2
    assert r"extra\x1b]0;title\x07" in result.stderr


def test_quantising_reports_progress_up_to_its_total(model, tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_CACHE", str(tmp_path))
    steps, totals = [], []

    @contextmanager
    def record_task(label, total):
        totals.append(total)
        yield steps.append

    with progress.install_listener(record_task):
        steer.get_model(model.path, quant="q8_0")
    assert totals == [sum(steps)]
    assert max(steps) < totals[0] / 2


def test_piped_progress_repeats_no_line(monkeypatch, capsys):
    monkeypatch.setattr(feedback, "_LOG_DELAY", 0)
    monkeypatch.setattr(feedback, "_LOG_INTERVAL", 0.001)
    with feedback.report_progress(), progress.track_task("working", 2) as advance:
        time.sleep(0.2)
        advance(1)
        time.sleep(0.2)
    assert capsys.readouterr().err.splitlines() == ["working: 0%", "working: 50%"]


@pytest.mark.parametrize(
    ("membership", "file_system", "limit_file", "usage_file", "prefix", "unlimited"),
    [
        ("0::", "cgroup2 cgroup2 rw", "memory.max", "memory.current", "", "max"),
        (
            "4:memory:",
            "cgroup cgroup rw,memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            str(2**63 - 4096),
        ),
    ],
)
def test_memory_checks_use_the_cgroup_limit(
    model, tmp_path, monkeypatch, membership, file_system, limit_file, usage_file, prefix, unlimited
):
    (tmp_path / "cgroup").write_text(f"{membership}/container/job\n")
    (tmp_path / "mountinfo").write_text(f"36 27 0:32 /container {tmp_path} rw shared:1 - {file_system}\n")
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / limit_file).write_text(unlimited)
    (tmp_path / limit_file).write_text("1000\n")
    (tmp_path / usage_file).write_text("900\n")
    (tmp_path / "memory.stat").write_text(f"shmem 7\n{prefix}active_file 200\n{prefix}inactive_file 300\n")
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    limits.check_available_memory(600, "a test")
    with pytest.raises(steer.LimitError):
        limits.check_available_memory(601, "a test")
    with pytest.raises(steer.LimitError, match="use a smaller quantisation"):
        steer.load(model.path)
