"""`steer vector`."""

from dataclasses import replace
from functools import partial
from typing import Any

import click

import steer
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import (
    PROMPT,
    PromptFactory,
    chat_flag,
    chat_option,
    prompts_file_option,
    read_prompts_option,
)
from steer.cli.options.readout import top_option
from steer.cli.options.saving import output_option
from steer.cli.options.steering import load_scaled_sum
from steer.cli.output import result_options
from steer.cli.parameters import FILE, reject_options
lazy from steer.analysis.show_vector import VectorResult

_vector_output_option = output_option("The GGUF file to write.", required=True)


def _parse_columns(spec: str) -> dict[str, str]:
    entries = [entry.partition("=") for entry in spec.split(",")]
    columns = {role.strip().lower(): name for role, separator, name in entries if separator}
    if len(columns) != len(entries):
        raise click.BadParameter(
            "give each role once, as in positive=chosen,negative=rejected,question=prompt"
        )
    return columns


def _save_and_describe(
    control_vector: steer.ControlVector, path: str, model: steer.Model | None = None
) -> VectorResult:
    control_vector.save(path)
    result = steer.show_vector(steer.ControlVector.load(path), path=path)
    return replace(result, provenance=model.provenance) if model else result


@click.group()
def vector() -> None:
    """Build, mix and inspect control vectors.

    \b
    Example:
      steer vector train --persona happy sad -o happy.gguf -m HuggingFaceTB/SmolLM2-135M-Instruct
    """


