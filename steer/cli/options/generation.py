"""Generation length, sampling and stop texts."""

from typing import Any

import click

import steer
from steer.cli.parameters import Command, Decorator, group_options, reject_options
lazy from steer.steering.stop_texts import StopTexts
lazy from steer.validation import parse_as

UNFINISHED_REASONING_NOTE = "Stopped inside the reasoning, before any answer. -n sets the most tokens."


def max_tokens_option(default: int | None, help_text: str = "Tokens to generate.") -> Decorator:
    return click.option(
        "-n", "--max-tokens", type=int, default=default, show_default=bool(default), help=help_text
    )


def _build_sampling(temperature: float | None, **values: Any) -> steer.Sampling:
    if temperature is None:
        reject_options(
            ["top_k", "top_p", "min_p", "seed"], "without a --temperature, since decoding is greedy"
        )
    if values["repeat_penalty"] == 1:
        reject_options(["repeat_last_n"], "without a --repeat-penalty")
    return steer.Sampling(temperature or 0.0, **values)


_sampler_options = group_options(
    "sampling",
    _build_sampling,
    temperature=click.option("--temperature", type=float, help="Sample. Default: greedy."),
    top_k=click.option("--top-k", default=0, help="Sample only from this many of the likeliest tokens."),
    top_p=click.option(
        "--top-p", default=1.0, help="Sample only from the likeliest tokens that hold this much."
    ),
    min_p=click.option(
        "--min-p", default=0.0, help="Drop tokens below this fraction of the top probability."
    ),
    seed=click.option("--seed", type=int, help="Make sampling repeatable."),
    repeat_penalty=click.option("--repeat-penalty", default=1.0, help="Above 1, penalise recent tokens."),
    repeat_last_n=click.option(
        "--repeat-last-n", default=64, show_default=True, help="Tokens that are recent."
    ),
)
_stop_option = group_options(
    "stop",
    lambda stop: parse_as(StopTexts, stop, "--stop"),
    stop=click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable."),
)


def sampling_options(command: Command) -> Command:
    """Pass the command `sampling` and `stop`, as `steer.generate` takes them."""
    return _sampler_options(_stop_option(command))
