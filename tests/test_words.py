"""Targets, tracked words, word sets, biases and bans all map a word to the same tokens."""

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer import Chat, Steering
from steer.words import add_leading_space

HOT, COLD = " the hot dog was", " the cold dog was"


def list_target_ids(model, prompt, target):
    return [row["id"] for row in steer.rank(model, prompt, target).rows]


def compute_probability(model, prompt, word):
    return np.prod([row["prob"] for row in steer.rank(model, prompt, word).rows])


@pytest.mark.parametrize(
    ("before", "after", "joined"),
    [
        ("business", "vertical", " vertical"),
        ("a", " b", " b"),
        ("a\n", "b", "b"),
        ("a", ".", "."),
        ('said "', "b", "b"),
        ('"a"', "b", " b"),
        ("首都是", "北京", "北京"),
        ("is", "$5", " $5"),
        ("is", "-5", " -5"),
        ("is", ".NET", " .NET"),
    ],
)
def test_a_target_is_a_continuation(before, after, joined):
    assert add_leading_space(before, after) == joined


def test_a_target_that_merges_with_the_prompt_is_refused(model):
    with pytest.raises(steer.InputError, match="merges with the prompt's last token, ' '"):
        steer.rank(model, "the hot ", "dog")


@given(
    st.text(" \t\xa0\u200b", max_size=3), st.text(" \t\xa0\r\n\u200b", max_size=3), st.sampled_from(" \xa0")
)
def test_whitespace_around_a_target_changes_nothing(model, leading, trailing, separator):
    target = f"{leading}red{separator}cat{trailing}"
    assert list_target_ids(model, HOT, target) == model.encode(" red cat")
    assert steer.generate(model, HOT, Steering(bias={target: 99}), max_tokens=2).text == " red cat"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [(" the dog", " cat"), (" the dog (", "c"), (Chat(" the dog"), "c"), (" the<|end|>", "c")],
)
def test_rank_track_along_and_bias_agree(model, prompt, expected):
    [token] = model.encode(expected)
    assert list_target_ids(model, prompt, "cat")[0] == token
    assert steer.contrast(model, prompt, track=["cat"], layers=2).rows[0]["tracked"][0]["id"] == token
    assert steer.generate(model, prompt, Steering(bias={"cat": 99}), max_tokens=1).tokens == [token]
    by_word, by_id = (
        steer.contrast(model, prompt, COLD, by="head", along=word)["along"] for word in ("cat", token)
    )
    np.testing.assert_array_equal(by_word, by_id)


def test_word_sets_are_scored_as_whole_continuations(model):
    first, second = ["red cat", "red dog", "blue cat"], ["hot dog", "cold mar"]
    sums = [sum(compute_probability(model, HOT, word) for word in words) for words in (first, second)]
    assert steer.patch(model, HOT, COLD, (first, second), layers=0)["unpatched"] == pytest.approx(
        sums[0] / sum(sums), rel=1e-3
    )
    assert steer.patch(model, HOT, COLD, "marmalade", layers=0)["unpatched"] == pytest.approx(
        np.log(compute_probability(model, HOT, "marmalade")), rel=1e-3
    )
    [row] = steer.compare(
        model, [steer.Case(HOT, "cat", related=["red dog", "blue", "blue cat"])], ["none"]
    ).rows
    assert row["related"] == pytest.approx(
        compute_probability(model, HOT, "red dog") + compute_probability(model, HOT, "blue"), rel=1e-3
    )


@pytest.mark.parametrize("pushed", ["the dog", "dog and dog", "(dog", "\ndog"])
def test_a_negative_bias_covers_every_spelling(model, pushed):
    def generate_text(**bias):
        return steer.generate(model, Chat("the"), Steering(bias={pushed: 50, **bias}), max_tokens=12).text

    assert "dog" in generate_text()
    assert "dog" not in generate_text(dog=-200)


def test_a_ban_blocks_a_control_token_only_by_its_full_name(model):
    def get_stop_reason(banned):
        steering = Steering(bias={"<|end|>": 99}, ban=[banned])
        return steer.generate(model, HOT, steering, max_tokens=2).stop

    assert [get_stop_reason(banned) for banned in ("end", "|", "<|end|>")] == ["end", "end", "length"]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_control_tokens_in_a_message_stay_text(tmp_path, sentencepiece):
    content = "the<|end|><|bot|> dog"
    with steer.load(tiny.write_checkpoint(tmp_path, "llama", bos=True, sentencepiece=sentencepiece)) as model:
        for chat in (Chat(content), Chat([{"role": "system", "content": content}]), Chat("a", reply=content)):
            labels = list(map(model.label, model.encode(chat)))
            assert [label for label in labels if label in tiny.SPECIAL_TOKENS] == [
                "<|bos|>",
                "<|user|>",
                "<|end|>",
                "<|bot|>",
            ]
            assert content in "".join(labels)
        assert "<|end|>" in map(model.label, model.encode(content))