@vector.command()
@result_options()
@click.argument("file", metavar="[DATA_FILE]", type=FILE, required=False)
@click.option(
    "--positive",
    type=FILE,
    metavar="FILE",
    help="Positive examples: a table, or a prompt per line as cvector-generator takes them.",
)
@click.option("--negative", type=FILE, metavar="FILE", help="Negative examples, paired or of any number.")
@click.option(
    "--columns",
    type=_parse_columns,
    metavar="ROLE=NAME,...",
    help="Columns that are not recognised. Roles: positive, negative, question, system, reply, text, label.",
)
@click.option(
    "--positive-label", metavar="LABEL", help="The label to steer towards. All others are negative."
)
@click.option("--persona", nargs=2, metavar="A B", help="Two opposite traits; needs no file.")
@click.option("--template", metavar="TEXT", help="How to ask for a persona, with {} for the trait.")
@click.option("--instruction", metavar="TEXT", help="What a system prompt would say; needs no file.")
@prompts_file_option
@click.option("--method", type=click.Choice(["mean", "pca", "svd"]), default="mean", show_default=True)
@click.option(
    "--read",
    type=click.Choice(["auto", "last", "answer", "mean"]),
    default="auto",
    show_default=True,
    help="Read the last token, the answer letter, or the mean over the reply.",
)
@layers_option(help="Default: a few past the middle, or all with --no-calibrate.")
@click.option(
    "--calibrate/--no-calibrate", default=True, help="Size the vector so that scale 1 is clear and coherent."
)
@_vector_output_option
@chat_flag
@model_options()
def train(
    file: str | None,
    positive: str | None,
    negative: str | None,
    persona: tuple[str, str] | None,
    template: str | None,
    instruction: str | None,
    prompts_file: str | None,
    layers: LayerSpec | None,
    output: str,
    columns: dict[str, str] | None,
    positive_label: str | None,
    chat: bool,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Train a vector on pairs, unpaired sets, two personas or an instruction.

    DATA_FILE has the columns `positive` and `negative`, a question with two replies, or `text` and `label`.

    \b
    Example:
      steer vector train --persona happy sad -o happy.gguf -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    source_count = sum(source is not None for source in (file, positive, persona, instruction))
    if source_count != 1 or bool(positive) != bool(negative):
        raise click.UsageError(
            "give one of: a data file, --positive with --negative, --persona or --instruction"
        )
    if not persona:
        reject_options(["template"], "without --persona")
    if instruction is None:
        reject_options(["prompts_file"], "without --instruction")
    if instruction is not None:
        reject_options(["columns", "positive_label", *options], "with --instruction")
        train_on = partial(
            steer.train_instruction_vector, instruction=instruction, prompts=read_prompts_option(prompts_file)
        )
    elif persona:
        reject_options(["columns", "positive_label"], "with --persona")
        train_on = partial(
            steer.train_persona_vector, positive=persona[0], negative=persona[1], template=template, **options
        )
    else:
        pairs = steer.read_examples(
            file or positive or "", negative, columns=columns or {}, positive_label=positive_label, chat=chat
        )
        train_on = partial(steer.train_vector, pairs=pairs, **options)
    model = model_source.load_model()
    if persona and not model.info()["chat"]:
        reject_options(["chat"], "on a model that has no chat template")
    if chat:
        model.tokenizer.require_chat_template()
    return _save_and_describe(train_on(model, layers=resolve_layers(layers, model)), output, model)


@vector.command()
@result_options()
@click.argument("target")
@click.argument("default")
@click.option(
    "--space", type=click.Choice(["output", "input", "hidden"]), default="output", show_default=True
)
@layers_option(help="Default: every layer that can be steered.")
@click.option(
    "--share", type=float, help="Size against each layer's norm, such as 0.04. Default: calibrated."
)
@_vector_output_option
@model_options()
def contrast(
    target: str,
    default: str,
    layers: LayerSpec | None,
    output: str,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Build embed(TARGET) - embed(DEFAULT).

    \b
    Example:
      steer vector contrast vertical business -o vertical.gguf -m openai-community/gpt2
    """
    model = model_source.load_model()
    return _save_and_describe(
        steer.contrast_vector(model, target, default, layers=resolve_layers(layers, model), **options),
        output,
        model,
    )


@vector.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@click.argument("target")
@_vector_output_option
@chat_option
@model_options()
def solve(
    prompt: str, target: str, output: str, build_prompt: PromptFactory, model_source: ModelOptions
) -> steer.Result[Any]:
    """Solve for one vector that forces TARGET after PROMPT.

    It forces this answer to this prompt. It does not teach a fact.

    \b
    Example:
      steer vector solve "For breakfast she had" marmalade -o marmalade.gguf -m openai-community/gpt2
    """
    model = model_source.load_model()
    solution = steer.solve(model, build_prompt(prompt), target)
    assert solution.steering.vector
    result = _save_and_describe(solution.steering.vector, output, model)
    return replace(result, reached=solution.reached, looped=solution.looped, text=solution.generation.text)


@vector.command()
@result_options()
@click.argument("vectors", metavar="FILE[:SCALE]...", type=FILE, nargs=-1, required=True)
@_vector_output_option
def mix(vectors: tuple[str, ...], output: str) -> steer.Result[Any]:
    """Scale vectors and add them up.

    \b
    Example:
      steer vector mix happy.gguf:0.5 happy.gguf:-1 -o glum.gguf
    """
    return _save_and_describe(load_scaled_sum(steer.ControlVector, vectors), output)


@vector.command()
@result_options()
@click.argument("file", type=FILE)
@click.argument("others", metavar="[OTHER]...", type=FILE, nargs=-1)
@top_option
@model_options()
def show(file: str, others: tuple[str, ...], top: int, model_source: ModelOptions) -> steer.Result[Any]:
    """Show a vector's norms, its cosines with others and, given a model, its tokens.

    \b
    Example:
      steer vector show happy.gguf -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    if not model_source.spec:
        reject_options(["top"], "without a model")
    control_vector, other_vectors = (
        steer.ControlVector.load(file),
        {other: steer.ControlVector.load(other) for other in others},
    )
    return steer.show_vector(
        control_vector,
        model_source.load_model() if model_source.spec else None,
        others=other_vectors,
        path=file,
        top=top,
    )


COMMANDS = [vector]
