import numpy as np
import pytest
import tiny
from conftest import assert_close
from sklearn.linear_model import LogisticRegression

import steer
from steer.analysis import gate, readout
from steer.analysis.metric import Metric, measure_interventions
from steer.arrays import compute_cosine, log_softmax, normalize_rows
from steer.interventions import Add, Intervention, Replace

HOT, COLD, RED = (f" the {word} dog was" for word in ("hot", "cold", "red"))
W_U = tiny.generate_weight("lm_head.weight", [tiny.VOCAB_SIZE, 32])


def get_ids(entries):
    return [entry["id"] for entry in entries]


def test_the_lens_is_the_difference_times_w_u(model):
    hot, cold = model.capture([HOT, COLD])
    result = steer.lens(model, hot - cold, top=3, track=["cat"])
    [cat] = model.encode(" cat")
    for row, difference in zip(result.rows, (hot.values - cold.values)[:, 0], strict=True):
        scores = difference @ W_U.T
        assert get_ids(row["positive"]) == np.argsort(-scores)[:3].tolist()
        assert get_ids(row["negative"]) == np.argsort(scores)[:3].tolist()
        assert [entry["rank"] for entry in row["positive"] + row["negative"]] == [1, 2, 3, 320, 319, 318]
        [tracked] = row["tracked"]
        assert (tracked["rank"], tracked["score"]) == (
            1 + np.count_nonzero(scores > scores[cat]),
            pytest.approx(scores[cat], rel=1e-4),
        )
        log_term = 2 * np.log(2 * model.n_vocab)
        f_star = log_term / (model.width + log_term)
        assert tracked["energy"] == pytest.approx(
            compute_cosine(difference, W_U[cat]) ** 2 / f_star, rel=1e-3
        )
        assert tracked["visibility"] == pytest.approx(tracked["energy"] * f_star / result["bar"])
        assert (row["norm"], row["noise"], row["position"]) == (
            pytest.approx(np.linalg.norm(difference)),
            None,
            3,
        )
    assert result.rows[1]["coherence"] == pytest.approx(compute_cosine(*result["values"][:2, 0]))


def test_swapping_a_pair_swaps_the_poles_and_a_prompt_minus_itself_is_zero(model):
    forward, backward, zero = (
        steer.contrast(model, *pair).rows[2] for pair in ((HOT, COLD), (COLD, HOT), (HOT, HOT))
    )
    assert get_ids(forward["positive"]) == get_ids(backward["negative"])
    assert (zero["norm"], zero["positive"], zero["signal"]) == (0, [], False)


def test_the_logit_lens_normalises_each_layer_by_its_own_scale(model):
    [states] = model.capture([HOT])
    for row, [state] in zip(steer.logit_lens(model, states).rows, states.values, strict=True):
        logits = (
            state / np.sqrt((state**2).mean()) * tiny.generate_weight("model.norm.weight", [32])
        ) @ W_U.T
        assert row["positive"][0]["score"] == pytest.approx(logits.max(), rel=1e-3)


def test_triangulation_averages_and_reports_agreement(model):
    hot, cold, red = model.capture([HOT, COLD, RED])
    result = steer.contrast(model, HOT, [COLD, RED])
    assert_close(result["values"], hot.values - (cold.values + red.values) / 2)
    expected = compute_cosine((hot - cold).values, (hot - red).values)[:, 0]
    assert_close([row["agreement"] for row in result.rows], expected)
    assert_close([row["cosine"] for row in result["cosines"]], expected)


def test_a_baseline_is_truncated_to_the_prompts_length(model):
    hot, *truncated_baselines = model.capture([HOT, " cat was red and", " blue cat the cat"])
    result = steer.contrast(model, HOT, baseline=[" cat was red and hot", " blue cat", " the cat"])
    assert_close(result["values"], (hot - steer.mean(truncated_baselines)).values)
    assert len(steer.contrast(model, HOT, baseline="prose")["states"].sources) == 101
    with pytest.raises(steer.InputError, match="too little text"):
        steer.contrast(model, HOT, baseline=[" cat"])


