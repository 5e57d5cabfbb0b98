"""What is learnt from a data set does not depend on the attention sink, stray whitespace or one odd row."""

import logging
import tracemalloc

import numpy as np
import pytest
import tiny
from conftest import assert_close
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer import sink
from steer.arrays import compute_cosine

PAIRS = [
    (f"the {first} {second} was hot", f"the {first} {second} was cold")
    for first in tiny.WORDS[:10]
    for second in tiny.WORDS[:5]
]
WORD_PAIRS = [(" hot", " cold"), (" red", " blue"), (" dog", " cat")]
whitespace = st.text(" \t\xa0\n\u200b\u3000", max_size=3)


def train_directions(model, pairs, method="mean"):
    return np.stack([*steer.train_vector(model, pairs, method=method, calibrate=False).directions.values()])


def compute_padded_contrast(model, pair):
    first, second = model.capture([f"\n{text}" for text in pair])
    return (first - second).values


def test_every_direction_from_single_tokens_is_read_after_a_newline(model):
    pair = WORD_PAIRS[0]
    expected = compute_padded_contrast(model, pair)
    first, second = model.capture(pair)
    assert compute_cosine((first - second).values, expected).min() < 0.99
    assert_close(train_directions(model, [pair]), expected[1:, 0])
    result = steer.contrast(model, *pair)
    assert_close(result["values"], expected)
    assert (result.rows[0]["position"], result.rows[0]["at"]) == (0, " hot")
    assert sink.PADDING_NOTE in result.notes
    assert_close(steer.offsets(model, {"heat": [pair] * 2})["states"]["heat"].values, expected)
    assert_close(
        steer.axes(model, {"heat": ("hot", "cold")}, template=" {}")["states"]["heat"].values, expected
    )
    assert_close(steer.contrast(model, " hot dog", " cold dog", by="position")["values"][:, :1], expected)


def test_probes_and_projectors_pad_single_words(model):
    words = [f" {word}" for word in tiny.WORDS] + [" marmalade"]
    padded = [model.encode("\n") + model.encode(word) for word in words]
    labels = [index % 2 for index in range(len(words))]
    actual, expected = (
        steer.probe(model, zip(texts, labels, strict=True), texts[:1], layers=2)["predictions"][0]
        for texts in (words, padded)
    )
    assert actual["probabilities"] == pytest.approx(expected["probabilities"])
    assert_close(*(steer.Projector.fit(model, texts, components=2).basis for texts in (words, padded)))


def test_captured_sink_states_are_noted_and_never_become_a_direction(model, caplog, tmp_path):
    with caplog.at_level(logging.WARNING):
        hot, cold = model.capture(WORD_PAIRS[0])
    assert "2 of 2 prompts are read at position 0" in caplog.text
    assert_close(hot.values, model.capture([" hot dog"], at=steer.ALL)[0].values[:, :1])
    assert not any(row["signal"] or row["positive"] for row in steer.lens(model, hot - cold).rows)
    with pytest.raises(steer.InputError, match="attention sink"):
        steer.ControlVector.from_states(model, hot - cold)
    steer.contrast(model, *WORD_PAIRS[0])["states"].save(tmp_path / "padded.npz")
    assert steer.lens(model, steer.States.load(tmp_path / "padded.npz")).rows[0]["positive"]


def test_a_state_with_a_massive_norm_is_a_sink():
    states = np.ones((2, 5, 4))
    states[1, 3] *= 100
    assert sink.find_sink_states(states).tolist() == [False, False, False, True, False]


@given(whitespace, whitespace, whitespace)
def test_whitespace_around_cells_changes_nothing(model, leading, trailing, shared_trailing):
    pairs = PAIRS[:6]
    padded = [
        (leading + first + trailing + shared_trailing, second + shared_trailing) for first, second in pairs
    ]
    np.testing.assert_array_equal(train_directions(model, padded), train_directions(model, pairs))
    actual, expected = (steer.offsets(model, {"heat": each}, layers=2).rows for each in (padded, pairs))
    assert actual == expected


def test_the_newline_that_ends_a_template_is_kept(model):
    pair = ("the hot\ndog\n", "the cold\ndog\n")
    first, second = model.capture(pair)
    assert_close(train_directions(model, [pair]), (first - second).values[1:, 0])


@given(st.tuples(*[st.text(st.characters(codec="utf-8"), min_size=1, max_size=20)] * 2), st.integers(0, 50))
def test_one_odd_pair_barely_moves_a_vector(model, odd_pair, index):
    for method in ("mean", "pca"):
        actual = train_directions(model, [*PAIRS[:index], odd_pair, *PAIRS[index:]], method)
        assert compute_cosine(actual, train_directions(model, PAIRS, method)).min() > 0.99


@pytest.mark.parametrize("method", ["mean", "pca", "svd"])
def test_pairs_at_chance_are_not_calibrated(model, method):
    shuffled = [pair[::-1] if index % 7 < 3 else pair for index, pair in enumerate(PAIRS)]
    with pytest.raises(steer.InputError, match=r"held-out accuracy is 5\d% on 50 pairs"):
        steer.train_vector(model, shuffled, method=method)
    assert steer.train_vector(model, shuffled, method=method, calibrate=False).layers == (1, 2, 3)


def test_accuracy_is_leave_one_out(model):
    pairs = [
        (f"the {first}", f"the {second}")
        for first, second in zip(tiny.WORDS[:8], tiny.WORDS[5:], strict=True)
    ]
    differences = np.stack([(first - second).layer(2)[0] for first, second in map(model.capture, pairs)])
    expected = np.mean(
        [row @ np.delete(differences, index, 0).sum(0) > 0 for index, row in enumerate(differences)]
    )
    [row] = steer.train_vector(model, pairs, layers=2, calibrate=False).about["layers"]
    assert row["accuracy"] == expected


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_projector_holds_no_text_by_text_matrix(model):
    texts = [[1, index // 50, index % 50] for index in range(2000)]
    assert measure_peak_bytes(lambda: steer.Projector.fit(model, texts)) < 4 * len(texts) ** 2 / 2


def test_offsets_of_many_chunks_equal_the_plain_mean(model):
    pairs = [([1, index, 2], [1, index, 3]) for index in range(150)]
    captured = model.capture([*pair for pair in pairs])
    expected = steer.mean(captured[::2]) - steer.mean(captured[1::2])
    assert_close(steer.offsets(model, {"many": pairs})["states"]["many"].values, expected.values)


def test_a_chat_baseline_is_set_in_the_same_template(model):
    prompt, *baselines = model.capture([steer.Chat(text) for text in (" hot dog", " red cat", " blue dog")])
    result = steer.contrast(model, steer.Chat(" hot dog"), baseline=[" red cat was", " blue dog"])
    assert_close(result["values"], (prompt - steer.mean(baselines)).values)


def test_states_of_two_checkpoints_with_one_name_do_not_mix(tmp_path, family):
    first, second = (
        steer.load(tiny.write_checkpoint(tmp_path / run / "final", "llama", seed=seed))
        for seed, run in enumerate("AB")
    )
    [states] = first.capture([tiny.TEXT])
    for combine in (
        lambda: states - second.capture([tiny.TEXT])[0],
        lambda: steer.lens(second, states),
        lambda: steer.ControlVector.from_states(second, states),
    ):
        with pytest.raises(steer.InputError, match="another model of that name"):
            combine()
    exact, quantized = (family("llama", quant).capture([tiny.TEXT])[0] for quant in (None, "q8_0"))
    assert 0 < np.abs((exact - quantized).values).max() < 1
