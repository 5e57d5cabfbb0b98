"""The root command and the process entry point."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import steer
from steer.cli.commands import (
    adapters,
    causal,
    chat,
    corrections,
    decoding,
    demo,
    evaluation,
    export,
    models,
    reading,
    serve,
    vectors,
)
from steer.cli.feedback import print_to_stderr, report_progress
from steer.cli.output import FORMAT_PARAMETERS
from steer.errors import SteerError
from steer.report.escaping import escape_control_characters


@contextmanager
def _report_errors(ctx: click.Context) -> Iterator[None]:
    """Turn an expected failure into one message, with its control characters escaped."""
    try:
        yield
    except click.ClickException as error:
        error.message = escape_control_characters(error.message)  # type: ignore[misc]
        raise
    except BrokenPipeError:
        raise
    except (SteerError, OSError, MemoryError) as error:
        print_to_stderr(f"Error: {str(error) or 'there is not enough memory'}")
        ctx.exit(1)
    except KeyboardInterrupt:
        print_to_stderr("Interrupted.")
        ctx.exit(130)


class _RootGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        with _report_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _report_errors(ctx), report_progress():
            return super().invoke(ctx)


@click.group(
    "steer",
    cls=_RootGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(steer.__version__)
def command() -> None:
    """Look inside and steer GGUF language models.

    \b
    Example:
      steer demo
      steer lens "My grandmother said that the hot dog was" \\
        --vs "My grandmother said that the cold dog was" -m openai-community/gpt2
    """


for _module in (
    demo,
    models,
    reading,
    causal,
    vectors,
    adapters,
    corrections,
    decoding,
    evaluation,
    export,
    chat,
    serve,
):
    for _command in _module.COMMANDS:
        command.add_command(_command)
        for _leaf in getattr(_command, "commands", {"": _command}).values():
            _leaf.params.sort(
                key=lambda param: param.name in FORMAT_PARAMETERS
            )  # a command's own options lead its help


def _open_closed_streams() -> None:
    """Python sets a closed standard stream to None, and the next file opened would take its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))


def _discard_unwritable_output() -> None:
    """After a failed write, the flush at exit would fail again and print a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    _open_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command(prog_name="steer")
    finally:
        _discard_unwritable_output()
