"""Inputs that would abort the process inside llama.cpp. Each runs in a subprocess."""

import resource
import subprocess
import sys

import gguf
import ggufs
import pytest
import tiny
from conftest import assert_cli_error, run_cli_process

import steer

INVALID_METADATA = {
    "no layers": {"llama.block_count": 0},
    "too many layers": {"llama.block_count": 600},
    "expert counts": {"llama.expert_count": 2, "llama.expert_used_count": 5},
    "rope scaling": {"llama.rope.scaling.type": "sideways"},
    "duplicate tokens": {"tokenizer.ggml.tokens": ["a"] * tiny.VOCAB_SIZE},
    "heads": {"llama.attention.head_count_kv": 3},
    "wrong type": {"llama.block_count": "four"},
    "no tokenizer": {"tokenizer.ggml.model": "no_vocab", "llama.vocab_size": tiny.VOCAB_SIZE},
}


@pytest.mark.parametrize("case", INVALID_METADATA)
def test_inconsistent_metadata_is_rejected(model, tmp_path, case):
    path = ggufs.rewrite_model(model.path, tmp_path / "broken.gguf", metadata=INVALID_METADATA[case])
    assert_cli_error(
        run_cli_process("tokens", "the", "-m", path),
        "no tokenizer" if case == "no tokenizer" else "broken.gguf",
    )


@pytest.mark.parametrize(
    ("corrupt_bytes", "expected_message"),
    [
        (lambda valid_bytes: b"", "is empty"),
        (lambda valid_bytes: b"hello", "not a GGUF file"),
        (lambda valid_bytes: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda valid_bytes: valid_bytes[:200], "truncated"),
        (lambda valid_bytes: valid_bytes[:-5000], "truncated"),
    ],
)
def test_invalid_model_file_is_rejected(model, tmp_path, corrupt_bytes, expected_message):
    (path := tmp_path / "m.gguf").write_bytes(corrupt_bytes(model.path.read_bytes()))
    assert_cli_error(run_cli_process("lens", "the", "-m", path), expected_message)


def test_wrong_file_type_is_rejected(model, vector, tmp_path):
    vector.save(path := tmp_path / "v.gguf")
    assert_cli_error(run_cli_process("lens", "the", "-m", path), "is a control vector, not a model")
    assert_cli_error(
        run_cli_process("generate", "the", "-m", model.path, "--vector", model.path),
        "is not a control vector",
    )
    assert_cli_error(
        run_cli_process("lens", "the", "-m", ggufs.write_bert_model(model.path, tmp_path / "bert.gguf")),
        "an encoder",
    )
    assert_cli_error(run_cli_process("lens", "the", "-m", tmp_path / "absent.gguf"), "no such file")


def test_non_causal_attention_is_rejected(model, tmp_path):
    path = ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata={"llama.attention.causal": False})
    assert_cli_error(run_cli_process("lens", "the", "-m", path), "only causal language models")


def test_missing_shard_is_reported(model, tmp_path):
    ggufs.rewrite_model(model.path, tmp_path / "m.gguf", split=15)
    first_shard, second_shard, _ = sorted(tmp_path.glob("*.gguf"))
    second_shard.unlink()
    assert_cli_error(
        run_cli_process("lens", "the", "-m", first_shard),
        f"{second_shard}: no such file (a part of a split model)",
    )


def test_model_larger_than_memory_is_rejected(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "huge.gguf", "llama")
    writer.add_tensor_info(
        "token_embd.weight", (2**20, 2**19), "float32", 2**41, gguf.GGMLQuantizationType.F32
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(2**41 + 4096)  # sparse
    assert_cli_error(run_cli_process("lens", "the", "-m", path), "use a smaller quantisation")
    path.unlink()


def test_context_larger_than_memory_is_rejected(model, tmp_path):
    path = ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata={"llama.context_length": 2**31 - 1})
    assert_cli_error(run_cli_process("generate", "the", "-n", 2 * 10**9, "-m", path), "of memory")


def test_positions_are_limited_to_the_learned_embeddings(family):
    path = family("gpt2").path
    assert_cli_error(
        run_cli_process("lens", " dog" * 1025, "-m", path), "1,025 tokens, and the context holds 1,024"
    )
    assert_cli_error(
        run_cli_process("lens", "the", "--context", 2048, "-m", path), "this model's 1,024 tokens"
    )
    assert_cli_error(run_cli_process("rank", " dog" * 1024, "hot dog", "-m", path), "the context holds 1,024")
    result = run_cli_process("generate", " dog" * 1022, "-n", 50, "--ban", "<|end|>", "-m", path)
    assert (result.returncode, result.stderr) == (0, "Stopped because the context is full.\n")


