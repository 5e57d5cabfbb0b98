"""`train_lora` and `train_instruction_vector`. Both need only forward passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from steer import limits, progress
from steer.architectures.sites import HookPoint, Site
from steer.errors import InputError, UnsupportedError
from steer.lora.adapter import LoraAdapter
from steer.lora.gguf_format import LoraFactors
from steer.model import Layers, Model
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector, resolve_steerable_layers
from steer.training import calibration
from steer.training.chat_calibration import read_builtin_questions
from steer.training.instruction import fitting, teacher
from steer.training.instruction.scale import choose_scale
from steer.training.instruction.teacher import Demonstration
from steer.validation import PositiveInt, validate_arguments

MAX_RANK = 64
_GROUP_SIZE = 40  # prompts whose states are held at once
_MIN_PROMPTS = 8
_HELD_OUT_COUNT = 6
_MAX_ADAPTED_BLOCKS = 12


class _Group(NamedTuple):
    demonstrations: list[Demonstration]
    held_out: list[Demonstration]  # from the first group
    weight: float  # its share of the demonstrations so far


def _resolve_questions(model: Model, instruction: str, prompts: Sequence[str] | None) -> list[str]:
    if not instruction.strip():
        raise InputError("instruction is empty")
    model.tokenizer.require_chat_template()
    questions = read_builtin_questions() if prompts is None else list(dict.fromkeys(map(str.strip, prompts)))
    if not all(questions) or len(questions) < _MIN_PROMPTS:
        raise InputError(f"prompts must be {_MIN_PROMPTS} or more different questions, none of them empty")
    limits.check_count(len(questions), limits.MAX_ROWS, "prompts")
    for question in questions:
        if (
            len(teacher.encode_instructed_prompt(model, instruction, question)) + teacher.REPLY_TOKENS
            > model.context_length
        ):
            raise InputError(f"the prompt {question[:40]!r}, the instruction and a reply exceed the context")
    return questions


def _generate_groups(
    model: Model, instruction: str, questions: Sequence[str], layers: Sequence[int]
) -> Iterator[_Group]:
    """Each group spans the whole file, in case that is sorted by topic."""
    group_count, total_count, held_out = math.ceil(len(questions) / _GROUP_SIZE), 0, list[Demonstration]()
    with progress.track_task("training", group_count) as advance:
        for index in range(group_count):
            demonstrations = teacher.generate_demonstrations(
                model, instruction, questions[index::group_count], layers
            )
            if not index:
                count = min(_HELD_OUT_COUNT, len(demonstrations) // 3)
                indices = np.linspace(1, len(demonstrations) * 3 // 4, count).astype(int).tolist()
                held_out = [demonstrations.pop(each) for each in reversed(indices)]
            total_count += len(demonstrations)
            yield _Group(demonstrations, held_out, len(demonstrations) / total_count)
            advance(1)


def _describe_training(
    model: Model, instruction: str, questions: Sequence[str], scale: float
) -> dict[str, Any]:
    origin = {key: model.provenance[key] for key in ("model", "backend")}
    return origin | {
        "method": "instruction",
        "instruction": instruction,
        "prompts": len(questions),
        "gain": scale,
    }


def _select_inputs(model: Model, layers: Layers) -> list[HookPoint]:
    """The MLP's neurons in each block, or its heads if it has experts."""
    candidates = model.resolve_layers(
        range(model.n_layers // 4, model.n_layers) if layers is None else layers
    )
    inputs = []
    for layer in candidates:
        hook_points = [HookPoint(site, layer) for site in (Site.NEURONS, Site.HEADS)]
        inputs += [point for point in hook_points if point in model.layout.nodes][:1]
    if not inputs or (layers is not None and len(inputs) < len(candidates)):
        raise UnsupportedError(
            f"an adapter needs a plain MLP or attention heads in each of its blocks, which this "
            f"{model.architecture} model lacks at some of {list(candidates)}; train a vector instead"
        )
    if layers is not None:
        return inputs
    return inputs[::-1][:: math.ceil(len(inputs) / _MAX_ADAPTED_BLOCKS)][::-1]


@validate_arguments
def train_lora(
    model: Model,
    instruction: str,
    *,
    prompts: Sequence[str] | None = None,
    rank: PositiveInt = 8,
    layers: Layers = None,
) -> LoraAdapter:
    """An adapter that makes the model follow `instruction` without being given it.

    Args:
        model: A model with a chat template.
        instruction: What a system prompt would say.
        prompts: Eight or more varied user messages. By default, built-in questions.
        rank: The rank of each block's change, up to 64.
        layers: By default, up to 12 evenly spaced blocks, from a quarter of the depth up.

    Returns:
        The adapter, with scale 1 chosen on held-out replies. `about["gain"]` is that scale over the raw fit.

    Raises:
        InputError: The instruction is empty, or the prompts are too few or too long.
        UnsupportedError: A block has no matrix that can be adapted.
    """
    limits.check_count(rank, min(MAX_RANK, model.width), "dimensions in rank")
    questions, inputs = _resolve_questions(model, instruction, prompts), _select_inputs(model, layers)
    mean: dict[str, LoraFactors] = {}
    for group in _generate_groups(model, instruction, questions, [point.layer for point in inputs]):
        for name, (a, b) in fitting.fit_adapter(model, group.demonstrations, inputs, rank, mean).items():
            previous = mean.get(name, LoraFactors(a, b))
            mean[name] = previous._replace(a=previous.a + group.weight * (a - previous.a))
    adapter = LoraAdapter(mean, model.architecture)
    scale = choose_scale(model, Steering(lora=adapter), group.held_out)
    return replace(adapter * scale, about=_describe_training(model, instruction, questions, scale))


@validate_arguments
def train_instruction_vector(
    model: Model, instruction: str, *, prompts: Sequence[str] | None = None, layers: Layers = None
) -> ControlVector:
    """`train_lora` as a plain control vector, which cannot depend on the token and so is weaker.

    Args:
        model: A model with a chat template.
        instruction: What a system prompt would say.
        prompts: Eight or more varied user messages. By default, built-in questions.
        layers: By default, every block from a quarter of the depth up.

    Returns:
        The vector, with scale 1 chosen on held-out replies. `about["gain"]` is that scale over the raw fit.

    Raises:
        InputError: The instruction is empty, or the prompts are too few or too long.
    """
    default_layers = range(max(1, model.n_layers // 4), model.n_layers)
    resolved_layers = resolve_steerable_layers(model, default_layers if layers is None else layers)
    questions = _resolve_questions(model, instruction, prompts)
    mean = {layer: np.zeros(model.width, np.float32) for layer in resolved_layers}
    for group in _generate_groups(model, instruction, questions, resolved_layers):
        for layer, direction in fitting.fit_vector(model, group.demonstrations, resolved_layers).items():
            mean[layer] += group.weight * (direction - mean[layer])
    scale = choose_scale(model, Steering(ControlVector(mean)), group.held_out)
    directions = {layer: scale * direction for layer, direction in mean.items()}
    about = _describe_training(model, instruction, questions, scale)
    about["share"] = calibration.compute_relative_norm(model, directions)
    return ControlVector(directions, model.architecture, model.n_layers, about)
