"""A control vector from two personas."""

from dataclasses import replace

from steer import data
from steer.errors import InputError
from steer.examples import Pair
from steer.model import Layers, Model
from steer.prompts import Chat, Prompt
from steer.steering.steering import Steering
from steer.steering.vector import ControlVector
from steer.training.chat_calibration import limit_scale, read_builtin_questions
from steer.training.pairs import train_vector
from steer.validation import validate_arguments
from steer.words import strip_word

_HELD_OUT_COUNT = 10
_CHAT_TEMPLATE = "Act as if you're extremely {}."
_RAW_TEMPLATE = "I am extremely {}, and it shows in all that I write."


@validate_arguments
def persona_pairs(model: Model, positive: str, negative: str, *, template: str | None = None) -> list[Pair]:
    """The same unfinished replies, written under each of two personas.

    Args:
        model: Its chat template is used if it has one.
        positive: A trait such as "happy".
        negative: Its opposite.
        template: The user's message, or on a base model the text before the reply, with `{}` for the trait.

    Returns:
        (positive, negative) prompts for `train_vector`.

    Raises:
        InputError: A persona is empty, or `template` has no `{}`.
    """
    positive, negative = strip_word(positive), strip_word(negative)
    if not positive or not negative:
        raise InputError("positive and negative must each name a persona, and one is empty")
    has_chat = bool(model.tokenizer.chat_template)
    template = (_CHAT_TEMPLATE if has_chat else _RAW_TEMPLATE) if template is None else template.strip()
    if "{}" not in template:
        raise InputError(f"template needs {{}} where the trait goes, as in {_CHAT_TEMPLATE!r}")
    sentences = [line.split() for line in data.read_lines("openings.txt")]
    openings = dict.fromkeys(
        " ".join(words[: index + 1]) for words in sentences for index in range(len(words))
    )

    def build_prompt(persona: str, opening: str) -> Prompt:
        request = template.replace("{}", persona)
        return Chat(request, reply=opening) if has_chat else f"{request} {opening}"

    return [(build_prompt(positive, opening), build_prompt(negative, opening)) for opening in openings]


@validate_arguments
def train_persona_vector(
    model: Model,
    positive: str,
    negative: str,
    *,
    template: str | None = None,
    method: str = "mean",
    read: str = "auto",
    layers: Layers = None,
    calibrate: bool = True,
) -> ControlVector:
    """`train_vector` on `persona_pairs`, with their arguments and errors.

    On a chat model, calibration then weakens the vector until scales 1 and -1 both leave its replies to
    held-out questions coherent.
    """
    pairs = persona_pairs(model, positive, negative, template=template)
    vector = train_vector(model, pairs, method=method, read=read, layers=layers, calibrate=calibrate)
    if not calibrate or not model.tokenizer.chat_template:
        return vector
    questions = read_builtin_questions()[:_HELD_OUT_COUNT]
    scaled = vector * limit_scale(model, [Steering(vector), Steering(-vector)], 1.0, questions)
    return replace(scaled, about={key: value for key, value in scaled.about.items() if key != "scale"})
