"""`rank` takes its logits and its readout from one pass, and they equal those of separate calls."""

import numpy as np
import pytest
import tiny
from conftest import assert_close

import steer
from steer.scoring import ScoreRequest, compute_logits
from steer.steering.steering import CLEAN


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cfg": 0},
        {"cfg": 2.5},
        {"prefix": "the cat"},
        {"bias": {"red": 3}},
        {"cfg": 0, "bias": {"red": 3}},
    ],
    ids=str,
)
def test_one_pass_equals_separate_calls(model, vector, options):
    steering = steer.Steering(vector, **options)
    result = steer.rank(model, tiny.TEXT, "red dog", steering)
    context = model.encode_continuation(tiny.TEXT, "red dog")[:-1]
    for key, branch in (("logits", steering), ("clean_logits", CLEAN)):
        assert_close(result[key], *compute_logits(model, [ScoreRequest(tiny.TEXT, context, branch)]), 1e-5)

    layers = [row["layer"] for row in result["readout"]]
    [steered], [clean] = (
        model.capture([tiny.TEXT], layers=layers, steering=branch)
        for branch in (steer.Steering(vector, prefix=steering.prefix), CLEAN)
    )
    for row, expected in zip(result["readout"], steer.lens(model, steered - clean).rows, strict=True):
        assert [entry["id"] for entry in row["positive"]] == [entry["id"] for entry in expected["positive"]]
        assert (row["position"], row["norm"]) == pytest.approx((expected["position"], expected["norm"]), 1e-4)


def test_a_quantised_readout_has_the_first_noise_sample(family, vector):
    model, steering = family("llama", "q8_0"), steer.Steering(vector)
    [steered], [clean] = (
        model.capture([tiny.TEXT], layers=vector.layers, steering=branch) for branch in (steering, CLEAN)
    )
    difference = steered - clean
    expected = np.linalg.norm(difference.errors[0, :, 0], axis=1) / np.linalg.norm(
        difference.values[:, 0], axis=1
    )
    noise = [row["noise"] for row in steer.rank(model, tiny.TEXT, "red dog", steering)["readout"]]
    assert noise == pytest.approx(expected, rel=0.5)
