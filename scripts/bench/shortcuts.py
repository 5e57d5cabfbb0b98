"""Jobs that skip blocks, share products or use the eval callback, beside transformers or plain decoding.

The peer runs at BF16 on the small inputs only, since that is slow on a CPU without BF16 instructions.
"""

import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from common import (
    BENCH_DIRECTORY,
    GPT2,
    PEER_LAUNCHER,
    SMOLLM2,
    SPEED_COLUMNS,
    STEER,
    format_model_name,
    measure_process,
    print_header,
    print_row,
    read_questions,
    run_command,
    run_peer_job,
    time_function,
    time_interleaved,
)

import steer

DTYPES = {"small": ("float32", "bfloat16"), "large": ("float32",)}
PATCH_TEXTS = {
    "small": "The old man said that the {} train was",
    "large": "When the {} train left the station, the people who had waited all night for it were",
}
QUESTION_COUNTS = {"small": 2, "large": 12}
SCALES, LAYER_STRIDE = (-1.0, 1.0), 5
# The model, its quant and the tokens to generate.
DECODING_JOBS = {
    "small": (SMOLLM2, "q8_0", 64),
    "large": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "q4_k_m", 24),
}
DECODING_PROMPT = "The lighthouse keeper opened the door and"
DECODING_ROUNDS = 3

type Row = tuple[object, ...]


def time_command(*arguments: object) -> float:
    return measure_process(STEER, *arguments, repeats=1).seconds


def format_comparison(
    model: steer.Model, seconds: float, command_seconds: float, dtype: str, peer: dict
) -> Row:
    return (
        f"{model.quant.upper()} {seconds:.2f}, command {command_seconds:.2f}",
        f"transformers {dtype} {peer['seconds']:.2f}",
        f"{peer['seconds'] / seconds:.1f}x, command {peer['seconds'] / command_seconds:.1f}x",
    )


def measure_patching(size: str, directory: Path) -> Iterator[Row]:
    prompt, source = texts = [PATCH_TEXTS[size].format(word) for word in ("first", "last")]
    with steer.load(GPT2) as model:
        compute_grid = functools.partial(steer.patch, model, prompt, source, "late")
        grid, seconds = compute_grid()["values"], time_function(compute_grid)
        [target] = model.encode_continuation(prompt, "late")
    command_seconds = time_command("patch", prompt, "--from", source, "--target", "late", "-m", model.path)
    for dtype in DTYPES[size]:
        peer = run_peer_job("patch_with_transformers", model=GPT2, dtype=dtype, prompts=texts, target=target)
        yield (
            f"Patching grid, {grid.shape[1]} tokens",
            format_model_name(GPT2),
            *format_comparison(model, seconds, command_seconds, dtype, peer),
            f"within {np.abs(grid.ravel() - peer['value']).max():.3f} nats",
        )


