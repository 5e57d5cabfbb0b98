"""Ablation: replace the output of heads or sub-layers with zero, or with its mean over ordinary text."""

import itertools
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from steer import data
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.backend.tokenizer import Tokenizer
from steer.engine.request import RowCapture, Run
from steer.errors import InputError
from steer.graph.layout import GraphLayout
from steer.interventions import Intervention, Replace
from steer.validation import ArgumentError, parse_items

_COMPONENT_PATTERN = re.compile(r"(-?[0-9]{1,9})\.([0-9]{1,9}|attn|mlp)")
_SUBLAYER_SITES = frozendict(attn=Site.ATTN_OUT, mlp=Site.MLP_OUT)
_TEXTS_PER_CAPTURE = 25  # bounds the activations that are held at once


class Component(NamedTuple):
    """One head, or with `head` None the whole write of a sub-layer."""

    site: Site
    layer: int
    head: int | None = None


def _parse_component(value: Any, name: str) -> Component:
    if isinstance(value, Component):
        return value
    # A float is refused, since 9.1 and 9.10 are different heads.
    if not isinstance(value, str) or not (match := _COMPONENT_PATTERN.fullmatch(value.strip().lower())):
        raise ArgumentError(name, "LAYER.HEAD, LAYER.attn or LAYER.mlp, as in '9.9,9.6,10.mlp'", value)
    layer, part = int(match[1]), match[2]
    return (
        Component(Site.HEADS, layer, int(part)) if part.isdigit() else Component(_SUBLAYER_SITES[part], layer)
    )


def _parse_components(value: Any, name: str) -> Sequence[Component]:
    items = (
        value.split(",") if isinstance(value, str) else parse_items(value, name, "text or a list of texts")
    )
    return tuple(dict.fromkeys(_parse_component(item, name) for item in items))


type Components = Annotated[Sequence[Any], _parse_components]


class Ablator:
    """Builds one model's ablations. Each hook point's mean is computed once, when it is first needed."""

    def __init__(
        self, layout: GraphLayout, tokenizer: Tokenizer, capture_rows: RowCapture, context_length: int
    ):
        self._layout, self._tokenizer, self._capture_rows = layout, tokenizer, capture_rows
        self._context_length = context_length
        self._means: dict[HookPoint, Array] = {}

    def build_interventions(self, components: Sequence[Component], *, use_mean: bool) -> list[Intervention]:
        """A `Replace` for each of `components`, whose layers count from 0."""
        hook_points = [HookPoint(component.site, component.layer) for component in components]
        all_columns = [self._get_columns(*each) for each in zip(hook_points, components, strict=True)]
        if use_mean and (missing := sorted(set(hook_points) - self._means.keys())):
            self._means |= self._compute_means(missing)
        return [
            Intervention(
                point, Replace(self._means[point][columns] if use_mean else np.zeros(len(columns)), columns)
            )
            for point, columns in zip(hook_points, all_columns, strict=True)
        ]

    def _get_columns(self, hook_point: HookPoint, component: Component) -> range:
        node = self._layout.get_node(hook_point)
        if component.head is None:
            return range(node.width)
        if component.head >= node.head_count:
            raise InputError(
                f"there is no head {component.layer}.{component.head} to ablate: "
                f"layer {component.layer} has heads 0 to {node.head_count - 1}"
            )
        head_width = node.width // node.head_count
        return range(component.head * head_width, (component.head + 1) * head_width)

    def _compute_means(self, hook_points: Sequence[HookPoint]) -> dict[HookPoint, Array]:
        """The mean over the built-in prose, without each sentence's position 0, the attention sink."""
        sentences = [
            self._tokenizer.encode(line)[: self._context_length] for line in data.read_lines("prose.txt")
        ]
        runs = [Run(tokens, range(1, len(tokens))) for tokens in sentences if len(tokens) > 1]
        if not runs:
            raise InputError("mean ablation needs a context of at least 2 tokens")
        sums = {point: np.zeros(self._layout.get_node(point).width) for point in hook_points}
        for chunk in itertools.batched(runs, _TEXTS_PER_CAPTURE, strict=False):
            for point, rows in self._capture_rows(chunk, hook_points).items():
                sums[point] += rows.sum(0, dtype=float)
        row_count = sum(len(run.read_positions) for run in runs)
        return {point: total / row_count for point, total in sums.items()}
