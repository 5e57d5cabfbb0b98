"""Helpers that declare and validate click parameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource

from steer import limits

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]
FILE = click.Path()


def apply_decorators(decorators: Iterable[Decorator], command: Command) -> Command:
    """Apply decorators as if they were written above `command` in this order."""
    for decorator in reversed(list(decorators)):
        command = decorator(command)
    return command


def group_options(name: str, build: Callable[..., Any], **options: Decorator) -> Decorator:
    """Add `options` to a command, and pass it `build(their values)` as the one argument `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> Any:
            argument = build(**{key: values.pop(key) for key in options})
            return command(**values, **{name: argument})

        return apply_decorators(options.values(), wrapper)

    return decorate


def parse_numbers(spec: str) -> list[float]:
    """`0.5,1,2`, or `FIRST:LAST:COUNT` for evenly spaced values."""
    try:
        if ":" not in spec:
            return [float(part) for part in spec.split(",")]
        first_text, last_text, count_text = spec.split(":")
        first, last, count = float(first_text), float(last_text), int(count_text)
    except ValueError:
        raise click.BadParameter(f"{spec!r} is not a list such as 0.5,1,2 or FIRST:LAST:COUNT") from None
    limits.check_count(count, limits.MAX_SWEEP_SETTINGS, "settings in a sweep")
    return [round(first + (last - first) * index / max(1, count - 1), 9) for index in range(count)]


def reject_options(names: Iterable[str], reason: str) -> None:
    """Raise a usage error if the command line gives any of these parameters, which would have no effect."""
    ctx = click.get_current_context()
    for param in ctx.command.params:
        if param.name in names and ctx.get_parameter_source(param.name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[-1]} has no effect {reason}")