def test_by_position_shows_where_the_prompts_diverge(model):
    result = steer.contrast(model, HOT, COLD, by="position")
    assert (result["norm"] > 0).tolist() == [[False, True, True, True]] * 4
    assert not steer.contrast(model, HOT, [COLD, RED, " the cat dog was"], by="position")["norm"][:, 0].any()
    assert result["rules"]["same_current_token"]
    assert not steer.contrast(model, HOT, COLD, at="hot")["rules"]["same_current_token"]
    assert "share no preamble" in result.notes[0]


def test_unequal_lengths_add_an_alignment_note_and_a_shift_control(model):
    longer = " the red and cold dog was"
    result = steer.contrast(model, HOT, longer, by="position", layers=2)
    assert [row["position"] for row in result.rows] == [2, 3]
    assert "4 tokens ' the| hot| dog| was'" in result.notes[0]
    assert "positions 4-5 (' was') of the 6 tokens ' the| red| and| cold| dog| was'" in result.notes[0]
    hot, padded = model.capture([HOT, model.encode("\n") * 2 + model.encode(HOT)], layers=2)
    assert result.rows[1]["shift"] == pytest.approx(
        np.linalg.norm((hot - padded).values) / result.rows[1]["norm"], rel=1e-3
    )
    with pytest.raises(steer.InputError, match="not aligned"):
        first, second = model.capture([HOT, longer], at=steer.ALL)
        first - second


def test_gate_rejects_most_random_directions_and_accepts_a_w_u_row(model):
    rows = readout.compute_readouts(
        model, np.random.default_rng(9).standard_normal((4000, 32), np.float32), top=20
    )
    assert 0.015 < np.mean([row.signal for row in rows]) <= 0.05
    assert gate.compute_threshold(model.unembedding) > gate.compute_f_star(model.unembedding)
    assert readout.compute_readouts(model, W_U[:1])[0].signal


@pytest.mark.parametrize("top", [1, 10])
def test_a_token_within_the_noise_margin_is_not_signal(model, top):
    rng, energy = np.random.default_rng(0), 1.05 * gate.compute_threshold(model.unembedding)
    other_row = W_U[9]
    direction = energy**0.5 * normalize_rows(W_U[7]) + (1 - energy) ** 0.5 * normalize_rows(
        other_row - normalize_rows(W_U[7]) * (other_row @ normalize_rows(W_U[7]))
    )
    for noise_level, is_signal in ((0.001, True), (3, False)):
        errors = noise_level * normalize_rows(rng.standard_normal((2, 1, 32)))
        [row] = readout.compute_readouts(model, direction[None], errors, top=top, tracked_tokens=[[7]])
        assert row.tracked[0].rank == 2
        assert (row.tracked[0].visibility >= 1, row.noise) == (is_signal, pytest.approx(noise_level))


def test_heads_and_neurons_are_ranked_along_the_direction(model):
    result = steer.contrast(model, HOT, COLD, by="neuron", along="cat", layers=2)
    hot, cold = model.capture([HOT, COLD], site="neurons", layers=2)
    projections = (hot - cold).values[0, 0] * (
        normalize_rows(W_U[model.encode(" cat")[0]])
        @ tiny.generate_weight("model.layers.2.mlp.down_proj.weight", [32, 64])
    )
    assert [row["neuron"] for row in result.rows] == np.argsort(-projections)[:10].tolist()
    assert result["top_ten_share"] == pytest.approx(
        np.sort(projections)[-10:].sum() / projections[projections > 0].sum(), rel=1e-3
    )
    along = [row["along"] for row in steer.contrast(model, HOT, COLD, by="head").rows]
    assert (len(along), along) == (16, sorted(along, reverse=True))


def test_attention_weights_and_their_difference(model):
    result = steer.attention(model, HOT, COLD, at=None)
    assert_close(result["weights"].sum(-1), np.ones((2, 4, 4, 4)))
    assert not np.triu(result["weights"][0, 0, :, 0], 1).any()
    row = result.rows[0]
    assert (
        row["change"]
        == pytest.approx(max(row["difference"], key=abs))
        == pytest.approx(row["weight"] - row["other_weight"])
    )


