import llama_cpp
import numpy as np
import pytest
import tiny
from conftest import assert_close
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer import Sampling, Steering
from steer.arrays import log_softmax
from steer.scoring import ScoreRequest, compute_logits
from steer.words import strip_word

PROMPT = "the hot dog was"


def generate_tokens(model, steering=None, prompt=PROMPT, max_tokens=8, **options):
    return steer.generate(model, prompt, steering or Steering(), max_tokens=max_tokens, **options).tokens


def test_log_probabilities_match_llama_cpp_python(model):
    llama = llama_cpp.Llama(str(model.path), logits_all=True, verbose=False)
    llama.eval(sequence := model.encode(f"{PROMPT} fried and red"))
    expected = [
        log_softmax(llama.scores[index - 1])[sequence[index]]
        for index in range(len(sequence) - 3, len(sequence))
    ]
    rows = steer.rank(model, PROMPT, "fried and red").rows
    assert [row["token"] for row in rows] == [" fried", " and", " red"]
    assert_close(np.log([row["prob"] for row in rows]), expected, 5e-3)
    first_logits = llama.scores[len(sequence) - 4]
    assert rows[0]["rank"] == 1 + np.count_nonzero(first_logits > first_logits[sequence[-3]])


def test_vector_does_not_persist_between_calls(model, vector):
    vectors = [vector, vector.only([2]), None, vector, vector.only([1, 3])]
    generations = [generate_tokens(model, Steering(control_vector)) for control_vector in vectors]
    for control_vector, tokens in zip(vectors, generations, strict=True):
        with steer.load(model.path) as new_model:
            assert tokens == generate_tokens(new_model, Steering(control_vector))
    assert len(set(map(tuple, generations))) == 4


def test_cfg_interpolates_clean_and_steered_logits(model, vector):
    assert (
        generate_tokens(model, Steering(vector, cfg=0))
        == generate_tokens(model)
        != generate_tokens(model, Steering(vector))
    )
    assert generate_tokens(model, Steering(vector, cfg=1)) == generate_tokens(model, Steering(vector))
    clean, steered, blended = (
        steer.rank(model, PROMPT, "red dog", Steering(vector, cfg=cfg))["logits"] for cfg in (0, 1, 2.5)
    )
    assert_close(blended, clean + 2.5 * (steered - clean))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"for_tokens": 2},
        {"cfg": 0.5},
        {"cfg": 3, "for_tokens": 3, "prefix": "the cat", "bias": {"marmalade": 50}, "ban": ["e"]},
    ],
)
def test_generation_and_teacher_forcing_agree(model, vector, options):
    steering = Steering(0.5 * vector, **options)
    generated = generate_tokens(model, steering)
    [logits] = compute_logits(model, [ScoreRequest(PROMPT, generated[:-1], steering)])
    assert logits.argmax(1).tolist() == generated


def test_for_tokens_limits_the_steered_tokens(model, vector):
    last_layer_vector = vector.only([3])  # does not change the KV cache
    generated = generate_tokens(model, Steering(last_layer_vector, for_tokens=3))
    assert (
        generated[:3] == generate_tokens(model, Steering(last_layer_vector))[:3] != generate_tokens(model)[:3]
    )
    assert (
        generated[3:]
        == generate_tokens(model, prompt=model.encode(PROMPT) + generated[:3], max_tokens=5)
        != generate_tokens(model, Steering(last_layer_vector))[3:]
    )


def test_bias_ends_after_the_last_target_token(model):
    target = model.encode(" marmalade")
    generated = generate_tokens(model, Steering(bias={"marmalade": 50}), max_tokens=len(target) + 6)
    assert len(target) > 2
    assert generated == target + generate_tokens(model, prompt=f"{PROMPT} marmalade", max_tokens=6)


def test_the_least_bias_is_exact(model):
    min_bias = steer.rank(model, PROMPT, "red cat")["least_bias"]
    for offset, is_reached in ((0.05, True), (-0.05, False)):
        assert (
            generate_tokens(model, Steering(bias={"red cat": min_bias + offset}), max_tokens=2)
            == model.encode(" red cat")
        ) == is_reached


