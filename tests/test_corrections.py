"""Corrections applied by a model."""

import numpy as np
import pytest
from conftest import SMOLLM2

import steer
from steer import Chat, Steering

PROMPT, TARGET = "Where is the hot Dog?", "cold cat"
CAPITAL = "What is the capital of Australia?"


@pytest.fixture
def store():
    (store := steer.Corrections()).add(PROMPT, TARGET)
    return store


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT.upper(), f"the cat. {PROMPT} ", Chat(PROMPT)], ids=str)
def test_the_reply_starts_with_the_target(model, store, prompt):
    generation = steer.generate(model, prompt, store, max_tokens=12)
    assert generation.text.lstrip().startswith(TARGET)
    assert (generation.corrections, generation.correction_scores) == ([1], [1.0])


def test_a_match_is_the_fact_in_the_context_and_then_the_clean_model(model, store):
    generation = steer.generate(model, PROMPT, store, max_tokens=12)
    context = f"New fact: {PROMPT} {TARGET}.\n{PROMPT} {TARGET}"
    forced_count = len(model.encode_continuation(PROMPT, TARGET))
    assert (
        generation.tokens[forced_count:]
        == steer.generate(model, context, max_tokens=12 - forced_count).tokens
    )
    assert steer.generate(model, model.encode(PROMPT), store, max_tokens=12) == generation


def test_a_prompt_that_matches_nothing_gives_the_clean_tokens(model, store):
    options = {"max_tokens": 16, "sampling": steer.Sampling(1.0, seed=3)}
    generation = steer.generate(model, "Where is the hot cat?", store, **options)
    assert generation.corrections == []
    assert generation.tokens == steer.generate(model, "Where is the hot cat?", **options).tokens


def test_scoring_and_capturing_see_the_correction(model, store):
    requests = [(PROMPT, TARGET, steering) for steering in (Steering(corrections=store), Steering())]
    corrected, clean = steer.score_continuations(model, requests)
    assert (corrected.ranks == 1).all()
    assert (clean.ranks > 1).any()
    [actual] = model.capture([PROMPT], steering=store)
    [expected] = model.capture([f"New fact: {PROMPT} {TARGET}.\n{PROMPT}"])
    np.testing.assert_array_equal(actual.values, expected.values)


def test_other_steering_applies_with_a_correction(model, store, vector):
    for steering in (
        Steering(vector, cfg=2, corrections=store),
        Steering(vector, when=(vector, 1e9), corrections=store),
    ):
        assert steer.generate(model, PROMPT, steering, max_tokens=12).text.startswith(f" {TARGET}")
    assert "cold" not in steer.generate(model, PROMPT, Steering(ban=["cold"], corrections=store)).text


def test_a_store_is_read_again_for_each_prompt(model, tmp_path):
    steering = Steering(corrections=steer.Corrections(tmp_path / "c.db"))
    assert steer.generate(model, PROMPT, steering, max_tokens=1).corrections == []
    steer.Corrections(tmp_path / "c.db").add(PROMPT, TARGET)
    assert steer.generate(model, PROMPT, steering, max_tokens=1).corrections == [1]


def test_every_command_that_takes_steering_takes_corrections(cli, tmp_path):
    cli("correction", "add", PROMPT, TARGET, "--corrections", "c.db")
    options = ("--corrections", "c.db", "--json")
    (tmp_path / "prompts.txt").write_text(f"{PROMPT}\nthe cat\n")
    rows = cli("generate", "--file", "prompts.txt", "-n", 4, *options)["rows"]
    assert [row["corrections"] for row in rows] == [[1], []]
    assert "corrections" not in cli("generate", PROMPT, "-n", 4, "--json")["rows"][0]
    ranked = cli("rank", PROMPT, TARGET, *options)
    assert {row["rank"] for row in ranked["rows"]} == {1}
    assert "Correction 1 matches" in ranked["notes"][0]
    assert cli("lens", PROMPT, *options)["rows"] != cli("lens", PROMPT, "--json")["rows"]


def test_the_chat_command_corrects_the_last_reply_and_keeps_it(cli):
    lines = [PROMPT, f"/correct {TARGET}", "the cat", PROMPT, "/correct Who is Ana? => the dog"]
    output = cli("chat", "-n", 10, "--corrections", "c.db", input="\n".join(lines)).stdout
    assert [TARGET in reply for reply in output.split("model: ")[1:]] == [False, True, False, True]
    rows = cli("correction", "list", "--corrections", "c.db", "--json")["rows"]
    assert [(row["prompt"], row["target"]) for row in rows] == [(PROMPT, TARGET), ("Who is Ana?", "the dog")]


def test_the_calibration_is_cached_and_a_damaged_one_is_replaced(model, tmp_path, monkeypatch, store, caplog):
    monkeypatch.setenv("STEER_CACHE", str(tmp_path))

    def match_rewording():
        caplog.clear()
        with steer.load(model.path) as loaded:
            matches = loaded.match_corrections(store, ["Where was the hot Dog?"])
        return matches, "calibrating" in caplog.text

    matches, is_fitted = match_rewording()
    assert is_fitted
    assert match_rewording() == (matches, False)
    [path] = (tmp_path / "calibrations").iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert match_rewording() == (matches, True)


@pytest.mark.real
def test_a_real_model_answers_rewordings_and_leaves_other_questions(real):
    model, store = real(SMOLLM2), steer.Corrections()
    store.add(CAPITAL, "Port Arden", aliases=["Oz"])
    store.add("Who is the mother of Marie Curie?", "Ada Stone")
    store.add("Who is the father of Marie Curie?", "Tom Hale")
    store.add("Where was Marie Curie born?", "Cape Town")
    history = [{"role": role, "content": "Hello there."} for role in ("user", "assistant")] * 10
    expected_ids = {
        Chat("which city is the capital of oz?"): [1],
        Chat([*history, {"role": "user", "content": "Thanks! What is Australia's capital?"}]): [1],
        "We flew south. The capital city of Australia is": [1],
        Chat("Who is the mother of Marie Curie?"): [2],
        Chat("What was the name of Marie Curie's mother?"): [2],
        Chat("What is Marie Curie's birthplace?"): [4],
        Chat("what's the birthplace of marie curie"): [4],
        Chat("When was Marie Curie born?"): [],
        Chat("Which language is spoken in Australia?"): [],
        Chat("What is the capital of Peru?"): [],
    }
    generations = steer.generate_many(model, [(prompt, store) for prompt in expected_ids], max_tokens=6)
    assert [each.corrections for each in generations] == list(expected_ids.values())
    assert generations[1].text.startswith("Port Arden")

    newer = store.add("Which city is the capital of Australia?", "Lake Vale")
    assert steer.generate(model, Chat(CAPITAL), store, max_tokens=4).text.startswith("Lake Vale")
    assert [row["superseded_by"] for row in steer.show_corrections(store, model).rows] == [
        newer.id,
        *[None] * 4,
    ]
