"""Conditional steering: a threshold on the projection of a prompt's last state on a vector."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steer.architectures.sites import HookPoint, Site
from steer.engine.request import RowCapture, Run
from steer.errors import InputError
from steer.steering.vector import ControlVector
from steer.validation import ArgumentError, NonNegativeInt, parse_as, validate_arguments

_PROMPTS_PER_CAPTURE = 1024
_MAX_CACHED_PROJECTIONS = 2**18


class Condition:
    """Holds if the prompt's last-token residual, projected on a vector's unit direction, exceeds a threshold.

    Pass it as `Steering(when=...)`, where a vector alone or a (vector, threshold) tuple may stand for it.

    Args:
        vector: The direction. Its norm has no effect, and `-vector` gives the opposite condition.
        threshold: By default, the one that `train_vector` learnt.
        layer: Where the residual is read. By default, the learnt layer, or else the vector's middle layer.

    Raises:
        InputError: The vector has no direction at `layer`, or no threshold is given or was learnt there.
    """

    @validate_arguments
    def __init__(
        self, vector: ControlVector, threshold: float | None = None, layer: NonNegativeInt | None = None
    ) -> None:
        learnt = vector.about.get("condition", {})
        if layer is None:
            layer = learnt.get("layer", vector.layers[len(vector.layers) // 2])
        if layer not in vector.layers or not vector.directions[layer].any():
            raise InputError(f"the condition's vector has no direction at layer {layer}")
        if threshold is None:
            if layer != learnt.get("layer"):
                raise InputError(
                    f"the condition's vector has no learnt threshold at layer {layer}; "
                    "give a threshold, as in --when FILE:THRESHOLD"
                )
            threshold = float(learnt["threshold"])
        self.vector, self.threshold, self.layer = vector, threshold, layer
        direction = vector.directions[layer].astype(float)
        self.unit_direction = direction / np.linalg.norm(direction)
        # It identifies the projection, which does not depend on the threshold.
        self.cache_key = hashlib.sha256(b"%d " % layer + self.unit_direction.tobytes()).digest()

    def __repr__(self) -> str:
        return f"<Condition: projection above {self.threshold:.4g} at layer {self.layer}>"

    @classmethod
    def parse_argument(cls, value: Any, name: str) -> Condition:
        if isinstance(value, ControlVector):
            return cls(value)
        if isinstance(value, tuple | list):
            return cls(*parse_as(tuple[ControlVector, float], value, name))
        raise ArgumentError(name, "a Condition, a ControlVector or a (vector, threshold) tuple", value)


@dataclass(frozen=True, kw_only=True)
class ConditionOutcome:
    holds: bool
    projection: float
    threshold: float
    layer: int

    def __str__(self) -> str:
        verdict, relation = ("holds", "above") if self.holds else ("fails", "not above")
        return (
            f"The condition {verdict}: the projection at layer {self.layer} is {self.projection:.4g}, "
            f"{relation} the threshold {self.threshold:.4g}."
        )


class ConditionEvaluator:
    """Evaluates conditions on one model. Projections are cached, since each setting of a sweep needs one."""

    def __init__(self, capture_rows: RowCapture) -> None:
        self._capture_rows = capture_rows
        self._projections: dict[bytes, float] = {}

    def evaluate_prompts(
        self, condition: Condition, prompts: Sequence[Sequence[int]]
    ) -> list[ConditionOutcome]:
        if len(self._projections) > _MAX_CACHED_PROJECTIONS:
            self._projections = {}  # not cleared in place, since another thread may be reading it
        projections, hook_point = self._projections, HookPoint(Site.RESID, condition.layer)
        keys = [
            hashlib.sha256(condition.cache_key + np.array(tokens).tobytes()).digest() for tokens in prompts
        ]
        missing = {key: tokens for key, tokens in zip(keys, prompts, strict=True) if key not in projections}
        for chunk in itertools.batched(missing, _PROMPTS_PER_CAPTURE, strict=False):
            runs = [Run(missing[key], [len(missing[key]) - 1]) for key in chunk]
            states = self._capture_rows(runs, [hook_point])[hook_point]
            projections.update(zip(chunk, (states * condition.unit_direction).sum(1).tolist(), strict=True))
        return [
            ConditionOutcome(
                holds=projections[key] > condition.threshold,
                projection=projections[key],
                threshold=condition.threshold,
                layer=condition.layer,
            )
            for key in keys
        ]
