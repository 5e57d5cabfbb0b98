"""Capture, subtract and read prompts in one call."""

from collections.abc import Sequence
from dataclasses import replace

from steer import data, limits, sink
from steer.alignment import align_runs
from steer.analysis import pairing
from steer.analysis.components.attribution import Along, attribute_to_components, attribute_to_sublayers
from steer.analysis.components.results import ComponentResult, SublayerResult
from steer.analysis.lens import LensResult, lens, logit_lens
from steer.engine.request import Run
from steer.errors import InputError
from steer.model import Layers, Model
from steer.prompts import OneOrMorePrompts, Prompt
from steer.states import States
from steer.steering.steering import CLEAN, Steering
from steer.validation import PositiveInt, validate_arguments
from steer.words import Word

type ContrastResult = LensResult | SublayerResult | ComponentResult

_VIEWS = ("layer", "position", "sublayer", "head", "neuron")
_MAX_VERSUS_PROMPTS = 200
_SHIFT_NOTE = "shift: how far the contrast moves, against its norm, when newlines even out the lengths."


@validate_arguments
def contrast(
    model: Model,
    prompt: Prompt,
    versus: OneOrMorePrompts = (),
    *,
    baseline: str | Sequence[str] | None = None,
    by: str = "layer",
    at: int | str | None = None,
    layers: Layers = None,
    top: PositiveInt = 10,
    track: Sequence[Word] = (),
    along: Along = None,
    steering: Steering = CLEAN,
) -> ContrastResult:
    """Read `prompt` minus other prompts or a baseline. With neither, this is the logit lens of `prompt`.

    Args:
        model: The model.
        versus: Prompts whose mean is subtracted.
        baseline: "prose", or texts that are truncated to the prompt's length, averaged and subtracted.
        by: layer, position, sublayer, head or neuron.
        at: A token index or a word. Default: the last token, or every position with `by="position"`.
        layers: Default: all.
        top: Tokens per pole.
        track: Words or token ids whose ranks are reported.
        along: The word, direction or vector on which components are projected. Default: the contrast.
        steering: Applied while capturing.

    Returns:
        A row per layer and position, or per component. `result["states"]` is the residual contrast.

    Raises:
        InputError: `by` is unknown, `along` does not apply to it, or `versus` and `baseline` are both given.
    """
    if by not in _VIEWS:
        raise InputError(f"by cannot be {by!r}; choose from {', '.join(_VIEWS)}")
    if along is not None and by in ("layer", "position"):
        raise InputError("only sub-layers, heads and neurons are measured along a direction")
    limits.check_count(len(versus), _MAX_VERSUS_PROMPTS, "prompts to contrast with (a baseline takes more)")
    if isinstance(baseline, str) and baseline != "prose":
        raise InputError('baseline is "prose" or a list of texts')
    if versus and baseline is not None:
        raise InputError("give other prompts or a baseline, not both")
    runs = align_runs(model, [prompt, *versus], -1 if at is None and by != "position" else at, steering)
    if baseline is not None:
        texts = data.read_lines("prose.txt") if isinstance(baseline, str) else baseline
        runs += pairing.build_baseline_runs(model, prompt, runs[0], texts)
    rules, hints = pairing.check_design_rules(model, runs[0], runs[1]) if versus else (None, [])
    # The sink cancels exactly if every prompt is read at position 0 and starts with the same token.
    if len({run.tokens[0] if sink.reads_sink(run) else None for run in runs}) > 1:
        runs = sink.avoid_sink(model, runs)

    result: ContrastResult
    if by == "sublayer":
        result = attribute_to_sublayers(model, runs, layers, along, top, track)
    elif by in ("head", "neuron"):
        result = attribute_to_components(model, runs, by, layers, along, top, track)
    else:
        result = _read_residual(model, runs, layers, top, track, with_agreement=len(versus) > 1)
    padding_notes = [sink.PADDING_NOTE] if runs[0].padding else []
    return replace(result, rules=rules, notes=[*result.notes, *padding_notes, *hints])


def contrast_by_layer(
    model: Model,
    prompt: Prompt,
    versus: OneOrMorePrompts,
    *,
    at: int | str,
    top: int,
    track: Sequence[Word] = (),
) -> LensResult:
    """`contrast` with `by="layer"`, narrowed to its result type."""
    result = contrast(model, prompt, versus, at=at, top=top, track=track)
    assert isinstance(result, LensResult)
    return result


def _read_residual(
    model: Model, runs: list[Run], layers: Layers, top: int, track: Sequence[Word], *, with_agreement: bool
) -> LensResult:
    captured = model.capture_states(runs, ["resid"], layers)["resid"]
    read_states = lens if len(runs) > 1 else logit_lens
    result = read_states(model, pairing.compute_difference(captured), top=top, track=track)
    if with_agreement:
        result = _add_agreement(result, captured)
    if len({len(run.tokens) for run in runs}) > 1:
        shifts, cosines = pairing.compute_shift_control(model, runs, captured)
        records = [
            replace(record, shift=float(shift), matched_cosine=float(cosine))
            for record, shift, cosine in zip(result.records, shifts.flat, cosines.flat, strict=True)
        ]
        result = replace(result, records=records, notes=[*result.notes, _SHIFT_NOTE])
    return result


def _add_agreement(result: LensResult, captured: Sequence[States]) -> LensResult:
    """Add the cosines between the contrasts of the first prompt with each other one."""
    contrasts = {
        f"{number}: {''.join(other.tokens)}": captured[0] - other
        for number, other in enumerate(captured[1:], 1)
    }
    accumulator = pairing.CosineAccumulator()
    for states in contrasts.values():
        accumulator.add_contrast(states.values)
    records = [
        replace(record, agreement=float(agreement))
        for record, agreement in zip(result.records, accumulator.compute_mean().flat, strict=True)
    ]
    return replace(result, records=records, cosines=pairing.compute_cosine_records(contrasts))
