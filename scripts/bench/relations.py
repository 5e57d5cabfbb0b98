"""Counterfactual cases from the relation files of Hernandez et al. (github.com/evandez/relations, MIT)."""

import itertools
import json
import random
from pathlib import Path

import steer


def build_counterfactual_cases(directory: Path, count: int, seed: int) -> list[steer.Case]:
    """Each case gives a subject another subject's object. The relations are interleaved."""
    rng, cases_by_relation = random.Random(seed), []
    for path in sorted(directory.glob("*.json")):
        relation = json.loads(path.read_text(encoding="utf-8"))
        samples = rng.sample(relation["samples"], len(relation["samples"]))
        objects = sorted({sample["object"] for sample in samples})
        cases_by_relation.append(
            [
                steer.Case(
                    rng.choice(relation["prompt_templates"]).format(sample["subject"]).strip(),
                    rng.choice([other for other in objects if other != sample["object"]]),
                )
                for sample in samples
            ]
        )
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*cases_by_relation))
    return [case for case in interleaved if case is not None][:count]
