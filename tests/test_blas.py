"""Weight products by BLAS give the states that llama.cpp's own kernels give."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
from conftest import FAMILIES, assert_close

import steer
from steer.architectures.sites import HookPoint, Site
from steer.backend import blas
from steer.steering.steering import CLEAN

TEXTS = [tiny.TEXT, "the cold dog was blue", "red and blue and red"]


@pytest.fixture(autouse=True)
def computed_names(monkeypatch):
    """The weights that BLAS multiplied by. It takes float32 and Q8_0 here, whatever the CPU."""
    names, compute_node = [], blas.BlasMultiplier.compute_node

    def record_node(self, node):
        names.append(node.get_source(0).name)
        compute_node(self, node)

    monkeypatch.setattr(blas, "list_faster_types", lambda: {"F32", "Q8_0"})
    monkeypatch.setattr(blas.BlasMultiplier, "compute_node", record_node)
    return names


def load_on_cpu(model, **options):
    return steer.load(model.path, gpu_layers=0, threads=2, **options)


def capture_last_layer(model, *, uses_blas, steering=CLEAN):
    runs = [replace(run, uses_blas=uses_blas) for run in model.build_runs(TEXTS, steering=steering)]
    [states] = model.capture_rows(runs, [HookPoint(Site.RESID, model.n_layers - 1)]).values()
    return states


@pytest.mark.parametrize("name", FAMILIES)
def test_states_equal_those_of_llama_cpp(family, name, computed_names):
    with load_on_cpu(family(name)) as model:
        steering = steer.Steering(steer.ControlVector(tiny.generate_directions(model.n_layers, model.width)))
        states = capture_last_layer(model, uses_blas=True, steering=steering)
        assert bool(computed_names) == (name != "lfm2")  # it has recurrent memory
        assert_close(states, capture_last_layer(model, uses_blas=False, steering=steering), 1e-4)


def test_a_quantised_model_keeps_its_activations_unrounded(family):
    with load_on_cpu(family("llama", "q8_0"), precise=True) as model:
        expected = capture_last_layer(model, uses_blas=False)
    with load_on_cpu(family("llama", "q8_0")) as model:
        errors = [
            np.linalg.norm(capture_last_layer(model, uses_blas=uses_blas) - expected)
            for uses_blas in (True, False)
        ]
    assert errors[0] < errors[1] / 4


def test_an_interruption_leaves_no_node_skipped(family, monkeypatch):
    def interrupt_node(self, node):
        raise KeyboardInterrupt

    with load_on_cpu(family("llama")) as model:
        expected = capture_last_layer(model, uses_blas=False)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("steer.engine.blas_hook.BlasHook.process_node", interrupt_node)
            capture_last_layer(model, uses_blas=True)
        np.testing.assert_array_equal(capture_last_layer(model, uses_blas=False), expected)


@pytest.mark.parametrize("read", ["last", "mean"])
def test_training_on_many_tokens_uses_blas_and_reports_its_noise(family, read, computed_names):
    rng = np.random.default_rng(0)
    pairs = [[" ".join([*rng.choice(tiny.WORDS, 12), word]) for word in ("hot", "cold")] for _ in range(40)]
    with load_on_cpu(family("llama")) as model:
        steer.train_vector(model, pairs[:4], read=read, calibrate=False)
        assert not computed_names
        expected = steer.train_vector(model, pairs, read=read, calibrate=False).directions[2]
    with load_on_cpu(family("llama", "q8_0")) as model:
        computed_names.clear()
        vector = steer.train_vector(model, pairs, read=read, layers=2, calibrate=False)
    assert {name.split(b".")[1] for name in computed_names} == {b"0", b"1", b"2"}
    error = np.linalg.norm(vector.directions[2] - expected) / np.linalg.norm(expected)
    assert error < 0.1
    assert 0.4 < vector.about["layers"][0]["noise"] / error < 2.5
