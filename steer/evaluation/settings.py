"""The settings of an evaluation: one `Steering` for each scale and layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from steer import limits
from steer.errors import InputError
from steer.steering.steering import CLEAN, Steering

DEFAULT_SCALES = (-2.0, -1.0, 0.0, 1.0, 2.0)
DEFAULT_LAYER_SCALES = (-1.0, 1.0)

_SCALED_FIELDS = frozenset({"vector", "stepwise", "lora"})
_MODIFIER_FIELDS = frozenset({"for_tokens", "cfg", "positions", "when"})  # they do nothing on their own


@dataclass(frozen=True, kw_only=True)
class Setting:
    scale: float
    layer: int | None  # None: all of the vector's layers


def scale_steering(steering: Steering, scale: float) -> Steering:
    """Multiply the `_SCALED_FIELDS` by `scale`. The result is `CLEAN` itself if nothing is left to apply."""
    if scale == 0 and _list_active_fields(steering) <= _SCALED_FIELDS:
        return CLEAN
    return steering.scale_additions(scale)


def _list_active_fields(steering: Steering) -> set[str]:
    names = {field.name for field in dataclasses.fields(steering)} - _MODIFIER_FIELDS
    return {name for name in names if getattr(steering, name) != getattr(CLEAN, name)}


def build_settings(steering: Steering, scales: Sequence[float] | None, by: str) -> dict[Setting, Steering]:
    """The steering of each result row. Rows at scale 0 share one object, so that it is run once."""
    if by not in ("scale", "layer"):
        raise InputError(f"by must be 'scale' or 'layer', not {by!r}")
    if scales is not None and not scales:
        raise InputError("scales is empty: give one or more numbers")
    layer_steerings: Mapping[int | None, Steering] = (
        {None: steering} if by == "scale" else _split_layers(steering)
    )
    active_fields = _list_active_fields(steering)
    if active_fields & _SCALED_FIELDS:
        scales = scales or (DEFAULT_SCALES if by == "scale" else DEFAULT_LAYER_SCALES)
        at_zero = scale_steering(steering, 0)
    else:  # scale 0 is the clean model, and scale 1 is `steering` as given
        allowed_scales = (0.0, 1.0) if active_fields else (0.0,)
        if invalid := [scale for scale in scales or () if scale not in allowed_scales]:
            raise InputError(
                f"scales holds {invalid[0]:g}, but the steering has no vector or adapter to multiply"
            )
        scales = scales or (allowed_scales if by == "scale" else [1.0])
        at_zero = CLEAN
    limits.check_count(len(layer_steerings) * len(scales), limits.MAX_SWEEP_SETTINGS, "scales times layers")
    return {
        Setting(scale=scale, layer=layer): scale_steering(layer_steering, scale) if scale else at_zero
        for layer, layer_steering in layer_steerings.items()
        for scale in scales
    }


def _split_layers(steering: Steering) -> dict[int | None, Steering]:
    """The added vector on each of its layers alone; if there is none, the projected and clamped vectors."""
    if vector := steering.vector:
        return {layer: replace(steering, vector=vector.only(layer)) for layer in vector.applied_directions}
    vectors = [*steering.project_out, *(vector for vector, _ in steering.clamp)]
    layer_sets = [set(vector.applied_directions) for vector in vectors]
    if not layer_sets or not (layers := set.intersection(*layer_sets)):
        raise InputError(
            "evaluating by layer needs a vector, or project_out and clamp with a layer in common"
        )
    return {layer: steering.select_layers([layer]) for layer in sorted(layers)}


def list_distinct_steerings(settings: dict[Setting, Steering]) -> list[Steering]:
    """What to run: `CLEAN`, which every row is compared with, and then each other steering once."""
    return list(dict.fromkeys([CLEAN, *settings.values()]))
