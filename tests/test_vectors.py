import logging

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny
from conftest import assert_close
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

import steer
from steer.arrays import compute_cosine
from steer.training import calibration
from steer.training.condition import fit_condition
from steer.training.estimators import METHODS, Estimator

PAIRS = [
    (f"the {word} was hot", f"the {word} was cold")
    for word in ("dog", "cat", "red dog", "blue cat", "mar", "mal", "ade", "and")
]
parametrize_methods = pytest.mark.parametrize("method", METHODS)


def stack_directions(vector):
    return np.stack(list(vector.directions.values()))


def write_third_party_vector(path, tensors, **metadata):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "mistral")
    writer.add_int32("controlvector.layer_count", len(tensors))
    for key, value in metadata.items():
        writer.add_uint32(key, value)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


finite_floats = st.floats(-(2.0**49), 2.0**49, width=32)  # larger values are rejected: they would overflow


@given(
    st.dictionaries(
        st.integers(1, 99), arrays(np.float32, 5, elements=finite_floats), min_size=1, max_size=4
    ),
    st.text(),
)
def test_vector_round_trips_through_gguf(tmp_path, directions, note):
    vector = steer.ControlVector(directions, "llama", 100, {"note": note})
    vector.save(path := tmp_path / "вектор.gguf")
    loaded = steer.ControlVector.load(path)
    assert loaded == vector
    assert (loaded.architecture, loaded.n_layers, loaded.about) == ("llama", 100, {"note": note})


def test_arithmetic(vector):
    assert vector - vector == 0 * vector
    assert np.float32(2) * vector == vector + vector == vector / 0.5
    assert vector.only([1]) + vector.only([2, 3]) == vector != -vector
    with pytest.raises(ValueError, match="read-only"):
        vector.directions[1][0] = 0
    for scale in (np.nan, np.inf, 1e38):
        with pytest.raises(steer.InputError, match="finite"):
            vector * scale
    with pytest.raises(steer.InputError, match="different models"):
        vector + steer.ControlVector({1: np.ones(8)})


def test_layer_zero_loads_with_a_warning_and_is_not_exported(model, tmp_path, caplog):
    path = write_third_party_vector(
        tmp_path / "in.gguf", {f"direction.{layer}": np.full(32, layer + 1, np.float32) for layer in range(4)}
    )
    with caplog.at_level(logging.WARNING):
        vector = steer.ControlVector.load(path)
    assert "cannot apply layer 0" in caplog.text
    clean, steered = (
        model.capture(["the"], layers=0, steering=steer.Steering(control_vector))[0]
        for control_vector in (None, vector)
    )
    np.testing.assert_array_equal(clean.values, steered.values)
    vector.save(tmp_path / "out.gguf")
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.2", "direction.3"]
    assert reader.get_field("controlvector.layer_count").contents() == 3


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"direction.1": np.array([np.nan], np.float32)}, {}, r"directions\[1\] holds non-finite"),
        ({"direction.1": np.ones(2, np.float32), "direction.2": np.ones(3, np.float32)}, {}, "same length"),
        ({}, {}, "one or more layers"),
        ({"direction.1": np.ones(2, np.float32)}, {"steer.format": 2}, "newer release"),
    ],
)
def test_invalid_vector_files_are_rejected(tmp_path, tensors, metadata, cause):
    with pytest.raises(steer.InputError, match=cause):
        steer.ControlVector.load(write_third_party_vector(tmp_path / "v.gguf", tensors, **metadata))


def test_truncated_file_is_rejected(vector, tmp_path):
    vector.save(path := tmp_path / "v.gguf")
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(steer.InputError):
            steer.ControlVector.load(path)


@pytest.mark.parametrize(
    ("mismatched_vector", "shape"),
    [
        (steer.ControlVector({1: np.ones(48)}), "layers up to 1 x 48"),
        (steer.ControlVector({9: np.ones(32)}), "layers up to 9 x 32"),
        (steer.ControlVector({1: np.ones(32)}, "llama", 2), "2 layers x 32"),
    ],
)
def test_shape_mismatch_error_reports_both_shapes(model, mismatched_vector, shape):
    with pytest.raises(steer.InputError, match=f"{shape}.*4 layers x 32"):
        steer.generate(model, "the", steer.Steering(mismatched_vector))


