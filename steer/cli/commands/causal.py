"""Commands that change a prompt's states to test what they do."""

from pathlib import Path
from typing import Any

import click

import steer
from steer.cli.options.generation import max_tokens_option
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import PROMPT, PromptFactory, at_option, chat_option
from steer.cli.options.readout import metric_options, top_option
from steer.cli.options.saving import output_option, save_states
from steer.cli.output import result_options
from steer.cli.parameters import FILE, reject_options
lazy from steer import data
lazy from steer.analysis.metric import LogitDifference
lazy from steer.analysis.paired_patching import patch_pairs, read_patch_pairs

_PATCH_SITES = frozendict(layer="resid", attention="attn_out", mlp="mlp_out", head="heads")


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT, required=False)
@click.option("--from", "other", type=PROMPT, metavar="PROMPT", help="The prompt whose states are put in.")
@metric_options
@click.option("--correct", metavar="WORD", help="Or measure this word's logit…")
@click.option("--wrong", metavar="WORD", help="…minus this word's.")
@click.option(
    "--pairs",
    type=FILE,
    metavar="FILE",
    help="Average over a file with the columns prompt, source, correct and wrong.",
)
@click.option("--by", type=click.Choice(list(_PATCH_SITES)), default="layer", help="What to patch.")
@at_option(None, "Default: every position.")
@layers_option()
@max_tokens_option(0, "Also generate this many tokens for each cell.")
@chat_option
@model_options()
def patch(
    prompt: str | None,
    other: str | None,
    target: Any,
    correct: str | None,
    wrong: str | None,
    pairs: str | None,
    by: str,
    at: int | str | None,
    layers: LayerSpec | None,
    max_tokens: int,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
) -> steer.Result[Any]:
    """Patch one prompt's states into another, over layers and positions.

    \b
    Example:
      steer patch "The hot dog was" --from "The cold dog was" --target fried -m openai-community/gpt2
    """
    options: dict[str, Any] = {"site": _PATCH_SITES[by], "at": steer.ALL if at is None else at}
    if pairs is not None:
        if prompt is not None:
            raise click.UsageError("give PROMPT or --pairs, not both")
        single_options = ["other", "target", "words", "against", "correct", "wrong", "max_tokens"]
        reject_options(single_options, "with --pairs")
        rows = [
            pair._replace(prompt=build_prompt(str(pair.prompt)), source=build_prompt(str(pair.source)))
            for pair in read_patch_pairs(pairs)
        ]
        model = model_source.load_model()
        return patch_pairs(model, rows, layers=resolve_layers(layers, model), **options)
    if prompt is None or other is None:
        raise click.UsageError("give PROMPT and --from, or --pairs")
    if bool(correct) != bool(wrong) or bool(target) == bool(correct):
        raise click.UsageError("give --target, or --words and --against, or --correct and --wrong")
    model = model_source.load_model()
    return steer.patch(
        model,
        build_prompt(prompt),
        build_prompt(other),
        LogitDifference(correct, wrong) if correct and wrong else target,
        layers=resolve_layers(layers, model),
        max_tokens=max_tokens,
        **options,
    )


_direction_output_option = output_option(
    "Save one direction: as states if FILE ends in .npz, else as a control vector."
)


def _select_direction_name(names: list[str], name: str | None, output: str | None) -> str:
    if not output:
        reject_options(["name"], "without -o")
    if output and (name not in names if name else len(names) > 1):
        raise click.UsageError(f"say which to save with --name: {', '.join(names)}")
    return name or names[0]


@click.command()
@result_options()
@click.argument("file", type=FILE, required=False)
@click.option("--template", help="The sentence for each word, with {} in its place.")
@click.option(
    "--pair",
    type=PROMPT,
    nargs=2,
    metavar="PROMPT OTHER",
    help="A contrast to project on the axes, and to inject into OTHER.",
)
@metric_options
@layers_option()
@top_option
@_direction_output_option
@click.option("--name", help="The axis to save.")
@model_options()
def axes(
    file: str | None,
    template: str | None,
    layers: LayerSpec | None,
    output: str | None,
    name: str | None,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Build axes from word sets, and test which ones a contrast uses.

    FILE has the columns `axis`, `positive` and `negative`, with words between commas. The default is the
    paper's edibility, petness and temperature, in "My grandmother said that the {} was".

    \b
    Example:
      steer axes --pair "My grandmother said that the hot dog was" \\
        "My grandmother said that the cold dog was" --words cooked,fried --against barking,panting \\
        --layers 8 -m openai-community/gpt2
    """
    words = steer.read_axes(file or data.get_path("axes.csv"))
    name = _select_direction_name(list(words), name, output)
    model = model_source.load_model()
    if template is not None:
        options["template"] = template
    result = steer.axes(model, words, layers=resolve_layers(layers, model), **options)
    if output:
        save_states(model, result["states"][name], output)
    return result


@click.command()
@result_options()
@click.argument("files", metavar="PAIRS_FILE...", type=FILE, nargs=-1, required=True)
@at_option()
@layers_option()
@top_option
@click.option(
    "--inject",
    type=PROMPT,
    metavar="PROMPT",
    help="Add and subtract each offset in this prompt, a layer at a time.",
)
@click.option("--scale", type=float, help="The factor of each injected offset. Default: 1.")
@metric_options
@max_tokens_option(None, "Tokens to generate when there is nothing to measure. Default: 12.")
@_direction_output_option
@click.option("--name", help="The offset to save: its file's name without the suffix.")
@model_options()
def offsets(
    files: tuple[str, ...],
    layers: LayerSpec | None,
    output: str | None,
    name: str | None,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Average a contrast over many pairs, and see how stable it is.

    \b
    Example:
      steer offsets pairs.csv --inject "The weather today is" --layers 6 -m openai-community/gpt2
    """
    if options["inject"] is None:
        reject_options(["target", "words", "scale", "max_tokens"], "without --inject")
    has_unique_stems = len({Path(file).stem for file in files}) == len(files)
    pairs = {Path(file).stem if has_unique_stems else file: steer.read_pairs(file) for file in files}
    name = _select_direction_name(list(pairs), name, output)
    model = model_source.load_model()
    result = steer.offsets(model, pairs, layers=resolve_layers(layers, model), **options)
    if output:
        save_states(model, result["states"][name], output)
    return result


COMMANDS = [patch, axes, offsets]
