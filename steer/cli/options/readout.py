"""The tokens that an analysis lists, tracks or measures."""

from typing import Any

import click

from steer.cli.parameters import group_options
lazy from steer.inputs import split_words

top_option = click.option(
    "--top", default=10, show_default=True, help="Tokens per pole. Given, all of them are printed."
)
track_option = click.option(
    "--track", multiple=True, metavar="WORD", help="Follow a word's rank through the layers."
)


def _parse_target(target: str | None, words: str | None, against: str | None) -> Any:
    if bool(words) != bool(against) or (target and words):
        raise click.UsageError("give either --target, or both --words and --against")
    return (split_words(words), split_words(against)) if words and against else target


metric_options = group_options(
    "target",
    _parse_target,
    target=click.option("--target", metavar="WORD", help="Measure this word's log-probability."),
    words=click.option("--words", metavar="A,B", help="Or measure these words' share of the probability…"),
    against=click.option("--against", metavar="C,D", help="…against these."),
)