@parametrize_methods
@pytest.mark.parametrize("calibrated", [False, True])
def test_training_is_deterministic_and_antisymmetric(model, method, calibrated):
    def train_on(pairs):
        return steer.train_vector(model, pairs, method=method, calibrate=calibrated)

    assert train_on(PAIRS) == train_on(PAIRS)
    assert_close(
        stack_directions(train_on([pair[::-1] for pair in PAIRS])), -stack_directions(train_on(PAIRS))
    )


def test_each_method_matches_plain_numpy(model):
    positive, negative = (
        np.stack([states.values[1:, 0] for states in model.capture(side)], 1)
        for side in zip(*PAIRS, strict=True)
    )
    all_states = np.concatenate([positive, negative], 1)
    directions = {
        method: stack_directions(steer.train_vector(model, PAIRS, method=method, calibrate=False))
        for method in METHODS
    }
    assert_close(directions["mean"], (positive - negative).mean(1))
    for method, rows in (
        ("pca", positive - negative),
        ("svd", all_states - all_states.mean(1, keepdims=True)),
    ):
        assert np.abs(compute_cosine(directions[method], np.linalg.svd(rows)[2][:, 0])).min() > 0.999
        assert compute_cosine(directions[method], directions["mean"]).min() > 0


@parametrize_methods
def test_a_constant_offset_is_recovered_from_chunks(method):
    rng, estimator = np.random.default_rng(0), Estimator(method)
    offset = rng.standard_normal((2, 1, 64), np.float32)
    for _ in range(5):
        base, noise = rng.standard_normal((2, 2, 200, 64), np.float32)
        estimator.add_pairs(50 + 0.3 * base + offset + 0.3 * noise, 50 + 0.3 * base)
    assert compute_cosine(estimator.compute_directions(), offset[:, 0]).min() > 0.995


def test_a_vector_is_applied_where_it_was_measured(model):
    pair = ("the dog was hot", "the dog was cold")
    vector = steer.train_vector(model, [pair], layers=2, calibrate=False)
    [steered] = model.capture([pair[1]], steering=steer.Steering(vector))
    assert_close(steered.layer(2), model.capture([pair[0]])[0].layer(2))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "lfm2"])
def test_calibration_gives_each_model_the_same_effect(family, name):
    model = family(name)
    vector = steer.train_vector(model, PAIRS)
    tokens = calibration.encode_calibration_text(model)

    def compute_log_probabilities(scale):
        llama = llama_cpp.Llama(str(model.path), logits_all=True, verbose=False)
        (scale * vector).apply_to(llama)
        llama.eval(tokens)
        return special.log_softmax(llama.scores[3 : len(tokens)], axis=1)

    clean, *steered = map(compute_log_probabilities, (0, 1, -1))
    effect = np.mean([(np.exp(clean) * (clean - log_probabilities)).sum(1) for log_probabilities in steered])
    assert vector.about["share"] < 1
    assert effect == pytest.approx(0.5, rel=0.3)


def test_a_vector_from_a_quantised_model_reports_its_noise(family):
    reference, quantized = (
        steer.train_vector(family("llama", quant), PAIRS, calibrate=False) for quant in (None, "q8_0")
    )
    error = np.linalg.norm(
        stack_directions(quantized) - stack_directions(reference), axis=1
    ) / np.linalg.norm(stack_directions(reference), axis=1)
    assert 0.4 < np.median([row["noise"] for row in quantized.about["layers"]] / error) < 2.5
    assert "noise" not in reference.about["layers"][0]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda model: steer.train_vector(model, []), "no pairs"),
        (lambda model: steer.train_vector(model, [("the", "the")] * 3), "identical"),
        (lambda model: steer.train_vector(model, [("the", "a"), ("a", "the")]), "cancel out"),
        (lambda model: steer.train_vector(model, PAIRS[:1], method="pca"), "too few pairs"),
        (lambda model: steer.train_vector(model, [*PAIRS, ("", "a")]), "pair 9: the prompt is empty"),
        (lambda model: steer.train_vector(model, PAIRS, layers=0), "cannot steer layer 0"),
        (lambda model: steer.contrast_vector(model, "dog", "dog"), "same token"),
        (lambda model: steer.svd_vector(model, ["the dog"] * 5), "too few states.*repeats"),
        (
            lambda model: steer.Projector.fit(model, [positive for positive, _ in PAIRS]),
            "needs 9 different texts",
        ),
    ],
)
def test_degenerate_training_input_raises_input_error(model, build, cause):
    with pytest.raises(steer.InputError, match=cause):
        build(model)


