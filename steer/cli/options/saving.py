"""The `-o` option, and saving states to its path."""

from pathlib import Path

import click

import steer
from steer.cli.parameters import FILE, Decorator


def output_option(help_text: str, *, required: bool = False) -> Decorator:
    return click.option("-o", "--output", type=FILE, metavar="FILE", required=required, help=help_text)


def save_states(model: steer.Model, states: steer.States, path: str) -> None:
    if not states.values.any():
        raise steer.InputError(
            f"the contrast is zero, since its prompts are identical, so {path} is not written"
        )
    is_states_file = Path(path).suffix.lower() == ".npz"
    (states if is_states_file else steer.ControlVector.from_states(model, states)).save(path)
