"""Models in Ollama's and LM Studio's stores are read in place, and only steer's own files are removed."""

import json
import shutil
from pathlib import Path

import gguf
import ggufs
import numpy as np
import pytest
import tiny
from conftest import requires_program
from servers import start_ollama

import steer
from steer.store import ollama
from steer.store.inventory import list_models, remove_model
from steer.store.lookup import locate_model
from steer.store.spec import HubReference

MODEL_LAYER = "application/vnd.ollama.image.model"


@pytest.fixture(autouse=True)
def isolated_home(model, other_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable, name in {"HOME": "home", "STEER_CACHE": "cache"}.items():
        monkeypatch.setenv(variable, str(tmp_path / name))
    for variable in ("OLLAMA_MODELS", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        ollama, "_DEFAULT_DIRECTORIES", (ollama._DEFAULT_DIRECTORIES[0], tmp_path / "service")
    )


@pytest.fixture(scope="module")
def other_path(tmp_path_factory):
    return steer.get_model(tiny.write_checkpoint(tmp_path_factory.mktemp("other"), "llama", seed=1))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_file(path, content):
    (path := Path(path).absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
    return path


def write_adapter(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.ffn_down.weight.lora_a", np.ones((1, 64), np.float32))
    writer.add_tensor("blk.0.ffn_down.weight.lora_b", np.ones((32, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def real_store(model, other_path, tmp_path_factory):
    """A store written by a real Ollama, and its `ollama list` names. The server has stopped on return."""
    home = tmp_path_factory.mktemp("ollama")
    modelfiles = {
        "tiny": f"FROM {model.path}",
        "tiny:q8_0": f"FROM {other_path}",  # a tag that resembles a quantisation, on float weights
        "someone/Pirate:v1": f"FROM {other_path}\nSYSTEM Speak as a pirate.\nPARAMETER temperature 1",
        "hf.co/org/repo:Q4_K_M": f"FROM {other_path}",
        "tuned": f"FROM {model.path}\nADAPTER {write_adapter(home / 'adapter.gguf')}",
    }
    with start_ollama(home) as (run_ollama, _):
        for name, modelfile in modelfiles.items():
            (home / "Modelfile").write_text(modelfile)
            run_ollama("create", name)
        names = [line.split()[0] for line in run_ollama("list").splitlines()[1:]]
    return home / "store", names


@requires_program("ollama")
class TestRealOllama:
    @pytest.fixture(autouse=True)
    def store(self, real_store, isolated_home, monkeypatch):
        store, _ = real_store
        monkeypatch.setenv("OLLAMA_MODELS", str(store))
        expected = read_files(store)
        yield store
        assert read_files(store) == expected

    @pytest.mark.parametrize(
        ("spec", "is_other"),
        [
            ("tiny", False),
            ("TINY:latest", False),
            ("ollama:tiny", False),
            ("ollama://registry.ollama.ai/library/tiny", False),
            ("https://ollama.com/library/tiny:latest", False),
            ("tiny:q8_0", True),
            ("someone/pirate:v1", True),
            ("hf.co/org/repo:Q4_K_M", True),
        ],
    )
    def test_name_loads_the_blob_in_place(self, model, other_path, store, spec, is_other):
        with (
            steer.load(spec, threads=1) as loaded,
            steer.load(other_path if is_other else model.path) as expected,
        ):
            assert (loaded.path.parent, loaded.quant) == (store / "blobs", "f32")
            np.testing.assert_allclose(
                loaded.capture([tiny.TEXT])[0].values, expected.capture([tiny.TEXT])[0].values, atol=1e-5
            )
        assert steer.cached_models() == []

    def test_list_agrees_with_ollama(self, cli, real_store):
        rows = cli("model", "list", "--json")["rows"]
        assert {row["name"] for row in rows} == {f"ollama:{name}" for name in real_store[1]} - {
            "ollama:tuned:latest"
        }
        for row in rows:
            assert cli("model", "get", row["name"], "--json")["rows"] == [
                {"path": row["path"], "bytes": row["bytes"]}
            ]

    def test_a_missing_tag_is_not_a_quantisation(self):
        with pytest.raises(steer.ModelError, match="similar names: ollama:tiny:latest, ollama:tiny:q8_0$"):
            steer.load("tiny:q4_0")
        with steer.load("tiny:latest:Q4_0") as loaded:
            assert loaded.quant == "q4_0"
        assert steer.get_model("tiny", quant="q4_0") == loaded.path
        assert [entry.path for entry in remove_model("tiny")] == [str(loaded.path)]
        with pytest.raises(steer.ModelError, match="belongs to Ollama"):
            remove_model("tiny")

    def test_an_adapter_is_rejected_and_a_system_prompt_is_reported(self, cli):
        assert "layer of type adapter" in cli("tokens", "the", "-m", "tuned", ok=False).stderr
        assert "SYSTEM" in cli("tokens", "the", "-m", "ollama:someone/pirate:v1").stderr
        assert cli("tokens", "the", "-m", "tiny").stderr == ""

    def test_no_output_replaces_a_blob_or_manifest(self, model, vector, store):
        for index, path in enumerate(read_files(store)):
            (link := Path(f"link{index}")).symlink_to(path)
            for output in (path, link):
                with pytest.raises(steer.InputError, match="Ollama's store"):
                    vector.save(output)
                with pytest.raises(steer.InputError, match="Ollama's store"):
                    steer.get_model(model.path, output=output)


def write_ollama_model(source, name="library/tiny/latest", *, store="home/.ollama/models", digit="a"):
    layer = {"mediaType": MODEL_LAYER, "digest": f"sha256:{digit * 64}"}
    write_file(f"{store}/manifests/registry.ollama.ai/{name}", json.dumps({"layers": [layer]}))
    return write_file(f"{store}/blobs/sha256-{digit * 64}", source)


def test_ollama_default_directories_must_agree(model, other_path, monkeypatch):
    service_blob = write_ollama_model(model.path, store="service")
    assert steer.get_model("tiny") == service_blob
    user_blob = write_ollama_model(model.path)
    assert steer.get_model("tiny") == user_blob
    write_ollama_model(other_path, digit="b")
    with pytest.raises(steer.ModelError, match="hold different models named tiny:latest; set OLLAMA_MODELS"):
        steer.get_model("tiny")
    monkeypatch.setenv("OLLAMA_MODELS", "service")
    assert steer.get_model("tiny") == service_blob


def test_a_version_2_manifest_list_supersedes_the_version_1_manifest(model, other_path):
    blob = write_ollama_model(other_path, "library/unrelated/latest", digit="b")
    write_ollama_model(model.path)
    child = {"layers": [{"mediaType": MODEL_LAYER, "digest": f"sha256:{'b' * 64}"}]}
    write_file(blob.with_name(f"sha256-{'c' * 64}"), json.dumps(child))
    digits = {"mlx": "d", "llamacpp": "e", "ggml": "c"}  # only the last was pulled
    children = [{"runner": runner, "digest": f"sha256:{digit * 64}"} for runner, digit in digits.items()]
    write_file(
        blob.parents[1] / "manifests-v2/ollama.com/library/tiny/latest", json.dumps({"manifests": children})
    )
    assert steer.get_model("tiny") == blob


@pytest.mark.parametrize(
    ("manifest", "expected_message"),
    [
        ({"layers": [{"mediaType": MODEL_LAYER, "digest": "../../../../outside.gguf"}]}, "invalid digest"),
        ({"layers": [{"mediaType": MODEL_LAYER}]}, "invalid digest None"),
        ({"layers": [{"mediaType": MODEL_LAYER, "digest": f"sha256:{'f' * 64}"}]}, "is missing"),
        ({"layers": [{"mediaType": MODEL_LAYER, "digest": f"sha256:{'a' * 64}"}] * 2}, "has 2 model layers"),
        ({"layers": None}, "cloud or safetensors"),
        ({"layers": [1]}, "not an Ollama manifest"),
        ([], "does not contain a JSON object"),
    ],
)
def test_an_unusable_manifest_is_rejected_and_not_listed(model, manifest, expected_message):
    write_file("outside.gguf", model.path)
    store = write_ollama_model(model.path).parents[1]
    write_file(store / "manifests/registry.ollama.ai/library/bad/latest", json.dumps(manifest))
    with pytest.raises(steer.ModelError, match=expected_message):
        steer.load("bad")
    assert [entry.name for entry in list_models()] == ["ollama:tiny:latest"]


@pytest.mark.parametrize(
    ("store", "configuration"),
    [
        ("home/.lmstudio/models", {}),
        ("home/.cache/lm-studio/models", {}),
        ("moved/models", {"home/.lmstudio-home-pointer": "CWD/moved\n"}),
        ("disk", {"home/.lmstudio/settings.json": '{"downloadsFolder": "CWD/disk"}'}),
        (
            "disk",
            {
                "home/.lmstudio-home-pointer": "CWD/moved",
                "moved/settings.json": '{"downloadsFolder": "CWD/disk"}',
            },
        ),
        ("home/.lmstudio/models", {"home/.lmstudio-home-pointer": "", "home/.lmstudio/settings.json": "{"}),
    ],
)
def test_lm_studio_directory_is_found(model, tmp_path, store, configuration):
    for name, content in configuration.items():
        write_file(name, content.replace("CWD", str(tmp_path)))
    expected = write_file(f"{store}/org/Tiny-GGUF/Tiny-F32.gguf", model.path)
    assert locate_model("lmstudio:org/Tiny-GGUF").location == expected


def test_lm_studio_names(cli, model):
    directory = write_file("home/.lmstudio/models/org/Tiny-GGUF/mmproj-Tiny-F32.gguf", "projector").parent
    write_file("home/.lmstudio/models/org/Tiny-MLX/model.safetensors", "weights")
    ggufs.rewrite_model(model.path, directory / "Tiny-F32.gguf", split=15)
    shards = sorted(directory.glob("Tiny*"))
    for spec in (
        "tiny",
        "org/tiny-gguf:F32",
        f"org/Tiny-GGUF/{shards[1].name}",
        f"Tiny-GGUF:{shards[2].name}",
    ):
        assert steer.get_model(spec) == shards[0]
    [row] = cli("model", "list", "--json")["rows"]
    assert (row["store"], row["bytes"]) == ("LM Studio", sum(shard.stat().st_size for shard in shards))
    assert cli("tokens", "the", "-m", row["name"]).stderr == ""
    assert "the hub's model is hf://org/Tiny-GGUF" in cli("tokens", "the", "-m", "org/Tiny-GGUF").stderr
    for spec in ("org/Tiny-GGUF:q4_0", "hf://org/Tiny-GGUF", "https://huggingface.co/org/Tiny-GGUF"):
        assert locate_model(spec).location == HubReference("org/Tiny-GGUF")
    with pytest.raises(steer.ModelError, match=f"is not in .*similar names: {row['name']}$"):
        steer.load("lmstudio:tiny:q4_0")
    with pytest.raises(steer.ModelError, match="belongs to LM Studio"):
        remove_model("tiny")


def test_an_adapter_in_a_directory_is_not_its_model(model, tmp_path):
    write_adapter(tmp_path / "lora-Q8_0.gguf")
    expected = write_file("m-F32.gguf", model.path)
    assert steer.get_model(tmp_path) == expected


def test_an_ambiguous_name_lists_a_spec_for_each_model(model):
    expected = [
        write_file("tiny/m.gguf", model.path),
        write_ollama_model(model.path),
        write_file("home/.lmstudio/models/org/tiny-GGUF/m.gguf", model.path),
    ]
    with pytest.raises(steer.ModelError, match="tiny names 3 models") as error:
        steer.load("tiny")
    specs = str(error.value).partition("write one of: ")[2].split(", ")
    assert [steer.get_model(spec).absolute() for spec in specs] == expected
    assert steer.get_model(Path("tiny")).absolute() == expected[0]


def test_a_missing_name_lists_near_matches(model):
    write_ollama_model(model.path, "library/llama3.2/1b")
    write_file("models/gemma-Q8_0.gguf", model.path)
    for spec, expected in {
        "lama3.2": "; similar names: ollama:llama3.2:1b",
        "ollama:llama3.2": "; similar names: ollama:llama3.2:1b",
        "models/gema-Q8_0.gguf": "; similar names: models/gemma-Q8_0.gguf",
        "models/old/m.gguf": "(a hub id looks like org/repo)",
        "mistral": "(a hub id looks like org/repo)",
    }.items():
        with pytest.raises(steer.ModelError) as error:
            steer.load(spec)
        assert str(error.value).endswith(expected)


def test_remove_deletes_entries_and_records_of_one_source(cli, model):
    checkpoint = tiny.write_checkpoint(Path("ck"), "llama")
    expected_files = read_files(checkpoint)
    unrelated = steer.get_model(model.path, quant="q8_0")
    converted, q8_0, q4_0 = (steer.get_model(checkpoint, quant=quant) for quant in (None, "q8_0", "q4_0"))
    expanded = steer.get_model(q8_0, quant="f16")
    assert "no q5_0 copy of ck, only" in cli("model", "remove", "ck:q5_0", ok=False).stderr
    assert [row["path"] for row in cli("model", "remove", "ck:Q8_0", "--json")["rows"]] == [
        str(q8_0),
        str(expanded),
    ]
    assert set(steer.cached_models()) == {unrelated, converted, q4_0}
    assert read_files(checkpoint) == expected_files
    shutil.rmtree(checkpoint)
    remove_model("ck")
    assert steer.cached_models() == [unrelated]
    assert [path.stem for path in Path("cache/origins").iterdir()] == [unrelated.name]
    remove_model(unrelated)
    assert steer.cached_models() == []


def test_remove_never_deletes_a_file_that_steer_did_not_write(model, other_path):
    modified = steer.get_model(model.path, quant="q8_0")
    modified.write_bytes(other_path.read_bytes())
    unrecorded, own = write_file("cache/mine.gguf", model.path), write_file("mine.gguf", model.path)
    (link := Path("cache/link.gguf")).symlink_to(write_file("target.gguf", model.path))
    expected = read_files(".")
    for spec in (modified, unrecorded, link, own, model.path, "cache", ".", "", "absent", "org/repo"):
        with pytest.raises(steer.ModelError):
            remove_model(spec)
    assert read_files(".") == expected
