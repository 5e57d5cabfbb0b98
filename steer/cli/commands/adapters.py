"""`steer lora`."""

from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import chat_flag, prompts_file_option, read_prompts_option
from steer.cli.options.saving import output_option
from steer.cli.output import result_options
from steer.cli.parameters import FILE


@click.group()
def lora() -> None:
    """Train and inspect LoRA adapters.

    \b
    Example:
      steer lora train --instruction "Talk like a pirate." -o pirate.gguf -m MODEL
    """


@lora.command()
@result_options(figure=False)
@click.option("--instruction", required=True, metavar="TEXT", help="What a system prompt would say.")
@prompts_file_option
@click.option("--rank", default=8, show_default=True, help="The rank of each block's change.")
@layers_option(help="Default: up to 12 blocks, from a quarter of the depth up.")
@output_option("The GGUF file to write.", required=True)
@chat_flag
@model_options()
def train(
    instruction: str,
    prompts_file: str | None,
    rank: int,
    layers: LayerSpec | None,
    output: str,
    chat: bool,
    model_source: ModelOptions,
) -> steer.Result[Any]:
    """Train an adapter that follows an instruction without being given it.

    \b
    Example:
      steer lora train --instruction "Talk like a pirate." -o pirate.gguf -m MODEL
    """
    prompts, model = read_prompts_option(prompts_file), model_source.load_model()
    adapter = steer.train_lora(
        model, instruction, prompts=prompts, rank=rank, layers=resolve_layers(layers, model)
    )
    adapter.save(output)
    return replace(steer.show_lora(adapter, path=output), provenance=model.provenance)


@lora.command()
@result_options(figure=False)
@click.argument("file", type=FILE)
def show(file: str) -> steer.Result[Any]:
    """List the weights that an adapter changes, and how it was made.

    \b
    Example:
      steer lora show pirate.gguf
    """
    return steer.show_lora(steer.LoraAdapter.load(file), path=file)


COMMANDS = [lora]
