"""The scores of `compare` and the result of `solve`, against plain generation and scoring."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import tiny

import steer
from steer import Case, Chat, Steering
from steer.recall import scores, solving, tuning
from steer.recall.rollouts import Rollout, run_rollouts

CASE = Case(
    "the Red dog was",
    "blue cat",
    default="cold",
    subject="Red dog",
    paraphrases=["the Red dog was", "and Red dog"],
    same_subject=["Red dog and", "Red dog the", "hot Red dog"],
    other_subject=["the hot", "cold cat was"],
)
OTHER_CASE = Case("the Fried cat was", "dog", subject="Fried cat")


def compute_log_probability(model, prompt, text, steering):
    return next(steer.score_continuations(model, [(prompt, text, steering)])).log_probabilities.sum()


@pytest.mark.parametrize("chat", [False, True])
def test_edit_scores_match_generate(model, chat):
    store = steer.Corrections()
    store.add_many([CASE, OTHER_CASE])
    steerings = {
        "none": Steering(),
        "prefix": Steering(prefix="the Red dog was blue cat."),
        "bias": Steering(bias={CASE.target: 100}),
        "corrections": Steering(corrections=store),
    }
    result = steer.compare(model, [CASE, OTHER_CASE], list(steerings), max_tokens=4, chat=chat)
    build_prompt = Chat if chat else str
    length = len(model.encode_continuation(build_prompt(CASE.prompt), CASE.target)) + 5

    def generate(text, steering=None):
        return steer.generate(model, build_prompt(text), steering, max_tokens=length)

    for row, steering in zip(result.rows, steerings.values(), strict=False):
        replies = [generate(text, steering).text for text in CASE.paraphrases]
        assert row["paraphrase"] == np.mean([scores.contains_target(text, CASE.target) for text in replies])
        for name in ("same_subject", "other_subject"):
            changes = [
                generate(text, steering).tokens != generate(text).tokens for text in getattr(CASE, name)
            ]
            assert row[name] == pytest.approx(np.mean(changes))
        wins = [
            compute_log_probability(model, build_prompt(text), CASE.target, steering)
            > compute_log_probability(model, build_prompt(text), CASE.default, steering)
            for text in CASE.paraphrases
        ]
        assert (row["beats_default"], row["paraphrase_beats_default"]) == (wins[0], np.mean(wins))
    summary = {row["method"]: row for row in result["summary"]}
    assert [summary[name]["other_subject"] for name in ("none", "bias", "corrections")] == [0, 1, 0]
    assert [summary[name]["median_rank"] == 1 for name in ("none", "corrections")] == [False, True]
    assert not {"paraphrase", "answered", "beats_default"} & result.rows[-1].keys()
    assert "other subject" in str(result)


def test_edit_scores_reach_a_csv_whose_first_case_has_none(model, tmp_path):
    steer.compare(model, [OTHER_CASE, CASE], ["none"], max_tokens=2).save(tmp_path / "r.csv")
    assert "same_subject" in (tmp_path / "r.csv").read_text().splitlines()[0]


def test_a_case_that_is_no_correction_fails_alone(model):
    rows = steer.compare(
        model, [replace(CASE, subject="Mal"), OTHER_CASE], ["corrections"], max_tokens=2
    ).rows
    assert "is not in the prompt" in rows[0]["error"]
    assert (rows[1]["error"], rows[1]["rank"]) == (None, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("in PERU.", True), ("Peruvian", False), ("Peruvian, from Peru", True), ("aPeru", False), ("", False)],
)
def test_contains_target(text, expected):
    assert scores.contains_target(text, "Peru") == expected


def test_a_stopped_text_has_the_scores_of_the_whole_text(model):
    cases = [Case(f"the {word} was", "cat") for word in tiny.WORDS[:6]]
    rows = steer.compare(model, cases, ["none", "bias", "prefix", "contrastive"], share=0.5).rows
    stopped_count = 0
    for row in rows:
        prompt, target_token = row["prompt"], model.encode(" cat")[0]
        top_tokens = (entry["id"] for entry in steer.rank(model, prompt, "cat")["clean_top"])
        default = next(token for token in top_tokens if token != target_token)
        steering = {
            "none": Steering(),
            "bias": Steering(bias={"cat": 100}),
            "prefix": Steering(prefix=f"{prompt} cat."),
            "contrastive": Steering(steer.contrast_vector(model, "cat", default, share=0.5)),
        }[row["method"]]
        generation = steer.generate(model, prompt, steering, max_tokens=32)
        [expected] = scores.evaluate_generations(model, [(prompt, "cat", generation)])
        assert (row["exact"], row["looped"]) == (expected.exact, expected.looped)
        assert row["fluency"] == pytest.approx(expected.fluency, abs=0.01)
        stopped_count += len(row["text"]) < len(expected.text)
    assert stopped_count


def test_a_third_occurrence_is_not_certain_until_its_word_ends(model):
    for ending, expected in (("", False), ("s", False), (" and", True)):
        tokens = model.encode(" cat and cat was cat") + (model.encode(ending) if ending else [])
        assert scores.is_loop_certain(model, tokens, "cat") == expected


def test_quantized_rollouts_score_as_teacher_forcing_does(family):
    quantized = family("llama", "q8_0")
    assert quantized.config.is_quantized
    vector = steer.contrast_vector(quantized, "cat", "dog", share=0.05)
    continuations = [tuple(quantized.encode(text)) for text in (" cat", " red dog", " red cat was")]
    steerings = [Steering(), Steering(vector, cfg=2), Steering(bias={"red dog": 3}, prefix="hot")]
    rollouts = [Rollout(tiny.TEXT, steering, 3, continuations=continuations) for steering in steerings]
    run_rollouts(quantized, rollouts)
    for rollout, tokens in itertools.product(rollouts, continuations):
        [expected] = steer.score_continuations(quantized, [(tiny.TEXT, tokens, rollout.steering)])
        assert rollout.scores[tokens].log_probabilities == pytest.approx(expected.log_probabilities, abs=0.1)


@pytest.mark.parametrize("count", range(1, 10))
def test_find_minimum(count):
    for expected, is_flat_after in itertools.product(range(count), [False, True]):
        costs = [max(expected - index, 0 if is_flat_after else index - expected) for index in range(count)]
        visited = set()
        assert tuning.find_minimum(lambda index: visited.add(index) or costs[index], count) == expected  # noqa: B023
        assert len(visited) <= (4 if count <= 7 else 5)


@pytest.mark.parametrize("name", ["llama", "gpt2", "lfm2"])
def test_a_solution_holds_the_real_generation(family, name):
    model = family(name)
    jobs = [(f"the {word} was", "blue") for word in tiny.WORDS[:4]]
    for (prompt, _), solution in zip(jobs, solving.solve_many(model, jobs, static=True), strict=True):
        assert solution.generation == steer.generate(model, prompt, solution.steering, max_tokens=32)


def test_a_solution_stops_at_the_end_of_the_context(model):
    with steer.load(model.path, context=len(model.encode(tiny.TEXT)) + 4) as short_model:
        solution = steer.solve(short_model, tiny.TEXT, "blue")
        assert solution.generation == steer.generate(short_model, tiny.TEXT, solution.steering)
