"""A spec resolves to the current version of a model, and a loaded model is isolated from file changes."""

import os
import shutil
from pathlib import Path

import ggufs
import numpy as np
import psutil
import pytest
import tiny

import steer
from steer.backend import loaded_model


@pytest.fixture
def other_path(tmp_path):
    return steer.get_model(tiny.write_checkpoint(tmp_path / "other", "llama", seed=1))


def compute_contrast_rows(model):
    return steer.contrast(model, "the hot", "the cold").rows


def test_loaded_model_is_unaffected_by_chdir_and_file_replacement(model, other_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model.path, "m.gguf")
    with steer.load("m.gguf") as loaded:
        monkeypatch.chdir(tmp_path / "other")
        Path(shutil.copy(other_path, "new.gguf")).replace(tmp_path / "m.gguf")
        assert loaded.path == tmp_path / "m.gguf"
        assert compute_contrast_rows(loaded) == compute_contrast_rows(model)
        loaded.path.unlink()
        np.testing.assert_array_equal(loaded.token_embeddings([5]), model.token_embeddings([5]))


@pytest.mark.parametrize("truncate", [False, True])
def test_an_in_place_write_is_an_error(model, other_path, tmp_path, truncate):
    with steer.load(shutil.copy(model.path, tmp_path / "m.gguf")) as loaded:
        loaded.path.write_bytes(b"" if truncate else other_path.read_bytes())
        for call in (lambda: steer.generate(loaded, "the"), lambda: loaded.token_embeddings([5])):
            with pytest.raises(steer.ModelError, match="modified after it was loaded"):
                call()


def test_replacement_during_loading_is_an_error(model, other_path, tmp_path, monkeypatch):
    path, load_native = shutil.copy(model.path, tmp_path / "m.gguf"), loaded_model._load_pointer

    def replace_and_load(*arguments):
        shutil.copy(other_path, tmp_path / "new.gguf").replace(path)
        return load_native(*arguments)

    monkeypatch.setattr(loaded_model, "_load_pointer", replace_and_load)
    with pytest.raises(steer.ModelError, match="replaced while it was loading"):
        steer.load(path)


def test_closing_releases_every_descriptor(model, tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_CACHE", str(tmp_path / "cache"))
    with steer.load(shutil.copy(model.path, tmp_path / "m.gguf"), quant="q8_0", precise=True) as loaded:
        compute_contrast_rows(loaded)
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    with pytest.raises(steer.ClosedError):
        loaded.token_embeddings([5])


def test_checkpoint_takes_precedence_over_a_sibling_gguf(tmp_path):
    stale = steer.get_model(
        tiny.write_checkpoint(tmp_path, "llama"), quant="q8_0", output=tmp_path / "m-q8_0.gguf"
    )
    tiny.write_checkpoint(tmp_path, "llama", seed=1)
    assert steer.get_model(f"{tmp_path}:q8_0").read_bytes() != stale.read_bytes()
    assert steer.get_model(f"{tmp_path}:m-q8_0.gguf") == stale

    tiny.write_checkpoint(tmp_path, "llama", config={"model_type": "falcon"})
    with pytest.raises(steer.ModelError, match="is older than"):
        steer.get_model(f"{tmp_path}:q8_0")
    stale.touch()
    assert steer.get_model(f"{tmp_path}:q8_0") == stale


@pytest.mark.parametrize("name", ["model-f32.gguf", "model.gguf"])
def test_a_top_level_model_takes_precedence_over_subdirectories(model, vector, tmp_path, name):
    (tmp_path / "old").mkdir()
    nested = steer.get_model(model.path, quant="q8_0", output=tmp_path / "old/other-q8_0.gguf")
    vector.save(tmp_path / "vector-q8_0.gguf")
    assert steer.get_model(tmp_path) == nested
    top_level = shutil.copy(model.path, tmp_path / name)
    assert steer.get_model(tmp_path) == top_level
    assert steer.get_model(f"{tmp_path}:old/other-q8_0.gguf") == nested
    with pytest.raises(steer.ModelError, match="has no q8_0 model"):
        steer.get_model(f"{tmp_path}:q8_0")


def test_expanded_copy_reports_its_original_quantisation(family, tmp_path):
    quantized = family("llama", "q4_0")
    copy = steer.get_model(f"{quantized.path}:f16", output=tmp_path / "expanded.gguf")
    expected_noise = quantized.capture([tiny.TEXT])[0].noise
    for spec in (copy, f"{quantized.path}:f16", f"{copy}:f32"):
        with steer.load(spec) as expanded:
            assert expanded.quant == "q4_0"
            np.testing.assert_allclose(expanded.capture([tiny.TEXT])[0].noise, expected_noise, rtol=0.2)
            with pytest.raises(steer.ModelError, match="already q4_0"):
                steer.get_model(expanded.path, quant="q8_0")


def test_invalid_original_type_is_rejected(model, tmp_path):
    metadata = {"steer.original_type.token_embd.weight": 9999}
    with pytest.raises(steer.ModelError, match="not a ggml type"):
        steer.load(ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata=metadata))


def test_only_superseded_entries_are_removed(model, tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_CACHE", str(tmp_path / "cache"))
    source = tiny.write_checkpoint(tmp_path / "a/final", "llama")
    same_name = steer.get_model(tiny.write_checkpoint(tmp_path / "b/final", "llama"))
    quantized = steer.get_model(source, quant="q8_0")
    steer.get_model(quantized, quant="f16")
    overwritten = steer.get_model(source, quant="q4_0")
    overwritten.write_bytes(model.path.read_bytes())
    unrecorded = shutil.copy(model.path, tmp_path / "cache" / f"final-{'0' * 16}.float.gguf")
    current = steer.get_model(tiny.write_checkpoint(source, "llama", seed=1))
    assert set(steer.cached_models()) == {same_name, overwritten, unrecorded, current}
    assert steer.get_model(unrecorded) == unrecorded


def test_a_changed_gguf_supersedes_its_quantisations(model, tmp_path):
    source = shutil.copy(model.path, tmp_path / "m.gguf")
    stale = steer.get_model(source, quant="q8_0")
    os.utime(source, (0, 0))
    assert steer.get_model(source, quant="q4_0").exists()
    assert (stale.exists(), source.exists()) == (False, True)
