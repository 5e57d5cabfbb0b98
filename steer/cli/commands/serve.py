"""`steer serve`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import click

import steer
from steer import files, progress
from steer.cli.feedback import print_to_stderr
from steer.cli.options.generation import max_tokens_option
from steer.cli.options.layers import LayerSpec, resolve_layers
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import TEMPLATE_OPTIONS
from steer.cli.options.steering import (
    SteeringResolver,
    load_scaled_sum,
    parse_scaled_path,
    steering_options,
)
from steer.cli.parameters import Command, group_options
lazy from steer.server.access import AccessPolicy
lazy from steer.server.serving import bind_socket


def _split_named_specs(specs: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """`NAME=FILE[:SCALE]` specs by name, and the base steering's specs. A file's own name may hold a `=`.

    An empty base gets a named file at scale 0, since `Steering` refuses --positions with nothing to restrict.
    """
    named_specs, base_specs = dict[str, str](), []
    for spec in specs:
        name, separator, file_spec = spec.partition("=")
        if not separator or files.expand_home(parse_scaled_path(spec)[0]).exists():
            base_specs.append(spec)
        elif name in named_specs:
            raise steer.InputError(f"the name {name!r} is given twice")
        else:
            named_specs[name] = file_spec
    if named_specs and not base_specs:
        base_specs.append(f"{parse_scaled_path(next(iter(named_specs.values())))[0]}:0")
    return named_specs, base_specs


def _named_steering_options(command: Command) -> Command:
    """`steering_options`, which also passes `named_vectors`, `named_loras` and their `layer_spec`."""
    command = steering_options()(command)

    @functools.wraps(command)
    def wrapper(vectors: Sequence[str], loras: Sequence[str], **values: Any) -> Any:
        (vector_specs, vectors), (lora_specs, loras) = map(_split_named_specs, (vectors, loras))
        return command(
            **values,
            vectors=vectors,
            loras=loras,
            named_vectors={
                name: load_scaled_sum(steer.ControlVector, [spec]) for name, spec in vector_specs.items()
            },
            named_loras={
                name: load_scaled_sum(steer.LoraAdapter, [spec]) for name, spec in lora_specs.items()
            },
            layer_spec=values["vector_layers"],
        )

    return wrapper


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs an API key.")
@click.option("--port", default=8000, show_default=True, help="0 selects a free one.")
@click.option("--api-key", envvar="STEER_API_KEY", show_envvar=True, help="Require this bearer token.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Accept this name in the Host header. Repeatable.",
)
@max_tokens_option(1024, "The most tokens in a chat reply whose request sets no limit.")
@click.option("--cache-tokens", default=16384, show_default=True, help="What the KV cache can grow to.")
@_named_steering_options
@group_options("_", lambda **_: None, **TEMPLATE_OPTIONS)
@model_options()
def serve(
    host: str,
    port: int,
    resolve_steering: SteeringResolver,
    named_vectors: dict[str, steer.ControlVector],
    named_loras: dict[str, steer.LoraAdapter],
    layer_spec: LayerSpec | None,
    model_source: ModelOptions,
    _: None,
    **options: Any,
) -> None:
    """Serve an OpenAI-compatible API, with steering per request.

    A request selects the vectors and adapters that have a NAME, in a `steering` field or with a model name
    such as happy:-1+pirate. The other steering options apply to every request.

    \b
    Example:
      steer serve --vector happy=happy.gguf --lora pirate=pirate.gguf \\
        -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    policy = AccessPolicy(options["api_key"], set(options["allowed_hosts"]))
    bind_socket(host, port, has_api_key=bool(policy.api_key)).close()  # fail before the model is loaded
    model = model_source.load_model()
    if layers := resolve_layers(layer_spec, model):
        named_vectors = {name: vector.only(layers) for name, vector in named_vectors.items()}
    app = steer.create_app(
        model, resolve_steering(model), vectors=named_vectors, loras=named_loras, **options
    )
    with progress.install_listener(lambda label, total: contextlib.nullcontext(lambda step_count: None)):
        steer.serve(
            app, host=host, port=port, on_ready=lambda url: print_to_stderr(f"Serving {model.name} at {url}")
        )


for _param in serve.params:
    if isinstance(_param, click.Option) and _param.name in ("vectors", "loras"):
        _param.metavar = f"[NAME=]{_param.metavar}"

COMMANDS = [serve]
