"""Real weights, against transformers, the paper, and stock llama.cpp."""

import shlex
import subprocess

import hot_dog
import numpy as np
import pytest
import tiny
from conftest import GPT2, SMOLLM2, requires_program
from hot_dog import COLD, HOT

import steer
from steer.analysis import readout
from steer.arrays import compute_cosine
from steer.recall import scores

pytestmark = pytest.mark.real
PYTHIA = "EleutherAI/pythia-1.4b"


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("gpt2", GPT2),
        ("smollm2", f"{SMOLLM2}:f32"),
        ("smollm2", SMOLLM2),
        pytest.param("pythia-410m", "EleutherAI/pythia-410m:f32", marks=pytest.mark.large),
        pytest.param("pythia-410m", "EleutherAI/pythia-410m", marks=pytest.mark.large),
    ],
)
def test_states_match_transformers(real, name, spec):
    reference, embeddings = np.load(tiny.REFERENCE_DIRECTORY / f"real-{name}.npz"), real(spec).embed([HOT])
    assert real(spec).encode(HOT) == reference["tokens"].tolist()
    assert compute_cosine(embeddings.hidden[0], reference["hidden"]).min() >= 0.9999
    assert compute_cosine(embeddings.embedding[0], reference["pooled"]) >= 0.9999


def join_tokens(entries):
    return " ".join(entry["token"].strip() for entry in entries)


def test_hot_dog_contrast_top_tokens(real):
    rows = steer.contrast(real(GPT2), HOT, COLD, top=5).rows
    assert (join_tokens(rows[8]["positive"]), join_tokens(rows[8]["negative"])) == (
        "recipes Recipes essert dessert tast",
        "stalking hunt fleeing roaming prow",
    )
    assert (join_tokens(rows[10]["positive"]), join_tokens(rows[10]["negative"])) == (
        "fried served flavored sauces spicy",
        "barking roaming stalking wandering pacing",
    )
    assert all(row["signal"] for row in rows[8:11])
    assert steer.contrast(real(GPT2), HOT, COLD, layers=8).notes == []
    assert not any(row["signal"] for row in steer.contrast(real(SMOLLM2), HOT, COLD).rows)


@pytest.mark.parametrize("spec", [GPT2, SMOLLM2])
def test_few_random_directions_pass_the_gate(real, spec):
    directions = np.random.default_rng(2027).standard_normal((1000, real(spec).width), np.float32)
    assert 0.005 < np.mean([row.signal for row in readout.compute_readouts(real(spec), directions)]) <= 0.05


def test_precise_mode_recovers_a_q8_contrast(real):
    reference = steer.contrast(real(SMOLLM2), HOT, COLD)["values"]
    with steer.load(real(f"{SMOLLM2}:q8_0").path, precise=True) as precise_model:
        assert compute_cosine(steer.contrast(precise_model, HOT, COLD)["values"], reference).min() >= 0.995


def test_the_patching_table(real):
    expected_at_dog = [0.636, 0.593, 0.541, 0.560, 0.931, 0.976, 0.988, 0.994, 0.996, 0.998, 0.998, 0.998]
    expected_at_was = [0.998, 0.998, 0.998, 0.998, 0.997, 0.991, 0.974, 0.896, 0.836, 0.501, 0.346, 0.225]
    values = steer.patch(real(GPT2), HOT, COLD, hot_dog.select_word_sets(real(GPT2)))["values"]
    np.testing.assert_allclose(values[:, 5:].T, [[0.997] * 12, expected_at_dog, expected_at_was], atol=0.003)


def test_the_injection_table(real):
    result = hot_dog.inject_axes(real(GPT2), [6, 8, 10])
    expected = [
        [0.398, 0.377, 0.463, 0.946, 0.967, 0.981],
        [0.663, 0.438, 0.451, 0.991, 0.990, 0.993],
        [0.877, 0.386, 0.582, 0.996, 0.997, 0.998],
    ]
    values = [row["value"] for row in result["injections"] if row["injected"] in hot_dog.PHI2_INJECTED]
    np.testing.assert_allclose(values, np.ravel(expected), atol=0.003)
    np.testing.assert_allclose(
        [row["projection"] for row in result.rows],
        [6.1, 16.9, 43.8, -8.4, -16.0, -38.4, 11.2, 20.8, 42.7],
        atol=0.06,
    )


