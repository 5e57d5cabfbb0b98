"""Which stored corrections a prompt asks for, judged by one model."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steer.arrays import Array
from steer.corrections.calibration import RECALL_WEIGHT, Calibration, load_calibration
from steer.corrections.candidates import Candidate, is_taught_prompt
from steer.corrections.correction import Correction
from steer.corrections.evidence import EvidenceReader, RecallTest
from steer.corrections.names import normalize_name

_MAX_CACHED_ITEMS = 2**13


@dataclass(frozen=True)
class CorrectionMatch:
    """A correction that a prompt asks for.

    Attributes:
        correction: The stored `Correction`.
        score: From 0, at the model's threshold, to 1 for the taught prompt.
        is_answered: Whether the prompt already holds the target, which is then not forced.
    """

    correction: Correction
    score: float
    is_answered: bool = False

    def __str__(self) -> str:
        correction = self.correction
        return f"Correction {correction.id} matches, with the score {self.score:.2f}: {correction.statement}"


class _BatchCache[KeyT: Hashable]:
    """Caches a function of many keys. The keys that are missing are computed in one call."""

    def __init__(self, compute_values: Callable[[Sequence[KeyT]], Iterable[Any]]) -> None:
        self._compute_values, self._values = compute_values, dict[KeyT, Any]()

    def get_values(self, keys: Iterable[KeyT]) -> dict[KeyT, Any]:
        cached = self._values
        values = {key: cached.get(key) for key in keys}
        if missing := [key for key, value in values.items() if value is None]:
            values.update(zip(missing, self._compute_values(missing), strict=True))
            # Not cleared in place, since another thread may be reading it.
            self._values = cached if len(cached) < _MAX_CACHED_ITEMS else {}
            self._values.update(values)
        return values


class CorrectionMatcher:
    """Keys are computed when a prompt first mentions their subject, so the store's size costs nothing."""

    def __init__(self, reader: EvidenceReader, calibration_path: Path) -> None:
        self._get_calibration: Callable[[], Calibration] = functools.cache(
            functools.partial(load_calibration, reader, calibration_path)
        )
        get_calibration = self._get_calibration  # a closure over `self` would make a reference cycle
        self._keys = _BatchCache[str](
            lambda phrasings: get_calibration().compute_keys(reader.compute_states(phrasings))
        )
        self._recalls = _BatchCache[RecallTest](reader.compute_recalls)

    def match_prompts(self, groups: Sequence[Sequence[Candidate]]) -> list[list[CorrectionMatch]]:
        """For each prompt's candidates, the distinct corrections that they ask for."""
        outcomes = iter(self._match_candidates([*group for group in groups]))
        matches = (filter(None, itertools.islice(outcomes, len(group))) for group in groups)
        return [list({match.correction.id: match for match in group}.values()) for group in matches]

    def _match_candidates(self, candidates: Sequence[Candidate]) -> list[CorrectionMatch | None]:
        """The correction that each candidate asks for, if any. They share the model's batches."""
        undecided = [each for each in candidates if len(each.corrections) > 1 or not _find_taught(each)]
        keys = self._keys.get_values(
            phrasing
            for query, corrections in undecided
            for phrasing in (*query.phrasings, *map(_get_phrasing, corrections))
        )
        cosines = [{} if _find_taught(each) else self._compare_keys(each, keys) for each in candidates]
        recalls = self._recalls.get_values(test for group in cosines for _, test in group)
        matches: list[CorrectionMatch | None] = []
        for candidate, group in zip(candidates, cosines, strict=True):
            scores = [(1.0, correction) for correction in _find_taught(candidate)]
            for (correction, test), cosine in group.items():
                threshold = self._get_calibration().match_threshold
                scores.append(
                    ((cosine + RECALL_WEIGHT * recalls[test] - threshold) / (1 - threshold), correction)
                )
            score, best = max(scores, key=lambda each: (each[0], each[1].id), default=(0.0, None))
            if best and score > 0:
                newest = self._find_newest(best, candidate.corrections, keys)
                is_answered = score < 1 and _holds_target(candidate, newest)
                matches.append(CorrectionMatch(newest, round(float(score), 3), is_answered))
            else:
                matches.append(None)
        return matches

    def _compare_keys(
        self, candidate: Candidate, keys: dict[str, Array]
    ) -> dict[tuple[Correction, RecallTest], float]:
        """The cosine of each pair that could still pass the threshold, since a recall is at most 0."""
        return {
            (each, RecallTest(_get_phrasing(each), each.target, phrasing, str(each.subject))): cosine
            for each in candidate.corrections
            for phrasing in candidate.query.phrasings
            if (cosine := float(keys[phrasing] @ keys[_get_phrasing(each)]))
            > self._get_calibration().match_threshold
        }

    def _find_newest(
        self, best: Correction, others: Sequence[Correction], keys: dict[str, Array]
    ) -> Correction:
        """`best`, or the newest of `others` that rewords it."""
        for other in reversed(others):
            if (
                other.id > best.id
                and other.query.qualifiers == best.query.qualifiers
                and other.has_number_answer == best.has_number_answer
            ):
                cosine = keys[_get_phrasing(other)] @ keys[_get_phrasing(best)]
                if cosine > self._get_calibration().same_fact_threshold:
                    return other
        return best


def _get_phrasing(correction: Correction) -> str:
    return correction.query.phrasings[-1]


def _find_taught(candidate: Candidate) -> list[Correction]:
    return [each for each in candidate.corrections if is_taught_prompt(candidate.query, each.query)]


def _holds_target(candidate: Candidate, correction: Correction) -> bool:
    return f" {normalize_name(correction.target)} " in f" {' '.join(candidate.query.keys)} "
