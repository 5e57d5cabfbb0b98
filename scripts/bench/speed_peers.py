"""Speed jobs against other tools: repeng, llama-cvector-generator, transformers and TransformerLens."""

import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import (
    COLD,
    HOT,
    PEER_LAUNCHER,
    STEER,
    generate_sentences,
    measure_process,
    prepare_peer_command,
    print_row,
    read_peer_response,
    run_command,
    run_peer_job,
    time_function,
)
from speed_config import DTYPE_LABELS, SpeedConfig

import steer
from steer import prompts
from steer.arrays import compute_cosine
from steer.backend.loaded_model import count_physical_cores

type Pairs = list[tuple[str, str]]

ANALYSIS_PEERS = ("transformers", "TransformerLens")
UNSHARED_PAIR_COUNT = 128


def compare_with_repeng(config: SpeedConfig, job: str, pairs: Pairs) -> None:
    steer_seconds, directions = {}, {}
    for quant, model in config.iterate_models():
        train_vector = functools.partial(steer.train_vector, model, pairs, calibrate=False)
        steer_seconds[quant] = time_function(train_vector)
        directions = directions or train_vector().directions
    steer_seconds[f"{quant} calibrated"] = time_function(
        lambda: steer.train_vector(config.load_model(), pairs)
    )
    responses = {
        f"repeng {DTYPE_LABELS[dtype]}": run_peer_job(
            "train_with_repeng", model=config.spec, dtype=dtype, pairs=pairs
        )
        for dtype in config.dtypes
    }
    peer_directions = next(iter(responses.values()))["value"]
    layers = list(directions)[:-1]  # repeng reads the last layer after the final norm
    min_cosine = min(
        compute_cosine(directions[layer], np.array(peer_directions[str(layer)])) for layer in layers
    )
    peer_seconds = {peer: response["seconds"] for peer, response in responses.items()}
    config.print_comparison(job, steer_seconds, peer_seconds, f"mean difference: cosine {min_cosine:.4f}")


def prepare_generator_command(directory: Path, model_path: Path, pairs: Pairs) -> list[object]:
    """Write `pairs` to `directory`, and return the llama-cvector-generator command that trains on them."""
    command = [PEER_LAUNCHER, "llama-cvector-generator", "-m", model_path]
    for side, texts in zip(("positive", "negative"), zip(*pairs, strict=True), strict=True):
        (directory / side).write_text("".join(text.replace("\n", "\\n") + "\n" for text in texts))
        command += [f"--{side}-file", directory / side]
    return [*command, "--method", "mean", "-t", count_physical_cores(), "-o", directory / "peer.gguf"]


def compare_with_generator(config: SpeedConfig, job: str, pairs: Pairs) -> None:
    """Time both processes on one GGUF. The generator averages all positions, so the check pair is short."""
    directory, check_pair = config.scratch_directory, ("The hot", "The cold")
    with config.load_model() as model:
        run_command(*prepare_generator_command(directory, model.path, [check_pair]))
        hot, cold = model.capture(check_pair, noise=False)
    peer_directions = steer.ControlVector.load(directory / "peer.gguf").directions
    min_cosine = min(
        compute_cosine((hot - cold).layer(layer - 1)[0], direction)
        for layer, direction in peer_directions.items()
    )
    peer_usage = measure_process(*prepare_generator_command(directory, model.path, pairs), repeats=1)
    inputs = ["--positive", directory / "positive", "--negative", directory / "negative"]
    options = ["--no-calibrate", "-m", model.path, "-o", directory / "steer.gguf"]
    steer_usage = measure_process(STEER, "vector", "train", *inputs, *options)
    quant = model.quant.upper()
    config.print_comparison(
        f"{job}, whole process",
        {quant: steer_usage.seconds},
        {f"cvector-generator {quant}": peer_usage.seconds},
        f"states: cosine {min_cosine:.4f}",
    )


def measure_training(config: SpeedConfig, job: str, pairs: Pairs) -> None:
    compare_with_repeng(config, job, pairs)
    compare_with_generator(config, job, pairs)


