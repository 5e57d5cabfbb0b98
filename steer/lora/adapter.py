"""LoraAdapter: a value with arithmetic, like a control vector, and the intervention that applies it."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Protocol

import numpy as np

from steer import files
from steer.errors import InputError
from steer.files import PathLike
from steer.interventions import ALL_POSITIONS, check_magnitude
from steer.lora import gguf_format
from steer.lora.gguf_format import EMBEDDING, LoraFactors
from steer.validation import (
    ArgumentError,
    parse_as,
    parse_json_mapping,
    parse_number,
    validate_arguments,
    validate_fields,
)


class WeightShape(Protocol):
    """`matrix_count` stacked matrices, with `height` rows in all."""

    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def matrix_count(self) -> int: ...


def _parse_factors(value: Any, name: str) -> LoraFactors:
    try:
        with np.errstate(over="ignore"):
            a, b = (np.array(each, np.float32, order="C") for each in value)
    except TypeError, ValueError:
        raise ArgumentError(name, "a pair of matrices (a, b)", value) from None
    if not (a.size and b.size and a.ndim == b.ndim in (2, 3)) or a.shape[:-1] != (*b.shape[:-2], b.shape[-1]):
        raise InputError(
            f"{name} must be (rank, input) and (output, rank) matrices, not {a.shape} and {b.shape}"
        )
    for matrix in (a, b):
        if not np.isfinite(matrix).all():
            raise InputError(f"{name} holds non-finite numbers")
        check_magnitude(matrix)
        matrix.flags.writeable = False
    return LoraFactors(a, b)


@dataclass(frozen=True, eq=False, repr=False)
class LoraAdapter:
    """Low-rank changes to some of a model's weights, with `+ - *`. Pass it as `Steering(lora=...)`.

    Args:
        factors: By GGUF tensor name, (a, b) of shapes (rank, input) and (output, rank). It gains `b @ a`.
        architecture: That of the model which it was made for.
        about: How it was made, as JSON values. It is stored in the file.

    Raises:
        InputError: The factors' shapes differ or they are not finite, or the operands' models differ.
    """

    factors: Mapping[str, Annotated[LoraFactors, _parse_factors]]
    architecture: str
    about: Annotated[dict[str, Any], parse_json_mapping] = field(default_factory=dict)

    __array_ufunc__ = None  # so that a numpy scalar times an adapter is an adapter

    def __post_init__(self) -> None:
        validate_fields(self)
        if not self.factors:
            raise InputError("factors is empty: the adapter changes no weight")

    @property
    def rank(self) -> int:
        return max(b.shape[-1] for _, b in self.factors.values())

    def __repr__(self) -> str:
        return f"<LoraAdapter: rank {self.rank} on {len(self.factors)} {self.architecture} weights>"

    def __mul__(self, scale: float) -> LoraAdapter:
        if (scale := parse_number(scale, "an adapter's scale")) == 1:
            return self
        with np.errstate(over="ignore"):
            factors = {name: LoraFactors(a, b * scale) for name, (a, b) in self.factors.items()}
        return replace(
            self, factors=factors, about=self.about | {"scale": self.about.get("scale", 1) * scale}
        )

    __rmul__ = __mul__

    def __add__(self, other: LoraAdapter) -> LoraAdapter:
        """The ranks add up, so the sum is exact."""
        other = parse_as(LoraAdapter, other, "the other operand")
        factors = dict(self.factors) | dict(other.factors)
        shared_names = self.factors.keys() & other.factors.keys()
        if self.architecture != other.architecture or any(
            _get_shape(self.factors[name]) != _get_shape(factors[name]) for name in shared_names
        ):
            raise InputError(f"these adapters are for different models: {self} and {other}")
        for name in shared_names:
            first, second = self.factors[name], factors[name]
            factors[name] = LoraFactors(
                np.concatenate([first.a, second.a], -2), np.concatenate([first.b, second.b], -1)
            )
        return LoraAdapter(factors, self.architecture, {"method": "mix"})

    def __radd__(self, other: LoraAdapter | int) -> LoraAdapter:
        """`sum` starts from the integer 0."""
        return self if type(other) is int and other == 0 else self + other  # type: ignore[operator]

    def __neg__(self) -> LoraAdapter:
        return self * -1

    def __sub__(self, other: LoraAdapter) -> LoraAdapter:
        return self + -parse_as(LoraAdapter, other, "the other operand")

    @functools.cached_property
    def is_zero(self) -> bool:
        return not any(a.any() and b.any() for a, b in self.factors.values())

    @functools.cached_property
    def cache_key(self) -> bytes:
        digest = hashlib.sha256()
        for name, (a, b) in self.factors.items():
            for part in (f"{name} {a.shape}".encode(), a.data, b.data):
                digest.update(part)
        return b"lora" + digest.digest()

    def check_fits(self, architecture: str, weights: Mapping[str, WeightShape]) -> None:
        """llama.cpp checks only some of this, and aborts on the rest."""
        if self.architecture != architecture:
            raise InputError(
                f"the adapter was made for a {self.architecture} model, and this one is {architecture}"
            )
        for name, factors in self.factors.items():
            if not (weight := weights.get(name)):
                raise InputError(f"the adapter was made for another model: this one has no {name}")
            shape = weight.height // weight.matrix_count, weight.width
            expected = weight.matrix_count, *(reversed(shape) if name == EMBEDDING else shape)
            if (actual := _get_shape(factors)) != expected:
                raise InputError(
                    f"the adapter was made for another model: its {name} is {actual}, not {expected}"
                )
        if EMBEDDING in self.factors and "output.weight" not in weights:
            raise InputError(
                "llama.cpp cannot adapt a token embedding that is also the model's output matrix"
            )

    @validate_arguments
    def save(self, path: PathLike) -> None:
        """Write llama.cpp's adapter format to `path`. Raises `InputError` if it cannot be written."""
        with files.write_atomically(path) as temporary_path:
            gguf_format.write_adapter(temporary_path, self.factors, self.architecture, self.about)

    @classmethod
    @validate_arguments
    def load(cls, path: PathLike) -> LoraAdapter:
        """Read the file `path`, written by steer or by llama.cpp's `convert_lora_to_gguf.py`.

        Raises:
            InputError: The file is missing, damaged, or not a LoRA adapter.
        """
        if not (expanded_path := files.expand_home(path)).exists():
            raise InputError(f"{path}: no such adapter")
        arguments = gguf_format.read_adapter(expanded_path)
        try:
            return cls(*arguments)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _get_shape(factors: LoraFactors) -> tuple[int, int, int]:
    """(matrix, output, input)."""
    return len(factors.a) if factors.a.ndim == 3 else 1, factors.b.shape[-2], factors.a.shape[-1]


@dataclass(frozen=True)
class LoraIntervention:
    """An adapter over a range of positions. The engine treats it as it does an `Intervention`."""

    adapter: LoraAdapter
    positions: range = ALL_POSITIONS

    @property
    def layer(self) -> int:
        """The first block whose output can change."""
        matches = (re.match(r"blk\.(\d+)\.", name) for name in self.adapter.factors)
        return min(int(match[1]) if match else 0 for match in matches)

    def compute_cache_key(self) -> bytes:
        return self.adapter.cache_key
