import json
import os
import resource
import subprocess
import sys
import time

import ggufs
import ml_dtypes
import numpy as np
import pytest
import tiny
from conftest import assert_cli_error, assert_close, run_cli_process
from safetensors.numpy import load_file, save_file

import steer
from steer.store.tokenizer import load_reference_tokenizer


def capture_states(spec, **options):
    with steer.load(spec, **options) as loaded:
        return loaded.capture([tiny.TEXT])[0].values


def test_split_model_loads_from_any_shard_and_merges(model, tmp_path):
    ggufs.rewrite_model(model.path, tmp_path / "m.gguf", split=15)
    shards = sorted(tmp_path.glob("*.gguf"))
    assert len(shards) == 3
    with steer.load(shards[1]) as split_model:
        assert (
            steer.contrast(split_model, "the hot", "the cold").rows
            == steer.contrast(model, "the hot", "the cold").rows
        )
    np.testing.assert_array_equal(
        capture_states(steer.get_model(shards[0], output=tmp_path / "whole.gguf")), capture_states(model.path)
    )


def test_quantising_and_precise_mode(model):
    with steer.load(f"{model.path}:Q8_0") as quantized, steer.load(quantized.path, precise=True) as precise:
        assert (quantized.quant, quantized.info()["types"]) == ("q8_0", {"Q8_0": 1.0})
        assert quantized.path in steer.cached_models()
        float_states, quantized_states, precise_states = (
            variant.capture([tiny.TEXT], at=steer.ALL)[0] for variant in (model, quantized, precise)
        )
        assert_close(precise_states.values[:, -1:], capture_states(quantized.path, quant="f32"))
        assert_close(quantized_states.values, float_states.values, 0.05)
        assert float_states.noise is None
        assert precise_states.noise.min() > 0  # weight quantisation error remains
        with pytest.raises(steer.ModelError, match="already q8_0"):
            steer.get_model(quantized.path, quant="q4_0")
    with pytest.raises(steer.InputError, match="cannot make the quantisation 'q9'"):
        steer.get_model(model.path, quant="q9")


def test_precise_mode_rejects_insufficient_disk_or_memory(family, monkeypatch):
    path = family("gpt2", "q8_0").path
    with monkeypatch.context() as patch, pytest.raises(steer.LimitError, match="of disk"):
        patch.setattr("shutil.disk_usage", lambda directory: type("Usage", (), {"free": 10}))
        steer.load(path, precise=True)
    with monkeypatch.context() as patch, pytest.raises(steer.LimitError, match="precise mode needs"):
        patch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10, "total": 2**40}))
        steer.load(path, precise=True)


def test_sharded_bfloat16_with_buffers_converts(family, tmp_path):
    directory = tiny.write_checkpoint(tmp_path / "модель 1", "gpt2")
    tensors = {
        name: tensor.astype(ml_dtypes.bfloat16)
        for name, tensor in load_file(directory / "model.safetensors").items()
    }
    tensors["transformer.h.0.attn.bias"] = np.ones((1, 1, 4, 4), np.float32)
    (directory / "model.safetensors").unlink()
    weight_map = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_close(capture_states(directory), family("gpt2").capture([tiny.TEXT])[0].values, 0.03)


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_encoding_has_exactly_one_bos(tmp_path, sentencepiece):
    with steer.load(
        tiny.write_checkpoint(tmp_path, "llama", bos=True, sentencepiece=sentencepiece)
    ) as loaded:
        for text in ("the dog", "<|bos|>the dog", "<|bos|><|bos|>the dog", steer.Chat("the dog")):
            labels = [loaded.label(token) for token in loaded.encode(text)]
            assert (labels[0], labels.count("<|bos|>"), labels.count(" dog")) == ("<|bos|>", 1, 1)
        assert [row["token"] for row in steer.rank(loaded, "the", "dog").rows] == [" dog"]


