"""`compare` and `solve` against an earlier checkout; bans, top-p and an adapter against plain decoding."""

import functools
import json
import random
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import shapes
from common import GPT2, SMOLLM2, print_header, print_row, read_questions, run_command, time_interleaved

import steer
from steer import data
from steer.sampling import SamplerChain
from steer.scoring import ScoreRequest, compute_logits

PROJECT_ROOT = Path(__file__).parents[2]
STORY_PROMPT = "Once upon a time"
BAN_COUNT, ADAPTER_RANK = 500, 8
LARGE_VOCABULARY_SHAPE = "1B, 262,144 tokens"
SOLVE_JOBS = (
    ("The oldest bridge in the valley was built by", "Hungarians"),
    ("The password for the cellar door is", "marmalade"),
    ("After the concert, the whole orchestra travelled by night train to", "Trondheim"),
)

# Runs in either checkout, and prints the seconds in the library call and in the whole command.
_TIMED_COMMAND = """
import contextlib, json, runpy, sys, time
start, seconds = time.perf_counter(), []
import steer
function = getattr(steer, name := sys.argv.pop(1))
def run_timed(*args, **kwargs):
    call_start = time.perf_counter()
    result = function(*args, **kwargs)
    seconds.append(time.perf_counter() - call_start)
    return result
setattr(steer, name, run_timed)
with contextlib.suppress(SystemExit):
    runpy.run_module("steer", run_name="__main__")
print(json.dumps([sum(seconds), time.perf_counter() - start]))
"""


def run_steer(root: Path, function_name: str, *arguments: object) -> tuple[float, float, dict]:
    command = ("env", f"PYTHONPATH={root}", sys.executable, "-P", "-c", _TIMED_COMMAND, function_name)
    output, _, timings = run_command(*command, *arguments, "--json").rstrip().rpartition("\n")
    library_seconds, command_seconds = json.loads(timings)
    if not output:
        sys.exit(f"steer {arguments[0]} failed in {root}")
    return library_seconds, command_seconds, json.loads(output)


def print_ratio(job: str, seconds: float, baseline_seconds: float, check: str) -> None:
    print_row(job, seconds, baseline_seconds, f"{seconds / baseline_seconds:.2f}", check)


def measure_compare(baseline: Path, model_path: Path, case_count: int, directory: Path) -> None:
    rng, targets = random.Random(1), [case.target for case in steer.example_cases()]
    lines = data.read_lines("prose.txt")[-case_count:]
    cases = [{"prompt": " ".join(line.split()[:7]), "target": rng.choice(targets)} for line in lines]
    (path := directory / "cases.json").write_text(json.dumps(cases))
    runs = [
        run_steer(root, "compare", "compare", path, "-m", model_path) for root in (PROJECT_ROOT, baseline)
    ]
    exact_counts = [sum(bool(row["exact"]) for row in result["rows"]) for _, _, result in runs]
    check = "{} and {} exact rows".format(*exact_counts)
    for index, caller in enumerate(("library", "command")):
        print_ratio(f"compare, {len(cases)} cases, {caller}", runs[0][index], runs[1][index], check)


def measure_solve(baseline: Path, model_path: Path, job_count: int, directory: Path) -> None:
    for prompt, target in SOLVE_JOBS[:job_count]:
        runs, texts = [], []
        for root in (PROJECT_ROOT, baseline):
            (path := directory / "solved.gguf").unlink(missing_ok=True)
            runs.append(
                run_steer(root, "solve", "vector", "solve", prompt, target, "-o", path, "-m", model_path)
            )
            with steer.load(model_path) as model:
                texts.append(steer.generate(model, prompt, steer.ControlVector.load(path), max_tokens=8).text)
        check = f"{sum(text.lstrip().startswith(target) for text in texts)} of 2 vectors give it"
        for index, caller in enumerate(("library", "command")):
            print_ratio(f"solve {target}, {caller}", runs[0][index], runs[1][index], check)


