"""Interventions: an operation on the hidden state at one hook point, over a range of positions.

Control vectors, patching and injection are all lists of these. This module uses numpy only.
"""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, runtime_checkable

import numpy as np

from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array
from steer.errors import InputError
from steer.validation import (
    ArgumentError,
    accept_record,
    parse_float_array,
    validate_arguments,
    validate_fields,
)

ALL_POSITIONS = range(2**31)

_WRITABLE_SITES = (Site.RESID, Site.EMBED, Site.ATTN_OUT, Site.MLP_OUT, Site.HEADS, Site.NEURONS)
_MAX_MAGNITUDE = 1e15  # a norm squares its input; past float32's range every logit would be equal, not NaN
_unique_keys = itertools.count()


@runtime_checkable
class Operation(Protocol):
    """A function of each hidden state on its own: rows of any requests and positions arrive together.

    An operation with a `cache_key` attribute, bytes that identify its effect, can reuse cached prefixes.
    """

    def transform_rows(self, hidden: Array) -> Array:
        """Map (row, width) states to new ones of the same shape. `hidden` may be changed in place."""


def _parse_vector(value: Any, name: str) -> Array:
    vector = parse_float_array(value, name)
    check_magnitude(vector)
    return vector


def _parse_range(value: Any, name: str) -> range:
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        value = range(value, value + 1)
    if not isinstance(value, range) or value.step != 1 or not 0 <= value.start <= value.stop:
        raise ArgumentError(name, "an index or a range with step 1, counted from 0", value)
    return value


def _parse_hook_point(value: Any, name: str) -> HookPoint:
    site, layer = accept_record(site=str, layer=int)(value, name)
    if site not in _WRITABLE_SITES:
        raise ArgumentError(name, f"at one of the sites {', '.join(_WRITABLE_SITES)}", site)
    return HookPoint(Site(site), layer)


def check_magnitude(values: Array) -> None:
    if np.abs(values).max() > _MAX_MAGNITUDE:
        raise InputError("the steering is too strong: the model's float32 arithmetic would overflow")


def _check_width(values: Array, hidden: Array) -> None:
    if len(values) != hidden.shape[1]:
        raise InputError(f"the operation has {len(values)} numbers, and the states have {hidden.shape[1]}")


class Add:
    """Add a vector to each state.

    Args:
        vector: (width) numbers.

    Raises:
        InputError: `vector` is not finite, or would overflow float32 inside the model.
    """

    @validate_arguments
    def __init__(self, vector: Annotated[Array, _parse_vector]) -> None:
        self.vector = vector
        self.cache_key = b"add" + hashlib.sha256(vector.data).digest()

    def transform_rows(self, hidden: Array) -> Array:
        _check_width(self.vector, hidden)
        return hidden + self.vector


class Replace:
    """Overwrite each state, or a range of its columns such as one head's.

    Args:
        values: One number for each overwritten column.
        columns: The columns to overwrite. By default, all.

    Raises:
        InputError: `values` is not finite, or would overflow float32 inside the model.
    """

    @validate_arguments
    def __init__(
        self, values: Annotated[Array, _parse_vector], columns: Annotated[range, _parse_range] | None = None
    ) -> None:
        self.values = values
        self._columns = slice(None) if columns is None else slice(columns.start, columns.stop)
        self.cache_key = f"replace {columns}".encode() + hashlib.sha256(values.data).digest()

    def transform_rows(self, hidden: Array) -> Array:
        _check_width(self.values, hidden[:, self._columns])
        hidden[:, self._columns] = self.values
        return hidden


class Clamp:
    """Set each state's component along a vector to `value` times that vector, and keep the rest.

    Args:
        vector: (width) numbers.
        value: The component, in units of `vector`.

    Raises:
        InputError: `vector` is zero or not finite, or the result would overflow float32 inside the model.
    """

    @validate_arguments
    def __init__(self, vector: Annotated[Array, _parse_vector], value: float) -> None:
        if not (norm := float(np.linalg.norm(vector.astype(float)))):
            raise InputError("vector is zero, so it has no direction")
        check_magnitude(np.array(value * norm))
        self.vector, self.value = vector, value
        self._unit, self._component = (vector.astype(float) / norm).astype(np.float32), value * norm
        self.cache_key = f"clamp {value!r}".encode() + hashlib.sha256(vector.data).digest()

    def transform_rows(self, hidden: Array) -> Array:
        _check_width(self.vector, hidden)
        # einsum avoids BLAS, whose idle threads would compete with llama.cpp's.
        components = np.einsum("ij,j->i", hidden, self._unit)
        return hidden + (self._component - components)[:, None] * self._unit


class ProjectOut(Clamp):
    """Remove each state's component along a vector.

    Args:
        vector: (width) numbers, of any norm.

    Raises:
        InputError: `vector` is zero or not finite.
    """

    @validate_arguments
    def __init__(self, vector: Annotated[Array, _parse_vector]) -> None:
        super().__init__(vector, 0.0)


@dataclass(frozen=True)
class Intervention:
    """Apply `operation` to the states at `hook_point`. Pass it as `Steering(interventions=[...])`.

    Args:
        hook_point: (site, layer). The site is resid, embed, attn_out, mlp_out, heads or neurons.
        operation: `Add`, `Replace`, `Clamp`, `ProjectOut`, or any object with `transform_rows`.
        positions: A zero-based token index or range, over the prompt and then the generated tokens.

    Raises:
        InputError: An argument has none of these forms.
    """

    hook_point: Annotated[HookPoint, _parse_hook_point]
    operation: Operation
    positions: Annotated[range, _parse_range] = ALL_POSITIONS

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def layer(self) -> int:
        return self.hook_point.layer

    @property
    def is_control_vector(self) -> bool:
        """Whether `llama_set_adapter_cvec` can apply it."""
        return (
            type(self.operation) is Add and self.hook_point.site == Site.RESID and self.hook_point.layer > 0
        )

    def compute_cache_key(self) -> bytes:
        """Equal keys give equal states. An operation with no `cache_key` may change, so never matches."""
        operation_key = getattr(self.operation, "cache_key", None) or b"unique %d" % next(_unique_keys)
        return b"%s %d %s" % (self.hook_point.site.encode(), self.hook_point.layer, operation_key)
