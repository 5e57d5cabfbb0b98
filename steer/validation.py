"""Argument validation at the public boundary, driven by type annotations.

A parser takes `(value, name)` and returns the value in canonical form: plain numbers, tuples and frozendicts,
so that no caller can change an argument after the call. A type with its own rules names its parser with
`Annotated[type, parser]`, and a class accepts other forms of itself through a `parse_argument` class method.
"""

import dataclasses
import functools
import inspect
import itertools
import json
import numbers
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeAliasType, Union

lazy import numpy as np

from steer import limits
from steer.errors import InputError
lazy from steer.arrays import Array

type Parser = Callable[[Any, str], Any]

MAX_ITEMS = 2_000_000  # in one argument; also ends an infinite iterator
_MAX_MAGNITUDE = 1e30


class ArgumentError(InputError):
    """The parameter `name` holds `value`, which is not what `expected` describes."""

    def __init__(self, name: str, expected: str, value: object) -> None:
        super().__init__(name, expected, value)
        self.name, self.expected, self.value = name, expected, value

    def __str__(self) -> str:
        return f"{self.name} must be {self.expected}, not {' '.join(reprlib.repr(self.value).split())}"


def parse_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentError(name, "an integer", value)
    return int(value)


def parse_number(value: Any, name: str) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) <= _MAX_MAGNITUDE:  # type: ignore[operator]
        return float(value)
    raise ArgumentError(name, "a finite number below 1e30", value)