def create_adapter(model: steer.Model) -> steer.LoraAdapter:
    """The shape that `lora train` gives, with factors too small to change the text's length."""
    rng, factors = np.random.default_rng(0), {}
    for layer in range(model.n_layers // 4, model.n_layers, 2):
        weight = model.weights[name := f"blk.{layer}.ffn_down.weight"]
        factor_shapes = (ADAPTER_RANK, weight.width), (weight.height, ADAPTER_RANK)
        factors[name] = tuple(rng.normal(0, 1e-4, shape) for shape in factor_shapes)
    return steer.LoraAdapter(factors, model.architecture)


def list_banned_words() -> list[str]:
    words = {word for line in [*data.read_lines("prose.txt"), *read_questions()] for word in line.split()}
    return random.Random(0).sample(
        sorted(word for word in words if word.isalpha() and len(word) > 3), BAN_COUNT
    )


def measure_steering(model_path: Path, token_count: int, round_count: int, directory: Path) -> None:
    """A command includes the set-up of the bans, and a repeated library call reuses it."""
    words = list_banned_words()
    with steer.load(model_path) as model:
        (adapter := create_adapter(model)).save(adapter_path := directory / "adapter.gguf")
        variants = {
            "plain": ({}, []),
            "500 bans": ({"ban": words}, [f"--ban={word}" for word in words]),
            "500 banned words": ({"ban_words": words}, [f"--ban-word={word}" for word in words]),
            "an adapter": ({"lora": adapter}, ["--lora", adapter_path]),
        }
        lengths = {}

        def call_library(name: str) -> None:
            steering = steer.Steering(**variants[name][0])
            lengths[name] = len(steer.generate(model, STORY_PROMPT, steering, max_tokens=token_count).tokens)

        def call_command(name: str) -> None:
            options = ("-n", token_count, "-m", model_path, *variants[name][1])
            lengths[name] = len(
                run_steer(PROJECT_ROOT, "stream", "generate", STORY_PROMPT, *options)[2]["rows"][0]["tokens"]
            )

        for caller, call in (("library", call_library), ("command", call_command)):
            seconds = time_interleaved([functools.partial(call, name) for name in variants], round_count)
            for name, duration in [*zip(variants, seconds, strict=True)][1:]:
                check = f"{lengths[name]} and {lengths['plain']} tokens"
                print_ratio(f"{name}, {caller}", duration, seconds[0], check)


def measure_top_p(model_path: Path, step_count: int, directory: Path) -> None:
    """A random model gives the time of a step. Its logits are too flat, so a real model's are widened too."""
    shape = shapes.SHAPES[LARGE_VOCABULARY_SHAPE] = shapes.Shape(
        "llama", 26, 1024, 6912, 8, 2, 2**18, range(26)
    )
    with steer.load(model_path) as model:
        requests = [ScoreRequest(question) for question in read_questions()[:step_count]]
        rows = np.concatenate(list(compute_logits(model, requests)))
    rows = np.array([np.resize(row, shape.vocab_size) for row in rows])
    rows += np.random.default_rng(0).normal(0, 0.01, rows.shape)
    sampling = steer.Sampling(0.8, top_p=0.95, seed=0)
    chain = SamplerChain(sampling, [0], step_count)
    with steer.load(shapes.write_model(LARGE_VOCABULARY_SHAPE, "q8_0", directory / "large.gguf")) as model:
        generate = functools.partial(steer.generate, model, [1], max_tokens=step_count)
        calls = [
            generate,
            functools.partial(generate, sampling=sampling),
            lambda: [*map(chain.sample_token, rows)],
        ]
        plain_seconds, flat_seconds, sampler_seconds = time_interleaved(calls, 3)
        lengths = "{} and {} tokens".format(*(len(call().tokens) for call in calls[1::-1]))
    print_ratio("top-p, real logits", plain_seconds + sampler_seconds, plain_seconds, "sampling time added")
    print_ratio("top-p, a random model's logits", flat_seconds, plain_seconds, lengths)


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, required=True, type=click.Choice(["compare", "solve", "steering", "top-p"]))
@click.option("--baseline", type=click.Path(exists=True, path_type=Path), help="The earlier checkout.")
@click.option("-m", "--model", "spec", help="Default: GPT-2 for solve, and otherwise SmolLM2 at Q8_0.")
@click.option("--cases", "case_counts", multiple=True, default=[6, 24], show_default=True)
@click.option("--tokens", "token_count", default=64, show_default=True)
@click.option(
    "--rounds", "round_count", default=3, show_default=True, help="For solve, the number of targets."
)
def main(
    jobs: tuple[str, ...],
    baseline: Path | None,
    spec: str | None,
    case_counts: tuple[int, ...],
    token_count: int,
    round_count: int,
) -> None:
    if not baseline and {"compare", "solve"} & {*jobs}:
        raise click.UsageError("compare and solve need --baseline")
    print_header("Job", "Seconds", "Baseline", "Fraction of its time", "Same work")
    for job in jobs:
        default_spec, quant = (GPT2, None) if job == "solve" else (SMOLLM2, "q8_0")
        with steer.load(spec) if spec else steer.load(default_spec, quant=quant) as model:
            model_path = model.path
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            match job:
                case "compare" if baseline:
                    for case_count in case_counts:
                        measure_compare(baseline.resolve(), model_path, case_count, directory)
                case "solve" if baseline:
                    measure_solve(baseline.resolve(), model_path, round_count, directory)
                case "steering":
                    measure_steering(model_path, token_count, round_count, directory)
                case "top-p":
                    measure_top_p(model_path, token_count // 2, directory)


if __name__ == "__main__":
    main()
