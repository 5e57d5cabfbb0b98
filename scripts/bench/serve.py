"""`steer serve`: its throughput beside a native `llama-server`, and its memory and isolation under load."""

import argparse
import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import psutil
from common import generate_sentences, print_header, print_row, read_questions
from llama_server_build import build_llama_server

import steer
from steer.engine.request import count_common_prefix

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import server_load
import tiny
from http_server import Connection, start_server_process, wait_until

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:q8_0"
CLIENT_COUNT = 8
SOAK_CLIENT_COUNT, SOAK_PHASE_COUNT = 32, 5

type Fields = Callable[[int], dict[str, Any]]  # the steering of a client, by its index


class Workload(NamedTuple):
    name: str
    client_count: int
    prompt_sentences: int  # put before each question
    max_tokens: int
    round_count: int  # the median is reported
    fields: dict[str, Fields]  # by column: ours, and then "peer"


class Timing(NamedTuple):
    seconds: float
    token_counts: tuple[int, int]  # prompt and completion
    texts: list[str]


def write_steering(model: steer.Model, directory: Path) -> list[str]:
    """A random vector and adapter for each client, shaped like trained ones. Returns `serve`'s options."""
    rng, options = np.random.default_rng(0), []
    layers = range(model.n_layers // 4, model.n_layers, 2)
    for index in range(CLIENT_COUNT):
        directions = {layer: rng.normal(0, 0.5, model.width) for layer in range(1, model.n_layers)}
        steer.ControlVector.create_for_model(model, directions).save(directory / f"vector{index}.gguf")
        factors = {
            name: (rng.normal(0, 0.03, (8, model.weights[name].width)), rng.normal(0, 0.2, (model.width, 8)))
            for name in (f"blk.{layer}.ffn_down.weight" for layer in layers)
        }
        steer.LoraAdapter(factors, model.architecture).save(directory / f"lora{index}.gguf")
        options += [f"--{kind}={kind}{index}={directory}/{kind}{index}.gguf" for kind in ("vector", "lora")]
    return options


@contextlib.contextmanager
def start_peer(model: steer.Model, directory: Path) -> Iterator[Connection]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    adapters = ",".join(f"{directory}/lora{index}.gguf" for index in range(CLIENT_COUNT))
    command = [build_llama_server(), "-m", model.path, "--port", port, "-t", model.config.threads]
    command += ["-np", CLIENT_COUNT, "-c", 1024 * CLIENT_COUNT, "--lora", adapters]
    with (
        subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process,
        contextlib.closing(Connection(f"http://127.0.0.1:{port}/v1")) as connection,
    ):

        def is_ready() -> bool:
            assert process.poll() is None, "llama-server failed"
            with contextlib.suppress(httpx2.ConnectError):
                return connection.http.get("/health").is_success
            return False

        try:
            wait_until(is_ready)
            yield connection
        finally:
            process.kill()


def time_requests(connection: Connection, bodies: Sequence[dict[str, Any]]) -> Timing:
    def send_request(body: dict[str, Any]) -> Any:
        return connection.http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status().json()

    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(send_request, bodies))
    prompt_count, completion_count = (
        sum(reply["usage"][key] for reply in replies) for key in ("prompt_tokens", "completion_tokens")
    )
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    return Timing(time.perf_counter() - start, (prompt_count, completion_count), texts)


def select_peer_adapter(index: int | None) -> dict[str, Any]:
    return {"lora": [{"id": each, "scale": float(each == index)} for each in range(CLIENT_COUNT)]}