def test_vocabulary_without_byte_tokens_rejects_unknown_characters(model, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", *(f"p{index}" for index in range(tiny.VOCAB_SIZE - 5))]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.token_type": None,
        "tokenizer.ggml.merges": None,
    }
    path = ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata=metadata)
    assert run_cli_process("tokens", "a a", "-m", path).returncode == 0
    assert_cli_error(run_cli_process("tokens", "a é", "-m", path), "cannot spell 'é'")


def test_out_of_range_bos_is_omitted(model, tmp_path):
    path = ggufs.rewrite_model(
        model.path,
        tmp_path / "m.gguf",
        metadata={
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.ggml.add_eos_token": True,
            "tokenizer.ggml.bos_token_id": 10**6,
        },
    )
    assert run_cli_process("lens", "the", "-m", path).returncode == 0


def test_untokenizable_text_is_rejected(model):
    assert_cli_error(run_cli_process("tokens", "", "-m", model.path), "the prompt is empty")
    assert_cli_error(run_cli_process("tokens", "caf\udce9", "-m", model.path), "not valid Unicode")
    assert_cli_error(
        run_cli_process("tokens", "-", "-m", model.path, input="a" * 500_000), "one unbroken word"
    )


@pytest.mark.parametrize("pre_tokenizer", ["tekken", "gpt-4o", "deepseek-llm", "falcon"])
def test_maximum_word_length_does_not_overflow_the_regex(model, tmp_path, pre_tokenizer):
    path = ggufs.rewrite_model(
        model.path,
        tmp_path / "m.gguf",
        metadata={"tokenizer.ggml.pre": pre_tokenizer, "llama.context_length": 50_000},
    )
    text = "".join(character * steer.limits.MAX_WORD_CHARACTERS for character in "a !")
    assert run_cli_process("tokens", text, "--json", "-m", path).returncode == 0


def test_api_misuse_raises_steer_errors(model):
    script = f"""
import steer
model = steer.load({str(model.path)!r})
def print_error_type(call):
    try:
        call()
    except steer.SteerError as error:
        print(type(error).__name__)
for token in (-1, 320, 2**40):
    print_error_type(lambda: model.label(token))
    print_error_type(lambda: model.capture([[token]]))
print_error_type(lambda: steer.load(model.path, threads=0))
print_error_type(lambda: steer.load(model.path, context=0))
steer.load(model.path, context=1).capture([[token] for token in range(300)])
open_model = steer.load(model.path)
stream = iter(steer.stream(open_model, "the"))
next(stream)
model.close()
print_error_type(lambda: steer.generate(model, "the"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == ["InputError"] * 8 + ["ClosedError"]


RESOURCE_LIMITS = {resource.RLIMIT_CPU: 4, resource.RLIMIT_DATA: 2**30}
# Each BLAS thread reserves memory that would count against RLIMIT_DATA.
SINGLE_THREAD_ENV = {"OPENBLAS_NUM_THREADS": "1"}


def test_oversized_input_is_rejected_within_resource_limits(model, vector, tmp_path):
    def run_limited(*arguments, **options):
        return run_cli_process(
            *arguments, "-m", model.path, caps=RESOURCE_LIMITS, env=SINGLE_THREAD_ENV, cwd=tmp_path, **options
        )

    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**33)
    (tmp_path / "long.csv").write_text("prompt,target\n" + "a,b\n" * 5_000_000)
    (tmp_path / "long.json").write_text("[" + '["a","b"],' * 5_000_000 + '["a","b"]]')
    vector.save(tmp_path / "v.gguf")
    assert_cli_error(run_limited("compare", "huge.csv"), "too many bytes")
    assert_cli_error(run_limited("compare", "long.csv"), "too many rows")
    assert_cli_error(run_limited("compare", "long.json"), "too many rows")
    assert_cli_error(run_limited("generate", "a", "--vector", "huge.csv"), "too many bytes")
    assert_cli_error(run_limited("tokens", "-", input="a " * 2_000_000), "too many characters")
    assert_cli_error(
        run_limited("sweep", "a", "--vector", "v.gguf", "--scales", "0:1:100", "--cfgs", "0:2:100"),
        "too many settings",
    )
    assert_cli_error(
        run_limited("patch", " hot" * 1000, "--from", " cold" * 1000, "--target", "dog", "--by", "head"),
        "too many tokens to run",
    )
    assert "too many settings" in run_limited("sweep", "a", "--scales", "0:1:1000000000").stderr