def test_modified_checkpoint_is_reconverted(tmp_path):
    first_path = steer.get_model(tiny.write_checkpoint(tmp_path, "llama"))
    assert steer.get_model(tmp_path) == first_path
    old_stat, old_states = (tmp_path / "model.safetensors").stat(), capture_states(first_path)
    save_file(
        {name: 2 * tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()},
        tmp_path / "new",
    )
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "new").read_bytes())
    os.utime(tmp_path / "model.safetensors", ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert not np.allclose(capture_states(tmp_path), old_states)


@pytest.mark.parametrize("forms", [["NFC"], ["NFD"], ["NFKC"], ["NFKD"], ["NFKD", "NFC"]])
def test_conversion_preserves_the_unicode_normalizer(tmp_path, forms):
    steps = [{"type": form} for form in forms]
    normalizer = {"type": "Sequence", "normalizers": steps} if len(steps) > 1 else steps[0]
    edit_json(tiny.write_checkpoint(tmp_path, "llama") / "tokenizer.json", normalizer=normalizer)
    reference = load_reference_tokenizer(tmp_path)
    with steer.load(tmp_path) as loaded:
        for text in ("caf\u00e9", "cafe\u0301", "\ufb01ne \ud55c"):
            assert loaded.encode(text) == list(reference.encode(text).ids)
        assert loaded.encode("caf\u00e9") == loaded.encode("cafe\u0301")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("modify_checkpoint", "expected_message"),
    [
        (
            lambda directory: edit_json(directory / "tokenizer.json", normalizer={"type": "Lowercase"}),
            "would not tokenise as",
        ),
        (
            lambda directory: edit_json(directory / "config.json", model_type="falcon"),
            "cannot convert a falcon",
        ),
        (
            lambda directory: edit_json(directory / "config.json", hidden_act="relu"),
            "its hidden_act is 'relu'",
        ),
        (
            lambda directory: edit_json(directory / "config.json", rope_parameters={"rope_type": "yarn"}),
            "its rope_type is 'yarn'",
        ),
        (lambda directory: edit_json(directory / "config.json", hidden_size=None), "lacks 'hidden_size'"),
        (lambda directory: (directory / "config.json").write_text("{"), "not valid JSON"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (
            lambda directory: (directory / "model.safetensors").rename(directory / "pytorch_model.bin"),
            "pickled weights are never loaded",
        ),
    ],
)
def test_invalid_or_unsupported_checkpoint_is_rejected(tmp_path, modify_checkpoint, expected_message):
    modify_checkpoint(tiny.write_checkpoint(tmp_path, "llama"))
    expected_models = steer.cached_models()
    with pytest.raises(steer.ModelError, match=expected_message):
        steer.load(tmp_path)
    assert steer.cached_models() == expected_models


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", "a\\..\\..\\b"])
def test_shard_index_rejects_path_traversal(tmp_path, name):
    (tiny.write_checkpoint(tmp_path, "llama") / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(steer.ModelError, match="unsafe file name"):
        steer.load(tmp_path)


def test_chat_template_runs_in_a_sandbox(model, tmp_path):
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'escaped')!r}) }}}}"
    with (
        steer.load(
            ggufs.rewrite_model(
                model.path, tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template}
            )
        ) as loaded,
        pytest.raises(steer.ModelError, match="chat template failed.*unsafe"),
    ):
        loaded.encode(steer.Chat("hi"))
    assert not (tmp_path / "escaped").exists()


def test_write_failure_preserves_the_output_and_creates_no_cache_entry(model, vector, tmp_path):
    directory = tiny.write_checkpoint(tmp_path / "source", "llama")
    cache = tmp_path / "cache"
    rlimits = {resource.RLIMIT_FSIZE: 500}
    env = {"STEER_CACHE": str(cache)}
    vector.save(source := tmp_path / "source.gguf")
    (output_path := tmp_path / "old.gguf").write_bytes(b"old")
    assert_cli_error(
        run_cli_process("vector", "mix", source, "-o", output_path, caps=rlimits), "cannot write"
    )
    assert_cli_error(run_cli_process("model", "get", directory, caps=rlimits, env=env), "cannot write")
    assert_cli_error(
        run_cli_process("model", "get", model.path, "--quant", "q8_0", caps=rlimits, env=env),
        "File too large",
    )
    assert output_path.read_bytes() == b"old"
    assert not [*cache.glob("*.gguf"), *tmp_path.rglob("*.partial")]


def test_killed_conversion_leaves_no_cache_entry(model, tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_CACHE", str(cache := tmp_path / "cache"))
    directory = tiny.write_checkpoint(tmp_path / "source", "llama")
    with subprocess.Popen([sys.executable, "-m", "steer", "model", "get", directory]) as conversion:
        while not list(cache.glob(".*.partial")) and conversion.poll() is None:
            time.sleep(0.002)
        conversion.kill()
    assert list(cache.glob(".*.partial"))
    assert steer.cached_models() == []
    np.testing.assert_array_equal(capture_states(directory), capture_states(model.path))
    assert not list(cache.glob(".*.partial"))
