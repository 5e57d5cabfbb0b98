"""Selecting and loading a model."""

from dataclasses import dataclass
from typing import Any

import click

import steer
from steer.cli.options.prompts import TEMPLATE_OPTIONS
from steer.cli.parameters import FILE, Decorator, group_options


@dataclass(frozen=True)
class ModelOptions:
    """How to load a model. Loading is deferred until a command has validated its other input."""

    spec: Any
    threads: int | None
    context: int | None
    gpu_layers: int
    rpc: tuple[str, ...]
    precise: bool

    def open_model(self, spec: Any) -> steer.Model:
        options = {name: value for name, value in vars(self).items() if name != "spec"}
        params = click.get_current_context().params  # only commands that can chat have the template options
        return steer.load(
            spec, **options, **{name: params[name] for name in TEMPLATE_OPTIONS if name in params}
        )

    def load_model(self) -> steer.Model:
        if not self.spec:
            raise click.UsageError("name a model with -m, or set STEER_MODEL")
        return click.get_current_context().with_resource(self.open_model(self.spec))


def model_options(*, multiple: bool = False) -> Decorator:
    help_text = "A GGUF file, directory, hub id or URL, or Ollama or LM Studio model; :QUANT may follow."
    return group_options(
        "model_source",
        ModelOptions,
        spec=click.option(
            "-m",
            "--model",
            "spec",
            type=FILE,
            metavar="MODEL",
            multiple=multiple,
            envvar=None if multiple else "STEER_MODEL",
            show_envvar=True,
            help=f"{help_text} Repeat it." if multiple else help_text,
        ),
        threads=click.option("--threads", type=int, help="Default: the physical cores."),
        context=click.option(
            "--context", type=int, help="The most tokens in one text. Default: the model's own."
        ),
        gpu_layers=click.option(
            "--gpu-layers",
            default=-1,
            help="Layers to offload. Default: all, if there is a GPU. 0: CPU only.",
        ),
        rpc=click.option(
            "--rpc", multiple=True, metavar="HOST:PORT", help="Offload to a llama.cpp RPC server. Repeatable."
        ),
        precise=click.option(
            "--precise", is_flag=True, help="Run quantised weights as floats: slower, less noise."
        ),
    )