def measure_persona_training(config: SpeedConfig) -> None:
    with config.load_model(quant_index=0) as model:
        pairs = [
            tuple(prompts.render_prompt(model.tokenizer, prompt) for prompt in pair)
            for pair in steer.persona_pairs(model, "happy", "sad")
        ]
    measure_training(config, f"Train, {len(pairs)} persona pairs", pairs)


def measure_unshared_training(config: SpeedConfig) -> None:
    positives, negatives = (generate_sentences(UNSHARED_PAIR_COUNT, seed) for seed in (1, 2))
    pairs = list(zip(positives, negatives, strict=True))
    measure_training(config, f"Train, {len(pairs)} unshared pairs", pairs)


def measure_lens(config: SpeedConfig) -> None:
    steer_seconds, top_tokens = {}, []
    for quant, model in config.iterate_models():
        usage = measure_process(STEER, "lens", HOT, "--vs", COLD, "-m", f"{config.spec}:{quant}")
        steer_seconds[f"{quant} ({usage.peak_megabytes:.0f} MB)"] = usage.seconds
        if not top_tokens:
            rows = steer.contrast(model, HOT, COLD).rows
            top_tokens = [{entry["id"] for entry in row["positive"]} for row in rows]
    for peer, dtype in itertools.product(ANALYSIS_PEERS, config.dtypes):
        command = prepare_peer_command(
            config.scratch_directory,
            f"project_with_{peer.lower()}",
            model=config.spec,
            dtype=dtype,
            prompts=[HOT, COLD],
        )
        usage = measure_process(*command)
        peer_top_tokens, _ = read_peer_response(config.scratch_directory)
        overlaps = [
            len(tokens.intersection(peer_tokens))
            for tokens, peer_tokens in zip(top_tokens, peer_top_tokens, strict=True)
        ]
        config.print_comparison(
            "Lens, whole process",
            steer_seconds,
            {f"{peer} {DTYPE_LABELS[dtype]} ({usage.peak_megabytes:.0f} MB)": usage.seconds},
            f"{np.mean(overlaps):.1f} of the top 10",
        )


def measure_patching(config: SpeedConfig, peers: Sequence[str] = ANALYSIS_PEERS) -> None:
    steer_seconds, grid = {}, None
    for quant, model in config.iterate_models():
        compute_grid = functools.partial(steer.patch, model, HOT, COLD, "delicious")
        steer_seconds[quant] = time_function(compute_grid)
        if grid is None:
            grid = compute_grid()["values"].ravel()
        [target] = model.encode(" delicious")
    for peer, dtype in itertools.product(peers, config.dtypes):
        response = run_peer_job(
            f"patch_with_{peer.lower()}", model=config.spec, dtype=dtype, prompts=[HOT, COLD], target=target
        )
        max_error = np.abs(grid - response["value"]).max()
        peer_seconds = {f"{peer} {DTYPE_LABELS[dtype]}": response["seconds"]}
        config.print_comparison("Patching grid", steer_seconds, peer_seconds, f"within {max_error:.3f} nats")


def measure_batched_patching(config: SpeedConfig) -> None:
    measure_patching(config, ["transformers"])


def check_repeng_round_trip(config: SpeedConfig) -> None:
    """Not timed: repeng imports a vector that steer saved, doubles it and exports it."""
    vector = steer.ControlVector({1: np.arange(8), 3: -np.arange(8)})
    input_path, output_path = (str(config.scratch_directory / name) for name in ("steer.gguf", "peer.gguf"))
    vector.save(input_path)
    run_peer_job("double_with_repeng", input_path=input_path, output_path=output_path)
    is_identical = steer.ControlVector.load(output_path) == 2 * vector
    print_row(
        "A vector through repeng and back", "", "", "", "", "identical" if is_identical else "DIFFERENT"
    )


def measure_help(config: SpeedConfig) -> None:
    help_seconds = measure_process(STEER, "--help", repeats=10).seconds
    import_seconds = measure_process(sys.executable, "-c", "import numpy, click", repeats=10).seconds
    print_row(
        "`steer --help`",
        "",
        f"{help_seconds:.3f}",
        f"import numpy, click {import_seconds:.3f}",
        f"{help_seconds / import_seconds:.2f} of the time",
        "",
    )
