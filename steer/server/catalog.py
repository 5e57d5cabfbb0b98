"""The vectors and adapters that a server offers, and the `Steering` that a request selects from them.

A request holds only names and numbers, so it cannot make the server open a file.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus

from steer.errors import InputError
from steer.lora.adapter import LoraAdapter
from steer.model import Model
from steer.server.errors import ApiError
from steer.server.schema import MAX_SCALE, EmbeddingBody, SteeredBody
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector

_NAME = re.compile(r"[^\W\d][\w.-]*")
_TERM_SEPARATOR = re.compile(r"\+(?![\d.])")  # not the sign in happy:+1
_CFG = "cfg"
_BASE_ALIASES = frozenset({"", "base", "default"})
_CACHED_STEERINGS = 16  # each holds a scaled copy of its adapters


class SteeringCatalog:
    """A request's vectors and adapters are added to those of `base`, whose other settings apply to all."""

    def __init__(
        self,
        model: Model,
        base: Steering,
        vectors: Mapping[str, ControlVector],
        loras: Mapping[str, LoraAdapter],
    ) -> None:
        self.base_id, self._base, self._vectors, self._loras = model.name, base, vectors, loras
        self._base_ids = {model.name, model.path.name, model.path.stem, *_BASE_ALIASES}
        self._build_steering = functools.lru_cache(_CACHED_STEERINGS)(self._sum_terms)
        self.names = [*vectors, *loras]
        model.build_run("Hello", self._build_steering((), None))
        for name in self.names:
            if not _NAME.fullmatch(name) or name in (_CFG, model.name) or self.names.count(name) > 1:
                raise InputError(
                    f"{name!r} cannot name one of vectors or loras: a name starts with a letter, has only "
                    f"letters, digits and _.-, and differs from the other names, the model's and {_CFG}"
                )
            try:
                model.build_run("Hello", self._build_steering(((name, 1.0),), None))
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def resolve_steering(self, body: SteeredBody) -> Steering:
        """The terms of the model name, with those of the `steering` field."""
        field, terms = body.steering, self.parse_model_id(body.model)
        for key, scales, known in (
            ("vectors", field.vectors, self._vectors),
            ("loras", field.loras, self._loras),
        ):
            if unknown := scales.keys() - known.keys():
                message = f"steering.{key} has the unknown name {min(unknown)!r}; the names are {list(known)}"
                raise ApiError(HTTPStatus.BAD_REQUEST, message, param=f"steering.{key}")
            terms += scales.items()
        if field.cfg is not None:
            terms.append((_CFG, field.cfg))
        if len(selection := dict(terms)) < len(terms):
            raise InputError("model and steering must together give each vector, adapter and cfg only once")
        cfg = selection.pop(_CFG, None)
        if cfg not in (None, 1) and isinstance(body, EmbeddingBody):
            raise InputError("cfg has no effect on embeddings")
        return self._build_steering(tuple(sorted(selection.items())), cfg)

    def parse_model_id(self, model_id: str) -> list[tuple[str, float]]:
        """The (name, scale) terms of an id such as `happy:-1+pirate+cfg:1.5`. The base model has none."""
        if self._is_base(model_id):
            return []
        terms = []
        for term in _TERM_SEPARATOR.split(model_id):
            name, colon, scale = term.partition(":")
            if name in self.names or (name == _CFG and colon):
                terms.append((name, _parse_scale(scale, name) if colon else 1.0))
            elif not self._is_base(term):
                message = f"there is no model {term!r}; the ids are {[self.base_id, *self.names]}"
                raise ApiError(HTTPStatus.NOT_FOUND, message, param="model", code="model_not_found")
        return terms

    def _is_base(self, model_id: str) -> bool:
        """A hub id counts too."""
        is_alias = model_id in self._base_ids or model_id.partition("/")[2] == self.base_id
        return is_alias and model_id not in self.names

    def _sum_terms(self, terms: tuple[tuple[str, float], ...], cfg: float | None) -> Steering:
        """Zero additions are dropped, so that such a request shares the unsteered KV cache."""
        base = self._base
        vectors = [
            base.vector,
            *(self._vectors[name] * scale for name, scale in terms if name in self._vectors),
        ]
        loras = [base.lora, *(self._loras[name] * scale for name, scale in terms if name in self._loras)]
        nonzero_vectors = [vector for vector in vectors if vector and vector.norm]
        nonzero_loras = [lora for lora in loras if lora and not lora.is_zero]
        has_additions = bool(nonzero_vectors or nonzero_loras or base.stepwise)
        if not has_additions:
            base = base.scale_additions(0)
            if terms and not base.changes_states:  # every scale is 0, so both CFG runs would be equal
                return base
        return replace(
            base,
            vector=functools.reduce(ControlVector.__add__, nonzero_vectors) if nonzero_vectors else None,
            lora=functools.reduce(LoraAdapter.__add__, nonzero_loras) if nonzero_loras else None,
            cfg=base.cfg if cfg is None else cfg,
        )


def _parse_scale(text: str, name: str) -> float:
    try:
        if abs(scale := float(text)) <= MAX_SCALE:
            return scale
    except ValueError:
        pass
    message = f"the scale of {name} must be a number from -{MAX_SCALE} to {MAX_SCALE}, not {text!r}"
    raise ApiError(HTTPStatus.BAD_REQUEST, message, param="model")
