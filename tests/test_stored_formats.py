"""Files that release 0.1.0 wrote from the tiny llama at Q8_0 open with all of their content.

The files in `reference/format-1` must never be regenerated. Each is compared with what an independent
reader finds in it, and with what this release computes from the same input.
"""

import json

import gguf
import numpy as np
import pytest
import tiny
from conftest import assert_close

import steer

FORMAT_1 = tiny.REFERENCE_DIRECTORY / "format-1"
HOT, COLD = " the hot dog was", " the cold dog was"
KERNEL_TOLERANCE = 0.05  # Q8_0 kernels round differently on each instruction set


@pytest.fixture
def quantized_model(family):
    return family("llama", "q8_0")


def list_key_paths(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(list_key_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(list_key_paths(item, path) for item in value))
    return {path}


def test_vector_opens_whole(quantized_model, tmp_path):
    reader = gguf.GGUFReader(FORMAT_1 / "vector.gguf")
    stored = json.loads(reader.get_field("steer.about").contents())
    vector = steer.ControlVector.load(FORMAT_1 / "vector.gguf")
    assert {f"direction.{layer}": row.tolist() for layer, row in vector.directions.items()} == {
        tensor.name: tensor.data.tolist() for tensor in reader.tensors
    }
    assert (vector.architecture, vector.n_layers, vector.about) == ("llama", 4, stored["about"])
    assert (vector.about["pairs"], len(vector.about["layers"])) == (4, 3)
    assert steer.show_vector(vector, quantized_model)["share"] == pytest.approx(0.6425386)
    vector.save(tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == (FORMAT_1 / "vector.gguf").read_bytes()


def test_states_open_whole(quantized_model):
    states = steer.States.load(FORMAT_1 / "states.npz")
    with np.load(FORMAT_1 / "states.npz") as stored:
        np.testing.assert_array_equal(states.values, stored["values"])
        np.testing.assert_array_equal(states.errors, stored["errors"])
    assert (states.layers, states.site, states.model) == ((0, 1, 2, 3), "resid", "llama")
    assert [("".join(source.tokens), source.positions, source.weight) for source in states.sources] == [
        (HOT, (3,), 1),
        (COLD, (3,), -1),
    ]
    hot, cold = quantized_model.capture([HOT, COLD])
    assert_close((states + cold).values, hot.values, KERNEL_TOLERANCE)


def test_embeddings_open_whole(quantized_model, tmp_path):
    quantized_model.embed([HOT, " the cold cat"]).save(tmp_path / "current.npz")
    with np.load(FORMAT_1 / "embeddings.npz") as stored, np.load(tmp_path / "current.npz") as current:
        assert set(stored) == {"version", "hidden", "embedding", "layers", "positions"}
        for name in stored:
            assert_close(current[name], stored[name], KERNEL_TOLERANCE)


def test_json_result_keeps_its_keys_and_values(quantized_model):
    stored = json.loads((FORMAT_1 / "result.json").read_text(encoding="utf-8"))
    current = json.loads(steer.contrast(quantized_model, HOT, COLD, top=2).to_json())
    assert list_key_paths(stored) - list_key_paths(current) == {".provenance.command"}
    assert (stored["format"], stored["kind"]) == (current["format"], current["kind"])
    reread = steer.lens(quantized_model, steer.States.load(FORMAT_1 / "states.npz"), top=2)
    for row, expected in zip(reread.rows, stored["rows"], strict=True):
        assert row["norm"] == pytest.approx(expected["norm"])
        for pole in ("positive", "negative"):
            assert [(entry["id"], entry["score"]) for entry in row[pole]] == [
                (entry["id"], pytest.approx(entry["score"], rel=1e-4)) for entry in expected[pole]
            ]
