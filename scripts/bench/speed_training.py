"""Speed jobs for training with its defaults, against repeng, as a library call and as a whole process."""

import itertools
import json
import time
from typing import NamedTuple

import numpy as np
from common import STEER, generate_sentences, measure_process, prepare_peer_command, read_peer_response
from speed_config import DTYPE_LABELS, SpeedConfig

import steer
from steer import data
from steer.arrays import compute_cosine

type Pairs = list[tuple[str, str]]

SMALL_PAIR_COUNT = 32
MAX_PEER_SECONDS = 45  # a longer run, as at BF16 on a CPU without it, is scaled up from the small input
INSTRUCTION = "Pretend you are a very {} person making statements about the world.\n"


class Timing(NamedTuple):
    library_seconds: float  # with the model loaded
    process_seconds: float
    directions: dict[int, np.ndarray]


def time_steer(config: SpeedConfig, quant: str, pairs: Pairs) -> Timing:
    with steer.load(config.spec, quant=quant) as model:  # a new model has nothing cached
        start = time.perf_counter()
        vector = steer.train_vector(model, pairs)
        library_seconds = time.perf_counter() - start
    pairs_path = config.scratch_directory / "pairs.json"
    pairs_path.write_text(json.dumps([{"positive": first, "negative": second} for first, second in pairs]))
    options = ["-m", f"{config.spec}:{quant}", "-o", config.scratch_directory / "vector.gguf"]
    usage = measure_process(STEER, "vector", "train", pairs_path, *options, repeats=1)
    return Timing(library_seconds, usage.seconds, dict(vector.directions))


def time_repeng(config: SpeedConfig, dtype: str, pairs: Pairs) -> Timing:
    command = prepare_peer_command(
        config.scratch_directory, "train_with_repeng", model=config.spec, dtype=dtype, pairs=pairs, repeats=1
    )
    usage = measure_process(*command, repeats=1)
    response = read_peer_response(config.scratch_directory)
    directions = {int(layer): np.array(mean) for layer, mean in response["value"].items()}
    return Timing(response["seconds"], usage.seconds, directions)


def print_timings(
    config: SpeedConfig, job: str, timings: dict[str, Timing], label: str, peer: Timing
) -> None:
    cosines = [
        compute_cosine(direction, peer.directions[layer])
        for timing in timings.values()
        for layer, direction in timing.directions.items()
        if peer.directions
    ]
    check = f"cosine {min(cosines):.4f}" if cosines else f"peer scaled from {SMALL_PAIR_COUNT} pairs"
    for index, scope in enumerate(("library", "whole process")):
        steer_seconds = {quant.upper(): timing[index] for quant, timing in timings.items()}
        config.print_comparison(f"{job}, {scope}", steer_seconds, {label: peer[index]}, check)


def compare_training(config: SpeedConfig, description: str, pairs: Pairs) -> None:
    small_timings: dict[str, Timing] = {}
    for selected in (pairs[:SMALL_PAIR_COUNT], pairs):
        timings = {quant: time_steer(config, quant, selected) for quant in config.quants}
        for dtype in config.dtypes:
            small = small_timings.get(dtype)
            seconds = small.library_seconds * len(selected) / SMALL_PAIR_COUNT if small else 0
            if small and seconds > MAX_PEER_SECONDS:
                peer = Timing(seconds, small.process_seconds - small.library_seconds + seconds, {})
            else:
                peer = time_repeng(config, dtype, selected)
            small_timings.setdefault(dtype, peer)
            job = f"Default training, {len(selected)} {description}"
            print_timings(config, job, timings, f"repeng {DTYPE_LABELS[dtype]}", peer)


def measure_shared_training(config: SpeedConfig) -> None:
    """As in repeng's README, each persona's instruction precedes truncations of the same sentences."""
    sentences = [line.split() for line in data.read_lines("prose.txt")]
    suffixes = dict.fromkeys(" ".join(words[:length]) for words in sentences for length in range(1, 6))
    pairs = [
        (INSTRUCTION.format("calm") + suffix, INSTRUCTION.format("angry") + suffix)
        for suffix in itertools.islice(suffixes, 256)
    ]
    compare_training(config, "pairs that share an instruction", pairs)


def measure_unshared_training(config: SpeedConfig) -> None:
    """Only the last word is common to a side, since calibration refuses pairs with no direction."""
    pairs = [
        (f"{positive} Calm", f"{negative} Angry")
        for positive, negative in zip(generate_sentences(128, 5), generate_sentences(128, 6), strict=True)
    ]
    compare_training(config, "unshared pairs", pairs)