def test_the_token_contrast_in_each_space(model):
    dog, cat = model.encode(" dog cat")
    hidden = [model.capture([f"the {word}"], layers=-1)[0].values[0, 0] for word in ("dog", "cat")]
    rows = {
        space: tiny.generate_weight(name, [320, 32])[[dog, cat]]
        for space, name in (("output", "lm_head.weight"), ("input", "model.embed_tokens.weight"))
    }
    for space, (target, default) in (rows | {"hidden": hidden}).items():
        vector = steer.contrast_vector(model, "dog", "cat", space=space, share=0.1)
        assert vector.layers == (1, 2, 3)
        assert compute_cosine(stack_directions(vector), target - default).min() > 0.9999
        assert calibration.compute_relative_norm(model, vector.applied_directions) == pytest.approx(0.1)


def test_the_projector_spans_each_layers_top_components(model):
    texts = [text for pair in PAIRS for text in pair]
    projector = steer.Projector.fit(model, texts, components=3)
    hidden = np.stack([states.values[1:, 0] for states in model.capture(texts)], 1)
    top_components = np.linalg.svd(hidden - hidden.mean(1, keepdims=True))[2][:, :3]
    assert_close(np.linalg.svd(projector.basis @ top_components.swapaxes(1, 2))[1], np.ones((3, 3)))
    assert_close(projector.state_of(texts[5]), projector.states[5])
    assert_close(
        stack_directions(steer.svd_vector(model, texts[::-1], share=0.1)),
        stack_directions(steer.svd_vector(model, texts, share=0.1)),
    )
    control = projector.randomised().vector(projector.states[0], share=0.1)
    assert control.norm == pytest.approx(projector.vector(projector.states[0], share=0.1).norm)


def test_a_vector_steers_an_existing_llama(model, vector):
    llama = llama_cpp.Llama(str(model.path), verbose=False)
    for scale in (0, 1, 0):
        (scale * vector).apply_to(llama)
        tokens = llama.generate(model.encode("the dog"), temp=0)
        assert [next(tokens) for _ in range(4)] == steer.generate(
            model, "the dog", steer.Steering(scale * vector), max_tokens=4
        ).tokens


def classify_by_condition(model, vector, texts):
    layer, threshold = (vector.about["condition"][key] for key in ("layer", "threshold"))
    unit = vector.directions[layer] / np.linalg.norm(vector.directions[layer])
    return [bool(states.layer(layer)[0] @ unit > threshold) for states in model.capture(texts)]


def test_the_condition_separates_the_sides_and_follows_arithmetic(model, tmp_path):
    texts = [text for pair in PAIRS for text in pair]
    steer.train_vector(model, PAIRS, layers=[1, 2, 3]).save(tmp_path / "v.gguf")
    vector = steer.ControlVector.load(tmp_path / "v.gguf")
    layer = vector.about["condition"]["layer"]
    for variant in (vector, 0.01 * vector, vector.only(layer)):
        assert classify_by_condition(model, variant, texts) == [True, False] * len(PAIRS)
    assert classify_by_condition(model, -3 * vector, texts) == [False, True] * len(PAIRS)
    for variant in (0 * vector, vector + vector, vector.only({1, 2, 3} - {layer})):
        assert "condition" not in variant.about
    with pytest.raises(steer.InputError, match="a layer and a threshold"):
        steer.ControlVector(vector.directions, about={"condition": "sunny"})


def test_the_condition_weights_both_sides_equally():
    positive = {1: np.array([[3.0], [9.0]]), 2: np.array([[0.0], [9.0]])}
    negative = dict.fromkeys((1, 2), np.array([[0.0], [0], [0], [1], [4], [5]]))
    condition = fit_condition(dict.fromkeys((1, 2), np.array([7.0])), positive, negative)
    assert condition == {"layer": 1, "threshold": 2.0}
