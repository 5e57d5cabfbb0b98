"""One corrected fact, as text."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from steer import limits
from steer.corrections import names
from steer.corrections.queries import Query, extract_query
from steer.corrections.subjects import FUNCTION_WORDS, infer_subject
from steer.errors import InputError
from steer.validation import accept_record, read_fields, validate_fields
from steer.words import add_leading_space, strip_word

MAX_CHARACTERS = 1000  # in a prompt, a target or a name
MAX_ALIASES = 100

_NUMBER_WORDS = names.create_word_set(
    "zero one two three four five six seven eight nine ten eleven twelve hundred thousand million "
    "january february march april may june july august september october november december "
    "monday tuesday wednesday thursday friday saturday sunday spring summer autumn winter"
)
_TEXT_FIELDS = ("prompt", "target", "subject", "aliases")


@dataclass(frozen=True)
class Correction:
    """The answer to a question, or the end of a sentence.

    Args:
        prompt: A question, or the start of a sentence.
        target: The right answer.
        subject: The name in `prompt` that it is about. By default, its longest proper name.
        aliases: Other names of the subject.
        id: Assigned by the store. A newer correction has a higher one.

    Raises:
        InputError: A text has no word, or `prompt` names neither `subject` nor an alias.
        LimitError: A text is too long.
    """

    prompt: str
    target: str
    subject: str | None = None
    aliases: Sequence[str] = ()
    id: int = 0

    def __post_init__(self) -> None:
        validate_fields(self)
        limits.check_count(len(self.aliases), MAX_ALIASES, "aliases")
        prompt = _parse_text(self.prompt, "prompt")
        vars(self).update(
            prompt=prompt,
            target=_parse_text(self.target, "target"),
            subject=_parse_name(infer_subject(prompt) if self.subject is None else self.subject, "subject"),
            aliases=tuple(_parse_name(alias, "alias") for alias in self.aliases),
        )
        self._find_mention(names.split_words(prompt))

    @classmethod
    def parse_argument(cls, value: Any, name: str) -> Correction:
        """From a `Case`, a record with these fields, or a (prompt, target) tuple."""
        record = read_fields(vars(value) if is_dataclass(value) else value, _TEXT_FIELDS)
        if not {"prompt", "target"} <= record.keys():
            return cls(*accept_record(prompt=str, target=str)(value, name))
        return cls(**record)

    @property
    def name_forms(self) -> set[str]:
        given = [str(self.subject), *self.aliases]
        shortened = {form for form in names.list_short_forms(given) if set(form.split()) - FUNCTION_WORDS}
        return {*map(names.normalize_name, given), *shortened}

    @property
    def statement(self) -> str:
        """The prompt with its answer, as a sentence."""
        text = self.prompt + add_leading_space(self.prompt, self.target)
        return text if text.endswith((".", "!", "?")) else f"{text}."

    @functools.cached_property
    def query(self) -> Query:
        words = names.split_words(self.prompt)
        return extract_query(self.prompt, words, self._find_mention(words), str(self.subject))

    @property
    def has_number_answer(self) -> bool:
        """Whether the answer is a date or a quantity, by the question if that tells."""
        if self.query.asks_number is not None:
            return self.query.asks_number
        words = names.split_words(self.target)
        return 2 * sum(word.key[0].isdigit() or word.key in _NUMBER_WORDS for word in words) >= len(words)

    def _find_mention(self, words: Sequence[names.Word]) -> names.Mention:
        forms = self.name_forms
        if not (mentions := [span for span in names.list_spans(words) if span.name in forms]):
            raise InputError(f"the subject {self.subject!r} is not in the prompt {self.prompt!r}")
        return names.remove_nested_mentions(mentions)[-1]


def _parse_text(text: str, field: str) -> str:
    limits.check_count(len(text), MAX_CHARACTERS, f"characters in a correction's {field}")
    if not (stripped := strip_word(text)):
        raise InputError(f"the correction's {field} is empty")
    try:
        stripped.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the correction's {field} is not valid Unicode at character {error.start}"
        ) from None
    return stripped


def _parse_name(name: str, field: str) -> str:
    name = _parse_text(name, field)
    if not (word_count := len(names.split_words(name))):
        raise InputError(f"the correction's {field} {name!r} has no letter or digit")
    limits.check_count(word_count, names.MAX_NAME_WORDS, f"words in a correction's {field}")
    return name