def parse_float_array(value: Any, name: str) -> Array:
    """A read-only float32 copy of one or more finite numbers."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(np.float32, casting="same_kind")
    except TypeError, ValueError:
        raise ArgumentError(name, "a 1-D array of numbers", value) from None
    if array.ndim != 1 or not array.size:
        raise ArgumentError(name, "a 1-D array of numbers", value)
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds non-finite numbers")
    array.flags.writeable = False
    return array


def parse_json_mapping(value: Any, name: str) -> dict[str, Any]:
    """A deep copy that can be written as JSON."""
    try:
        return json.loads(json.dumps({**value}, default=lambda item: item.tolist()))
    except AttributeError, TypeError, ValueError:
        raise ArgumentError(name, "a mapping of JSON values", value) from None


def parse_divisor(value: Any, name: str) -> float:
    if not (divisor := parse_number(value, name)):
        raise ArgumentError(name, "a number other than 0", value)
    return divisor


def _parse_boolean(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool) or value not in (0, 1):
        raise ArgumentError(name, "True or False", value)
    return bool(value)


def require_minimum(minimum: int) -> Parser:
    def parse(value: Any, name: str) -> int:
        if parse_integer(value, name) < minimum:
            raise ArgumentError(name, f"at least {minimum}", value)
        return int(value)

    return parse


type PositiveInt = Annotated[int, require_minimum(1)]
type NonNegativeInt = Annotated[int, require_minimum(0)]


def parse_items(value: Any, name: str, expected: str = "a list") -> tuple[Any, ...]:
    """The items of an iterable. Text and mappings are refused, since they iterate over characters and keys.

    A data frame yields the cells of its only column, or else one mapping for each row.
    """
    if hasattr(value, "columns") and not isinstance(value, type):
        columns = {column: list(value[column]) for column in value.columns}
        rows = zip(*columns.values(), strict=True)
        value = (row[0] if len(row) == 1 else dict(zip(columns, row, strict=True)) for row in rows)
    is_scalar = not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    if is_scalar or isinstance(value, str | bytes | bytearray | memoryview | Mapping):
        raise ArgumentError(name, expected, value)
    items = tuple(itertools.islice(value, MAX_ITEMS + 1))
    limits.check_count(len(items), MAX_ITEMS, f"items in {name}")
    return items


def read_fields(value: Any, fields: Sequence[str]) -> dict[str, Any]:
    """The given fields of a mapping, data frame row or named tuple, matched in any letter case."""
    record = value._asdict() if hasattr(value, "_asdict") and not isinstance(value, type) else value
    if not hasattr(record, "items") or hasattr(record, "columns") or isinstance(record, type):
        return {}
    return {field: item for key, item in record.items() if (field := str(key).strip().lower()) in fields}


def accept_record(**annotations: Any) -> Parser:
    """A parser for a tuple that may also be given as a record with the named fields."""

    def parse(value: Any, name: str) -> tuple[Any, ...]:
        if len(record := read_fields(value, list(annotations))) == len(annotations):
            value = [record[field] for field in annotations]
        expected = f"a tuple or mapping of ({', '.join(annotations)})"
        return _parse_tuple(list(annotations.values()), value, name, expected)

    return parse


def _parse_tuple(annotations: Sequence[Any], value: Any, name: str, expected: str = "") -> tuple[Any, ...]:
    expected = expected or f"a tuple of {len(annotations)} items"
    items = parse_items(value, name, expected)
    if len(items) != len(annotations) or isinstance(value, set | frozenset):  # a set has no order
        raise ArgumentError(name, expected, value)
    return tuple(
        parse_as(annotation, item, f"{name}[{index}]")
        for index, (annotation, item) in enumerate(zip(annotations, items, strict=True))
    )


def _parse_sequence(annotation: Any, value: Any, name: str) -> tuple[Any, ...]:
    parse_item = _build_parser(annotation)
    return tuple(parse_item(item, f"{name}[{index}]") for index, item in enumerate(parse_items(value, name)))


def _parse_mapping(key_type: Any, item_type: Any, value: Any, name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(name, "a mapping", value)
    return frozendict(
        (parse_as(key_type, key, f"each key of {name}"), parse_as(item_type, item, f"{name}[{key!r}]"))
        for key, item in value.items()
    )


def _parse_union(members: Sequence[Any], value: Any, name: str) -> Any:
    if value is None and type(None) in members:
        return None
    alternatives = []
    for member in members:
        try:
            if member is not type(None):
                return parse_as(member, value, name)
        except ArgumentError as error:
            if error.name != name:  # the member fits, and one of its items does not
                raise
            alternatives.append(error.expected)
    raise ArgumentError(name, " or ".join(alternatives), value)


def _parse_instance(cls: type, value: Any, name: str) -> Any:
    if isinstance(value, cls):
        return str(value) if cls is str else value
    if parse_argument := getattr(cls, "parse_argument", None):
        return parse_argument(value, name)
    raise ArgumentError(name, "text" if cls is str else f"of type {cls.__name__}", value)


_PARSERS: Mapping[Any, Parser] = frozendict(
    {int: parse_integer, float: parse_number, bool: _parse_boolean, Any: lambda value, name: value}
)


@functools.cache
def _build_parser(annotation: Any) -> Parser:
    if isinstance(annotation, TypeAliasType):
        return _build_parser(annotation.__value__)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return arguments[1]
    if origin is Union:
        return functools.partial(_parse_union, arguments)
    if origin in (Sequence, Iterable):
        return functools.partial(_parse_sequence, *arguments)
    if origin is Mapping:
        return functools.partial(_parse_mapping, *arguments)
    if origin is tuple:
        return functools.partial(_parse_tuple, arguments)
    return _PARSERS.get(annotation) or functools.partial(_parse_instance, origin or annotation)


def parse_as(annotation: Any, value: Any, name: str) -> Any:
    return _build_parser(annotation)(value, name)


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Parse each annotated argument before `function` runs."""
    # Annotations may name the class that is still being defined, so they are read at the first call.
    get_signature = functools.cache(lambda: inspect.signature(function))

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        signature = get_signature()
        bound = signature.bind(*args, **kwargs)
        try:
            for name, value in bound.arguments.items():
                if (annotation := signature.parameters[name].annotation) is not signature.empty:
                    bound.arguments[name] = parse_as(annotation, value, name)
        except ArgumentError as error:
            raise InputError(str(error)) from None  # the parsers' frames are of no use to the caller
        return function(*bound.args, **bound.kwargs)

    return wrapper


def validate_fields(instance: Any) -> None:
    """Parse the fields of a frozen dataclass in place, from its `__post_init__`."""
    for field in dataclasses.fields(instance):
        value = parse_as(field.type, getattr(instance, field.name), field.name)
        object.__setattr__(instance, field.name, value)
