"""One prompt under many strengths, to find where steering takes effect and where the text degenerates."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steer import limits, prompts
from steer.arrays import compute_kl_divergence
from steer.errors import InputError
from steer.generation import GenerationRequest, run_generations
from steer.model import Layers, Model
from steer.prompts import Prompt
from steer.recall import scores
from steer.recall.sweep_result import SweepRecord, SweepResult, SweepSetting
from steer.repetition import LOOP_WINDOW_TOKENS
from steer.scoring import ScoreRequest, compute_logits, score_continuations
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector
from steer.training.chat_calibration import MAX_FLUENCY_LOSS
from steer.validation import PositiveInt, validate_arguments

DEFAULT_SCALES = (-2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)
_EFFECT_TOKENS = 6
_TYPICAL_FLUENCY = -1.0  # of greedy text; used if the clean text has none
_MIN_LOGIT = -1e4  # keeps the KL divergence finite under a ban


@validate_arguments
def sweep(
    model: Model,
    prompt: Prompt,
    steering: Steering,
    *,
    scales: Sequence[float] | None = None,
    layer_ranges: Sequence[Layers] = (None,),
    cfgs: Sequence[float] | None = None,
    biases: Sequence[float] = (0.0,),
    target: str | None = None,
    max_tokens: PositiveInt = LOOP_WINDOW_TOKENS,
) -> SweepResult:
    """Generate under every combination of scale, layer range, CFG weight and bias.

    Args:
        model: The model.
        prompt: Text, a `Chat` or token ids.
        steering: The steering to vary.
        scales: Factors of the steering's vector, by default -2 to 2 in steps of 0.5. If it adds no vector,
            factors of its clamps' values, by default 1.
        layer_ranges: Subsets of the vectors' layers, where None is all.
        cfgs: CFG weights. Default: the steering's own.
        biases: Logit biases on `target`.
        target: A continuation whose `rank` and `least_bias` are reported.
        max_tokens: Tokens to generate for each setting.

    Returns:
        A row per setting. `effect` is the mean KL from the clean run over the start of the clean text, and
        `fluency` is the text's mean log-probability under the clean model. A setting is `usable` if it and
        all weaker ones stay fluent and add no loop.

    Raises:
        InputError: A list is empty, or needs a vector, prefix or target that is not given.
        LimitError: There are too many settings.
    """
    has_additions = bool(steering.vector or steering.lora)
    scales = (DEFAULT_SCALES if has_additions else [1.0]) if scales is None else scales
    if cfgs is not None and not steering.changes_states:
        raise InputError("cfgs needs a vector or a prefix to blend with the clean run")
    if cfgs is not None and steering.cfg != 1:
        raise InputError("give cfgs or the steering's own cfg, not both")
    cfgs = [steering.cfg] if cfgs is None else cfgs
    tokens = [] if target is None else model.encode_continuation(prompt, target)
    limits.check_count(
        len(scales) * len(layer_ranges) * len(cfgs) * len(biases),
        limits.MAX_SWEEP_SETTINGS,
        "settings in a sweep",
    )
    if any(biases) and not target:
        raise InputError("biases needs a target")
    if list(scales) != [1.0] and not (has_additions or steering.clamp):
        raise InputError("scales and layer_ranges need a vector to add or to clamp")
    if any(layer_range is not None for layer_range in layer_ranges) and not _get_swept_vector(steering):
        raise InputError("scales and layer_ranges need a vector")
    settings, steerings, unbiased = [], [], []
    other_biases = {text: amount for text, amount in steering.bias.items() if text != target}
    for layer_range, scale in itertools.product(layer_ranges, scales):
        selected = (
            steering if layer_range is None else steering.select_layers(model.resolve_layers(layer_range))
        )
        layers = _format_layers(vector.layers) if (vector := _get_swept_vector(selected)) else None
        scaled = _scale_steering(replace(selected, cfg=1.0), scale)
        for cfg in cfgs:
            blended = replace(scaled, cfg=cfg) if scaled.changes_states else scaled
            unbiased.append(replace(blended, bias=other_biases))
            for bias in biases:
                settings.append(SweepSetting(scale=scale, layers=layers, cfg=cfg, bias=bias))
                steerings.append(
                    replace(blended, bias={**other_biases, target: bias}) if target and bias else blended
                )
    if not settings:
        raise InputError("the sweep has no settings: scales, layer_ranges, cfgs or biases is empty")

    outcomes, baseline = _evaluate_steerings(model, prompt, steerings, target or "", max_tokens)
    records = [
        SweepRecord(**vars(setting), **vars(score), effect=effect, usable=True)
        for setting, (score, effect) in zip(settings, outcomes, strict=True)
    ]
    if tokens:
        records = _add_target_scores(records, model, prompt, tokens, steerings, unbiased)
    records = _mark_usable(records, baseline)
    usable_scales = [record.scale for record in records if record.usable]
    condition = model.evaluate_condition(steering.when, [prompt])[0] if steering.when else None
    return SweepResult(
        title=f"Sweep after {prompts.format_excerpt(model.tokenizer, prompt)}",
        records=records,
        notes=[str(condition)] if condition else [],
        provenance=model.provenance,
        condition=condition,
        usable_scales=(min(usable_scales), max(usable_scales)) if usable_scales and has_additions else None,
    )


def _get_swept_vector(steering: Steering) -> ControlVector | None:
    """The vector whose layers a row reports."""
    vectors = [steering.vector, *(vector for vector, _ in steering.clamp), *steering.project_out]
    return next(filter(None, vectors), None)


def _scale_steering(steering: Steering, scale: float) -> Steering:
    if steering.vector or steering.lora:
        return steering.scale_additions(scale)
    return replace(steering, clamp=[(vector, value * scale) for vector, value in steering.clamp])


def _evaluate_steerings(
    model: Model, prompt: Prompt, steerings: Sequence[Steering], target: str, max_tokens: int
) -> tuple[list[tuple[scores.GenerationScore, float]], scores.GenerationScore]:
    """Each steering's (score, effect), and the score of the clean run."""
    no_ops = (steering for steering in steerings if not (steering.changes_states or steering.changes_logits))
    unique_steerings = list(dict.fromkeys([next(no_ops, Steering()), *steerings]))
    generations = run_generations(
        model, [GenerationRequest(prompt, steering, max_tokens) for steering in unique_steerings]
    )
    generation_scores = scores.evaluate_generations(
        model, [(prompt, target, generation) for generation in generations]
    )
    clean_prefix = generations[0].tokens[:-1][: _EFFECT_TOKENS - 1]
    all_logits = compute_logits(
        model, [ScoreRequest(prompt, clean_prefix, steering) for steering in unique_steerings], exact=False
    )
    clean_logits = next(all_logits)
    effects = [
        float(compute_kl_divergence(clean_logits, np.maximum(logits, _MIN_LOGIT)).mean())
        for logits in itertools.chain([clean_logits], all_logits)
    ]
    outcomes = dict(zip(unique_steerings, zip(generation_scores, effects, strict=True), strict=True))
    return [outcomes[steering] for steering in steerings], generation_scores[0]


