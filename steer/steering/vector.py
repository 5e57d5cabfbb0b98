"""A control vector: one direction per layer, with arithmetic and llama.cpp's GGUF format."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Protocol, runtime_checkable

import numpy as np
lazy import gguf

from steer import files
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, compute_norm
from steer.errors import InputError
from steer.files import PathLike
from steer.interventions import Add, Intervention, check_magnitude
from steer.progress import logger
from steer.states import Fingerprint, States
from steer.steering import array_formats, gguf_format
from steer.steering.array_formats import ASSUMED_NUMBERING
from steer.validation import (
    ArgumentError,
    NonNegativeInt,
    PositiveInt,
    parse_as,
    parse_divisor,
    parse_float_array,
    parse_json_mapping,
    parse_number,
    validate_arguments,
    validate_fields,
)
lazy from steer.backend import control_vector
lazy from steer.graph.layout import Capability
lazy from steer.store.subprocess_tasks import validate_model_file


@runtime_checkable
class ModelInfo(Protocol):
    """What a vector needs to know of a `Model`."""

    name: str
    architecture: str
    n_layers: int

    @property
    def fingerprint(self) -> Fingerprint: ...

    @property
    def provenance(self) -> dict[str, Any]: ...

    def resolve_layers(self, layers: int | Iterable[int] | None = None) -> tuple[int, ...]: ...


def _check_condition(condition: Any) -> None:
    match condition:
        case {"layer": int(), "threshold": threshold}:
            parse_number(threshold, "the threshold in about['condition']")
        case _:
            raise ArgumentError("about['condition']", "a mapping with a layer and a threshold", condition)


@dataclass(frozen=True, eq=False, repr=False)
class ControlVector:
    """A direction for each of some layers, with `+ - * /`.

    Args:
        directions: For each layer k, the (width) numbers that are added to the output of block k.
        architecture: That of the model which it was made for.
        n_layers: That model's layer count, if known.
        about: How it was made, as JSON values. It is stored in the file. A trained vector has `condition`: at
            its `layer`, positive examples' last states project on the unit direction above its `threshold`.

    Raises:
        InputError: The directions differ in length or are not finite, or the operands' models differ.
    """

    directions: Mapping[NonNegativeInt, Annotated[Array, parse_float_array]]
    architecture: str = "unknown"
    n_layers: PositiveInt | None = None
    about: Annotated[dict[str, Any], parse_json_mapping] = field(default_factory=dict)

    __array_ufunc__ = None  # so that a numpy scalar times a vector is a vector

    def __post_init__(self) -> None:
        validate_fields(self)
        directions = frozendict(sorted(self.directions.items()))
        shapes = {direction.shape for direction in directions.values()}
        if len(shapes) != 1:
            raise InputError("directions needs one or more layers, each with a direction of the same length")
        object.__setattr__(self, "directions", directions)
        if "condition" in self.about:
            _check_condition(self.about["condition"])

    @classmethod
    def create_for_model(
        cls, model: ModelInfo, directions: Mapping[int, Array], **about: Any
    ) -> ControlVector:
        origin = {key: model.provenance[key] for key in ("model", "backend")}
        return cls(directions, model.architecture, model.n_layers, origin | about)

    @classmethod
    @validate_arguments
    def from_states(cls, model: ModelInfo, states: States) -> ControlVector:
        """A contrast, offset or axis as a vector, applied at the layers where it was measured.

        Args:
            model: The model that the states come from.
            states: Residual states at one position.

        Raises:
            InputError: The states are zero, at the attention sink, or of another model or site.
        """
        if states.site != "resid" or len(states.positions) != 1:
            raise InputError("states must be residual states at one position to become a control vector")
        states.check_model(model.name, model.fingerprint)
        if states.sink_mask.any():
            raise InputError(
                "states were read at position 0, the attention sink, which hides the direction; "
                "use train_vector or contrast, which avoid it"
            )
        layers = resolve_steerable_layers(model, [layer for layer in states.layers if layer] or [0])
        if not any(states.layer(layer).any() for layer in layers):
            raise InputError("states are zero, since their prompts are identical, so there is no direction")
        return cls.create_for_model(
            model, {layer: states.layer(layer)[0] for layer in layers}, method="states"
        )

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.directions)

    @property
    def width(self) -> int:
        return len(self.directions[self.layers[0]])

    @property
    def norm(self) -> float:
        return float(compute_norm(np.concatenate(list(self.directions.values()))))

    def __repr__(self) -> str:
        return (
            f"<ControlVector: layers {self.layers[0]}-{self.layers[-1]} x {self.width}, norm {self.norm:.3g}>"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ControlVector) or self.layers != other.layers:
            return False
        return all(np.array_equal(self.directions[layer], other.directions[layer]) for layer in self.layers)

    def __add__(self, other: ControlVector) -> ControlVector:
        other = parse_as(ControlVector, other, "the other operand")
        depths = {self.n_layers, other.n_layers} - {None}
        if (
            self.width != other.width
            or len(depths) > 1
            or other._has_other_architecture(self.architecture, self.n_layers is not None)
        ):
            raise InputError(
                f"these vectors are for different models: "
                f"{self._shape_description} and {other._shape_description}"
            )
        layers = {*self.layers, *other.layers}
        zero = np.zeros(self.width, np.float32)
        summed = {
            layer: self.directions.get(layer, zero) + other.directions.get(layer, zero) for layer in layers
        }
        about: dict[str, Any] = {"method": "mix"}
        if depths and all(ASSUMED_NUMBERING in each.about for each in (self, other) if each.n_layers):
            about[ASSUMED_NUMBERING] = True
        is_self_described = self.n_layers and (self.architecture != "unknown" or not other.n_layers)
        return replace(self if is_self_described else other, directions=summed, about=about)

    def __radd__(self, other: ControlVector | int) -> ControlVector:
        """`sum` starts from the integer 0."""
        return self if type(other) is int and other == 0 else self + other  # type: ignore[operator]

    def __mul__(self, scale: float) -> ControlVector:
        scale = parse_number(scale, "a vector's scale")
        scaled = {layer: direction.astype(float) * scale for layer, direction in self.directions.items()}
        about = dict(self.about)
        if scale != 1:
            about["scale"] = about.get("scale", 1) * scale
        if "share" in about:
            about["share"] *= abs(scale)
        if (condition := about.pop("condition", None)) and scale:  # the threshold is for the unit direction
            about["condition"] = condition | {"threshold": condition["threshold"] * (1 if scale > 0 else -1)}
        return replace(self, directions=scaled, about=about)

    __rmul__ = __mul__

    def __neg__(self) -> ControlVector:
        return self * -1

    def __sub__(self, other: ControlVector) -> ControlVector:
        return self + -parse_as(ControlVector, other, "the other operand")

    def __truediv__(self, divisor: float) -> ControlVector:
        return self * (1 / parse_divisor(divisor, "the divisor"))

    @validate_arguments
    def only(self, layers: int | Iterable[int]) -> ControlVector:
        """The same vector on those of `layers` that it has. Negative numbers count from the model's last.

        Raises:
            InputError: The vector has none of `layers`.
        """
        requested = [layers] if isinstance(layers, int) else list(layers)
        if any(layer < -(self.n_layers or 0) for layer in requested):
            depth = f"has {self.n_layers} layers" if self.n_layers else "is not recorded in the vector"
            raise InputError(f"layers cannot count back to {min(requested)}: the model {depth}")
        indices = {layer + (self.n_layers or 0) if layer < 0 else layer for layer in requested}
        if not (selected := {layer: self.directions[layer] for layer in indices if layer in self.directions}):
            raise InputError(f"the vector has none of those layers; it has {list(self.layers)}")
        about = dict(self.about)
        if "condition" in about and about["condition"]["layer"] not in selected:
            del about["condition"]
        return replace(self, directions=selected, about=about)

    @property
    def _shape_description(self) -> str:
        depth = f"{self.n_layers} layers" if self.n_layers else f"layers up to {self.layers[-1]}"
        return f"{depth} x {self.width} ({self.architecture})"

    @functools.cached_property
    def applied_directions(self) -> Mapping[int, Array]:
        """The directions that llama.cpp can apply: all but layer 0."""
        if not (applied := {layer: direction for layer, direction in self.directions.items() if layer}):
            raise InputError("the vector has only layer 0, which llama.cpp cannot apply")
        check_magnitude(np.stack(list(applied.values())))
        return applied

    @functools.cached_property
    def interventions(self) -> tuple[Intervention, ...]:
        """The vector as one `Add` for each layer, at every position."""
        return tuple(
            Intervention(HookPoint(Site.RESID, layer), Add(direction))
            for layer, direction in self.applied_directions.items()
        )

    def _has_other_architecture(self, architecture: str, is_llama_cpp_name: bool = True) -> bool:
        """Other writers store transformers' model type, which counts only if llama.cpp has that name too."""
        if self.architecture == architecture or "unknown" in (self.architecture, architecture):
            return False
        llama_cpp_names = gguf.MODEL_ARCH_NAMES.values()
        return (is_llama_cpp_name or architecture in llama_cpp_names) and (
            self.n_layers is not None or self.architecture in llama_cpp_names
        )

    def check_fits(self, architecture: str, n_layers: int, width: int) -> None:
        if (
            self.width == width
            and self.layers[-1] == n_layers
            and self.architecture == "unknown"
            and 0 in self.layers
        ):
            raise InputError(
                f"the vector has {n_layers + 1} layers, and this model has {n_layers}; if the first is the "
                "embedding, as in transformers' hidden_states, write FILE@embed"
            )
        if self.width == width and ASSUMED_NUMBERING in self.about and self.n_layers != n_layers:
            raise InputError(
                f"the vector's matrix has {self.n_layers} rows, and this model has {n_layers} layers; "
                "write FILE@LAYER, with the layer of the first row"
            )
        is_mismatched = self.n_layers not in (None, n_layers) or self._has_other_architecture(architecture)
        if is_mismatched or self.width != width or self.layers[-1] >= n_layers:
            raise InputError(
                f"the vector was made for another model: it is for {self._shape_description}, "
                f"and this one has {n_layers} layers x {width} ({architecture})"
            )

    @validate_arguments
    def apply_to(self, llama: control_vector.Llama) -> None:
        """Steer an existing `llama_cpp.Llama` from now on. Apply `0 * vector` to switch it off.

        States in its cache were computed under another vector, so an empty in-memory cache replaces it.

        Raises:
            InputError: The vector was made for another model.
            UnsupportedError: llama.cpp ignores control vectors on some or all of this model's blocks.
            ClosedError: `llama` is closed.
        """
        self.check_fits(*control_vector.get_llama_shape(llama))
        validate_model_file(Path(llama.model_path)).require_capability(Capability.NATIVE_CONTROL_VECTOR)
        control_vector.steer_llama(llama, self.applied_directions)

    @validate_arguments
    def save(self, path: PathLike) -> None:
        """Write llama.cpp's control vector format to `path`. Raises `InputError` if it cannot be written."""
        if ASSUMED_NUMBERING in self.about:
            raise InputError(
                "a matrix does not record its layers, so it cannot be saved as it is; write FILE@0 if its "
                "first row is the output of block 0, or FILE@embed if it is the embedding"
            )
        if array_formats.is_array_path(path):
            raise InputError(f"cannot write {path}: vectors are saved as GGUF; end the name in .gguf")
        gguf_format.write_vector(
            path, self.applied_directions, self.architecture, {"n_layers": self.n_layers, "about": self.about}
        )

    @classmethod
    @validate_arguments
    def load(cls, path: PathLike) -> ControlVector:
        """Read a GGUF control vector, or an `.npy` or `.safetensors` file.

        Args:
            path: The file. Row k of a matrix is for the output of block k, unless `path` ends in `@LAYER`,
                the layer of the first or only row, or in `@embed`, if the rows start with the embedding.

        Raises:
            InputError: The file is missing, damaged, a pickle or not a vector, or its layers are ambiguous.
        """
        path, first_layer = array_formats.split_first_layer(path)
        if array_vector := array_formats.read_array_vector(
            files.check_input_path(path, "control vector"), first_layer
        ):
            (directions, metadata), hint = array_vector, "unknown"
        else:
            directions, hint, metadata = gguf_format.read_vector(path)
            if first_layer is not None:
                raise InputError(f"{path} is a GGUF file, which numbers its own layers; remove the @ suffix")
        if 0 in directions:
            logger.warning(
                f"{path} has direction.0, but llama.cpp cannot apply layer 0: it is not used or saved"
            )
        try:
            return cls(directions, hint, **metadata)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def sum_vectors(vectors: Sequence[ControlVector]) -> ControlVector | None:
    """The sum, or None of no vectors. One vector is returned as it is."""
    return functools.reduce(ControlVector.__add__, vectors) if vectors else None


def resolve_steerable_layers(model: ModelInfo, layers: int | Iterable[int] | None = None) -> tuple[int, ...]:
    """The layers for a new vector: by default all but layer 0, which llama.cpp cannot steer."""
    resolved = model.resolve_layers(range(1, model.n_layers) if layers is None else layers)
    if resolved == (0,):
        raise InputError("llama.cpp cannot steer layer 0; choose layers from 1 up")
    if resolved[0] == 0:
        logger.warning("llama.cpp cannot steer layer 0, so the vector leaves it out")
    return resolved[1:] if resolved[0] == 0 else resolved
