"""The token contrast `embed(target) - embed(default)`, as a control vector."""

import numpy as np

from steer import sink
from steer.arrays import Array, compute_norm
from steer.errors import InputError
from steer.model import Layers, Model
from steer.steering.vector import ControlVector, resolve_steerable_layers
from steer.training.calibration import calibrate_relative_norm, scale_to_relative_norm
from steer.validation import validate_arguments
from steer.words import Word, tokenize_word

SPACES = ("output", "input", "hidden")


def compute_token_direction(model: Model, target: int, default: int, space: str) -> Array:
    if space not in SPACES:
        raise InputError(f"unknown space {space!r}; choose from {', '.join(SPACES)}")
    if target == default:
        raise InputError(f"the target and the default start with the same token, {model.label(target)!r}")
    if space == "hidden":
        for context in ("the", "\nthe"):  # in the first, a token such as " the" is an attention sink too
            texts = [[*model.encode(context), token] for token in (target, default)]
            states = np.concatenate([each.values for each in model.capture(texts, noise=False)], axis=1)
            if not sink.find_sink_states(states).any():
                break
        direction = states[-1, 0] - states[-1, 1]
    else:
        rows = model.token_embeddings([target, default], output=space == "output")
        direction = rows[0] - rows[1]
    if not compute_norm(direction):
        raise InputError(f"the target and the default have the same {space} embedding")
    return direction


@validate_arguments
def contrast_vector(
    model: Model,
    target: Word,
    default: Word,
    *,
    space: str = "output",
    layers: Layers = None,
    share: float | None = None,
) -> ControlVector:
    """The difference of two tokens' embeddings, as a control vector.

    Args:
        model: The model.
        target: The word whose first token to steer towards, or a token id.
        default: The one to steer away from.
        space: The tokens' rows of W_U (`output`), their embeddings (`input`) or last states (`hidden`).
        layers: By default, every layer that can be steered.
        share: The vector's norm relative to each layer's residual norm. By default it is calibrated.

    Raises:
        InputError: The two words start with the same token.
    """
    tokens = [tokenize_word(model.tokenizer, word)[0] for word in (target, default)]
    directions = dict.fromkeys(
        resolve_steerable_layers(model, layers), compute_token_direction(model, tokens[0], tokens[1], space)
    )
    share = calibrate_relative_norm(model, directions) if share is None else share
    about = {
        "target": model.label(tokens[0]),
        "default": model.label(tokens[1]),
        "space": space,
        "share": share,
    }
    return ControlVector.create_for_model(
        model, scale_to_relative_norm(model, directions, share), method="contrastive", **about
    )
