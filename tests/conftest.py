import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import rpc_server
import tiny
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import steer
from steer.backend.loaded_model import LoadedModel
from steer.cli import command
from steer.files import get_cache_directory

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = sorted(path.stem for path in tiny.REFERENCE_DIRECTORY.glob("*.json"))

# A shell starts a background job with SIGINT ignored, and the Ctrl-C tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail the run if any test is skipped")
    parser.addoption(
        "--backend",
        choices=["default", "rpc"],
        default="default",
        help="rpc: offload the models that this process loads to a llama.cpp RPC server on loopback",
    )


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and (skipped := reporter.stats.get("skipped")):
        reporter.write_line(f"\n--fail-on-skip: {len(skipped)} skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def persistent_cache_directory(tmp_path_factory):
    """Tiny models go to a temporary cache. Real ones go to the default cache, whose path this returns."""
    default_cache = str(get_cache_directory())
    os.environ["STEER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("STEER_MODEL", None)
    return default_cache


@pytest.fixture(scope="session", autouse=True)
def backend(request):
    """The value of --backend. With rpc, a load that names no server and allows offloading gets one."""
    name, initialize = request.config.getoption("--backend"), LoadedModel.__init__

    def initialize_with_server(self, path, *, gpu_layers=-1, rpc=(), **options):
        rpc = rpc or (server.address if gpu_layers else ())
        initialize(self, path, gpu_layers=gpu_layers, rpc=rpc, **options)

    with contextlib.ExitStack() as stack:
        if name == "rpc":
            server = stack.enter_context(rpc_server.start_server())
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(
                LoadedModel, "__init__", initialize_with_server
            )
        yield name


@pytest.fixture(scope="session")
def real(persistent_cache_directory):
    @functools.cache
    def load(spec):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STEER_CACHE", persistent_cache_directory)
            return steer.load(spec)

    return load


@pytest.fixture(scope="session")
def family(tmp_path_factory, persistent_cache_directory):
    @functools.cache
    def load(name, quant=None):
        return steer.load(get_checkpoint_directory(name), quant=quant)

    get_checkpoint_directory = functools.cache(
        lambda name: tiny.write_checkpoint(tmp_path_factory.mktemp("tiny") / name, name)
    )
    return load


@pytest.fixture(scope="session")
def model(family):
    return family("llama")


@pytest.fixture
def vector(model):
    return steer.ControlVector.create_for_model(model, tiny.generate_directions(model.n_layers, model.width))


@pytest.fixture
def cli(model, tmp_path, monkeypatch):
    """Runs a command in a temporary directory, on the tiny llama unless `-m` selects another model."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(*arguments, ok=True, input=None):
        result = CliRunner().invoke(
            command,
            list(map(str, arguments)),
            input,
            {"STEER_MODEL": str(model.path), "COLUMNS": "80"},
            catch_exceptions=False,
        )
        assert (result.exit_code == 0) == ok, result.output
        assert ok or result.exit_code in (1, 2)
        return json.loads(result.stdout) if ok and "--json" in arguments else result

    return invoke_command


def every_command(name="steer", group=command):
    yield name, group
    for subcommand in getattr(group, "commands", {}).values():
        yield from every_command(f"{name} {subcommand.name}", subcommand)


def requires_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def assert_close(actual, expected, tolerance=2e-3):
    """Equal to within a fraction of the largest expected value."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def run_cli_process(*arguments, env=None, caps=None, **options):
    """Run the real command. `caps` maps resource limits to their values."""

    def apply_limits():
        for limit, value in (caps or {}).items():
            resource.setrlimit(limit, (value, value))

    command_line = [sys.executable, "-m", "steer", *map(str, arguments)]
    return subprocess.run(
        command_line,
        env=os.environ | (env or {}),
        preexec_fn=apply_limits,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def assert_cli_error(process, cause):
    """The process ended with one message that names the cause."""
    assert process.returncode == 1, process.stderr
    [message] = process.stderr.strip().splitlines()
    assert message.startswith("Error: ")
    assert cause in message
