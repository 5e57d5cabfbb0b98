"""Commands that decode under steering."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

import steer
from steer.cli.options.generation import UNFINISHED_REASONING_NOTE, max_tokens_option, sampling_options
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import PROMPT, PromptFactory, chat_flag, chat_option
from steer.cli.options.readout import top_option
from steer.cli.options.steering import SteeringResolver, describe_steering, steering_options
from steer.cli.output import is_json_requested, print_stream, result_options
from steer.cli.parameters import FILE, parse_numbers
lazy from steer.cli import results
lazy from steer.inputs.prompts import read_prompts
lazy from steer.prompts import Prompt
lazy from steer.report.records import serialize_value


def _generate_rows(
    model: steer.Model, prompts: Mapping[str, Prompt], steering: steer.Steering, options: dict[str, Any]
) -> list[steer.Generation]:
    """`prompts` is keyed by each row's location, which its error names. All are checked before any runs."""
    model.build_run("a", steering)  # an error here is not that of a row
    for location, prompt in prompts.items():
        try:
            model.build_run(prompt, steering)
        except steer.InputError as error:
            raise steer.InputError(f"{location}: {error}") from None
    jobs = [(prompt, steering) for prompt in prompts.values()]
    outcomes = steer.generate_many(model, jobs, return_exceptions=True, **options)
    for location, outcome in zip(prompts, outcomes, strict=True):
        if isinstance(outcome, steer.InputError):
            raise steer.InputError(f"{location}: {outcome}")
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def _list_generation_notes(model: steer.Model, generations: Sequence[steer.Generation]) -> list[str]:
    is_context_full = any(generation.stop == "context" for generation in generations)
    notes = ["Stopped because the context is full."] if is_context_full else []
    template = model.tokenizer.chat_template
    if template and any(template.get_missing_separator(generation.text) for generation in generations):
        notes.append(UNFINISHED_REASONING_NOTE)
    return notes


@click.command()
@result_options(figure=False, prints_output=lambda result: isinstance(result, results.GenerationResult))
@click.argument("prompt", type=PROMPT, required=False)
@click.option("--file", type=FILE, metavar="FILE", help="A prompt per line, or the column `prompt`.")
@max_tokens_option(64)
@steering_options()
@sampling_options
@chat_option
@model_options()
def generate(
    prompt: str | None,
    file: str | None,
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Continue a prompt, or each prompt of a file, under any mix of steering.

    \b
    Example:
      steer generate "For breakfast she had" --bias marmalade=30 -n 20 -m openai-community/gpt2
    """
    if (prompt is None) == (file is None):
        raise click.UsageError("give one of: a PROMPT, or --file")
    texts = {} if file is None else read_prompts(file)
    model = model_source.load_model()
    steering = resolve_steering(model)
    if prompt is None:
        prompts = {f"{file}, row {number}": build_prompt(text) for number, text in texts.items()}
        generations = _generate_rows(model, prompts, steering, options)
        records = [
            {"prompt": text, **serialize_value(generation)}
            for text, generation in zip(texts.values(), generations, strict=True)
        ]
        notes = _list_generation_notes(model, generations)
        notes += describe_steering(model, steering, list(prompts.values()))
        return results.PromptRepliesResult(
            title=f"Replies to {file}", records=records, notes=notes, provenance=model.provenance
        )
    stream = steer.stream(model, build_prompt(prompt), steering, **options)
    if is_json_requested():
        list(stream)  # runs the generation to completion
    else:
        print_stream(stream)
    notes = _list_generation_notes(model, [stream.result])
    notes += describe_steering(model, steering, [build_prompt(prompt)])
    return results.GenerationResult(
        title=prompt, records=[stream.result], notes=notes, provenance=model.provenance
    )


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@click.argument("target")
@top_option
@steering_options()
@chat_option
@model_options()
def rank(
    prompt: str,
    target: str,
    top: int,
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
) -> steer.Result[Any]:
    """Show where a target stands, and what the steering did.

    \b
    Example:
      steer rank "'Profile' here means business" vertical --vector vertical.gguf -m openai-community/gpt2
    """
    model = model_source.load_model()
    return steer.rank(model, build_prompt(prompt), target, resolve_steering(model), top=top)


@click.command()
@result_options()
@click.argument("file", metavar="[CASES_FILE]", type=FILE, required=False)
@click.option(
    "--methods",
    default="none,random,svd,contrastive,cfg,prefix,bias",
    show_default=True,
    help="Also corrections, projector, solved and solved-static. Join with +, and add options after a colon, "
    "as in prefix+contrastive:input:first.",
)
@layers_option(help="The vectors' layers. Default: all.")
@click.option(
    "--share",
    type=float,
    help="Fix the vectors' size against each layer's norm. Default: tuned on other cases.",
)
@click.option("--components", type=int, help="The size of the projector's state. Default: 8.")
@max_tokens_option(32)
@chat_flag
@model_options()
def compare(
    file: str | None, methods: str, layers: LayerSpec | None, model_source: ModelOptions, **options: Any
) -> steer.Result[Any]:
    """Compare vectors, CFG, a prefix, logit bias and corrections at recalling targets.

    CASES_FILE has the columns `prompt` and `target`, and optionally `default`, `fact`, `related`, `subject`,
    `aliases`, `paraphrases`, `same_subject` and `other_subject`. CounterFact, zsRE and known_1000 files are
    read as they are published. Without it, the built-in examples are used.

    \b
    Example:
      steer compare cases.csv --methods none,contrastive,bias -m openai-community/gpt2
    """
    cases = steer.read_cases(file) if file else steer.example_cases()
    model = model_source.load_model()
    return steer.compare(model, cases, methods.split(","), layers=resolve_layers(layers, model), **options)


@click.command()
@result_options()
@click.argument("prompt", type=PROMPT)
@click.option(
    "--scales",
    type=parse_numbers,
    metavar="LIST",
    help="Such as 0.5,1,2 or FIRST:LAST:COUNT. Default: -2:2:9.",
)
@layers_option(
    "--layer-range", "layer_ranges", multiple=True, help="A range of the vector's layers to try. Repeat it."
)
@click.option("--cfgs", type=parse_numbers, metavar="LIST", help="CFG weights to try.")
@click.option(
    "--biases", type=parse_numbers, metavar="LIST", default="0", help="Biases to try on the target."
)
@click.option("--target", metavar="TEXT", help="Also show this continuation's rank and least bias.")
@max_tokens_option(32)
@steering_options()
@chat_option
@model_options()
def sweep(
    prompt: str,
    layer_ranges: tuple[LayerSpec, ...],
    resolve_steering: SteeringResolver,
    build_prompt: PromptFactory,
    model_source: ModelOptions,
    **options: Any,
) -> steer.Result[Any]:
    """Try many strengths at once, and mark the usable range.

    \b
    Example:
      steer sweep "How was your day?" --chat --vector happy.gguf -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    model = model_source.load_model()
    resolved_ranges = [resolve_layers(spec, model) for spec in layer_ranges] or [None]
    return steer.sweep(
        model, build_prompt(prompt), resolve_steering(model), layer_ranges=resolved_ranges, **options
    )


COMMANDS = [generate, rank, compare, sweep]
