"""Every architecture in the table against transformers, on a tiny random checkpoint."""

import numpy as np
import pytest
import tiny
from conftest import FAMILIES, assert_close
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer.architectures.registry import CONVERTERS
from steer.engine.request import Request
from steer.engine.self_check import ForcedSampler

parametrize_families = pytest.mark.parametrize("name", FAMILIES)


def build_steering(model):
    return steer.Steering(
        steer.ControlVector.create_for_model(model, tiny.generate_directions(model.n_layers, model.width))
    )


def test_every_architecture_in_the_table_is_checked(family):
    assert {family(name).architecture for name in FAMILIES} == {
        each.architecture for each in CONVERTERS.values()
    }


@parametrize_families
@pytest.mark.parametrize("run", ["clean", "steered"])
def test_every_site_matches_its_transformers_hook(family, name, run):
    model, reference = family(name), np.load(tiny.REFERENCE_DIRECTORY / f"{name}.npz")
    steering = build_steering(model) if run == "steered" else steer.Steering()
    assert model.encode(tiny.TEXT) == reference["tokens"].tolist()
    hooks = [key.split(".")[1:] for key in reference if key.startswith(run) and key.count(".") == 2]
    assert {site for site, _ in hooks} >= {"resid", "embed", "attn_out", "mlp_out", "heads", "pattern"}
    for site, layer in hooks:
        [states] = model.capture([tiny.TEXT], at=[-2, -1], layers=int(layer), site=site, steering=steering)
        assert_close(states.values[0], reference[f"{run}.{site}.{layer}"])
    assert_close(steer.rank(model, tiny.TEXT, "dog", steering)["logits"][0], reference[f"{run}.logits"][-1])
    assert_close(model.embed([tiny.TEXT], steering=steering).embedding[0], reference[f"{run}.pooled"])


@parametrize_families
def test_native_control_vector_matches_transformers(family, name):
    model, reference = family(name), np.load(tiny.REFERENCE_DIRECTORY / f"{name}.npz")
    recorder = ForcedSampler([0])
    request = Request([model.build_run(tiny.TEXT, build_steering(model))], sampler=recorder, max_tokens=1)
    model.run_requests([request], private=True)
    assert_close(recorder.logits[0], reference["steered.logits"][-1], 1e-2)


@parametrize_families
def test_last_layer_logit_lens_matches_the_model_logits(family, name):
    model, reference = family(name), np.load(tiny.REFERENCE_DIRECTORY / f"{name}.npz")
    entries = steer.contrast(model, tiny.TEXT, top=tiny.VOCAB_SIZE).rows[-1]["positive"]
    assert_close(
        [entry["score"] for entry in sorted(entries, key=lambda entry: entry["id"])],
        reference["clean.logits"][-1],
    )


@parametrize_families
def test_head_and_neuron_contributions_sum_to_sublayer_outputs(family, name):
    model, pair = family(name), ("the hot dog was", "the cold dog was")
    writes = steer.contrast(model, *pair, by="sublayer", along="cat")
    heads = steer.contrast(model, *pair, by="head")
    layers = [row["layer"] for row in heads["summary"]]
    assert layers == ([1, 2] if name == "lfm2" else [0, 1, 2, 3])
    assert_close(heads["writes"].sum(1), writes["attn_out"][layers])
    assert_close(np.cumsum(writes["attn_out"] + writes["mlp_out"], axis=0), writes["states"].values[:, 0])
    if name == "qwen3moe":
        with pytest.raises(steer.UnsupportedError, match="qwen3moe model has a mixture of experts"):
            steer.contrast(model, *pair, by="neuron")
    else:
        projections = steer.contrast(model, *pair, by="neuron", along="cat")["along"]
        assert_close(projections.sum(1), [row["along"] for row in writes.rows if row["site"] == "mlp_out"])


def test_a_convolution_block_has_no_heads(family):
    with pytest.raises(steer.UnsupportedError, match="block 0 of this lfm2 model has no attention"):
        steer.attention(family("lfm2"), "the dog", layers=0)


token_sequences = st.lists(st.lists(st.integers(97, 99), min_size=1, max_size=9), min_size=1, max_size=40)


@parametrize_families
@given(texts=token_sequences, steered=st.booleans())
def test_batched_capture_matches_sequential_capture(family, name, texts, steered):
    model = family(name)
    steering = build_steering(model) if steered else None
    for text, states in zip(texts, model.capture(texts, at=steer.ALL, steering=steering), strict=True):
        assert_close(states.values, model.capture([text], at=steer.ALL, steering=steering)[0].values)


@parametrize_families
def test_batched_generation_matches_sequential_generation(family, name):
    model = family(name)
    steering = build_steering(model)
    jobs = [
        ("the hot dog", steering),
        ("the hot dog was", steer.Steering()),
        ("the hot dog", steer.Steering(steering.vector, cfg=2)),
    ]
    batched = steer.generate_many(model, jobs, max_tokens=5)
    assert batched == [steer.generate(model, *job, max_tokens=5) for job in jobs]


@parametrize_families
def test_noise_is_estimated_on_every_architecture(family, name):
    pair = ["the hot dog was", "the cold dog was"]
    reference, quantized = (
        positive - negative
        for positive, negative in (family(name, quant).capture(pair) for quant in (None, "q8_0"))
    )
    error = np.linalg.norm(quantized.values - reference.values, axis=-1) / np.linalg.norm(
        reference.values, axis=-1
    )
    assert reference.noise is None
    assert 0.4 < np.median(quantized.noise / error) < 3
