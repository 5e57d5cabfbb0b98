"""The public `Intervention` and `score_continuations`, against llama-cpp-python and plain numpy."""

import llama_cpp
import numpy as np
import pytest
import tiny
from conftest import assert_close
from scipy import special

import steer
from steer import Add, HookPoint, Intervention, Replace, ScoreRequest, Site, Steering

HOT, COLD = " the hot dog was", " the cold dog was"


def apply_interventions(*interventions):
    return Steering(interventions=interventions)


def test_a_vector_is_one_addition_for_each_layer(model, vector):
    additions = [
        Intervention(HookPoint(Site.RESID, layer), Add(row)) for layer, row in vector.directions.items()
    ]
    assert steer.generate(model, HOT, apply_interventions(*additions)) == steer.generate(model, HOT, vector)


@pytest.mark.parametrize("site", ["resid", "embed", "attn_out", "mlp_out", "heads", "neurons"])
def test_an_addition_changes_only_its_site_and_positions(model, site):
    layer = 0 if site == "embed" else 2
    [clean] = model.capture([HOT], at=steer.ALL, site=site, layers=layer)
    direction = tiny.generate_weight("direction", clean.values.shape[2:])
    steering = apply_interventions(Intervention((site, layer), Add(direction), range(1, 3)))
    [steered] = model.capture([HOT], at=steer.ALL, site=site, layers=layer, steering=steering)
    assert_close((steered.values - clean.values)[0], np.outer([0, 1, 1, 0], direction))


def test_interventions_apply_in_order_and_to_columns(model):
    class Negate:
        def transform_rows(self, hidden):
            return -hidden

    operations = [Replace([1, 2], columns=range(3, 5)), Negate(), Add(np.ones(32))]
    steering = apply_interventions(*(Intervention(("resid", -1), operation, 3) for operation in operations))
    expected = model.capture([HOT], layers=-1)[0].values.copy()
    expected[..., 3:5] = 1, 2
    assert_close(model.capture([HOT], layers=-1, steering=steering)[0].values, 1 - expected)


def test_replacing_an_embedding_gives_the_other_prompt(model):
    [embedding] = model.token_embeddings(model.encode(" cold"))
    steering = apply_interventions(Intervention(("embed", 0), Replace(embedding), 1))
    assert steer.generate(model, HOT, steering, max_tokens=8) == steer.generate(model, COLD, max_tokens=8)
    assert steer.generate(model, HOT, max_tokens=8) != steer.generate(model, COLD, max_tokens=8)


def test_positions_continue_into_the_generated_tokens(model, vector):
    """Position 5 is the second generated token, which predicts the third."""
    addition = Intervention(("resid", 3), Add(10 * vector.directions[3]), 5)
    clean, steered = (
        steer.generate(model, HOT, each, max_tokens=3).tokens
        for each in (None, apply_interventions(addition))
    )
    assert (steered[:2], steered[2] != clean[2]) == (clean[:2], True)


class DropColumn:
    def transform_rows(self, hidden):
        return hidden[:, 1:]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Intervention(("logits", 0), Add([1])), "hook_point must be at one of the sites"),
        (lambda: Intervention(("resid", 4), Add(np.ones(32))), "no layer 4"),
        (lambda: Intervention(("embed", 1), Add(np.ones(32))), "input to block 0"),
        (lambda: Intervention(("resid", 1), Add(np.ones(32)), -1), "positions must be"),
        (lambda: Intervention(("resid", 1), Add([1])), "1 numbers, and the states have 32"),
        (lambda: Intervention(("heads", 1), Add([1])), "1 numbers, and the states have 32"),
        (lambda: Intervention(("resid", 1), Replace([1, 2], range(31, 33))), "2 numbers"),
        (lambda: Intervention(("resid", 1), DropColumn()), r"must return the shape \(4, 32\)"),
    ],
)
def test_an_unusable_intervention_is_refused(model, build, cause):
    with pytest.raises(steer.InputError, match=cause):
        steer.generate(model, HOT, apply_interventions(build()))


def test_scores_match_llama_cpp_python(model, vector):
    requests = [
        ScoreRequest(HOT, "red cat"),
        (HOT, "red dog and"),
        (HOT, model.encode(" red")),
        ScoreRequest(COLD, "marmalade", Steering(0.3 * vector)),
    ]
    llama = llama_cpp.Llama(str(model.path), logits_all=True, verbose=False)
    scores = steer.score_continuations(model, requests)
    for text, scale, score in zip(
        (" red cat", " red dog and", " red", " marmalade"), (0, 0, 0, 0.3), scores, strict=True
    ):
        tokens = model.encode(text)
        (scale * vector).apply_to(llama)
        llama.eval(model.encode(COLD if scale else HOT) + tokens)
        logits = llama.scores[3 : 3 + len(tokens)]
        token_logits = logits[range(len(tokens)), tokens]
        assert score.tokens == tuple(tokens)
        assert_close(score.log_probabilities, token_logits - special.logsumexp(logits, axis=1), 5e-3)
        assert_close(
            score.margins,
            token_logits - [np.delete(*each).max() for each in zip(logits, tokens, strict=True)],
            5e-3,
        )
        np.testing.assert_allclose(score.ranks, 1 + (logits > token_logits[:, None]).sum(1), atol=1)


def test_a_greedy_continuation_has_rank_one_and_a_positive_margin(model, vector):
    steering = Steering(0.5 * vector, cfg=2, bias={"marmalade": 50}, ban=["o"])
    [score] = steer.score_continuations(
        model, [(HOT, steer.generate(model, HOT, steering, max_tokens=9).tokens, steering)]
    )
    assert (score.ranks.tolist(), score.margins.min() > 0, score.least_bias) == ([1] * 9, True, 0)
