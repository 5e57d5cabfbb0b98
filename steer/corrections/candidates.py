"""The corrections whose subject a prompt mentions. No model is involved, so most prompts end here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steer.corrections import names
from steer.corrections.correction import Correction
from steer.corrections.queries import Query, extract_query, is_complete_sentence
from steer.corrections.store import Corrections

_MAX_MENTIONS = 8  # the last ones of a message
_OPEN_TEXT_CHARACTERS = 2000  # the end of a running text, which holds its last sentence


class Candidate(NamedTuple):
    """One mention: what is asked there, and the subject's corrections that could answer it, oldest first."""

    query: Query
    corrections: Sequence[Correction]


def find_candidates(store: Corrections, text: str, *, is_message: bool) -> list[Candidate]:
    """In a chat message, any sentence may ask. In running text, only the one that is being completed."""
    text = text if is_message else text[-_OPEN_TEXT_CHARACTERS:]
    words = names.split_words(text)
    spans = list(names.list_spans(words))
    stored = store.find_by_names({span.name for span in spans})
    candidates = []
    for mention in names.remove_nested_mentions(span for span in spans if span.name in stored):
        corrections = stored[mention.name]
        query = extract_query(text, words, mention, str(corrections[-1].subject))
        if is_message and not is_complete_sentence(
            phrasing := query.phrasings[-1]
        ):  # a stem, or a terse question
            query = replace(query, phrasings=(*query.phrasings, f"{phrasing}?"))
        if compatible := [each for each in corrections if _is_compatible(query, each, is_message)]:
            candidates.append(Candidate(query, compatible))
    return candidates[-_MAX_MENTIONS:]


def is_taught_prompt(query: Query, taught: Query) -> bool:
    """Whether `query` is `taught`, apart from letter case, spacing and final punctuation."""
    return names.normalize_sentence(taught.phrasings[-1]) in map(names.normalize_sentence, query.phrasings)


def _is_compatible(query: Query, correction: Correction, is_message: bool) -> bool:
    """A model's states barely tell names or numbers apart, or when from where, so the text decides those."""
    taught = correction.query
    if not (is_message or query.is_open or query.phrasings[-1] == taught.phrasings[-1]):
        return False
    # Another name may be incidental. But beside everyday words, it is what the sentence is about.
    binding = {key for key in query.qualifiers if key.isdigit() or query.is_common}
    return is_taught_prompt(query, taught) or (
        taught.qualifiers <= set(query.keys)
        and binding <= set(taught.keys)
        and query.asks_number in (None, correction.has_number_answer)
        and (taught.is_partial or not query.is_partial)
    )
