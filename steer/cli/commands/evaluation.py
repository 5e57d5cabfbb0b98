"""Commands that measure steering on a data set."""

from pathlib import Path
from typing import Any

import click

import steer
from steer import files
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import chat_flag
from steer.cli.options.steering import SteeringResolver, steering_options
from steer.cli.output import result_options
from steer.cli.parameters import FILE, parse_numbers

_scales_option = click.option(
    "--scales",
    type=parse_numbers,
    metavar="LIST",
    help="Such as 0.5,1,2 or FIRST:LAST:COUNT. Default: -2:2:5; by layer, -1,1.",
)
_by_option = click.option(
    "--by",
    type=click.Choice(["scale", "layer"]),
    default="scale",
    help="With layer, apply each of the vector's layers alone.",
)


@click.group("eval")
def evaluate() -> None:
    """Measure steering on a data set, over scales and layers.

    \b
    Example:
      steer eval choice test.json --vector myopic.gguf --by layer -m openai-community/gpt2
    """


@evaluate.command("choice")
@result_options()
@click.argument("file", type=FILE)
@_scales_option
@_by_option
@steering_options()
@click.option("--raw", is_flag=True, help="Use no chat template. Default: the model's, if it has one.")
@chat_flag
@model_options()
def evaluate_choices(
    file: str,
    raw: bool,
    chat: bool,
    resolve_steering: SteeringResolver,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Show how steering shifts the answers to multiple-choice questions.

    FILE has the columns `question`, `matching` and `other`, or is in CAA's format.

    \b
    Example:
      steer eval choice test.json --vector myopic.gguf --figure myopic.png -m openai-community/gpt2
    """
    if raw and chat:
        raise click.UsageError("--raw cannot be combined with an option that applies the chat template")
    questions = steer.read_questions(file)
    model = model_source.load_model()
    use_template = chat if raw or chat else None
    return steer.evaluate_choices(model, questions, resolve_steering(model), chat=use_template, **options)


@evaluate.command("perplexity")
@result_options()
@click.argument("file", type=FILE)
@_scales_option
@_by_option
@click.option(
    "--window", type=int, help="Tokens in a window, as llama-perplexity's -c. Default: --context, or 512."
)
@click.option("--max-windows", type=int, metavar="N", help="Score only the first N windows.")
@steering_options()
@model_options()
def evaluate_perplexity(
    file: str,
    window: int | None,
    resolve_steering: SteeringResolver,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Show what steering costs in perplexity and KL divergence.

    FILE is plain text of any length, or a table with a `text` column.

    \b
    Example:
      steer eval perplexity wiki.txt --vector happy.gguf --scales 0,1,2 -m openai-community/gpt2
    """
    if file != "-" and not files.expand_home(file).exists():  # before a model is fetched
        raise steer.InputError(f"{file}: no such file")
    model = model_source.load_model()
    window = model_source.context if window is None else window
    return steer.evaluate_perplexity(model, Path(file), resolve_steering(model), window=window, **options)


COMMANDS = [evaluate]
