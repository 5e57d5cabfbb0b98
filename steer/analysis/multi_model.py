"""Helpers for the analyses that load several models, one at a time."""

from collections.abc import Callable, Mapping, Sequence

from steer.files import PathLike
from steer.model import Model

type Loader = Callable[[PathLike], Model]


def disambiguate_names(names: Sequence[str]) -> list[str]:
    """Append its one-based index to each name that occurs more than once."""
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def merge_provenance(provenances: Sequence[Mapping[str, object]]) -> dict[str, str]:
    """Join the distinct values of each key."""
    return {
        key: ", ".join(dict.fromkeys(str(provenance[key]) for provenance in provenances))
        for key in provenances[0]
    }
