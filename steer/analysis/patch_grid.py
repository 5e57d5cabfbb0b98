"""The cells of one pair's patching grid, and the metric in each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steer import limits
from steer.analysis import pairing
from steer.analysis.metric import Metric, Target, measure_interventions
from steer.analysis.sites import select_layers_with_site
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, stack_padded
from steer.engine.request import Run, count_common_prefix
from steer.errors import InputError
from steer.interventions import Intervention, Replace
from steer.model import Layers, Model
from steer.prompts import Prompt

_SITES = ("resid", "attn_out", "mlp_out", "heads")


class PatchCell(NamedTuple):
    layer: int
    position: int
    head: int | None


class PatchMeasurement(NamedTuple):
    values: Sequence[float]  # one for each cell
    unpatched: float
    source: float


class PatchSites:
    """The layers, and each one's heads, that a grid covers."""

    def __init__(self, model: Model, site: str, layers: Layers) -> None:
        if site not in _SITES:
            raise InputError(f"cannot patch {site!r}; choose from {', '.join(_SITES)}")
        selected_layers = select_layers_with_site(model, site, layers)
        self.hook_points = {layer: HookPoint(Site(site), layer) for layer in selected_layers}
        self.heads: dict[int, Sequence[int | None]] = {
            layer: range(model.layout.get_node(point).head_count) or [None]
            for layer, point in self.hook_points.items()
        }
        self._has_heads = site == Site.HEADS

    def list_cells(self, positions: Sequence[int]) -> list[PatchCell]:
        return [
            PatchCell(layer, position, head)
            for layer, heads in self.heads.items()
            for position, head in itertools.product(positions, heads)
        ]

    def arrange_values(self, measurement: PatchMeasurement) -> Array:
        """(layer, position), or (layer, position, head). A missing head has the unpatched value."""
        head_counts = [len(heads) for heads in self.heads.values()]
        position_count = len(measurement.values) // sum(head_counts)
        layer_values = np.split(np.array(measurement.values), np.cumsum(head_counts)[:-1] * position_count)
        grid = stack_padded(
            [each.reshape(position_count, -1) for each in layer_values], measurement.unpatched
        )
        return grid if self._has_heads else grid[..., 0]


class PatchGrid:
    """A prompt, and the source whose states are patched into it. Building it runs nothing."""

    def __init__(
        self, model: Model, prompt: Prompt, source: Prompt, target: Target, sites: PatchSites
    ) -> None:
        prompt_run, source_run = model.build_runs([prompt, source])
        pairing.require_equal_length(model, prompt_run, source_run)
        self._model, self._sites, self.metric = model, sites, Metric(model, prompt, target)
        self.tokens, self._source_tokens = prompt_run.tokens, source_run.tokens
        self._prefix_length = count_common_prefix(self.tokens, self._source_tokens)

    def _select_differing(self, positions: Sequence[int]) -> list[int]:
        return [position for position in positions if position >= self._prefix_length]

    def count_tokens(self, positions: Sequence[int]) -> int:
        """The tokens to run for the cells at `positions`."""
        forced_count = sum(len(continuation) - 1 for continuation in self.metric.continuations)
        per_head = sum(
            len(self.tokens) - position + forced_count for position in self._select_differing(positions)
        )
        return sum(map(len, self._sites.heads.values())) * per_head

    def build_interventions(self, positions: Sequence[int]) -> list[Intervention | None]:
        """For each cell, its intervention, or None if that could not change the metric."""
        model, sites, differing_positions = self._model, self._sites, self._select_differing(positions)
        capture_run = Run(self._source_tokens, differing_positions or [0])
        states = model.capture_rows([capture_run], list(sites.hook_points.values()))

        def build_intervention(layer: int, position: int, head: int | None) -> Intervention | None:
            # The last block's output matters only where the prediction is read.
            if position < self._prefix_length or (
                layer == model.n_layers - 1 and position < len(self.tokens) - 1
            ):
                return None
            state = states[sites.hook_points[layer]][differing_positions.index(position)]
            head_width = len(state) // len(sites.heads[layer])
            columns = range((head or 0) * head_width, ((head or 0) + 1) * head_width)
            return Intervention(
                sites.hook_points[layer], Replace(state[columns], columns), range(position, position + 1)
            )

        return list(itertools.starmap(build_intervention, sites.list_cells(positions)))

    def measure_cells(self, interventions: Sequence[Intervention | None]) -> PatchMeasurement:
        # The trials of one position share the rows before it.
        applied = sorted(filter(None, interventions), key=lambda each: each.positions.start)
        trials = [(self.tokens, intervention) for intervention in (None, *applied)]
        unpatched, *measured, source = measure_interventions(
            self._model, [*trials, (self._source_tokens, None)], self.metric
        )
        values = dict(zip(applied, measured, strict=True))
        return PatchMeasurement(
            [values[each] if each else unpatched for each in interventions], unpatched, source
        )


def check_token_count(token_count: int) -> None:
    limits.check_count(
        token_count, limits.MAX_PATCH_TOKENS, "tokens to run for this grid (choose fewer layers or positions)"
    )
