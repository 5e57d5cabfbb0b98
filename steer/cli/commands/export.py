"""`steer export`."""

from typing import Any

import click
from click.core import ParameterSource

import steer
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.steering import SteeringResolver, steering_options
from steer.cli.output import result_options
from steer.cli.parameters import FILE

_DIRECTORY_FORMATS = ("ollama", "peft")
_SUPPORTED_OPTIONS = ("vectors", "loras", "project_out", "clamp", "vector_layers")
_UNSUPPORTED_OPTIONS = {param.name for param in click.command()(steering_options()(lambda: None)).params} - {
    *_SUPPORTED_OPTIONS
}


class _ExportCommand(click.Command):
    """It parses every steering option, so that it can say why it refuses those that weights cannot hold."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for param in self.params:
            if isinstance(param, click.Option) and param.name in _UNSUPPORTED_OPTIONS:
                param.hidden = True

    def invoke(self, ctx: click.Context) -> Any:
        refused = [
            param.opts[0]
            for param in self.params
            if param.name in _UNSUPPORTED_OPTIONS
            and ctx.get_parameter_source(param.name) == ParameterSource.COMMANDLINE
            and ctx.params[param.name] != param.default
        ]
        if refused:
            raise steer.InputError(
                f"{' and '.join(refused)} cannot be exported as weights; "
                "an export takes only --vector, --lora, --project-out and --clamp"
            )
        if not any(ctx.params[name] for name in _SUPPORTED_OPTIONS):
            raise click.UsageError("give a --vector, --lora, --project-out or --clamp to export")
        if ctx.params["format"] in _DIRECTORY_FORMATS:  # `result_options` requires `output` to be a file
            ctx.params["output_directory"] = ctx.params.pop("output")
        return super().invoke(ctx)


@click.command(cls=_ExportCommand)
@result_options(figure=False)
@click.option(
    "--format",
    type=click.Choice(["lora", "gguf", *_DIRECTORY_FORMATS]),
    required=True,
    help="A GGUF adapter, a merged model, or a directory for Ollama or PEFT.",
)
@click.option("-o", "--output", type=FILE, metavar="PATH", required=True, help="The file or directory.")
@steering_options()
@model_options()
def export(
    format: str,
    resolve_steering: SteeringResolver,
    model_source: ModelOptions,
    output: str = "",
    output_directory: str = "",
) -> steer.Result[Any]:
    """Write steering as weights that other programs load.

    Nothing is written if the export's KL divergence from the steered model, beyond rounding noise, exceeds 5%
    of the steering's effect.

    \b
    Example:
      steer export --vector happy.gguf --format ollama -o happy-model -m MODEL
    """
    model = model_source.load_model()
    return steer.export_steering(model, resolve_steering(model), output or output_directory, format=format)


COMMANDS = [export]
