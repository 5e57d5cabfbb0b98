"""An output never replaces an input of the same call, nor a model file."""

import shutil
from pathlib import Path

import ggufs
import pytest
import tiny
from conftest import assert_cli_error, run_cli_process

import steer


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def model_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(model.path, "a.gguf")
    shutil.copy(model.path, "no-suffix")
    ggufs.rewrite_model(model.path, tmp_path / "split.gguf", split=15)
    tiny.write_checkpoint(tmp_path / "ck", "llama")
    shutil.copy("ck/model.safetensors", "weights.bin")
    Path("symbolic.json").symlink_to("ck/config.json")
    Path("hard.gguf").hardlink_to("a.gguf")
    Path("hard.json").hardlink_to("ck/tokenizer.json")
    Path("models--org--repo/blobs").mkdir(parents=True)
    Path("models--org--repo/blobs/abc").write_text("{}")


@pytest.mark.parametrize(
    "path",
    [
        "a.gguf",
        "no-suffix",
        "split-00002-of-00003.gguf",
        "weights.bin",
        "ck/model.safetensors",
        "ck/config.json",
        "ck/chat_template.jinja",
        "symbolic.json",
        "models--org--repo/blobs/abc",
    ],
)
def test_no_writer_replaces_a_model_file(model, vector, model_directory, path):
    expected = read_files()
    for save in (
        vector.save,
        model.capture(["the dog"])[0].save,
        model.embed(["the dog"]).save,
        lambda output: steer.tokens(model, "the dog").save(output, kind="csv"),
        lambda output: steer.get_model(model.path, quant="q8_0", output=output),
    ):
        with pytest.raises(steer.InputError, match="GGUF model|model checkpoint|saved as GGUF"):
            save(path)
    assert read_files() == expected


@pytest.mark.parametrize(
    ("spec", "output"),
    [
        ("a.gguf:q4_0", "a.gguf"),
        ("~/a.gguf:q4_0", "a.gguf"),
        ("a.gguf:q4_0", "hard.gguf"),
        ("split-00001-of-00003.gguf:q4_0", "split-00003-of-00003.gguf"),
        ("ck", "ck/model.safetensors"),
        ("~/ck:q8_0", "hard.json"),
    ],
)
def test_get_model_rejects_its_input_as_output_before_converting(model_directory, monkeypatch, spec, output):
    monkeypatch.setenv("STEER_CACHE", "cache")
    expected = read_files()
    with pytest.raises(steer.InputError, match="also an input"):
        steer.get_model(spec, output=output)
    assert read_files() == expected


@pytest.mark.parametrize("spec", ["ck:q8_0", "split-00001-of-00003.gguf"])
def test_model_get_is_idempotent(cli, model_directory, spec):
    cli("model", "get", spec, "-o", "ck/out.gguf")
    inode = Path("ck/out.gguf").stat().st_ino
    cli("model", "get", spec, "-o", "ck/out.gguf")
    assert "GGUF model" in cli("model", "get", "a.gguf:q4_0", "-o", "ck/out.gguf", ok=False).stderr
    assert Path("ck/out.gguf").stat().st_ino == inode


def test_output_path_is_validated_before_the_model_loads(cli, model_directory):
    for arguments in (
        ("vector", "contrast", "hot", "cold", "-o", "a.gguf"),
        ("across", "hot", "--vs", "cold", "-m", "other.gguf", "--csv", "a.gguf"),
        ("lens", "hot", "--html", "ck/config.json"),
    ):
        assert "cannot write" in cli(*arguments, "-m", "absent.gguf", ok=False).stderr


def test_redirected_standard_input_is_an_input(model, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("the dog")
    with path.open() as file:
        assert_cli_error(
            run_cli_process("tokens", "-", "-m", model.path, "--csv", path, stdin=file), "also an input"
        )


def test_vectors_and_results_are_replaced(model, vector, model_directory):
    for scale in (1, 2):
        (scale * vector).save("ck/v.gguf")
        steer.Result(title=f"title {scale}", records=[]).save("config.json")
    (2 * vector).save("expected.gguf")
    assert Path("ck/v.gguf").read_bytes() == Path("expected.gguf").read_bytes()
    assert "title 2" in Path("config.json").read_text()


def test_a_result_names_an_unknown_kind_or_field(model, tmp_path):
    result = steer.tokens(model, "the dog")
    with pytest.raises(steer.InputError, match="kind must be one of json, .* not 'xlsx'"):
        result.save(tmp_path / "out.json", kind="xlsx")
    with pytest.raises(KeyError, match="^a tokens result has no 'missing'; choose from rows, ids") as error:
        result["missing"]
    assert isinstance(error.value, steer.InputError)
