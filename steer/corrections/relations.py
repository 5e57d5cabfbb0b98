"""The built-in relations, on which each model's matching is calibrated. They are model-written."""

from typing import NamedTuple

from steer import data


class Relation(NamedTuple):
    answer: str  # one that would fit
    phrasings: tuple[str, ...]  # questions and sentence stems that ask for it, with X for the subject


def load_relations() -> list[Relation]:
    rows = (line.split("|") for line in data.read_lines("relations.txt"))
    return [Relation(answer, tuple(phrasings)) for answer, *phrasings in rows]
