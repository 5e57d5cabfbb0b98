"""`steer model`."""

from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.output import is_json_requested, result_options
from steer.cli.parameters import FILE
from steer.report.escaping import escape_control_characters
lazy from steer.cli import results


@click.group()
def model() -> None:
    """Fetch, convert, quantise, describe and remove models.

    \b
    Example:
      steer model get openai-community/gpt2 --quant q8_0
    """


@model.command()
@result_options(figure=False, prints_output=True)
@click.argument("spec", type=FILE)
@click.option("--quant", metavar="TYPE", help="f32, f16, q8_0, q4_k_m, q4_0 and others.")
@click.option("-o", "--output", "model_output", type=FILE, metavar="FILE", help="Copy the GGUF here.")
def get(spec: str, quant: str | None, model_output: str | None) -> steer.Result[Any]:
    """Make a model ready, and print its path.

    A hub id is checked for a newer revision.

    \b
    Example:
      steer model get HuggingFaceTB/SmolLM2-135M-Instruct --quant q8_0 -o smol.gguf
    """
    path = steer.get_model(spec, quant=quant, output=model_output)
    if not is_json_requested():
        click.echo(escape_control_characters(str(path)))
    return results.SavedModelResult(
        title="Model", records=[results.SavedModel(path=str(path), bytes=path.stat().st_size)]
    )


@model.command()
@result_options(figure=False)
@click.argument("model_argument", metavar="[MODEL]", type=FILE, required=False)
@model_options()
def info(model_argument: str | None, model_source: ModelOptions) -> steer.Result[Any]:
    """Show a model's shape and the tensor types that it holds.

    \b
    Example:
      steer model info openai-community/gpt2:q4_k_m
    """
    loaded_model = replace(model_source, spec=model_argument or model_source.spec).load_model()
    return results.ModelInfoResult(
        title=loaded_model.name, records=[loaded_model.info()], provenance=loaded_model.provenance
    )


@model.command("list")
@result_options(figure=False)
def list_models() -> steer.Result[Any]:
    """List the models on this machine, by the names that load them.

    These are steer's conversions and downloads, and the models of Ollama and LM Studio.

    \b
    Example:
      steer model list
    """
    records = steer.list_models()
    return results.StoredModelsResult(title=f"{len(records)} cached models", records=records)


@model.command()
@result_options(figure=False)
@click.argument("spec", type=FILE)
def remove(spec: str) -> steer.Result[Any]:
    """Delete steer's conversions and quantisations of a model.

    With :QUANT, only that one is deleted. Your own files, hub downloads, and the models of Ollama and
    LM Studio are never deleted.

    \b
    Example:
      steer model remove openai-community/gpt2:q4_k_m
    """
    records = steer.remove_model(spec)
    return results.StoredModelsResult(title=f"Removed {len(records)} cached models", records=records)


COMMANDS = [model]
