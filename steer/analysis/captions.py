"""Titles and notes that state which prompts, positions and tokens an analysis used."""

from collections.abc import Sequence

from steer import prompts
from steer.model import Model
from steer.states import Source, States
from steer.words import CONTEXT_TOKENS, Word, tokenize_word

_MAX_LISTED_SOURCES = 3


def _describe_sources(sources: Sequence[Source]) -> str:
    if len(sources) == 1:
        return prompts.quote_suffix("".join(sources[0].tokens))
    return f"the mean of {len(sources)} prompts"


def build_title(name: str, states: States) -> str:
    title = f"{name}: {_describe_sources([source for source in states.sources if source.weight > 0])}"
    subtracted = [source for source in states.sources if source.weight <= 0]
    return f"{title} minus {_describe_sources(subtracted)}" if subtracted else title


def _describe_positions(source: Source) -> str:
    start, end = source.positions[0], source.positions[-1]
    positions = f"position {end}" if start == end else f"positions {start}-{end}"
    return (
        f"{positions} ({source.tokens[end]!r}) of the {len(source.tokens)} tokens {'|'.join(source.tokens)!r}"
    )


def build_alignment_notes(states: States) -> list[str]:
    """State which positions were compared, if the first prompt and another differ in length."""
    first = states.sources[0]
    unequal = [source for source in states.sources if len(source.tokens) != len(first.tokens)]
    if not unequal:
        return []
    others = list(map(_describe_positions, unequal[:_MAX_LISTED_SOURCES]))
    if omitted_count := len(unequal) - len(others):
        others.append(f"and {omitted_count} more")
    return [f"The prompts differ in length. Compared {_describe_positions(first)} with {'; '.join(others)}."]


def tokenize_words(
    model: Model, states: States, words: Sequence[Word], position: int = -1
) -> list[list[int]]:
    """Each word's tokens as it would follow `position`, by default the last one that was captured."""
    tokenizer, stop = model.tokenizer, 1 + (states.positions[-1] if position < 0 else position)
    context = tokenizer.encode("".join(states.tokens[max(0, stop - CONTEXT_TOKENS) : stop])) if words else []
    return [tokenize_word(tokenizer, word, context) for word in words]


def build_tracking_notes(model: Model, states: States, words: Sequence[Word]) -> list[str]:
    """A note for each of `words` that has several tokens."""
    return [
        f"{word!r} is the tokens {prompts.format_tokens(model.tokenizer, tokens)!r}; the first is tracked."
        for word, tokens in zip(words, tokenize_words(model, states, words), strict=True)
        if len(tokens) > 1
    ]
