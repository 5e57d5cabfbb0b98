"""Each shortcut in the unembedding, the gate, the noise estimate and training equals the long way."""

import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
from conftest import assert_close

import steer
from steer.analysis import gate
from steer.analysis.readout import compute_readouts
from steer.backend import unembedding
from steer.backend.cpu_threads import run_in_parallel
from steer.engine import quantization_noise


def write_random_llama(output_directory, *, layer_count, width):
    """At Q4_K_M, with a W_U of 20,000 rows at Q6_K. It is float32 if `width` is not a multiple of 256."""
    shapes = runpy.run_path(str(Path(__file__).parents[1] / "scripts/bench/shapes.py"))
    shapes["SHAPES"]["small"] = shapes["Shape"](
        "llama", layer_count, width, width, 4, 4, 20_000, range(layer_count)
    )
    return shapes["write_model"]("small", "q4_k_m", output_directory / "model.gguf")


@pytest.fixture(scope="module")
def k_quant_path(tmp_path_factory):
    return write_random_llama(tmp_path_factory.mktemp("k-quant"), layer_count=1, width=512)


def test_parallel_slices_cover_each_item_once_on_several_threads():
    visits, thread_ids = np.zeros(10, int), set()

    def record_visit(items):
        visits[items] += 1
        thread_ids.add(threading.get_ident())

    run_in_parallel(record_visit, len(visits), 3)
    assert (visits.tolist(), len(thread_ids)) == ([1] * 10, 3)


def test_an_exception_on_another_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_in_parallel(lambda items: 1 / (items.start - 1), 2, 2)


@pytest.mark.parametrize("outlier_scale", [1, 100])
def test_a_readout_through_the_quantised_kernel_is_exact(k_quant_path, monkeypatch, outlier_scale):
    """An outlier coarsens the rounding of its block, so more tokens have to be scored again."""
    directions = np.random.default_rng(0).standard_normal((8, 512), np.float32)
    directions[:, 7] *= outlier_scale
    errors = 0.1 * np.random.default_rng(1).standard_normal((1, *directions.shape), np.float32)
    with steer.load(k_quant_path) as model:
        expected_readouts = compute_readouts(model, directions, errors)
    monkeypatch.setattr(unembedding, "_MAX_CACHED_BYTES", 0)
    with steer.load(k_quant_path, threads=2) as model:
        readouts = compute_readouts(model, directions, errors)
        scores = model.unembedding.project_extremes(directions, 50)
        expected_scores = model.unembedding.project_rows(directions)
    assert np.abs(scores - expected_scores).max() > 1e-3  # the other tokens did take the shortcut
    for extremes in (slice(50), slice(-50, None)):
        assert_close(np.sort(scores)[:, extremes], np.sort(expected_scores)[:, extremes], 1e-6)
    for readout, expected in zip(readouts, expected_readouts, strict=True):
        entries, expected_entries = ([*each.positive, *each.negative] for each in (readout, expected))
        assert [(each.id, each.rank) for each in entries] == [
            (each.id, each.rank) for each in expected_entries
        ]
        assert_close(
            [each.visibility for each in entries], [each.visibility for each in expected_entries], 1e-5
        )


def test_the_gate_is_calibrated_once_for_each_unembedding(family, tmp_path, monkeypatch):
    paths, pass_counts = [family(name).path for name in ("llama", "gpt2")], []

    def load_threshold(path):
        with steer.load(path) as model, monkeypatch.context() as patch:
            patch.setenv("STEER_CACHE", str(tmp_path))
            threshold = gate.compute_threshold(model.unembedding)
            pass_counts.append(model.unembedding._pass_count)
            return threshold

    expected = load_threshold(paths[0])
    [record_path] = (tmp_path / "gates").iterdir()
    assert load_threshold(paths[0]) == expected
    record_path.write_text("nan")
    assert load_threshold(paths[0]) == expected
    load_threshold(paths[1])
    assert pass_counts == [1, 0, 1, 1]


def test_tiled_noise_equals_whole_products_on_any_thread_count(family, monkeypatch):
    """The expanded file is used because rounded activations would amplify the order of the sums."""

    def capture_errors(thread_count):
        with steer.load(family("llama", "q8_0").path, threads=thread_count, precise=True) as model:
            return model.capture([tiny.TEXT], at=steer.ALL)[0].errors

    expected = capture_errors(1)
    monkeypatch.setattr(quantization_noise, "_TILE_ROWS", 4)
    monkeypatch.setattr(quantization_noise, "_TILE_COLUMNS", 24)
    monkeypatch.setattr(quantization_noise, "_MIN_PARALLEL_FLOATS", 0)
    errors = capture_errors(1)
    assert errors.any(axis=-1).all()
    assert_close(errors, expected, 0.1)
    np.testing.assert_array_equal(capture_errors(2), errors)


def test_default_training_reads_no_layer_above_those_that_it_can_keep(tmp_path):
    pairs = [(f"a {word} hot", f"a {word} icy") for word in ("dog", "cat", "red", "pot", "day")]
    with steer.load(write_random_llama(tmp_path, layer_count=10, width=64)) as model:
        vector, raw = (steer.train_vector(model, pairs, calibrate=calibrate) for calibrate in (True, False))
    assert [row["layer"] for row in raw.about["layers"]] == [*range(1, 10)]
    assert vector.about["layers"] == raw.about["layers"][:7]
    assert vector.layers == (6, 7)
