"""Each model's relation keys and thresholds, fitted on the built-in relations and cached.

A key is a state with the differences between phrasings of one relation whitened away. A phrasing matches a
fact if `cosine of their keys + RECALL_WEIGHT * recall` passes a threshold, which is set from how similar this
model finds phrasings of different relations.
"""

import contextlib
import io
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steer import files, progress
from steer.arrays import Array, normalize_rows
from steer.corrections.evidence import EvidenceReader, RecallTest
from steer.corrections.relations import load_relations

CALIBRATION_VERSION = "1"  # part of the cache key: increment it when the relations or the prompts change
RECALL_WEIGHT = 0.05  # per nat

_READ_ERRORS = (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile)  # missing or damaged
_RIDGE = 0.7  # times the mean variance within a relation
_MATCH_QUANTILE = 0.98
_SAME_FACT_QUANTILE = 0.997
_RECALL_TEST_COUNT = 64
_EXAMPLE_SUBJECT = "Corin Vale"


@dataclass(frozen=True)
class Calibration:
    mean: Array  # (width)
    axes: Array  # (axis, width): the principal axes of the variance within relations
    shrinkage: Array  # (axis)
    match_threshold: float = 0.0
    same_fact_threshold: float = 0.0  # on the cosine alone

    def compute_keys(self, states: Array) -> Array:
        centered = states - self.mean
        return normalize_rows(centered - (centered @ self.axes.T * self.shrinkage) @ self.axes)


def load_calibration(reader: EvidenceReader, path: Path) -> Calibration:
    """The calibration cached at `path`, or else a new one, which is cached there."""
    with contextlib.suppress(*_READ_ERRORS), path.open("rb") as file, np.load(file) as arrays:
        return Calibration(**{name: array[()] for name, array in arrays.items()})
    progress.logger.warning("calibrating corrections, which is done once for each model")
    calibration = _fit_calibration(reader)
    np.savez(buffer := io.BytesIO(), **vars(calibration))
    files.write_cache_record(path, buffer.getvalue())
    return calibration


def _fit_calibration(reader: EvidenceReader) -> Calibration:
    relations = load_relations()
    phrasings = [*relation.phrasings for relation in relations]
    labels = np.repeat(range(len(relations)), [len(relation.phrasings) for relation in relations])
    states = reader.compute_states(phrasings)
    centroids = np.stack([states[labels == label].mean(0) for label in range(len(relations))])
    _, singular_values, axes = np.linalg.svd(states - centroids[labels], full_matrices=False)
    variances = singular_values**2
    ridge = _RIDGE * variances.mean() + np.finfo(np.float32).tiny
    calibration = Calibration(states.mean(0), axes, 1 - np.sqrt(ridge / (variances + ridge)))

    keys = calibration.compute_keys(states)
    taught_indices, asked_indices = np.nonzero(labels[:, None] != labels)
    cosines = (keys @ keys.T)[taught_indices, asked_indices]
    match_cosine, same_fact_cosine = np.quantile(cosines, [_MATCH_QUANTILE, _SAME_FACT_QUANTILE])
    # How readily a model repeats an answer where it does not belong is measured on the borderline pairs.
    borderline = np.argsort(abs(cosines - match_cosine), kind="stable")[:_RECALL_TEST_COUNT]
    tests = [
        RecallTest(phrasings[taught], relations[labels[taught]].answer, phrasings[asked], _EXAMPLE_SUBJECT)
        for taught, asked in zip(taught_indices[borderline], asked_indices[borderline], strict=True)
    ]
    return replace(
        calibration,
        match_threshold=match_cosine + RECALL_WEIGHT * reader.compute_recalls(tests).mean(),
        same_fact_threshold=same_fact_cosine,
    )
