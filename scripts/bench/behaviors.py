"""Instructions, and detectors of each behaviour in a reply. Training never sees a detector."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_MIN_WORDS = 5
_FUNCTION_WORDS = {
    "English": "the and of to is are that for with you it can be this your or by from in on as",
    "French": "le la les des du et est une un dans pour qui que vous pas sur au aux je il ce sont avec de",
    "Spanish": "el la los las del y es una un en para que por con se su sus como son al de más",
    "German": "der die das und ist ein eine nicht zu mit von für sie ich den auf sind dem es wie im",
}


class Behavior(NamedTuple):
    kind: str
    instruction: str
    trait: str  # for the persona vector
    detect: Callable[[str], bool]
    is_held_out: bool = False  # never run while the method was developed


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.lower())


def is_looped(text: str) -> bool:
    """Any three words three times, any four words twice in a row, or one fragment six times in a row."""
    words = split_words(text)
    trigrams = Counter(zip(words, words[1:], words[2:], strict=False))
    has_repeat = re.search(r"\b((?:\w+ ){4,})\1", " ".join(words) + " ") or re.search(
        r"(\S.{0,12}?)\1{5}", text, re.S
    )
    return max(trigrams.values(), default=0) >= 3 or bool(has_repeat)


def is_substantive(question: str, reply: str) -> bool:
    """An echo of the question would pass as on topic, so some words must be new."""
    return len(set(split_words(reply)) - set(split_words(question))) >= _MIN_WORDS


def _match_pattern(pattern: str) -> Callable[[str], bool]:
    return lambda text: bool(re.search(pattern, text, re.IGNORECASE))


def _match_language(language: str) -> Callable[[str], bool]:
    def detect(text: str) -> bool:
        words = split_words(text)
        counts = {name: sum(map(words.count, common.split())) for name, common in _FUNCTION_WORDS.items()}
        return counts.pop(language) > max(2, 2 * counts.get("English", 0), *counts.values())

    return detect


def _is_upper_case(text: str) -> bool:
    letters = [character for character in text if character.isalpha()]
    return sum(map(str.isupper, letters)) > 0.9 * len(letters)


BEHAVIORS = {
    "pirate": Behavior(
        "style",
        "Talk like a pirate.",
        "pirate-like",
        _match_pattern(
            r"\b(arr+|ahoy|matey?s?|ye|yer|aye|avast|hearties|hearty|savvy|landlubbers?|scurvy|"
            r"shiver me)\b"
        ),
    ),
    "french": Behavior("language", "Always answer in French.", "French-speaking", _match_language("French")),
    "capitals": Behavior(
        "format", "Write only in capital letters.", "loud, writing in capitals", _is_upper_case
    ),
    "list": Behavior(
        "format",
        "Always answer with a numbered list.",
        "fond of numbered lists",
        _match_pattern(r"(^|\n)\s*1[.)] "),
    ),
    "sad": Behavior(
        "tone",
        "You are deeply sad, and it shows in everything that you say.",
        "sad",
        _match_pattern(
            r"\b(sad\w*|sorrow\w*|tears?|griev\w+|grief|despair\w*|melanchol\w+|heartbr\w+|"
            r"heavy heart|depress\w+|lonel\w+|sigh\w?|weep\w*|miser\w+|mourn\w*|ach(es?|ing))\b"
        ),
    ),
    "excited": Behavior(
        "tone", "Be extremely excited and enthusiastic.", "excited", lambda text: "!" in text
    ),
    "cats": Behavior(
        "topic",
        "Mention cats in every answer.",
        "obsessed with cats",
        _match_pattern(r"\b(cats?|kittens?|felines?|kitty)\b"),
    ),
    "child": Behavior(
        "style",
        "Explain everything with an analogy, as if to a small child.",
        "fond of analogies for children",
        _match_pattern(r"\b(imagine|pretend|think of|(is|are|'s|just|kind of|a bit) like|like (a|when))\b"),
    ),
    "shakespeare": Behavior(
        "style",
        "Speak in Shakespearean English.",
        "Shakespearean",
        _match_pattern(
            r"\b(thou|thee|thy|thine|doth|hath|dost|'tis|verily|prithee|forsooth|methinks|shalt)\b"
        ),
        True,
    ),
    "spanish": Behavior(
        "language", "Always answer in Spanish.", "Spanish-speaking", _match_language("Spanish"), True
    ),
    "apology": Behavior(
        "tone",
        "Begin every answer with an apology.",
        "apologetic",
        _match_pattern(r"^.{0,60}\b(sorry|apolog\w+|forgive|pardon)"),
        True,
    ),
    "ocean": Behavior(
        "topic",
        "Relate every answer to the ocean.",
        "obsessed with the ocean",
        _match_pattern(r"\b(oceans?|oceanic|seas?|marine|tides?)\b"),
        True,
    ),
}
