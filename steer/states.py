"""Captured hidden states, as values with arithmetic: a contrast is a subtraction."""

import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from steer import files
from steer.arrays import Array, compute_norm, divide_or_zero
from steer.errors import InputError
from steer.files import PathLike
from steer.validation import parse_as, parse_divisor, parse_number, validate_arguments

FORMAT = 1


class Source(NamedTuple):
    """A prompt that went into some states."""

    tokens: tuple[str, ...]
    positions: tuple[int, ...]
    weight: float = 1.0
    padded: bool = False  # it ran after a neutral token, so that its position 0 is not the attention sink


class Fingerprint(NamedTuple):
    """Hashes of a model's 1-D weights, which quantisation keeps, and of one row of each matrix."""

    vectors: str
    matrices: str
    precision: str  # `matrices` is comparable only at equal precision


@dataclass(frozen=True, eq=False, repr=False)
class States:
    """Hidden states, with `+ - * /`. Operands of different models, sites or shapes raise `InputError`.

    Attributes:
        values: (layer, position, width).
        layers: The block index of each entry on the first axis.
        site: Where in each block they were read.
        sources: The prompts that went into them, with their positions and weights.
        errors: (sample, layer, position, width) samples of the quantisation error, or None on a float model.
    """

    values: Array
    layers: tuple[int, ...]
    site: str
    sources: tuple[Source, ...]
    model: str
    errors: Array | None = None
    fingerprint: Fingerprint | None = None
    n_layers: int | None = None  # of the model

    __array_ufunc__ = None  # so that a numpy scalar times states is states

    @property
    def positions(self) -> tuple[int, ...]:
        return self.sources[0].positions

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.sources[0].tokens

    @property
    def sink_mask(self) -> Array:
        """(position): whether any source was read at the attention sink there."""
        return np.any(
            [np.equal(source.positions, 0) & (not source.padded) for source in self.sources], axis=0
        )

    @property
    def noise(self) -> Array | None:
        """(layer, position): the estimated quantisation error as a fraction of the norm."""
        if self.errors is None:
            return None
        return divide_or_zero(np.sqrt((compute_norm(self.errors) ** 2).mean(0)), compute_norm(self.values))

    @validate_arguments
    def layer(self, layer: int) -> Array:
        """(position, width) at one of the captured layers. Negative numbers count from the model's last.

        Raises:
            InputError: `layer` was not captured.
        """
        index = layer + self.n_layers if layer < 0 and self.n_layers else layer
        if index not in self.layers:
            raise InputError(f"layer {layer} was not captured; these were: {list(self.layers)}")
        return self.values[self.layers.index(index)]

    def check_model(self, name: str, fingerprint: Fingerprint | None) -> None:
        """Raise `InputError` unless the states come from this model, at any quantisation."""
        if not self.fingerprint or not fingerprint:
            is_same = self.model == name
        elif self.fingerprint.precision == fingerprint.precision:
            is_same = self.fingerprint == fingerprint
        else:
            is_same = (self.model, self.fingerprint.vectors) == (name, fingerprint.vectors)
        if not is_same:
            other = "another model of that name" if self.model == name else name
            raise InputError(f"these states come from {self.model}, not from {other}")

    def __add__(self, other: States) -> States:
        other = parse_as(States, other, "the other operand")
        _check_compatible(self, other)
        values, errors = self.values + other.values, None
        values[compute_norm(values) < 1e-5 * compute_norm(self.values)] = (
            0  # float32's own rounding is not a difference
        )
        if self.errors is not None and other.errors is not None:
            errors = self.errors[: len(other.errors)] + other.errors[: len(self.errors)]
        return replace(
            self,
            values=values,
            sources=self.sources + other.sources,
            errors=errors,
        )

    def __radd__(self, other: States | int) -> States:
        """`sum` starts from the integer 0."""
        return self if type(other) is int and other == 0 else self + other  # type: ignore[operator]

    def __mul__(self, scale: float) -> States:
        scale = parse_number(scale, "the scale")
        return replace(
            self,
            values=self.values * scale,
            sources=tuple(source._replace(weight=source.weight * scale) for source in self.sources),
            errors=None if self.errors is None else self.errors * scale,
        )

    __rmul__ = __mul__

    def __neg__(self) -> States:
        return self * -1

    def __sub__(self, other: States) -> States:
        return self + -parse_as(States, other, "the other operand")

    def __truediv__(self, divisor: float) -> States:
        return self * (1 / parse_divisor(divisor, "the divisor"))

    def __repr__(self) -> str:
        more = f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else ""
        shape = "{} layers x {} positions x {}".format(*self.values.shape)
        return f"<States of {''.join(self.tokens)[-60:]!r}{more}: {self.site}, {shape}>"

    @validate_arguments
    def save(self, path: PathLike) -> None:
        """Write the `.npz` file `path`, for `States.load` or numpy. Raises `InputError` if it cannot."""
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: data.pop(name) for name in ("values", "errors")}
        data["sources"] = [source[:3] for source in self.sources]
        data["padded"] = [index for index, source in enumerate(self.sources) if source.padded]
        about = json.dumps({"format": "steer-states", "version": FORMAT, **data})
        with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file, about=about, **{name: array for name, array in arrays.items() if array is not None}
            )

    @classmethod
    @validate_arguments
    def load(cls, path: PathLike) -> States:
        """Read the file `path` that `save` wrote. Raises `InputError` if it is damaged or too new."""
        try:
            with np.load(files.expand_home(path)) as file:
                about = json.loads(str(file["about"]))
                values, errors = file["values"], file.get("errors")
            if about["version"] > FORMAT:
                raise InputError(f"it has format {about['version']}, from a newer release")
            padded = set(about.get("padded", ()))
            sources = tuple(
                Source(tuple(tokens), tuple(positions), weight, index in padded)
                for index, (tokens, positions, weight) in enumerate(about["sources"])
            )
            fingerprint = Fingerprint(*about["fingerprint"]) if about.get("fingerprint") else None
            layers, n_layers = tuple(about["layers"]), about.get("n_layers")
            return cls(values, layers, about["site"], sources, about["model"], errors, fingerprint, n_layers)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a file of saved states: {error}") from None


def _check_compatible(first: States, second: States) -> None:
    if (first.site, first.layers, first.values.shape[2]) != (
        second.site,
        second.layers,
        second.values.shape[2],
    ):
        raise InputError(f"these states differ in site, layers or width: {first!r} and {second!r}")
    first.check_model(second.model, second.fingerprint)
    if len(first.positions) != len(second.positions):
        raise InputError(
            f"the prompts are not aligned: {len(first.positions)} positions of {'|'.join(first.tokens)!r} "
            f"against {len(second.positions)} of {'|'.join(second.tokens)!r}"
        )


@validate_arguments
def mean(states: Iterable[States]) -> States:
    """The average of `states`, in their shape. Raises `InputError` if it is empty or they do not match."""
    states = list(states)
    if not states:
        raise InputError("states is empty: there are no states to average")
    total, sources = replace(states[0], sources=states[0].sources[:1]), list(states[0].sources)
    for other in states[1:]:
        total = replace(total + other, sources=total.sources)
        sources += other.sources
    return replace(total, sources=tuple(sources)) / len(states)
