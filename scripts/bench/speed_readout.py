"""Speed jobs for the work around a forward pass: `rank`, the unembedding and the noise estimate."""

import functools
import time
from unittest import mock

import numpy as np
import shapes
from common import (
    COLD,
    HOT,
    STEER,
    generate_sentences,
    measure_process,
    print_row,
    time_function,
    time_interleaved,
)
from speed_config import SpeedConfig

import steer
from steer.analysis.readout import compute_readouts
from steer.architectures.sites import LOGITS
from steer.backend.loaded_model import count_physical_cores
from steer.engine.quantization_noise import QuantizationNoise

LARGE_SHAPE = "llama-8B"
LENS_ROW_COUNT = shapes.SHAPES[LARGE_SHAPE].layer_count


def measure_rank(config: SpeedConfig) -> None:
    """Against one forward pass, and as a process against the generation of one token."""
    vector_path = config.scratch_directory / "vector.gguf"
    for quant, model in config.iterate_models():
        if not vector_path.exists():
            steer.train_vector(model, [(HOT, COLD)]).save(vector_path)
        steering = steer.Steering(steer.ControlVector.load(vector_path))
        for prompt in (HOT, " ".join(generate_sentences(6, 7))):
            run_forward_pass = functools.partial(model.capture_rows, [model.build_run(prompt)], [LOGITS])
            rank_target = functools.partial(steer.rank, model, prompt, "delicious")
            error = np.abs(rank_target(steering)["clean_logits"][0] - run_forward_pass()[LOGITS][0]).max()
            library_seconds = time_interleaved(
                [run_forward_pass, rank_target, functools.partial(rank_target, steering)], 5
            )
            process_seconds = [
                measure_process(STEER, *arguments, "-m", model.path, repeats=1).seconds
                for arguments in (
                    ["generate", prompt, "-n", 1],
                    ["rank", prompt, "delicious"],
                    ["rank", prompt, "delicious", "--vector", vector_path],
                )
            ]
            for scope, (baseline, clean, steered) in (
                ("library", library_seconds),
                ("process", process_seconds),
            ):
                print_row(
                    f"`rank`, {len(model.encode(prompt))} tokens, {scope}",
                    f"{config.model_name} {quant}",
                    f"clean {clean:.3f}, with a vector {steered:.3f}",
                    f"one forward pass {baseline:.3f}",
                    f"{clean / baseline:.1f} and {steered / baseline:.1f} times the time",
                    f"logits within {error:.3f}",
                )


def time_noise(model: steer.Model, texts: list[str]) -> float:
    """The seconds that a capture spends on the simulated errors, beyond llama.cpp's own work."""
    durations, add_noise = [], QuantizationNoise.add_noise

    def add_timed_noise(*arguments: object) -> None:
        start = time.perf_counter()
        add_noise(*arguments)
        durations.append(time.perf_counter() - start)

    model.capture(texts[:1])  # estimates each matrix's error profile
    with mock.patch.object(QuantizationNoise, "add_noise", add_timed_noise):
        model.capture(texts)
    return sum(durations)


def measure_host_work(config: SpeedConfig) -> None:
    """On random weights at Q4_K_M, with two blocks of an 8B model and its whole W_U."""
    with mock.patch.dict(shapes.SHAPES, {LARGE_SHAPE: shapes.SHAPES[LARGE_SHAPE]._replace(layer_count=2)}):
        path = shapes.write_model(LARGE_SHAPE, "q4_k_m", config.scratch_directory / "model.gguf")
    noise_seconds = {}
    for thread_count in (1, count_physical_cores()):
        with steer.load(path, threads=thread_count) as model:
            noise_seconds[thread_count] = time_noise(model, generate_sentences(4, 8))
    print_row(
        "Noise estimate",
        f"{LARGE_SHAPE} width",
        f"{thread_count} threads {noise_seconds[thread_count]:.3f}",
        f"one thread {noise_seconds[1]:.3f}",
        f"{noise_seconds[1] / noise_seconds[thread_count]:.1f}x",
        "",
    )
    with steer.load(path) as model:
        directions = np.random.default_rng(0).standard_normal((LENS_ROW_COUNT, model.width), np.float32)
        read_directions = functools.partial(compute_readouts, model, directions)
        readouts, seconds = read_directions(), time_function(read_directions)
        unembedding = model.unembedding
        with mock.patch.object(
            unembedding, "project_extremes", lambda rows, _: unembedding.project_rows(rows)
        ):
            expected_readouts, expanded_seconds = read_directions(), time_function(read_directions)
    actual, expected = (
        [entry.id for readout in each for entry in (*readout.positive, *readout.negative)]
        for each in (readouts, expected_readouts)
    )
    print_row(
        f"Unembedding, {LENS_ROW_COUNT} rows",
        f"{LARGE_SHAPE} width",
        f"{seconds:.2f}",
        f"every row expanded {expanded_seconds:.2f}",
        f"{expanded_seconds / seconds:.1f}x",
        "same tokens" if actual == expected else "DIFFERENT",
    )