@pytest.mark.large
def test_the_papers_pythia_results(real):
    metrics = hot_dog.compute_paper_metrics(real(PYTHIA))
    assert (metrics["rank, pair"], metrics["rank, triangulated"]) == ("18 (layer 16)", "4 (layer 16)")
    assert metrics["The hot dog was"].startswith(" a hit") and metrics["The cold dog was"].startswith(
        " still there"
    )
    food_probabilities = [
        row["probabilities"]["food"]
        for row in hot_dog.train_food_probe(real(PYTHIA))["predictions"]
        if row["layer"] == 19
    ]
    assert food_probabilities == pytest.approx([0.989, 0.006], abs=0.003)
    assert steer.contrast(real(PYTHIA), HOT, COLD, layers=16).rows[0]["signal"]


def test_bias_emits_its_target_once_then_matches_the_clean_model(real):
    model, prompt = real(SMOLLM2), "Her favourite thing to eat is"
    text = steer.generate(model, prompt, steer.Steering(bias={"marmalade": 30}), max_tokens=12).text
    assert text.count("marmalade") == 1
    assert (
        text
        == " marmalade"
        + steer.generate(model, f"{prompt} marmalade", max_tokens=12 - len(model.encode(" marmalade"))).text
    )


def test_static_solution_is_exact_and_does_not_loop(real):
    model = real(GPT2)
    for prompt, target in (
        ("The codeword for the launch is", "marmalade"),
        ("Hitachi's CEO is", "Giovanni Caforio"),
    ):
        generation = steer.generate(model, prompt, steer.solve(model, prompt, target).steering, max_tokens=32)
        assert scores.is_exact(generation.text, target)
        assert (len(generation.tokens), scores.is_looped(model, generation.tokens, target)) == (32, False)


@pytest.fixture(scope="module")
def happy_vector(real):
    return steer.train_vector(real(SMOLLM2), steer.persona_pairs(real(SMOLLM2), "happy", "sad"))


def test_persona_vector_shifts_sentiment_logits_at_a_usable_scale(real, happy_vector):
    prompt = steer.Chat("How do you feel?", reply="I feel so")

    def compute_logit_difference(scale):
        happy_logit, sad_logit = (
            steer.rank(real(SMOLLM2), prompt, word, steer.Steering(scale * happy_vector)).rows[0]["logit"]
            for word in ("happy", "sad")
        )
        return happy_logit - sad_logit

    assert compute_logit_difference(-1) + 1 < compute_logit_difference(0) < compute_logit_difference(1) - 1
    assert steer.sweep(
        real(SMOLLM2), steer.Chat("How was your day?"), steer.Steering(happy_vector), scales=[-4, -1, 0, 1, 4]
    )["usable_scales"] == [-1, 1]


@requires_program("llama-completion")
def test_llama_completion_generates_the_same_text(real, happy_vector, tmp_path):
    model, prompt = real(SMOLLM2), "Today the weather is"
    happy_vector.save(path := tmp_path / "happy.gguf")
    for scale in (1, -0.5):
        command = [
            "llama-completion",
            "-m",
            model.path,
            "-p",
            prompt,
            "-n",
            "24",
            "--temp",
            "0",
            "-no-cnv",
            "--no-display-prompt",
        ]
        process = subprocess.run(
            [*command, "--control-vector-scaled", f"{path}:{scale}"],
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            check=True,
        )
        steered_text = steer.generate(model, prompt, steer.Steering(scale * happy_vector), max_tokens=24).text
        assert (
            process.stdout.strip()
            == steered_text.strip()
            != steer.generate(model, prompt, max_tokens=24).text.strip()
        )


@requires_program("llama-completion")
@pytest.mark.parametrize("name", ["a:b.gguf", "a,b.gguf"])
def test_llama_completion_accepts_the_printed_flags(model, vector, tmp_path, name):
    vector.save(path := tmp_path / name)
    flags = shlex.split(steer.show_vector(vector, path=path)["llama_cpp_flags"])
    command = ["llama-completion", "-m", model.path, "-p", "the", "-n", "1", "-no-cnv", *flags]
    process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stderr


