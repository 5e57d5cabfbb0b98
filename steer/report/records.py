"""Records are frozen dataclasses whose field names and order are those of the JSON output.

A dataclass lists the fields of its last base class first, so `class B(A, Key)` starts with those of `Key`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def optional_field() -> Any:
    """Declare a field that defaults to None, and whose key is absent from the output while it is None."""
    return dataclasses.field(default=None, metadata={"optional": True})


@functools.cache
def _get_optional_names(record_type: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record_type) if "optional" in field.metadata)


def serialize_value(value: Any) -> Any:
    """Convert records to dicts and sequences to lists. Unlike `dataclasses.asdict`, this copies no scalar."""
    value_type: type = type(value)
    if not hasattr(value_type, "__dataclass_fields__"):
        if isinstance(value, list | tuple):
            return [item if type(item) in _SCALAR_TYPES else serialize_value(item) for item in value]
        return dict(value) if isinstance(value, Mapping) else value
    fields = vars(value).copy()
    for name in _get_optional_names(value_type):
        if fields[name] is None:
            del fields[name]
    for name, item in fields.items():
        if type(item) not in _SCALAR_TYPES:
            fields[name] = serialize_value(item)
    return fields


def group_records[RecordT, KeyT](
    records: Iterable[RecordT], get_key: Callable[[RecordT], KeyT]
) -> dict[KeyT, list[RecordT]]:
    """Group by key, in order of first occurrence."""
    groups: dict[KeyT, list[RecordT]] = {}
    for record in records:
        groups.setdefault(get_key(record), []).append(record)
    return groups