def compare_throughput(model_spec: str, scale: float) -> None:
    unsteered = {"steer": lambda _: {}, "peer": lambda _: select_peer_adapter(None)}
    steered = {
        "steer, vectors": lambda index: {"model": f"vector{index}"},
        "steer, adapters": lambda index: {"model": f"lora{index}"},
        "peer": select_peer_adapter,
    }
    workloads = [
        Workload("1 unsteered client, 128 tokens", 1, 0, 128, 3, unsteered),
        Workload("1 unsteered client, long prompt, 64 tokens", 1, 20, 64, 3, unsteered),
        Workload("8 differently steered clients, 64 tokens", CLIENT_COUNT, 0, 64, 2, steered),
        Workload("8 differently steered clients, 192 tokens", CLIENT_COUNT, 0, 192, 1, steered),
    ]
    questions = iter(read_questions())
    print_header("Load", "Server", "Tokens/s", "llama-server, tokens/s", "Ratio", "Same work")
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = stack.enter_context(steer.load(model_spec))
        _, server = stack.enter_context(
            start_server_process("-m", model.path, *write_steering(model, directory))
        )
        peer = stack.enter_context(start_peer(model, directory))
        no_end = {str(token): -100 for token in range(model.n_vocab) if model.tokenizer.is_end_token(token)}
        for connection in (server, peer):
            connection.chat("Hello", max_tokens=2)
        for workload in workloads:
            timings: dict[str, list[Timing]] = {column: [] for column in workload.fields}
            for round_index in range(workload.round_count):
                context = generate_sentences(round(workload.prompt_sentences * scale), round_index)
                prompts = [" ".join([*context, next(questions)]) for _ in range(workload.client_count)]
                options = {
                    "temperature": 0,
                    "max_tokens": round(workload.max_tokens * scale),
                    "logit_bias": no_end,
                }
                for column, get_fields in workload.fields.items():
                    bodies = [
                        {"messages": [{"role": "user", "content": prompt}], **options, **get_fields(index)}
                        for index, prompt in enumerate(prompts)
                    ]
                    timings[column].append(time_requests(peer if column == "peer" else server, bodies))
            peer_timings = timings.pop("peer")
            for column, own_timings in timings.items():
                rates = [compute_rate(each) for each in (own_timings, peer_timings)]
                same_work = describe_agreement(
                    own_timings, peer_timings, compare_texts="vectors" not in column
                )
                print_row(workload.name, column, *rates, rates[0] / rates[1], same_work)


def compute_rate(timings: Sequence[Timing]) -> float:
    return statistics.median(timing.token_counts[1] / timing.seconds for timing in timings)


def describe_agreement(own: Sequence[Timing], peer: Sequence[Timing], *, compare_texts: bool) -> str:
    if [each.token_counts for each in own] != [each.token_counts for each in peer]:
        return "NO: the token counts differ"
    if not compare_texts:
        return "equal token counts"
    pairs = list(zip(*([*each.texts for each in side] for side in (own, peer)), strict=True))
    length = statistics.median(count_common_prefix(*map(str.encode, pair)) for pair in pairs)
    return f"equal token counts; texts agree for a median of {length:.0f} bytes"


def run_soak(request_count: int) -> None:
    print_header("Requests", "Wrong replies", "Server memory, MB")
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["STEER_CACHE"] = str(directory / "cache")
        model = stack.enter_context(steer.load(tiny.write_checkpoint(directory / "tiny", "llama")))
        options = ["-m", model.path]
        for kind, values in server_load.create_named_steering(model).items():
            for name, value in values.items():
                value.save(path := directory / f"{name}.gguf")
                options.append(f"--{kind.removesuffix('s')}={name}={path}")
        cases = server_load.build_cases(model, request_count)
        process, server = stack.enter_context(start_server_process(*options))
        count = 0
        for phase in itertools.batched(cases, -(-request_count // SOAK_PHASE_COUNT), strict=False):
            wrong_cases = server_load.find_wrong_replies(server, phase, SOAK_CLIENT_COUNT)
            wait_until(lambda: not server.get_statistics()["open_sequences"])
            megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
            print_row(count := count + len(phase), len(wrong_cases), f"{megabytes:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=["throughput", "soak"], help="default: both")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the token and request counts")
    arguments = parser.parse_args()
    if arguments.job != "soak":
        compare_throughput(arguments.model, arguments.scale)
    if arguments.job != "throughput":
        run_soak(round(2000 * arguments.scale))


if __name__ == "__main__":
    main()
