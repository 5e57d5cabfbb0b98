"""Everything that can be applied to one run, as one immutable value."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from steer import limits
from steer.arrays import Array
from steer.corrections.store import Corrections
from steer.errors import InputError
from steer.interventions import ALL_POSITIONS, Intervention
from steer.lora.adapter import LoraAdapter, LoraIntervention
from steer.steering.ablation import Components
from steer.steering.clamping import build_clamp_interventions
from steer.steering.condition import Condition
from steer.steering.vector import ControlVector
from steer.validation import ArgumentError, NonNegativeInt, parse_as, validate_fields
from steer.words import strip_word

MAX_BANS = 20_000  # each is searched for in the vocabulary once

_POSITION_CHOICES = ("all", "prompt", "reply")
_ABLATION_CHOICES = ("zero", "mean")


def _parse_vectors(value: Any, name: str) -> Sequence[ControlVector]:
    return parse_as(Sequence[ControlVector], [value] if isinstance(value, ControlVector) else value, name)


def _parse_clamps(value: Any, name: str) -> Sequence[tuple[ControlVector, float]]:
    is_single = isinstance(value, tuple | list) and value and isinstance(value[0], ControlVector)
    return parse_as(Sequence[tuple[ControlVector, float]], [value] if is_single else value, name)


@dataclass(frozen=True, eq=False)
class Steering:
    """In order of effect: `corrections`, `prefix`, `lora`, `ablate`, the added vectors, `project_out` with
    `clamp`, `interventions`, `cfg`, then `bias` and the bans.

    Args:
        vector: Added to the residual stream.
        for_tokens: After this many generated tokens, switch off `vector`, `lora`, projections and ablations.
        stepwise: One more vector for each of the first generated tokens.
        cfg: Use the logits `clean + cfg * (steered - clean)`. The clean run has no steering.
        bias: For each text, what to add to the logit of its next token until the text is complete.
        ban: Texts that are never generated, in any letter case, even inside a word.
        prefix: Text to put before the prompt. Positions count its tokens.
        interventions: Any other changes to the hidden states, applied in order.
        ban_words: Words and phrases that are never generated as whole words, in any letter case.
        project_out: One or more vectors. At each of their layers, the residual's component along them is 0.
        clamp: One or more (vector, value). The component along each vector is `value` times that vector.
        ablate: Heads and sub-layers whose output is replaced, such as "9.9,9.6,10.mlp,3.attn".
        ablation: What replaces it: "zero", or "mean" for its mean over the built-in prose.
        positions: Where states are changed: "all", "prompt" or "reply". The prompt's last token predicts
            the first reply token, so it is in both. Earlier turns of a chat are part of the prompt.
        when: A `Condition` on the unsteered prompt. If it fails, no state is changed and there is no prefix.
            Biases, bans and corrections do not depend on it.
        lora: An adapter of the model's weights. Sum several with `+`.
        corrections: A store of `Corrections`. It is read for each prompt, and those that match are applied.

    Raises:
        InputError: An argument has the wrong type, or would have no effect.
        LimitError: There are too many bans.
    """

    vector: ControlVector | None = None
    for_tokens: NonNegativeInt | None = None
    stepwise: Sequence[ControlVector] = ()
    cfg: float = 1.0
    bias: Mapping[str, float] = frozendict()
    ban: Sequence[str] = ()
    prefix: str = ""
    interventions: Sequence[Intervention] = ()
    ban_words: Sequence[str] = ()
    project_out: Annotated[Sequence[ControlVector], _parse_vectors] = ()
    clamp: Annotated[Sequence[tuple[ControlVector, float]], _parse_clamps] = ()
    ablate: Components = ()
    ablation: str = "zero"
    positions: str = "all"
    when: Condition | None = None
    lora: LoraAdapter | None = None
    corrections: Corrections | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        for name, choices in (("positions", _POSITION_CHOICES), ("ablation", _ABLATION_CHOICES)):
            if getattr(self, name) not in choices:
                raise ArgumentError(name, f"one of {', '.join(choices)}", getattr(self, name))
        limits.check_count(len(self.ban) + len(self.ban_words), MAX_BANS, "texts in ban and ban_words")
        if not all(self.ban) or not all(self.bias):
            raise InputError("ban and bias cannot hold an empty text")
        if not all(strip_word(word).strip() for word in self.ban_words):
            raise InputError("ban_words cannot hold an empty text")
        if self.cfg != 1 and not self.changes_states:
            raise InputError("cfg needs a vector or a prefix to blend with the clean run")
        if self.for_tokens is not None and not self._has_switchable_edits:
            raise InputError("for_tokens needs a vector or an ablation to switch off")
        if self.for_tokens is not None and self.positions == "prompt":
            raise InputError("for_tokens has no effect if positions is prompt")
        if self.ablation != "zero" and not self.ablate:
            raise InputError("ablation needs heads or sub-layers in ablate")
        if self.positions != "all" and not self._has_edits:
            raise InputError("positions needs a vector, an ablation or an intervention to restrict")
        if self.when and not self.changes_states:
            raise InputError("when needs a vector, an ablation, an intervention or a prefix to switch on")

    @classmethod
    def parse_argument(cls, value: object, name: str) -> Steering:
        if value is None or isinstance(value, ControlVector):
            return cls(value)
        if isinstance(value, LoraAdapter):
            return cls(lora=value)
        if isinstance(value, Corrections):
            return cls(corrections=value)
        raise ArgumentError(name, "a Steering or a ControlVector or LoraAdapter", value)

    @property
    def _has_switchable_edits(self) -> bool:
        """Whether `for_tokens` has anything to switch off."""
        return bool(self.vector or self.lora or self.project_out or self.clamp or self.ablate)

    @property
    def _has_edits(self) -> bool:
        return bool(self._has_switchable_edits or self.stepwise or self.interventions)

    @property
    def changes_states(self) -> bool:
        return bool(self._has_edits or self.prefix)

    @property
    def changes_logits(self) -> bool:
        """Whether it has biases, bans or corrections, which act after the forward pass."""
        return bool(self.bias or self.ban or self.ban_words or self.corrections)

    def list_vectors(self) -> list[ControlVector]:
        """The vectors that change the states."""
        clamped = (vector for vector, _ in self.clamp)
        return [*filter(None, [self.vector]), *self.stepwise, *self.project_out, *clamped]

    def select_layers(self, layers: Sequence[int]) -> Steering:
        """The same steering with `vector`, `project_out` and `clamp` on `layers` only."""
        return replace(
            self,
            vector=self.vector and self.vector.only(layers),
            project_out=[vector.only(layers) for vector in self.project_out],
            clamp=[(vector.only(layers), value) for vector, value in self.clamp],
        )

    def select_logit_changes(self) -> Steering:
        """Only the biases and bans, which is what remains where `when` fails."""
        return Steering(bias=self.bias, ban=self.ban, ban_words=self.ban_words)

    def scale_additions(self, scale: float) -> Steering:
        """Multiply `vector`, `stepwise` and `lora`. At 0 they go, with any setting that needs them."""
        if scale:
            return replace(
                self,
                vector=self.vector and self.vector * scale,
                stepwise=[vector * scale for vector in self.stepwise],
                lora=self.lora and self.lora * scale,
            )
        rest = replace(
            self, vector=None, stepwise=(), lora=None, for_tokens=None, positions="all", when=None, cfg=1.0
        )
        return replace(
            rest,
            for_tokens=self.for_tokens if rest._has_switchable_edits else None,
            positions=self.positions if rest._has_edits else "all",
            when=self.when if rest.changes_states else None,
            cfg=self.cfg if rest.changes_states else 1.0,
        )

    def get_active_range(self, prompt_length: int) -> range:
        """The positions that `for_tokens` allows."""
        if self.for_tokens is None:
            return ALL_POSITIONS
        return range(_count_positions(prompt_length, self.for_tokens))

    def get_position_range(self, reply_start: int) -> range:
        """The positions that `positions` allows, if the reply's first token is at `reply_start`."""
        ranges = {"prompt": range(reply_start), "reply": range(reply_start - 1, ALL_POSITIONS.stop)}
        return ranges.get(self.positions, ALL_POSITIONS)

    @functools.cached_property
    def _clamp_interventions(self) -> Sequence[Intervention]:
        return build_clamp_interventions([*((vector, 0.0) for vector in self.project_out), *self.clamp])

    def build_vector_interventions(self, prompt_length: int) -> Iterator[Intervention]:
        """The vectors as interventions. Clamps come last, so that no addition changes their component."""
        active_range = self.get_active_range(prompt_length)
        if self.vector:
            yield from restrict_positions(self.vector.interventions, active_range)
        for step, vector in enumerate(self.stepwise):
            start, stop = (_count_positions(prompt_length, count) for count in (step, step + 1))
            yield from restrict_positions(vector.interventions, range(start, stop))
        yield from restrict_positions(self._clamp_interventions, active_range)

    def get_cfg_branches(self) -> list[Steering]:
        """The runs whose logits `blend_logits` needs."""
        if self.cfg == 1:
            return [self]
        return [CLEAN] if self.cfg == 0 else [self, CLEAN]

    def blend_logits(self, branch_logits: Sequence[Array]) -> Array:
        if len(branch_logits) == 1:
            return branch_logits[0]
        steered, clean = branch_logits
        return clean + self.cfg * (steered - clean)


def _count_positions(prompt_length: int, step_count: int) -> int:
    """Step 0 runs the whole prompt, and each later step one position."""
    return prompt_length + step_count - 1 if step_count else 0


def restrict_positions[T: Intervention | LoraIntervention](
    interventions: Iterable[T], positions: range
) -> list[T]:
    """Each of `interventions` at those of its positions that are in `positions`, if there are any."""
    if positions == ALL_POSITIONS:
        return list(interventions)
    return [
        replace(each, positions=overlap)
        for each in interventions
        if (
            overlap := range(
                max(each.positions.start, positions.start), min(each.positions.stop, positions.stop)
            )
        )
    ]


CLEAN = Steering()
