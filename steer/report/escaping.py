"""Escaping of model and user text, for every output format."""

import re

# Control codes, direction overrides, lone surrogates, and the two characters that XML forbids.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def _escape_character(character: str) -> str:
    return character.encode("unicode_escape").decode()


def escape_control_characters(text: str) -> str:
    """Escape multi-line text. Newlines and tabs are kept."""
    return _UNSAFE.sub(lambda match: _escape_character(match[0]), text)


def escape_line(text: str) -> str:
    """Escape text so that it occupies one line."""
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")


def escape_token(token: str) -> str:
    """Escape one token, so that spaces, unprintable characters and an empty token are visible."""
    characters = (
        character if character.isprintable() else _escape_character(character) for character in token
    )
    return "".join(characters).replace(" ", "␣") or "∅"
