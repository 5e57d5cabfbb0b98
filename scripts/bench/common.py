"""Timing, subprocess and table functions for the benchmarks."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from steer import data

BENCH_DIRECTORY = Path(__file__).parent
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-1.4b"
HOT, COLD = (f"My grandmother said that the {word} dog was" for word in ("hot", "cold"))
STEER = Path(sys.executable).with_name("steer")
PEER_LAUNCHER = BENCH_DIRECTORY / "peers"
SPEED_COLUMNS = ("Job", "Model", "steer, seconds", "Peer, seconds", "Ratio", "Same work")

# A measurement is not repeated once its total time exceeds the budget.
_FUNCTION_BUDGET_SECONDS = 10
_PROCESS_BUDGET_SECONDS = 30
_STDERR_TAIL_CHARACTERS = 3000


class ProcessUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


def time_function(function: Callable[[], Any], repeats: int = 3) -> float:
    """The minimum duration in seconds over at most `repeats` calls."""
    durations: list[float] = []
    while len(durations) < repeats and sum(durations) < _FUNCTION_BUDGET_SECONDS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def time_interleaved(functions: list[Callable[[], Any]], round_count: int) -> list[float]:
    """The minimum duration of each function. Interleaving spreads drift in CPU speed evenly over them."""
    rounds = [[time_function(function, repeats=1) for function in functions] for _ in range(round_count)]
    return [min(durations) for durations in zip(*rounds, strict=True)]


def measure_process(*command: object, repeats: int = 3) -> ProcessUsage:
    """The usage of the fastest run. A small launcher measures it, since a fork would inherit our peak RSS."""
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    usages: list[ProcessUsage] = []
    while len(usages) < repeats and sum(usage.seconds for usage in usages) < _PROCESS_BUDGET_SECONDS:
        stdout = run_command(sys.executable, "-c", launcher, *command)
        usages.append(ProcessUsage(*map(float, stdout.split())))
    return min(usages)


def run_command(*command: object) -> str:
    """The stdout of `command`. Exits if its status is not zero."""
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL, errors="replace"
    )
    if process.returncode:
        sys.exit(f"{command[:4]} failed:\n{process.stderr[-_STDERR_TAIL_CHARACTERS:]}")
    return process.stdout


def prepare_peer_command(directory: Path, job: str, **request: Any) -> list[object]:
    """Write `request` to `directory`, and return the command that runs `job` of `peer_jobs.py` on it."""
    (directory / "request.json").write_text(json.dumps(request))
    # steer has already downloaded the model, and hub requests must not be timed.
    environment = ["env", "HF_HUB_OFFLINE=1"] if "model" in request else []
    return [PEER_LAUNCHER, *environment, "python", BENCH_DIRECTORY / "peer_jobs.py", job, directory]


def read_peer_response(directory: Path) -> Any:
    return json.loads((directory / "response.json").read_text())


def run_peer_job(job: str, **request: Any) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        run_command(*prepare_peer_command(Path(directory), job, **request))
        return read_peer_response(Path(directory))


def generate_sentences(count: int, seed: int = 0) -> list[str]:
    """Texts of typical length with almost no common prefixes: the built-in prose with its words shuffled."""
    rng = random.Random(seed)
    word_lists = [line.split() for line in data.read_lines("prose.txt")]
    return [" ".join(rng.sample(words, len(words))) for words in rng.choices(word_lists, k=count)]


def read_questions() -> list[str]:
    return (BENCH_DIRECTORY / "questions.txt").read_text().splitlines()


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(*cells: object) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def format_model_name(spec: str) -> str:
    return spec.rpartition("/")[2].replace("-135M-Instruct", "")
