"""Where a command's result goes: the terminal or JSON, and any files that were asked for."""

import functools
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
lazy from rich.console import Console

import steer
from steer import files
from steer.cli.feedback import print_to_stderr
from steer.cli.parameters import FILE, Command, Decorator, apply_decorators
from steer.report.escaping import escape_control_characters
lazy from steer.report.terminal import print_document

FORMAT_PARAMETERS = ("as_json", "html", "csv", "figure")
_OUTPUT_PARAMETERS = ("output", "model_output", "html", "csv", "figure")


def validate_output_paths(inputs: Iterable[files.PathLike]) -> None:
    """Refuse the command's output paths if they cannot be written, or would replace a model or an input."""
    params, inputs = click.get_current_context().params, list(inputs)
    paths = [
        files.check_output_path(params[name], inputs, allow_gguf=name == "model_output").resolve()
        for name in _OUTPUT_PARAMETERS
        if params.get(name)
    ]
    if len(set(paths)) < len(paths):
        raise steer.InputError("two outputs have the same path")


def _collect_input_paths(ctx: click.Context) -> list[str]:
    paths = ["/dev/stdin"]  # the shell may have redirected it from a file
    for param in ctx.command.params:
        if (
            param.type is FILE
            and param.name not in _OUTPUT_PARAMETERS
            and (value := ctx.params[param.name or ""])
        ):
            for spec in [value] if isinstance(value, str) else value:
                paths += [spec, spec.rpartition(":")[0] or spec, spec.rpartition("@")[0] or spec]
    return paths


def is_json_requested() -> bool:
    return bool(click.get_current_context().params.get("as_json"))


def print_result(result: steer.Result[Any], *, wrap: bool = False) -> None:
    console = Console(highlight=False)
    with console.capture() as captured:
        print_document(result.build_document(detailed=False), console, wrap=wrap)
    click.echo("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), color=True)


def print_stream(stream: steer.Stream) -> None:
    try:
        for piece in stream:
            click.echo(escape_control_characters(piece), nl=False)
    finally:
        click.echo()


def result_options(
    *, figure: bool = True, prints_output: bool | Callable[[steer.Result[Any]], bool] = False
) -> Decorator:
    """For a command that returns a `Result`. With `prints_output`, the command prints its own text.

    A callable decides that for each result.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(
            as_json: bool, html: str | None, csv: str | None, figure: str | None = None, **values: Any
        ) -> None:
            ctx = click.get_current_context()
            if figure and Path(figure).suffix.lower() not in (".png", ".svg", ".pdf"):
                raise steer.InputError(f"a figure's name must end in .png, .svg or .pdf, not {figure}")
            validate_output_paths(_collect_input_paths(ctx))
            result = command(**values)
            result.provenance["command"] = shlex.join(["steer", *ctx.meta["arguments"]])
            try:  # the files come first, in case stdout is a closed pipe
                for path, kind in ((html, "html"), (csv, "csv"), (figure, None)):
                    if path:
                        result.save(path, kind=kind)
            finally:
                if as_json:
                    click.echo(result.to_json())
                elif not (prints_output(result) if callable(prints_output) else prints_output):
                    print_result(result, wrap=ctx.get_parameter_source("top") == ParameterSource.COMMANDLINE)
                for note in result.notes:
                    print_to_stderr(note)

        options = [
            click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
            click.option("--html", type=FILE, metavar="FILE", help="Write a self-contained report."),
            click.option("--csv", type=FILE, metavar="FILE", help="Write the rows."),
        ]
        if figure:
            help_text = "Write the charts as PNG, SVG or PDF."
            options.append(click.option("--figure", type=FILE, metavar="FILE", help=help_text))
        return apply_decorators(options, wrapper)

    return decorate
