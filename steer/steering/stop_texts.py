"""Stop texts. They are matched on bytes, so a match can span tokens, or start or end inside one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from steer.validation import ArgumentError, parse_as


def _parse_stop_texts(value: Any, name: str) -> Sequence[str]:
    texts = [value] if isinstance(value, str) else parse_as(Sequence[str] | None, value, name) or ()
    for text in texts:
        if not text or text.encode(errors="replace").decode() != text:
            raise ArgumentError(name, "text that is valid Unicode and not empty", text)
    return tuple(texts)


type StopTexts = Annotated[str | Sequence[str], _parse_stop_texts]


class StopMatcher:
    """Passes on the bytes before the first stop text, and withholds those that may be the start of one."""

    def __init__(self, stop: StopTexts) -> None:
        self._patterns = [text.encode() for text in stop]
        self.withheld, self.is_matched = b"", False

    def accept_piece(self, piece: bytes) -> bytes:
        """The bytes that `piece` shows to be output. Of several matches, the one that starts first wins."""
        data = self.withheld + piece
        if starts := [start for pattern in self._patterns if (start := data.find(pattern)) >= 0]:
            self.withheld, self.is_matched = b"", True
            return data[: min(starts)]
        end = next((start for start in range(len(data)) if self._is_prefix(data[start:])), len(data))
        self.withheld = data[end:]
        return data[:end]

    def _is_prefix(self, data: bytes) -> bool:
        return any(pattern.startswith(data) for pattern in self._patterns)

    def filter_pieces(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """The output of a whole generation, of which only the last piece can complete a stop text."""
        yield from map(self.accept_piece, pieces)
        yield self.withheld
