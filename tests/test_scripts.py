"""The setup script reports briefly, and the benchmarks and studies agree with the code that they call."""

import ast
import inspect
import operator
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import steer

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted([*ROOT.glob("scripts/bench/*.py"), *ROOT.glob("scripts/studies/*.py")])
TIMEOUT_SECONDS = 60


def check_arguments(function, call, positional_arguments):
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    inspect.signature(function).bind_partial(*positional_arguments, **keywords)


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_script_imports_and_its_calls_match_their_signatures(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    runpy.run_path(str(path))
    peer_jobs = runpy.run_path(str(ROOT / "scripts/bench/peer_jobs.py"))  # it imports the peers lazily
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Attribute(ast.Name("steer"), name):
                assert hasattr(steer, name), f"line {node.lineno}"
            case ast.Call(
                ast.Attribute(ast.Name("steer"), name) | ast.Attribute(ast.Attribute(ast.Name("steer")), name)
            ):
                function = operator.attrgetter(ast.unparse(node.func).removeprefix("steer."))(steer)
                check_arguments(function, node, node.args)
            case ast.Call(ast.Name("run_peer_job"), [ast.Constant(job)]):
                check_arguments(peer_jobs[job], node, [])


def test_fail_on_skip_fails_the_run(tmp_path):
    (tmp_path / "test_skip.py").write_text("import pytest\ndef test_skip(): pytest.skip()")
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--fail-on-skip"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert "--fail-on-skip: 1 skipped" in process.stdout


@pytest.fixture
def setup_runner(tmp_path):
    """Runs scripts/setup in a checkout whose path has a space, with `pip_source` as the pip module."""
    root = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (root / "pyproject.toml").touch()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    (root / ".venv/bin/pip").touch(0o755)

    def start_setup(pip_source, **variables):
        (tmp_path / "pip.py").write_text(pip_source)
        return subprocess.Popen(
            ["bash", root / "scripts/setup"],
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)} | variables,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    return start_setup, root / ".venv"


def test_setup_logs_pip_output_and_runs_once(setup_runner):
    start_setup, venv = setup_runner
    source = "import os; print('line\\n' * 200, os.environ['CMAKE_ARGS'], os.environ['SKBUILD_CMAKE_DEFINE'])"
    process = start_setup(source, CMAKE_ARGS="-DGGML_CUDA=on")
    assert len(process.communicate()[1].splitlines()) <= 3
    assert process.returncode == 0
    expected = f"-DGGML_CUDA=on CMAKE_PROJECT_INCLUDE={venv.parent}/scripts/llama-cpp.cmake"
    assert expected in (venv / "setup.log").read_text()
    assert start_setup("raise SystemExit(1)").communicate()[1] == ""


def test_setup_failure_prints_the_log_tail(setup_runner):
    start_setup, venv = setup_runner
    process = start_setup("print('line\\n' * 200, flush=True); raise SystemExit('no compiler')")
    lines = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert lines[-2:] == ["no compiler", f"pip failed. The full log is {venv}/setup.log"]
    assert len(lines) < 30
    assert not list(venv.glob(".installed*"))


def test_an_interrupt_stops_pip(setup_runner):
    start_setup, venv = setup_runner
    process = start_setup("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    log, deadline = venv / "setup.log", time.monotonic() + TIMEOUT_SECONDS
    while not (log.exists() and log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    pip_pid = int(log.read_text())
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode != 0
    assert not psutil.pid_exists(pip_pid)


def test_an_outdated_environment_is_rebuilt_only_with_a_supported_python(setup_runner):
    start_setup, venv = setup_runner
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(shutil.which("false"))  # fails the version check, as an old one does
    (venv / "old-package").touch()
    assert "needs Python 3.15" in start_setup("", PYTHON="false").communicate()[1]
    assert (venv / "old-package").exists()
    process = start_setup("", PYTHON=sys.executable)
    assert "Installed" in process.communicate()[1]
    assert not (venv / "old-package").exists()
