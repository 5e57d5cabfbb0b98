"""Whether generated tokens loop."""

from collections import Counter
from collections.abc import Sequence

LOOP_WINDOW_TOKENS = 32  # the prefix that is searched for a loop
MIN_LOOP_REPEATS = 3
_NGRAM_SIZE = 4


def has_repeated_ngram(tokens: Sequence[int]) -> bool:
    """Whether any 4-gram occurs three times in the window."""
    window = tuple(tokens[:LOOP_WINDOW_TOKENS])
    counts = Counter(window[start : start + _NGRAM_SIZE] for start in range(len(window) - _NGRAM_SIZE + 1))
    return max(counts.values(), default=0) >= MIN_LOOP_REPEATS
