"""Layer lists such as `8`, `4-10` and `0,5,-1`."""

import re
from dataclasses import dataclass
from typing import Any

import click

import steer
from steer.cli.parameters import Decorator


@dataclass(frozen=True)
class LayerSpec:
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> LayerSpec:
        matches = [re.fullmatch(r"(-?\d+)(?:(?:-|\.\.)(-?\d+))?", part.strip()) for part in text.split(",")]
        if not all(matches):
            raise ValueError(f"{text!r} is not a list of layers such as 8, 4-10 or 0,5,-1")
        return cls(tuple((int(match[1]), int(match[2] or match[1])) for match in matches if match))


def resolve_layers(spec: LayerSpec | None, model: steer.Model) -> list[int] | None:
    if spec is None:
        return None
    ranges = [(model.resolve_layers(first)[0], model.resolve_layers(last)[0]) for first, last in spec.ranges]
    if descending := [bounds for bounds in ranges if bounds[0] > bounds[1]]:
        raise steer.InputError("the layer range {}-{} runs backwards".format(*descending[0]))
    return [layer for first, last in ranges for layer in range(first, last + 1)]


def layers_option(*names: str, help: str = "Layers such as 8, 4-10 or 0,5,-1.", **settings: Any) -> Decorator:
    return click.option(*names or ["--layers"], type=LayerSpec.parse, metavar="LAYERS", help=help, **settings)