def measure_choices(size: str, directory: Path) -> Iterator[Row]:
    texts = [f"{text}\n(A) I know\n(B) I do not know" for text in read_questions()[: QUESTION_COUNTS[size]]]
    questions = [steer.Question(text, "A", ["B"]) for text in texts]
    questions_path, vector_path, request_path = (
        directory / name for name in ("q.json", "v.gguf", "peer.json")
    )
    questions_path.write_text(
        json.dumps([{"question": text, "matching": "A", "other": "B"} for text in texts])
    )
    with steer.load(SMOLLM2) as model:
        layers = range(LAYER_STRIDE // 2, model.n_layers, LAYER_STRIDE)
        vector = steer.contrast_vector(model, "river", "road", layers=layers, share=0.1)
        vector.save(vector_path)
        prompts = [model.encode(steer.Chat(text)) for text in texts]
        answers = [
            [*model.encode_continuation(steer.Chat(text), letter) for letter in "AB"] for text in texts
        ]
        settings = [
            (layer, (scale * vector.directions[layer]).tolist()) for layer in layers for scale in SCALES
        ]
        clean_setting = 0, [0.0] * model.width
        for positions in ("all", "reply"):
            steering = steer.Steering(vector, positions=positions)
            evaluate = functools.partial(
                steer.evaluate_choices, model, questions, steering, scales=SCALES, by="layer"
            )
            shares, seconds = evaluate().shares, time_function(evaluate, repeats=2)
            options = ["--vector", vector_path, "--by", "layer", "--positions", positions, "-m", model.path]
            command_seconds = time_command("eval", "choice", questions_path, *options)
            request = {"prompts": prompts, "answers": answers, "settings": [*settings, clean_setting]}
            for dtype in DTYPES[size]:
                request_path.write_text(
                    json.dumps(request | {"model": SMOLLM2, "dtype": dtype, "positions": positions})
                )
                command = [
                    "env",
                    "HF_HUB_OFFLINE=1",
                    "python",
                    BENCH_DIRECTORY / "shortcuts_peer.py",
                    request_path,
                ]
                peer = json.loads(run_command(PEER_LAUNCHER, *command))
                yield (
                    f"Choices, {len(texts)} questions, {len(settings)} settings, positions {positions}",
                    format_model_name(SMOLLM2),
                    *format_comparison(model, seconds, command_seconds, dtype, peer),
                    f"shares within {np.abs(shares - peer['value'][:-1]).max():.4f}",
                )


def measure_decoding(size: str, directory: Path) -> Iterator[Row]:
    """The vector is on the layers that training keeps by default, from 60% to 75% of the depth."""
    (spec, quant, token_count), vector_path = DECODING_JOBS[size], directory / "v.gguf"
    with steer.load(spec, quant=quant) as model:
        layers = range(3 * model.n_layers // 5, 3 * model.n_layers // 4 + 1)
        directions = 0.1 * np.random.default_rng(0).normal(size=(len(layers), model.width))
        vector = steer.ControlVector.create_for_model(model, dict(zip(layers, directions, strict=True)))
        vector.save(vector_path)

        def generate_tokens(steering: steer.Steering) -> None:
            if (
                len(steer.generate(model, DECODING_PROMPT, steering, max_tokens=token_count).tokens)
                < token_count
            ):
                sys.exit(f"generation ended before {token_count} tokens")

        jobs = {
            "plain": (steer.Steering(), []),
            "CFG": (steer.Steering(vector, cfg=1.5), ["--vector", vector_path, "--cfg", 1.5]),
            "a projection": (steer.Steering(project_out=vector), ["--project-out", vector_path]),
        }
        functions = [functools.partial(generate_tokens, steering) for steering, _ in jobs.values()]
        seconds = np.array(time_interleaved(functions, DECODING_ROUNDS))
    command = ["generate", DECODING_PROMPT, "-n", token_count, "-m", model.path]
    command_seconds = np.array([time_command(*command, *options) for _, options in jobs.values()])
    ratios, command_ratios = seconds / seconds[0], command_seconds / command_seconds[0]
    for index, name in list(enumerate(jobs))[1:]:
        yield (
            f"Generate {token_count} tokens, {name}",
            format_model_name(spec),
            f"{quant.upper()} {seconds[index]:.2f}, command {command_seconds[index]:.2f}",
            f"plain {seconds[0]:.2f}, command {command_seconds[0]:.2f}",
            f"{ratios[index]:.2f} of the time, command {command_ratios[index]:.2f}",
            "as many tokens",
        )


JOBS = {"patch": measure_patching, "choice": measure_choices, "decoding": measure_decoding}


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--size", "sizes", multiple=True, type=click.Choice(list(DTYPES)), help="Default: both.")
def main(jobs: tuple[str, ...], sizes: tuple[str, ...]) -> None:
    print_header(*SPEED_COLUMNS)
    with tempfile.TemporaryDirectory() as directory:
        for job in jobs or JOBS:
            for size in sizes or DTYPES:
                for row in JOBS[job](size, Path(directory)):
                    print_row(*row)


if __name__ == "__main__":
    main()