def test_biases_and_bans_all_apply(model):
    clean = steer.rank(model, PROMPT, "cat")["logits"][0]
    steering = Steering(bias={"cat": 3, "dog": -2}, ban=["fried"])
    changed = steer.rank(model, PROMPT, "cat", steering)["logits"][0]
    cat, dog, fried = model.encode(" cat dog fried")
    assert dict(
        zip(np.flatnonzero(changed != clean), (changed - clean)[changed != clean].round(3), strict=True)
    ) == {cat: 3, dog: -2, fried: -np.inf}


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, seed=1), Sampling(5, 0.9, seed=2)])
@pytest.mark.parametrize(
    ("biased", "banned"),
    [("dog", "dog"), ("DOG", "dog"), ("marmalade", "rmal"), ("Éa", "éa"), ("hot dog", "t d")],
)
def test_a_banned_text_never_appears(model, sampling, biased, banned):
    def generate_text(**ban):
        return steer.generate(
            model, PROMPT, Steering(bias={biased: 200}, **ban), sampling=sampling, max_tokens=24
        ).text.lower()

    assert banned in generate_text()
    assert banned not in generate_text(ban=[banned])


def test_a_prefix_goes_before_the_prompt_or_inside_the_chat(model):
    assert generate_tokens(model, Steering(prefix="the cat")) == generate_tokens(
        model, prompt=f"the cat {PROMPT}"
    )
    assert generate_tokens(model, Steering(prefix="the cat"), steer.Chat("dog")) == generate_tokens(
        model, prompt="<|user|>the cat dog<|end|><|bot|>"
    )
    assert [model.label(token) for token in model.encode(steer.Chat(" dog"))] == [
        "<|user|>",
        " dog",
        "<|end|>",
        "<|bot|>",
    ]


def test_sampling_is_seeded(model):
    first, repeated, other = (generate_tokens(model, sampling=Sampling(1, seed=seed)) for seed in (1, 1, 2))
    assert first == repeated != other


def test_end_token_stops_generation(model):
    generation = steer.generate(model, PROMPT, Steering(bias={"dog<|end|>": 99}))
    assert (generation.text, generation.stop) == (" dog", "end")


# A bias drops the whitespace around a word, so such a text would not be generated verbatim.
verbatim_texts = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=6).filter(
    lambda text: strip_word(text) in (text, "")
)


@given(verbatim_texts)
def test_streamed_text_equals_whole_text(model, text):
    steering, length = Steering(bias={f" {text}": 99}), len(model.encode(f" {text}"))
    assert "".join(steer.stream(model, PROMPT, steering, max_tokens=length)) == f" {text}"
    for max_tokens in (max(1, length - 1), length + 3):
        assert (
            "".join(steer.stream(model, PROMPT, steering, max_tokens=max_tokens))
            == steer.generate(model, PROMPT, steering, max_tokens=max_tokens).text
        )


def test_interleaved_streams_match_separate_generations(model, vector):
    steerings = [Steering(), Steering(vector)]
    streams = [steer.stream(model, PROMPT, steering, max_tokens=12) for steering in steerings]
    readers = list(map(iter, streams))
    while any([next(reader, None) for reader in readers]):  # noqa: C419
        pass
    assert [stream.result.tokens for stream in streams] == [
        generate_tokens(model, steering, max_tokens=12) for steering in steerings
    ]


@pytest.mark.parametrize(
    "options", [{"cfg": np.nan}, {"bias": {"a": np.inf}}, {"ban": "word"}, {"for_tokens": -1}]
)
def test_invalid_steering_options_are_rejected(options):
    with pytest.raises(steer.InputError):
        Steering(**options)


def test_rank_reports_the_effect_of_a_vector(model):
    vector = steer.contrast_vector(model, "blue", "dog", layers=2, share=0.5)
    result = steer.rank(model, tiny.TEXT, "blue", Steering(vector))
    assert result.rows[0]["rank"] < result.rows[0]["clean_rank"]
    assert [row["layer"] for row in result["readout"]] == [2, 3]
    assert result["readout"][0]["norm"] == pytest.approx(vector.norm, rel=1e-4)
    assert result["readout"][0]["positive"][0]["token"] == " blue"
    assert result["top"][0]["id"] == generate_tokens(model, Steering(vector), tiny.TEXT)[0]
