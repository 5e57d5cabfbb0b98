"""`steer correction`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.output import result_options
from steer.cli.parameters import FILE
lazy from steer.recall import correction_lists

_store_option = click.option(
    "--corrections", "store_path", type=FILE, required=True, metavar="FILE", help="The store."
)


def _report_additions(
    store: steer.Corrections, added: Sequence[steer.Correction], previous_count: int, source: ModelOptions
) -> steer.Result[Any]:
    """A model is loaded only if one was named, and a subject now has several corrections."""
    notes = []
    if (replaced_count := previous_count + len(added) - len(store)) > 0:
        notes.append(f"{replaced_count:,} replaced an older correction with the same prompt.")
    names = {name for correction in added for name in correction.name_forms} if source.spec else set()
    related = list(dict.fromkeys(each for group in store.find_by_names(names).values() for each in group))
    successors = {}
    if supersedable := correction_lists.list_supersedable(related):
        successors = correction_lists.find_successors(source.load_model(), store, supersedable)
    added_ids = {correction.id for correction in added}
    notes += [
        f"Correction {newer} supersedes {older}, which this model takes for the same question."
        for older, newer in successors.items()
        if newer in added_ids
    ]
    result = correction_lists.build_corrections_result(f"Added to {store.path}", added, successors)
    return replace(result, notes=notes)


@click.group()
def correction() -> None:
    """Manage a store of corrections, which --corrections applies.

    \b
    Example:
      steer correction add "What is the capital of Australia?" Canberra --corrections facts.db
    """


@correction.command()
@result_options(figure=False)
@click.argument("prompt")
@click.argument("target")
@click.option("--subject", metavar="TEXT", help="The name in PROMPT that it is about. Default: inferred.")
@click.option("--alias", "aliases", multiple=True, metavar="TEXT", help="Another name for it. Repeatable.")
@_store_option
@model_options()
def add(
    prompt: str,
    target: str,
    subject: str | None,
    aliases: Sequence[str],
    store_path: str,
    model_source: ModelOptions,
) -> steer.Result[Any]:
    """Store the answer to a question, or the end of a sentence.

    No model is needed. With one, older corrections that this one rewords are reported.

    \b
    Example:
      steer correction add "What is the capital of Australia?" Canberra --corrections facts.db
    """
    with steer.Corrections(store_path) as store:
        previous_count = len(store)
        added = store.add(prompt, target, subject=subject, aliases=aliases)
        return _report_additions(store, [added], previous_count, model_source)


@correction.command("import")
@result_options(figure=False)
@click.argument("data", type=FILE)
@_store_option
@model_options()
def import_file(data: str, store_path: str, model_source: ModelOptions) -> steer.Result[Any]:
    """Store every row of a cases file, or none if one is invalid.

    DATA has the columns prompt and target, and optionally subject and aliases.

    \b
    Example:
      steer correction import facts.csv --corrections facts.db
    """
    with steer.Corrections(store_path) as store:
        previous_count = len(store)
        return _report_additions(store, steer.import_corrections(store, data), previous_count, model_source)


@correction.command("list")
@result_options(figure=False)
@_store_option
@model_options()
def list_stored(store_path: str, model_source: ModelOptions) -> steer.Result[Any]:
    """List the stored corrections, and with a model those that a newer one rewords.

    \b
    Example:
      steer correction list --corrections facts.db
    """
    with steer.Corrections.load(store_path) as store:
        needs_model = model_source.spec and correction_lists.list_supersedable(list(store))
        return steer.show_corrections(store, model_source.load_model() if needs_model else None)


@correction.command()
@result_options(figure=False)
@click.argument("ids", type=int, nargs=-1, required=True)
@_store_option
def remove(ids: Sequence[int], store_path: str) -> steer.Result[Any]:
    """Delete corrections by the ids that `list` shows.

    \b
    Example:
      steer correction remove 3 --corrections facts.db
    """
    with steer.Corrections.load(store_path) as store:
        return correction_lists.build_corrections_result(f"Removed from {store.path}", store.remove(ids), {})


COMMANDS = [correction]
