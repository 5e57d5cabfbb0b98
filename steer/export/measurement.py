"""How far an export's predictions are from the steered model's, on held-out text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import progress
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, compute_kl_divergence
from steer.export.corpus import Text
from steer.interventions import Intervention
from steer.model import Model
from steer.scoring import ScoreRequest, compute_logits
from steer.steering.steering import CLEAN, Steering

_MIN_LOGIT = -1e9  # a suppressed token's is -inf, which would make the divergence NaN
_PERTURBATION = (
    1e-3  # relative: too small to change a prediction, yet enough to change how later blocks round
)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Mean KL divergences from the steered model, in nats per token."""

    kl: float  # to the export
    effect: float  # to the clean model
    noise: float  # to itself, rounded differently
    token_count: int

    @property
    def error(self) -> float:
        """The divergence beyond rounding noise, as a fraction of the effect."""
        return (self.kl - self.noise) / self.effect


class _PerturbRounding:
    cache_key = b"perturb rounding"

    def transform_rows(self, hidden: Array) -> Array:
        return hidden * (1 + _PERTURBATION * np.cos(np.arange(hidden.shape[1], dtype=np.float32)))


def measure_export(
    model: Model,
    steering: Steering,
    exported_model: Model,
    exported_steering: Steering,
    texts: Sequence[Text],
) -> Measurement:
    """Compare `model` under `steering` with `exported_model` under `exported_steering`."""

    def score_texts(scored_model: Model, applied: Steering) -> Iterator[Array]:
        requests = (ScoreRequest(*text, applied) for text in texts)
        for logits in compute_logits(scored_model, requests, exact=False):
            yield np.maximum(logits, _MIN_LOGIT)

    perturbation = Intervention(HookPoint(Site.RESID, 0), _PerturbRounding())
    rows = zip(
        score_texts(model, steering),
        score_texts(exported_model, exported_steering),
        score_texts(model, CLEAN),
        score_texts(model, replace(steering, interventions=[perturbation])),
        strict=True,
    )
    divergences = []
    with progress.track_task("measuring the export", len(texts)) as advance:
        for steered, *others in rows:
            divergences.append([compute_kl_divergence(steered, other) for other in others])
            advance(1)
    by_token = np.concatenate(divergences, axis=1)
    kl, effect, noise = by_token.mean(1).tolist()
    return Measurement(kl=kl, effect=effect, noise=noise, token_count=by_token.shape[1])
