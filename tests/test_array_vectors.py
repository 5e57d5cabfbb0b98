"""Vectors in `.npy` and `.safetensors` files, and the refusal of pickles."""

import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save as serialize_safetensors

import steer

ROWS = np.arange(5 * 32, dtype=np.float32).reshape(5, 32) / 256  # the embedding, then four blocks


def serialize_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def serialize_torch_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("v/data.pkl"), pickle.dumps([1.0]))
    return buffer.getvalue()


def name_rows(template, rows):
    return serialize_safetensors({template.format(index): row for index, row in enumerate(rows)})


def load_bytes(directory, content, suffix=""):
    (directory / "v").write_bytes(content)
    return steer.ControlVector.load(f"{directory / 'v'}{suffix}")


LAYOUTS = {
    "matrix": (serialize_npy(ROWS[1:]), ""),
    "matrix with the embedding": (serialize_npy(ROWS.astype(">f8")), "@embed"),
    "matrix from layer 1": (serialize_npy(ROWS[2:, None]), "@1"),
    "bfloat16 matrix": (serialize_safetensors({"vector": ROWS.astype(ml_dtypes.bfloat16)}), "@embed"),
    "named layers": (name_rows("layer.{}", ROWS[1:]), ""),
    "numbered with the embedding": (name_rows("{}", ROWS), "@embed"),
    "hidden states": (name_rows("hidden_states.{}", ROWS), ""),
    "block inputs": (name_rows("blocks.{}.hook_resid_pre", ROWS), ""),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_layers(tmp_path, layout):
    vector = load_bytes(tmp_path, *LAYOUTS[layout])
    vector.check_fits("llama", 4, 32)
    assert vector.only([1, 2, 3]) == steer.ControlVector(dict(enumerate(ROWS[2:], 1)))


INVALID_FILES = {
    "pickle": (pickle.dumps([1.0]), "", "is a pickle.*numpy.save"),
    "text pickle": (pickle.dumps([1.0], 0), "", "is a pickle"),
    "torch archive": (serialize_torch_archive(), "", "is a pickle"),
    "object array": (serialize_npy(np.array({1: [1.0]})), "", "is a pickle"),
    "one row": (serialize_npy(ROWS[0]), "", "one direction and no layer"),
    "three axes": (serialize_npy(np.ones((2, 4, 32))), "", r"shape \(2, 4, 32\)"),
    "integers": (serialize_npy(np.ones((4, 32), int)), "", "not floats"),
    "truncated": (serialize_npy(ROWS)[:-1], "", "damaged or truncated"),
    "truncated tensors": (name_rows("{}", ROWS)[:-1], "", "damaged or truncated"),
    "another site": (name_rows("layers.{}.mlp", ROWS), "", "names no residual layer"),
    "renumbered": (name_rows("layer.{}", ROWS), "@2", "names the layer of each tensor"),
    "extra row": (serialize_npy(ROWS), "", "write FILE@embed"),
    "extra tensor": (name_rows("layer.{}", ROWS), "", "write FILE@embed"),
    "missing row": (serialize_npy(ROWS[:3]), "", "3 rows, and this model has 4 layers"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_pickles_and_ambiguous_arrays_are_refused(tmp_path, name):
    content, suffix, cause = INVALID_FILES[name]
    with pytest.raises(steer.InputError, match=cause):
        load_bytes(tmp_path, content, suffix).check_fits("llama", 4, 32)


def test_commands_take_array_files(cli):
    np.save("row.npy", ROWS[3])
    np.save("matrix.npy", ROWS[1:])
    cli("vector", "mix", "row.npy@2:4", "-o", "v.gguf")
    assert steer.ControlVector.load("v.gguf") == steer.ControlVector({2: 4 * ROWS[3]})
    actual, expected, clean = (
        cli("rank", "the dog", "cat", "--vector", spec, "--json")["rows"]
        for spec in ("row.npy@2:4", "v.gguf", "v.gguf:0")
    )
    assert actual == expected != clean
    assert not cli("vector", "show", "matrix.npy", "--json").get("llama_cpp_flags")
    assert "write FILE@0" in cli("vector", "mix", "matrix.npy", "v.gguf", "-o", "w.gguf", ok=False).output
    assert "saved as GGUF" in cli("vector", "mix", "row.npy@2", "-o", "new.npy", ok=False).output
    assert "also an input" in cli("vector", "show", "row.npy@2", "--csv", "row.npy", ok=False).output
