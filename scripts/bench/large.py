"""Memory and overhead on random-weight models in the shapes of LFM2.5-1.2B, Qwen2.5-1.5B and an 8B llama."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import click
import shapes
from common import PEER_LAUNCHER, SPEED_COLUMNS, STEER, measure_process, print_header, print_row
from speed_decoding import measure_model_sweep

import steer
from steer.backend.bindings import llama
from steer.backend.context import Context

HOT, COLD = (f"We all saw how the {word} dog was" for word in ("hot", "icy"))


def measure_overhead(function: Callable[[], object]) -> tuple[float, int]:
    """The fraction of the time spent outside llama.cpp's compute, and the number of rows decoded."""
    seconds_by_name, batch_sizes = {"decode": 0.0, "callback": 0.0}, []

    def wrap_with_timer(name: str, wrapped: Callable) -> Callable:
        def wrapper(*arguments):
            start = time.perf_counter()
            value = wrapped(*arguments)
            seconds_by_name[name] += time.perf_counter() - start
            if name == "decode":
                batch_sizes.append(arguments[1].n_tokens)
            return value

        return wrapper

    with (
        mock.patch.object(llama, "llama_decode", wrap_with_timer("decode", llama.llama_decode)),
        mock.patch.object(Context, "_handle_callback", wrap_with_timer("callback", Context._handle_callback)),
    ):
        start = time.perf_counter()
        function()
        total_seconds = time.perf_counter() - start
    compute_seconds = seconds_by_name["decode"] - seconds_by_name["callback"]
    return 1 - compute_seconds / total_seconds, sum(batch_sizes)


def measure_shape(name: str, path: Path) -> None:
    llama_usage = measure_process(
        PEER_LAUNCHER, "llama-completion", "-m", path, "-p", HOT, "-n", 1, "-c", 256, "-no-cnv", repeats=1
    )
    steer.get_model(path)
    lens_usages = [
        measure_process(STEER, "lens", HOT, "--vs", COLD, "--by", by, "-m", path, repeats=1)
        for by in ("layer", "position")
    ]
    with steer.load(path) as model:
        pairs = steer.persona_pairs(model, "happy", "sad")[:40]
        vectors = []
        training_overhead, row_count = measure_overhead(
            lambda: vectors.append(steer.train_vector(model, pairs, calibrate=False))
        )
        generation_overhead, _ = measure_overhead(
            lambda: steer.generate(model, HOT, steer.Steering(0.01 * vectors[0]), max_tokens=16)
        )
        token_count = sum(len(model.encode(text)) for pair in pairs for text in pair)
    print_row(
        name,
        f"{llama_usage.peak_megabytes:,.0f} MB",
        *(f"{peak - llama_usage.peak_megabytes:+.0f} MB, {seconds:.1f} s" for seconds, peak in lens_usages),
        f"{training_overhead:.1%}",
        f"{generation_overhead:.1%}",
        f"{row_count} for {token_count:,}",
    )


@click.command(help=__doc__)
def main() -> None:
    print_header(
        "Shape, Q4_K_M",
        "llama.cpp alone",
        "Lens",
        "Lens by position",
        "Outside compute: training",
        "Generation",
        "Rows for tokens",
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.gguf")
        for name in shapes.SHAPES:
            measure_shape(name, shapes.write_model(name, "q4_k_m", path))
        print_header(*SPEED_COLUMNS)
        with steer.load(shapes.write_model("LFM2.5-1.2B", "q8_0", path)) as model:
            measure_model_sweep(model, "LFM2.5-1.2B shape")


if __name__ == "__main__":
    main()