def compute_log_probability(model, prompt, word):
    return np.log(steer.rank(model, prompt, word).rows[0]["prob"])


@pytest.mark.parametrize("name", ["llama", "gptneox", "lfm2"])
@pytest.mark.parametrize("site", ["resid", "attn_out", "mlp_out", "heads"])
def test_batched_patching_grid_matches_single_cell_runs(family, name, site):
    model = family(name)
    grid = steer.patch(model, HOT, COLD, "cat", site=site)
    assert np.ptp(grid["values"]) > 0.01
    for layer in (1, 2):
        single_cell = steer.patch(model, HOT, COLD, "cat", site=site, at=2, layers=layer)
        assert_close(
            [row["value"] for row in single_cell.rows],
            [row["value"] for row in grid.rows if (row["layer"], row["position"]) == (layer, 2)],
        )


@pytest.mark.parametrize("site", ["resid", "attn_out", "mlp_out", "heads"])
def test_replacing_a_state_with_itself_changes_nothing(model, site):
    tokens, metric = model.encode(HOT), Metric(model, HOT, "cat")
    own_state, other_state = (states.layer(1)[0] for states in model.capture([HOT, COLD], at=2, site=site))
    interventions = [
        None,
        *(Intervention((site, 1), Replace(state), 2) for state in (own_state, other_state)),
    ]
    unpatched, with_own, with_other = measure_interventions(
        model, [(tokens, intervention) for intervention in interventions], metric
    )
    assert with_own == pytest.approx(unpatched, abs=1e-4)
    assert abs(with_other - unpatched) > 1e-2


def test_patching_the_last_state_gives_the_other_run(model):
    result = steer.patch(model, HOT, COLD, "cat", max_tokens=3)
    assert result["values"][-1, -1] == pytest.approx(compute_log_probability(model, COLD, "cat"), abs=1e-3)
    assert result["unpatched"] == pytest.approx(compute_log_probability(model, HOT, "cat"), abs=1e-3)
    assert abs(result["unpatched"] - result["source"]) > 0.1
    assert (
        steer.patch(model, HOT, COLD, "cat", max_tokens=1).rows[-1]["text"]
        == steer.generate(model, COLD, max_tokens=1).text
    )
    # Replacing a state in a middle layer equals adding the difference there.
    hot, cold = model.capture([" the dog hot", " the dog cold"], layers=2)
    [cell] = steer.patch(model, " the dog hot", " the dog cold", "cat", at=-1, layers=2).rows
    intervention = Intervention(("resid", 2), Add((cold - hot).layer(2)[0]), 2)
    [expected] = measure_interventions(
        model, [(model.encode(" the dog hot"), intervention)], Metric(model, " the dog hot", "cat")
    )
    assert cell["value"] == pytest.approx(expected, abs=1e-3)
    assert abs(cell["value"] - compute_log_probability(model, " the dog hot", "cat")) > 0.1
    with pytest.raises(steer.InputError, match=r"4 in ' the\| hot\| dog\| was' and 1 in ' dog'"):
        steer.patch(model, HOT, " dog", "cat")


def test_a_patched_write_changes_the_logits_through_the_final_norm(model):
    """In the last block the MLP's write is added directly before the final norm."""
    hot, cold = model.capture([HOT, COLD], site="mlp_out", layers=-1)
    state = model.capture([HOT], layers=-1)[0].values[0] + (cold - hot).values[0]
    logits = log_softmax(model.unembedding.compute_logits(state)[0])
    cat, dog, red = np.exp(logits[model.encode(" cat dog red")])
    [row] = steer.patch(model, HOT, COLD, (["cat", "dog"], ["red"]), site="mlp_out", at=-1, layers=-1).rows
    assert row["value"] == pytest.approx((cat + dog) / (cat + dog + red), abs=1e-3)


def test_axes_project_and_inject(model):
    words = {"heat": (["hot"], ["cold"]), "colour": (["red", "fried"], ["blue"])}
    result = steer.axes(model, words, template=" the {} dog was", pair=(HOT, COLD), target="cat", layers=-1)
    assert result.rows[0]["projection"] == pytest.approx(result.rows[0]["norm"], rel=1e-4)
    values = {row["injected"]: row["value"] for row in result["injections"]}
    for name in ("heat", "heat+colour", "whole"):
        assert values[name] == pytest.approx(compute_log_probability(model, HOT, "cat"), abs=1e-3)
    assert values["colour"] != pytest.approx(values["whole"], abs=1e-2)


