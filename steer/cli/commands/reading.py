"""Commands that read a model's states."""

from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import PROMPT, PromptFactory, at_option, chat_option, versus_option
from steer.cli.options.readout import top_option, track_option
from steer.cli.options.saving import output_option, save_states
from steer.cli.options.steering import SteeringResolver, describe_steering, steering_options
from steer.cli.output import result_options
from steer.cli.parameters import FILE, reject_options
lazy from steer.cli import results


@click.command()
@result_options(figure=False)
@click.argument("text", type=PROMPT)
@chat_option
@model_options()
def tokens(text: str, build_prompt: PromptFactory, model_source: ModelOptions) -> steer.Result[Any]:
    """Show a text's tokens and their positions.

    \b
    Example:
      steer tokens "The hot dog was" -m openai-community/gpt2
    """
    return steer.tokens(model_source.load_model(), build_prompt(text))


@click.command()
@result_options(figure=False)
@click.argument("texts", type=PROMPT, metavar="TEXT...", nargs=-1)
@click.option("--file", type=FILE, metavar="FILE", help="Read texts from a file, one to a line.")
@output_option("The .npz file to write.", required=True)
@at_option()
@layers_option()
@click.option(
    "--site",
    type=click.Choice(["resid", "embed", "attn_out", "mlp_out"]),
    default="resid",
    help="What `hidden` holds; embed is the input to block 0.",
)
@steering_options(decoding=False, layers_alias=False)
@chat_option
@model_options()
def embed(
    texts: tuple[str, ...],
    file: str | None,
    output: str,
    layers: LayerSpec | None,
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Save hidden states and pooled embeddings.

    The file holds `hidden` (text, layer, width) at the read position, and `embedding` (text, width),
    the mean of the final normed states.

    \b
    Example:
      steer embed "The hot dog was" "The cold dog was" -o dogs.npz -m openai-community/gpt2
    """
    all_texts = [*texts, *(steer.read_texts(file) if file else [])]
    model = model_source.load_model()
    prompts, steering = [build_prompt(text) for text in all_texts], resolve_steering(model)
    embeddings = model.embed(prompts, layers=resolve_layers(layers, model), steering=steering, **options)
    embeddings.save(output)
    records = [
        results.EmbeddedText(position=int(position), text=text)
        for text, position in zip(all_texts, embeddings.positions, strict=True)
    ]
    title = f"Wrote {output}: hidden {embeddings.hidden.shape}, embedding {embeddings.embedding.shape}"
    notes = describe_steering(model, steering, prompts)
    return results.EmbedResult(
        title=title, records=records, notes=notes, path=output, provenance=model.provenance
    )


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@versus_option
@click.option("--baseline", type=FILE, metavar="FILE|prose", help="Subtract the mean of length-matched text.")
@click.option("--by", type=click.Choice(["layer", "position", "sublayer", "head", "neuron"]), default="layer")
@at_option(None)
@layers_option()
@top_option
@track_option
@click.option(
    "--along",
    metavar="WORD",
    help="Measure sub-layers, heads or neurons along this word. Default: the contrast.",
)
@click.option("--along-vector", type=FILE, metavar="FILE", help="Or along a control vector.")
@output_option("Save the contrast: as states if FILE ends in .npz, else as a control vector.")
@steering_options(decoding=False, layers_alias=False)
@chat_option
@model_options()
def lens(
    prompt: str,
    versus: tuple[str, ...],
    baseline: str | None,
    layers: LayerSpec | None,
    along: str | None,
    along_vector: str | None,
    output: str | None,
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Read the difference between prompts as tokens.

    With no --vs or --baseline, this is the plain logit lens.

    \b
    Example:
      steer lens "My grandmother said that the hot dog was" \\
        --vs "My grandmother said that the cold dog was" --track fried -m openai-community/gpt2
    """
    if along_vector:
        reject_options(["along"], "with --along-vector")
    texts = steer.read_texts(baseline) if baseline and baseline != "prose" else baseline
    direction = steer.ControlVector.load(along_vector) if along_vector else along
    model = model_source.load_model()
    others = [build_prompt(other) for other in versus]
    options |= {
        "baseline": texts,
        "along": direction,
        "layers": resolve_layers(layers, model),
        "steering": resolve_steering(model),
    }
    result = steer.contrast(model, build_prompt(prompt), others, **options)
    if output:
        save_states(model, result["states"], output)
    notes = describe_steering(model, options["steering"], [build_prompt(prompt), *others])
    return replace(result, notes=[*result.notes, *notes])


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@click.option(
    "--vs",
    "other",
    type=PROMPT,
    metavar="PROMPT",
    help="A prompt of the same length to compare with.",
)
@at_option()
@click.option("--every-position", is_flag=True, help="Look from every position.")
@layers_option()
@steering_options(decoding=False, layers_alias=False)
@chat_option
@model_options()
def attention(
    prompt: str,
    other: str | None,
    at: int | str,
    every_position: bool,
    layers: LayerSpec | None,
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
) -> steer.Result[Any]:
    """Show where each head looks, and how that differs between prompts.

    \b
    Example:
      steer attention "The hot dog was" --vs "The cold dog was" -m openai-community/gpt2
    """
    if every_position:
        reject_options(["at"], "with --every-position")
    model = model_source.load_model()
    second = None if other is None else build_prompt(other)
    steering = resolve_steering(model)
    result = steer.attention(
        model,
        build_prompt(prompt),
        second,
        at=None if every_position else at,
        layers=resolve_layers(layers, model),
        steering=steering,
    )
    notes = describe_steering(model, steering, [build_prompt(prompt), *filter(None, [second])])
    return replace(result, notes=[*result.notes, *notes])


@click.command()
@result_options()
@click.argument("examples", type=FILE)
@click.argument("prompts", type=PROMPT, metavar="[PROMPT]...", nargs=-1)
@at_option()
@layers_option()
@click.option("--folds", default=5, show_default=True)
@click.option("--c", default=0.5, show_default=True, help="Inverse strength of the penalty.")
@chat_option
@model_options()
def probe(
    examples: str,
    prompts: tuple[str, ...],
    layers: LayerSpec | None,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Fit a cross-validated linear probe, and apply it to prompts.

    EXAMPLES has the columns `text` and `label`.

    \b
    Example:
      steer probe nouns.csv "The hot dog was" --at -2 -m openai-community/gpt2
    """
    labelled_prompts = [(build_prompt(text), label) for text, label in steer.read_labelled(examples)]
    model = model_source.load_model()
    return steer.probe(
        model,
        labelled_prompts,
        [build_prompt(prompt) for prompt in prompts],
        layers=resolve_layers(layers, model),
        **options,
    )


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@versus_option
@at_option()
@top_option
@track_option
@chat_option
@model_options(multiple=True)
def across(
    prompt: str,
    versus: tuple[str, ...],
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Read one contrast on several models or checkpoints.

    \b
    Example:
      steer across "The hot dog was" --vs "The cold dog was" \\
        -m openai-community/gpt2 -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    return steer.across(
        model_source.spec,
        build_prompt(prompt),
        [build_prompt(other) for other in versus],
        loader=model_source.open_model,
        **options,
    )


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@versus_option
@click.option("--quant", default="q8_0,q4_k_m,q4_0", show_default=True, help="What to make, given one model.")
@click.option("--target", metavar="TEXT", help="Also show this continuation's ranks and least bias.")
@click.option("--pairs", type=FILE, metavar="FILE", help="Pairs for the vector. Default: happy against sad.")
@at_option()
@top_option
@chat_option
@model_options(multiple=True)
def quants(
    prompt: str,
    versus: tuple[str, ...],
    quant: str,
    pairs: str | None,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Compare quantisations of a model with the first one given.

    \b
    Example:
      steer quants "The hot dog was" --vs "The cold dog was" --quant q8_0 --target fried \\
        -m openai-community/gpt2
    """
    prompt_pairs = (
        [
            (build_prompt(positive_text), build_prompt(negative_text))
            for positive_text, negative_text in steer.read_pairs(pairs)
        ]
        if pairs
        else None
    )
    specs = list(model_source.spec)
    if len(specs) == 1:
        specs += [steer.get_model(specs[0], quant=name.strip(), refresh=False) for name in quant.split(",")]
    else:
        reject_options(["quant"], "unless exactly one model is given")
    others = [build_prompt(other) for other in versus]
    return steer.quants(
        specs, build_prompt(prompt), others, pairs=prompt_pairs, loader=model_source.open_model, **options
    )


COMMANDS = [tokens, embed, lens, attention, probe, across, quants]