def _add_target_scores(
    records: Sequence[SweepRecord],
    model: Model,
    prompt: Prompt,
    tokens: Sequence[int],
    steerings: Sequence[Steering],
    unbiased: Sequence[Steering],
) -> list[SweepRecord]:
    """`steerings` has an item per record, and `unbiased` one per run of records that differ only in bias."""
    requests = [ScoreRequest(prompt, tokens, steering) for steering in (*steerings, *unbiased)]
    target_scores = list(score_continuations(model, requests, reuse_cache=False))
    all_ranks = [score.ranks.tolist() for score in target_scores[: len(steerings)]]
    least_biases = [score.least_bias for score in target_scores[len(steerings) :]]
    bias_count = len(records) // len(unbiased)
    return [
        replace(record, rank=ranks[0], ranks=ranks, least_bias=least_biases[index // bias_count])
        for index, (record, ranks) in enumerate(zip(records, all_ranks, strict=True))
    ]


def _format_layers(layers: Sequence[int]) -> str:
    """A range such as `1-11`, or every layer of a set with gaps, such as `1,11`."""
    is_contiguous = layers[-1] - layers[0] + 1 == len(layers)
    return f"{layers[0]}-{layers[-1]}" if is_contiguous else ",".join(map(str, layers))


def _is_degenerate(record: SweepRecord, baseline: scores.GenerationScore, min_fluency: float) -> bool:
    if record.fluency is None:  # the text is empty, loops, or is only the target
        return record.text != baseline.text and (record.looped or not record.exact)
    return record.fluency < min_fluency


def _is_at_least_as_strong(setting: SweepSetting, other: SweepSetting) -> bool:
    if (setting.layers, setting.cfg, setting.bias) != (other.layers, other.cfg, other.bias):
        return False
    return setting is other or 0 < other.scale <= setting.scale or setting.scale <= other.scale < 0


def _mark_usable(records: Sequence[SweepRecord], baseline: scores.GenerationScore) -> list[SweepRecord]:
    """Very strong steering can score well by chance, so a degenerate setting excludes all stronger ones."""
    min_fluency = (baseline.fluency or _TYPICAL_FLUENCY) - MAX_FLUENCY_LOSS
    degenerate = [record for record in records if _is_degenerate(record, baseline, min_fluency)]
    return [
        replace(record, usable=not any(_is_at_least_as_strong(record, other) for other in degenerate))
        for record in records
    ]