def test_offsets_average_and_can_be_added_or_saved(model):
    pairs = [(HOT, COLD), (" the hot cat was", " the cold cat was")]
    result = steer.offsets(
        model, {"heat": pairs, "back": [pair[::-1] for pair in pairs]}, layers=-1, inject=RED, target="cat"
    )
    hot_dog, cold_dog, hot_cat, cold_cat = model.capture([text for pair in pairs for text in pair], layers=-1)
    assert result.rows[0]["stability"] == pytest.approx(
        compute_cosine((hot_dog - cold_dog).values, (hot_cat - cold_cat).values).item(), abs=1e-4
    )
    assert result["cosines"][0]["cosine"] == pytest.approx(-1)
    vector = steer.ControlVector.from_states(model, result["states"]["heat"])
    for row in result["injections"][:2]:
        assert row["value"] == pytest.approx(
            np.log(steer.rank(model, RED, "cat", steer.Steering(row["scale"] * vector)).rows[0]["prob"]),
            abs=1e-3,
        )


def test_probe_matches_sklearn_logistic_regression(model):
    examples = [(f" the {word} {noun}", noun) for word in tiny.WORDS[:10] for noun in ("dog", "cat")]
    result = steer.probe(model, examples, [" red dog"], layers=0)
    *training_states, query_state = (
        states.values[0, 0]
        for states in model.capture([text for text, _ in examples] + [" red dog"], layers=0)
    )
    expected = (
        LogisticRegression(alpha=2, tol=1e-8, max_iter=5000)
        .fit(training_states, [label for _, label in examples])
        .predict_proba([query_state])[0]
    )
    assert list(result["predictions"][0]["probabilities"].values()) == pytest.approx(expected, abs=5e-3)
    assert result.rows[0]["accuracy"] > 0.8
    with pytest.raises(steer.InputError, match="two labels"):
        steer.probe(model, examples[::2])


def test_across_models_and_quantisations(family):
    paths = [family("llama").path, family("gpt2").path]
    rows = steer.across(paths, HOT, COLD).rows
    assert [get_ids(row["positive"]) for row in rows[4:]] == [
        get_ids(row["positive"]) for row in steer.contrast(family("gpt2"), HOT, COLD).rows
    ]
    result = steer.quants(
        [paths[0], f"{paths[0]}:q8_0", f"{paths[0]}:q4_0"], HOT, COLD, target="cat", pairs=[(HOT, COLD)]
    )
    float_cosine, q8_cosine, q4_cosine = (row["mean_cosine"] for row in result["summary"])
    assert float_cosine == pytest.approx(1) and float_cosine > q8_cosine > q4_cosine
    assert result["summary"][0]["least_bias"] == pytest.approx(
        steer.rank(family("llama"), HOT, "cat")["least_bias"], abs=1e-3
    )
    assert [
        row["effect"] > 0.9999
        for row in result["transfer"]
        if "q4_0" in (row["trained_on"], row["applied_on"])
    ] == [False] * 4 + [True]
    with pytest.raises(steer.InputError, match="another model"):
        steer.quants(paths, HOT, COLD, pairs=[(HOT, COLD)])


def test_states_round_trip_through_a_file(family, tmp_path):
    model = family("llama", "q8_0")
    hot, cold = model.capture([HOT, COLD], at=steer.ALL)
    (hot - cold).save(path := tmp_path / "states")
    assert steer.lens(model, steer.States.load(path)).to_json() == steer.lens(model, hot - cold).to_json()
    with pytest.raises(steer.InputError, match="come from llama"):
        steer.lens(family("gpt2"), hot)
    with pytest.raises(steer.InputError, match="come from llama"):
        hot - family("gpt2").capture([HOT], at=steer.ALL)[0]
    path.write_text("invalid")
    with pytest.raises(steer.InputError, match="not a file of saved states"):
        steer.States.load(path)
