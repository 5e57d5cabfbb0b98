"""Words as tokens. Targets, tracked words, word sets and biases all go through `tokenize_continuation`."""

import re
import unicodedata
from collections.abc import Sequence

from steer.backend.tokenizer import Tokenizer
from steer.errors import InputError

type Word = str | int

CONTEXT_TOKENS = 32  # tokenizers split at word boundaries first, so earlier tokens cannot affect a word
WHITESPACE = " \t\r\n\v\f\xa0\u1680\u2028\u2029\u202f\u205f\u3000\u200b\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_NO_BREAK_SPACES = re.compile("[\xa0\u2007\u202f]")
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "IDEOGRAPHIC", "FULLWIDTH")


def add_leading_space(before: str, after: str) -> str:
    """`after`, with the space that running text has between `before` and it."""
    if not before or not after:
        return after
    closes = re.match(r"""[\s,;:!?)\]}'’”%]|[./-](?![A-Z0-9])""", after)  # but -5 and .NET are words
    opens = re.search(r"""([\s(\[{“‘$/-]|(^|\s)["'])\Z""", before[-2:])
    is_unspaced_script = unicodedata.name(before[-1], "").startswith(UNSPACED_SCRIPTS)
    return after if closes or opens or is_unspaced_script else f" {after}"


def strip_word(word: str) -> str:
    """`word` without surrounding whitespace, and with plain spaces inside."""
    return _NO_BREAK_SPACES.sub(" ", word.strip(WHITESPACE))


def format_continuation(tokenizer: Tokenizer, context: Sequence[int], word: str) -> str:
    """The text that `word` adds after the `context` tokens.

    Surrounding whitespace is dropped, except for what selects a spelling: leading newlines, one leading
    space, or indentation at the start of a line. A word that is only whitespace is kept.
    """
    if not (stripped := strip_word(word)):
        return word
    before = "" if tokenizer.is_markup_token(context[-1]) else tokenizer.decode(context[-2:])
    leading = word[: len(word) - len(word.lstrip(" \t\n"))]
    if "\n" not in leading and not before.endswith("\n"):
        leading = " " if " " in leading else ""
    return add_leading_space(before, leading + stripped)


def tokenize_continuation(tokenizer: Tokenizer, context: Sequence[int], word: Word) -> list[int]:
    """The tokens of `word` as it follows the `context` tokens. An integer is a token id."""
    if isinstance(word, int):
        return [tokenizer.validate_token(word)]
    if not word:
        raise InputError("the target is empty")
    text = tokenizer.decode(context[-CONTEXT_TOKENS:])
    before, whole = (
        tokenizer.encode(text),
        tokenizer.encode(text + format_continuation(tokenizer, context, word)),
    )
    if whole[: len(before)] != before or len(whole) == len(before):
        raise InputError(
            f"the target {word!r} merges with the prompt's last token, {tokenizer.get_label(context[-1])!r}; "
            "move that text from the end of the prompt to the start of the target"
        )
    return whole[len(before) :]


def tokenize_word(tokenizer: Tokenizer, word: Word, context: Sequence[int] = ()) -> list[int]:
    """The tokens of `word` after `context`; in running text if there is no context, or it merges with it."""
    if context:
        try:
            return tokenize_continuation(tokenizer, context, word)
        except InputError:
            pass
    return tokenize_continuation(tokenizer, tokenizer.encode("the"), word)
