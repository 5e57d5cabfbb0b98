"""steer beside its peers, on the same model, inputs and cores, with a check that the work is the same."""

import tempfile
from pathlib import Path

import click
import speed_decoding
import speed_peers
import speed_readout
import speed_training
from common import GPT2, SMOLLM2, SPEED_COLUMNS, print_header
from speed_config import SpeedConfig

# Job name -> (function, default model)
JOBS = {
    "persona": (speed_peers.measure_persona_training, SMOLLM2),
    "unshared": (speed_peers.measure_unshared_training, SMOLLM2),
    "train-shared": (speed_training.measure_shared_training, SMOLLM2),
    "train-unshared": (speed_training.measure_unshared_training, SMOLLM2),
    "rank": (speed_readout.measure_rank, SMOLLM2),
    "host": (speed_readout.measure_host_work, SMOLLM2),
    "lens": (speed_peers.measure_lens, GPT2),
    "patch": (speed_peers.measure_patching, GPT2),
    "patch-batched": (speed_peers.measure_batched_patching, GPT2),
    "compare": (speed_decoding.measure_compare, SMOLLM2),
    "generation": (speed_decoding.measure_generation, SMOLLM2),
    "chat": (speed_decoding.measure_chat, SMOLLM2),
    "sweep": (speed_decoding.measure_sweep, SMOLLM2),
    "help": (speed_peers.measure_help, GPT2),
    "exchange": (speed_peers.check_repeng_round_trip, GPT2),
}


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("-m", "--model", help="A hub id. Default: SmolLM2 or GPT-2, by job.")
@click.option(
    "--quants",
    default="f32,bf16,q4_k_m,q8_0",
    show_default=True,
    help="Ours. Jobs that use one take the last.",
)
@click.option("--dtypes", default="float32,bfloat16", show_default=True, help="The peers'.")
def main(jobs: tuple[str, ...], model: str | None, quants: str, dtypes: str) -> None:
    print_header(*SPEED_COLUMNS)
    with tempfile.TemporaryDirectory() as directory:
        for job in jobs or JOBS:
            run_job, default_model = JOBS[job]
            run_job(
                SpeedConfig(model or default_model, quants.split(","), dtypes.split(","), Path(directory))
            )


if __name__ == "__main__":
    main()