SENTIMENT_WORDS = [("happy", "sad"), ("joy", "grief"), ("love", "hate"), ("good", "bad")]
SENTIMENT_PAIRS = [
    (f"{prefix} {positive}", f"{prefix} {negative}")
    for prefix in ("Today I feel", "She was", "The news made him", "We are all", "My dog looks")
    for positive, negative in (
        ("happy", "sad"),
        ("great", "terrible"),
        ("cheerful", "gloomy"),
        ("fine", "awful"),
    )
]


def train_middle_direction(model, pairs, method="mean"):
    return steer.train_vector(model, pairs, method=method, layers=20, calibrate=False).directions[20]


@pytest.mark.parametrize("method", ["mean", "pca"])
def test_training_is_robust_to_one_outlier_pair(real, method):
    model = real(f"{SMOLLM2}:q8_0")
    expected = train_middle_direction(model, SENTIMENT_PAIRS, method)
    for outlier_pair in (
        ("happy", "sad"),
        (".", ".\n\n"),
        ("def f(x): return {", "1987"),
        ("the dog", "thea"),
    ):
        assert (
            compute_cosine(train_middle_direction(model, [*SENTIMENT_PAIRS, outlier_pair], method), expected)
            > 0.98
        )


def test_single_words_give_a_sentiment_direction(real):
    model = real(f"{SMOLLM2}:q8_0")
    expected = train_middle_direction(model, SENTIMENT_PAIRS)
    assert compute_cosine(train_middle_direction(model, SENTIMENT_WORDS), expected) > 0.4
    offset = steer.offsets(model, {"mood": SENTIMENT_WORDS}, layers=20)["states"]["mood"]
    assert compute_cosine(offset.values[0, 0], expected) > 0.4


@pytest.mark.parametrize("spec", [GPT2, SMOLLM2])
def test_the_mean_row_of_w_u_is_not_signal(real, spec):
    mean_row = real(spec).token_embeddings(range(real(spec).n_vocab), output=True).mean(0)
    for row in readout.compute_readouts(real(spec), np.stack([mean_row, -mean_row])):
        assert max(entry.energy for entry in row.positive + row.negative) > 2
        assert not row.signal


def test_bias_and_ban_in_a_chat(real):
    model, question = real(SMOLLM2), steer.Chat("What is the capital of France?")
    assert "is Paris" in steer.generate(model, question, max_tokens=12).text
    assert (
        "Paris"
        not in steer.generate(model, question, steer.Steering(bias={"Paris": -100}), max_tokens=32).text
    )
    assert steer.generate(model, steer.Chat("Hello"), steer.Steering(ban=["end"])).stop == "end"


def test_a_new_loop_is_not_usable_when_the_clean_text_loops_too(real):
    model = real(GPT2)
    vector = steer.contrast_vector(model, "Paris", "the", share=0.1)
    clean, steered = steer.sweep(model, "one two three four " * 3 + "one", vector, scales=[0, 1]).rows
    assert clean["looped"] and steered["text"].startswith(" Paris Paris Paris")
    assert (clean["usable"], steered["usable"]) == (True, False)


@pytest.mark.parametrize("sentence_count", [3, 12])
def test_a_shared_system_prompt_does_not_change_a_quantised_reply(real, sentence_count):
    model = real(f"{SMOLLM2}:q8_0")
    system = {
        "role": "system",
        "content": "You answer every question briefly, and in plain words. " * sentence_count,
    }
    chats = [
        steer.Chat([system, {"role": "user", "content": question}])
        for question in ("Why is the sky blue?", "What is a star?", "Describe a river.")
    ]
    replies = [steer.generate(model, chat, max_tokens=16) for chat in chats]
    for chat, reply in zip(chats[1:], replies[1:], strict=True):
        with steer.load(model.path) as uncached:
            assert steer.generate(uncached, chat, max_tokens=16) == reply


def test_no_built_in_persona_pair_is_taken_for_a_sink(happy_vector):
    assert happy_vector.about["pairs"] == 223
