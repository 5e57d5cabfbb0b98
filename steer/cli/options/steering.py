"""Vectors, adapters, ablations, their positions and condition, corrections, CFG, biases and bans."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import click

import steer
from steer import files
from steer.cli.options.layers import LayerSpec, layers_option, resolve_layers
from steer.cli.parameters import FILE, Decorator, group_options, reject_options
lazy from steer.prompts import Prompt

type SteeringResolver = Callable[[steer.Model], steer.Steering]


def _split_number(spec: str, name: str) -> tuple[str, float | None]:
    """`FILE[:NUMBER]`, where errors call the number `name`. A file's own name may hold a colon."""
    path, colon, number = spec.rpartition(":")
    if not colon or files.expand_home(spec).exists():
        return spec, None
    try:
        return path, float(number)
    except ValueError:
        if files.expand_home(path).is_file():
            raise steer.InputError(f"the {name} in {spec} is not a number") from None
        return spec, None


def parse_scaled_path(spec: str) -> tuple[str, float]:
    """`FILE[:SCALE]`."""
    path, scale = _split_number(spec, "scale")
    return path, 1.0 if scale is None else scale


def load_scaled_sum[T: (steer.ControlVector, steer.LoraAdapter)](cls: type[T], specs: Sequence[str]) -> T:
    terms = (cls.load(path) * scale for path, scale in map(parse_scaled_path, specs))
    return functools.reduce(operator.add, terms)


def parse_bias(spec: str) -> tuple[str, float]:
    text, _, amount = spec.rpartition("=")
    try:
        return text, float(amount if text else "")
    except ValueError:
        raise steer.InputError(f"a bias looks like TEXT=20, not {spec!r}") from None


def _load_clamp(spec: str) -> tuple[steer.ControlVector, float]:
    path, value = _split_number(spec, "value")
    if value is None:
        raise steer.InputError(f"a clamp looks like FILE:VALUE, not {spec!r}")
    return steer.ControlVector.load(path), value


def _load_condition(spec: str) -> steer.Condition:
    path, threshold = _split_number(spec, "threshold")
    return steer.Condition(steer.ControlVector.load(path), threshold)


def open_corrections(path: str) -> steer.Corrections:
    """Only `steer chat` may name a store that does not exist yet, since /correct creates it."""
    ctx = click.get_current_context()
    return ctx.with_resource(
        (steer.Corrections if ctx.command.name == "chat" else steer.Corrections.load)(path)
    )


def describe_steering(model: steer.Model, steering: steer.Steering, texts: Sequence[Prompt]) -> list[str]:
    """Notes on the steering that depends on the prompt."""
    return [*_describe_condition(model, steering, texts), *_describe_matches(model, steering, texts)]


def _describe_matches(model: steer.Model, steering: steer.Steering, texts: Sequence[Prompt]) -> list[str]:
    if not steering.corrections:
        return []
    matches = model.match_corrections(steering.corrections, texts)
    if len(matches) == 1:
        return list(map(str, matches[0]))
    return [f"A correction matches {sum(map(bool, matches))} of {len(matches)} prompts."]


def _describe_condition(model: steer.Model, steering: steer.Steering, texts: Sequence[Prompt]) -> list[str]:
    """A note on whether `--when` held for `texts`, if it was given."""
    if not steering.when:
        return []
    outcomes = model.evaluate_condition(steering.when, texts)
    if len(outcomes) == 1:
        return [str(outcomes[0])]
    return [f"The condition holds for {sum(each.holds for each in outcomes)} of {len(outcomes)} prompts."]


