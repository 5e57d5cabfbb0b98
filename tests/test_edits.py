"""Projection, clamping, ablation, positions, conditions and paired patching, against transformers' hooks."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import tiny
from conftest import assert_close
from scipy import stats

import steer
from steer import Chat, ControlVector, Intervention, ScoreRequest, Steering
from steer.analysis.metric import LogitDifference
from steer.analysis.paired_patching import patch_pairs
from steer.engine.engine import Engine
from steer.interventions import Clamp, ProjectOut
from steer.scoring import compute_logits
from steer.steering.condition import Condition

REFERENCE = np.load(tiny.REFERENCE_DIRECTORY / "interventions.npz")
PROMPT, REPLY = " the hot dog was fried and the", " cold cat was"
PATCH_PAIRS = [
    (" the hot dog was", " the cold dog was", " fried", " blue"),
    (" the red cat and", " the blue cat and", " dog", " marmalade"),
    (" and the dog was red", " and the cat was red", " hot", " cold"),
]
FIRST = ControlVector(tiny.generate_directions(4, 32))
SECOND = ControlVector({layer: row + row[::-1] for layer, row in FIRST.directions.items()})
COMPONENTS = "1.3,1.0,2.mlp,3.attn"
MIXTURE = Steering(FIRST, project_out=FIRST, clamp=(SECOND, 0.5), ablate=COMPONENTS)
CASES = {
    "project_out": Steering(project_out=FIRST),
    "clamp": Steering(clamp=(FIRST, -1.5)),
    "zero": Steering(ablate=COMPONENTS),
    "mean": Steering(ablate=COMPONENTS, ablation="mean"),
    "all": MIXTURE,
    "prompt": replace(MIXTURE, positions="prompt"),
    "reply": replace(MIXTURE, positions="reply"),
    "reply_for_2": replace(MIXTURE, positions="reply", for_tokens=2),
}
PROJECTION = float(REFERENCE["llama.projection"])


def compute_reply_logits(model, steering):
    [logits] = compute_logits(model, [ScoreRequest(PROMPT, REPLY, steering)])
    return logits


def attach_condition(threshold):
    return replace(FIRST, about={"condition": {"layer": 2, "threshold": threshold}})


@pytest.fixture
def request_counts(monkeypatch):
    """The number of requests in each call to the engine."""
    counts, run_requests = [], Engine.run_requests

    def count_requests(engine, requests, **options):
        counts.append(len(requests))
        run_requests(engine, requests, **options)

    monkeypatch.setattr(Engine, "run_requests", count_requests)
    return counts


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3"])
def test_edits_match_transformers(family, name):
    for case, steering in CASES.items():
        assert_close(compute_reply_logits(family(name), steering), REFERENCE[f"{name}.{case}"])


@pytest.mark.parametrize(
    ("case", "build"), [("project_out", ProjectOut), ("clamp", lambda row: Clamp(row, -1.5))]
)
def test_operations_match_transformers(model, case, build):
    interventions = [Intervention(("resid", layer), build(row)) for layer, row in FIRST.directions.items()]
    assert_close(
        compute_reply_logits(model, Steering(interventions=interventions)), REFERENCE[f"llama.{case}"]
    )


def test_generation_follows_the_scored_logits_with_a_warm_cache(model):
    """The prompt is long enough for its cache to be reused, so equal keys would give one text."""
    steerings = [*CASES.values(), Steering(clamp=(FIRST, 1.5)), Steering(FIRST, positions="reply", cfg=2)]
    steerings += [Steering(FIRST, positions=positions) for positions in ("prompt", "reply")]
    for steering in (replace(each, ban=["<|end|>"]) for each in steerings):
        tokens = steer.generate(model, PROMPT * 6, steering, max_tokens=5).tokens
        [score] = steer.score_continuations(model, [(PROMPT * 6, tokens, steering)], reuse_cache=False)
        assert score.margins.min() > -0.02


def test_positions_restrict_interventions_and_count_the_prefix_and_prefill(model):
    steering = Steering(prefix="dog", interventions=[Intervention(("resid", 3), steer.Add(np.ones(32)))])
    chat = Chat("cat", reply=" red dog")
    for positions, expected in (("reply", [0, 0, 1, 1, 1]), ("prompt", [1, 1, 1, 0, 0])):
        steered, clean = (
            model.capture([chat], at=slice(-5, None), layers=3, steering=each)[0].values[0]
            for each in (replace(steering, positions=positions), Steering(prefix="dog"))
        )
        np.testing.assert_allclose((steered - clean).mean(1), expected, atol=1e-3)


@pytest.mark.parametrize(("offset", "holds"), [(-0.05, True), (0.05, False)])
def test_a_condition_matches_transformers(model, offset, holds):
    threshold = PROJECTION + offset
    learnt = attach_condition(threshold)
    for when, expected in [
        (learnt, holds),
        (3 * learnt, holds),
        (-learnt, not holds),
        ((FIRST, threshold), holds),
        ((attach_condition(-threshold), threshold), holds),
    ]:
        logits = compute_reply_logits(model, replace(MIXTURE, when=when))
        assert_close(logits, REFERENCE["llama.all" if expected else "llama.clean"])
    steering = Steering(FIRST, prefix="cat", cfg=2, when=learnt)
    assert steer.generate(model, PROMPT, steering, max_tokens=4) == steer.generate(
        model, PROMPT, replace(steering, when=None) if holds else None, max_tokens=4
    )
    assert steer.rank(model, PROMPT, "cat", steering)["condition"]["holds"] == holds


def test_conditions_share_a_batch_and_means_are_computed_once(model, request_counts):
    prompts = [f" red {word} and" for word in tiny.WORDS]
    list(
        steer.score_continuations(
            model, [(each, "cat", Steering(FIRST, when=(FIRST, 0))) for each in prompts]
        )
    )
    assert request_counts[0] == len(prompts)
    assert 1 not in request_counts
    model.build_run(PROMPT, Steering(ablate="0.1", ablation="mean"))
    request_counts.clear()
    model.build_run(REPLY, Steering(ablate="0.2", ablation="mean"))
    assert not request_counts


def test_a_sweep_keeps_the_other_edits_and_scales_a_clamp(model):
    def list_effects(steering, scales):
        return [
            row["effect"] for row in steer.sweep(model, PROMPT, steering, scales=scales, max_tokens=2).rows
        ]

    off, on = list_effects(Steering(FIRST, positions="reply", when=(FIRST, -1e3), for_tokens=1), [0, 1])
    assert off == 0 < on
    assert list_effects(Steering(FIRST, ablate="1.mlp"), [0]) == list_effects(Steering(ablate="1.mlp"), None)
    assert list_effects(Steering(clamp=(FIRST, 1)), [2]) == list_effects(Steering(clamp=(FIRST, 2)), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ablate": "1.4"}, "no head 1.4"),
        ({"ablate": "4.mlp"}, "no layer 4"),
        ({"ablate": [1.1]}, "LAYER.HEAD"),
        ({"ablation": "mean"}, "ablation needs"),
        ({"positions": "reply", "prefix": "a"}, "positions needs"),
        ({"vector": FIRST, "positions": "prompt", "for_tokens": 2}, "no effect"),
        ({"when": (FIRST, 0), "ban": ["a"]}, "when needs"),
        ({"vector": FIRST, "when": FIRST}, "no learnt threshold"),
        ({"vector": FIRST, "when": attach_condition(0).only(1)}, "no learnt threshold at layer 1"),
        ({"vector": FIRST, "when": Condition(ControlVector({1: [1]}), 0)}, "another model"),
        ({"vector": ControlVector({1: [1]}), "when": (FIRST, 1e9)}, "another model"),
        ({"project_out": 0 * FIRST}, "is zero"),
        ({"project_out": FIRST, "clamp": (2 * FIRST, 1)}, "two different values"),
        ({"clamp": (FIRST, 1e20)}, "too strong"),
    ],
)
def test_unusable_steering_is_refused(model, options, cause):
    with pytest.raises(steer.InputError, match=cause):
        steer.generate(model, PROMPT, Steering(**options))


def test_commands_take_the_options(cli, model):
    attach_condition(PROJECTION - 0.05).save("first.gguf")
    SECOND.save("second.gguf")
    options = ["--vector", "first.gguf", "--project-out", "first.gguf", "--clamp", "second.gguf:0.5"]
    options += ["--ablate", COMPONENTS, "--positions", "reply", "--when", "first.gguf"]
    [row] = cli("rank", PROMPT, "cold", *options, "--json")["rows"]
    assert row["logit"] == pytest.approx(REFERENCE["llama.reply"][0, row["id"]], abs=0.01)
    [row] = cli("generate", PROMPT, "-n", 1, "--ban", "<|end|>", *options, "--json")["rows"]
    ranked_tokens = np.argsort(-REFERENCE["llama.reply"][0])
    assert row["tokens"] == [ranked_tokens[ranked_tokens != model.tokenizer.eos][0]]
    for command in (
        ["generate", "-n", 1],
        ["lens"],
        ["attention"],
        ["embed", "-o", "out.npz"],
        ["sweep", "-n", 1],
    ):
        assert "The condition holds" in cli(*command, PROMPT, *options).stderr
    output = cli(
        "chat",
        "-n",
        2,
        "--system",
        "cat",
        "--stop",
        "x",
        *options,
        "--when",
        "first.gguf:1e9",
        input="dog\n/lens\n",
    ).stderr
    assert ("The condition fails" in output, "Error" in output) == (True, False)
    assert "FILE:VALUE" in cli("generate", PROMPT, "--clamp", "first.gguf", ok=False).output


@pytest.mark.parametrize("site", ["resid", "heads"])
def test_paired_patching_matches_transformers(model, site):
    expected = REFERENCE[f"llama.patch_{site}"].squeeze()
    result = patch_pairs(model, PATCH_PAIRS, site=site, at=[-3, -2, -1])
    assert_close(result["pair_values"], expected)
    samples = expected.reshape(len(PATCH_PAIRS), -1)
    assert_close([row["value"] for row in result.rows], samples.mean(0))
    assert_close(
        [row["interval"] for row in result.rows],
        np.transpose(stats.ttest_1samp(samples, 0).confidence_interval()),
    )
    prompt, source, *answers = PATCH_PAIRS[1]
    single = steer.patch(model, prompt, source, LogitDifference(*answers), site=site, at=[1, 2, 3])
    assert_close(single["values"], expected[1])


def test_patch_reads_a_file_of_pairs(cli, tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([("prompt", "source", "correct", "wrong"), *PATCH_PAIRS])
    result = cli("patch", "--pairs", "pairs.csv", "--layers", 1, "--json")
    assert [row["position"] for row in result["rows"]] == [-4, -3, -2, -1]
    assert_close(
        [row["value"] for row in result["rows"][1:]], REFERENCE["llama.patch_resid"][:, 1, :, 0].mean(0)
    )
    assert result["rows"][0]["effect_interval"] == [0, 0]
    assert "95% interval" in cli("patch", "--pairs", "pairs.csv", "--html", "out.html").stdout
    prompt, source, correct, wrong = PATCH_PAIRS[0]
    single = cli("patch", prompt, "--from", source, "--correct", correct, "--wrong", wrong, "--json")
    assert single["rows"][-1]["value"] == pytest.approx(REFERENCE["llama.patch_resid"][0, 3, 2, 0], abs=0.01)


@pytest.mark.parametrize(
    ("pair", "cause"), [((" a", " a b", "c", "d"), "same number"), ((" dog", " cat", "c", " c"), "both")]
)
def test_an_unusable_pair_is_named(model, pair, cause):
    with pytest.raises(steer.InputError, match=f"pair 2: .*{cause}"):
        patch_pairs(model, [PATCH_PAIRS[0], pair])


def test_eval_takes_the_options(cli, tmp_path):
    FIRST.save("first.gguf")
    (tmp_path / "text.txt").write_text(PROMPT * 4)

    def list_divergences(threshold):
        options = ["--project-out", "first.gguf", "--ablate", "1.mlp", "--when", f"first.gguf:{threshold}"]
        return [row["kl"] for row in cli("eval", "perplexity", "text.txt", *options, "--json")["rows"]]

    assert list_divergences(1e9) == pytest.approx([0, 0], abs=1e-4)
    assert list_divergences(-1e9)[1] > 0.01