def _parse_steering(
    vectors: Sequence[str],
    loras: Sequence[str],
    project_out: Sequence[str],
    clamp: Sequence[str],
    vector_layers: LayerSpec | None,
    ablate: Sequence[str],
    when: str | None,
    corrections: str | None,
    bias: Sequence[str] = (),
    ban_words: Sequence[str] = (),
    ban_files: Sequence[str] = (),
    **settings: Any,
) -> SteeringResolver:
    """Validate files and numbers now. The returned function resolves layers against a model."""
    has_vectors = bool(vectors or project_out or clamp)
    has_edits = has_vectors or bool(ablate or loras)
    if (vector_layers and not has_vectors) or (settings.get("for_tokens") is not None and not has_edits):
        raise click.UsageError("a layer range or --for needs a --vector")
    if not has_edits and not settings["prefix"] and settings.get("cfg", 1) != 1:
        raise click.UsageError("--cfg needs a --vector or a --prefix to blend with the clean run")
    if not ablate:
        reject_options(["ablation"], "without --ablate")
    steering = steer.Steering(
        load_scaled_sum(steer.ControlVector, vectors) if vectors else None,
        lora=load_scaled_sum(steer.LoraAdapter, loras) if loras else None,
        project_out=[steer.ControlVector.load(path) for path in project_out],
        clamp=[_load_clamp(spec) for spec in clamp],
        ablate=[*spec.split(",") for spec in ablate],
        when=None if when is None else _load_condition(when),
        corrections=None if corrections is None else open_corrections(corrections),
        bias=dict(map(parse_bias, bias)),
        ban_words=[*ban_words, *(word for path in ban_files for word in steer.read_texts(path))],
        **settings,
    )

    def resolve_steering(model: steer.Model) -> steer.Steering:
        layers = resolve_layers(vector_layers, model)
        return steering.select_layers(layers) if layers else steering

    return resolve_steering


def steering_options(*, decoding: bool = True, layers_alias: bool = True) -> Decorator:
    """`decoding` adds the options that act while decoding. `layers_alias` accepts `--layers` for vectors."""
    aliases = ["--layers"] if layers_alias else []
    names = [*aliases, "--vector-layers", "vector_layers"]
    options = {
        "vectors": click.option(
            "--vector",
            "vectors",
            type=FILE,
            multiple=True,
            metavar="FILE[:SCALE]",
            help="Add a control vector. Several are summed.",
        ),
        "loras": click.option(
            "--lora",
            "loras",
            type=FILE,
            multiple=True,
            metavar="FILE[:SCALE]",
            help="Apply a LoRA adapter. Several are summed.",
        ),
        "project_out": click.option(
            "--project-out",
            type=FILE,
            multiple=True,
            metavar="FILE",
            help="Remove the component along a vector.",
        ),
        "clamp": click.option(
            "--clamp",
            type=FILE,
            multiple=True,
            metavar="FILE:VALUE",
            help="Set that component to VALUE times the vector.",
        ),
        "vector_layers": layers_option(*names, help="Apply the vectors on these layers only."),
        "ablate": click.option(
            "--ablate",
            multiple=True,
            metavar="LIST",
            help="Ablate heads and sub-layers, such as 9.9,9.6,10.mlp,3.attn.",
        ),
        "ablation": click.option(
            "--ablation",
            type=click.Choice(["zero", "mean"]),
            default="zero",
            help="Replace them with zero (the default), or their mean over prose.",
        ),
        "positions": click.option(
            "--positions",
            type=click.Choice(["all", "prompt", "reply"]),
            default="all",
            help="Where states are changed. The prompt's last token is in both parts. Default: all.",
        ),
        "when": click.option(
            "--when",
            type=FILE,
            metavar="FILE[:THRESHOLD]",
            help="Change states only if the prompt projects on this vector past the threshold. "
            "Default: the learnt threshold.",
        ),
        "corrections": click.option(
            "--corrections",
            type=FILE,
            metavar="FILE",
            help="Apply those in this store that a prompt asks for.",
        ),
        "prefix": click.option("--prefix", default="", help="Text to put before the prompt."),
    }
    if decoding:
        options |= {
            "for_tokens": click.option(
                "--for",
                "for_tokens",
                type=int,
                metavar="N",
                help="Switch vectors, adapters and ablations off after N generated tokens.",
            ),
            "cfg": click.option("--cfg", default=1.0, metavar="W", help="Use clean + W * (steered - clean)."),
            "bias": click.option(
                "--bias", multiple=True, metavar="TEXT=B", help="Add B to TEXT's next piece until it is out."
            ),
            "ban": click.option("--ban", multiple=True, metavar="TEXT", help="Never write this text."),
            "ban_words": click.option(
                "--ban-word",
                "ban_words",
                multiple=True,
                metavar="WORD",
                help="Never write this whole word or phrase.",
            ),
            "ban_files": click.option(
                "--ban-file",
                "ban_files",
                type=FILE,
                multiple=True,
                metavar="FILE",
                help="Ban the whole word or phrase on each line.",
            ),
        }
    return group_options("resolve_steering", _parse_steering, **options)
