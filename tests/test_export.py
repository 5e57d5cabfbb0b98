"""Exports against the steered model, and in stock llama-server, Ollama and PEFT."""

import dataclasses
import json
import resource

import gguf
import ggufs
import numpy as np
import peft_adapters
import pytest
import random_models
import servers
import tiny
from conftest import SMOLLM2, assert_cli_error, assert_close, requires_program, run_cli_process
from test_lora import PROMPT, generate_adapter, get_logits

import steer
from steer import Chat, LoraAdapter, Steering
from steer.arrays import compute_kl_divergence, log_softmax
from steer.export import corpus, fitting, merging, modelfile, peft
from steer.prompts import render_prompt
from steer.scoring import compute_logits

SYSTEM_TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|user|>system\nBe hot.<|end|>{% endif %}"
    '{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}{{ \'{{ """\' }}<|bot|>'
)
CONVERSATION = [
    {"role": role, "content": text}
    for role, text in zip(["system", *["user", "assistant"] * 2, "user"], tiny.WORDS, strict=False)
]


def read_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def offset_embedding(source_path, output_path, size=4.0, tensors=None, **options):
    """Give all states a common component, as in a trained model. Otherwise no neurons sum to a constant."""
    embedding = read_tensors(source_path)["token_embd.weight"].data
    offset = size * tiny.generate_weight("offset", embedding.shape[1:])
    tensors = {"token_embd.weight": embedding + offset} | (tensors or {})
    return ggufs.rewrite_model(source_path, output_path, tensors=tensors, **options)


@pytest.fixture(scope="module")
def offset_model(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "offset.gguf"
    # Servers withhold a token that is only part of a character, so ASCII tokens get the highest logits.
    is_ascii = np.arange(model.n_vocab)[:, None] < 128
    tensors = {"output.weight": model.weights["output.weight"].read_rows() * is_ascii}
    metadata = {"tokenizer.chat_template": SYSTEM_TEMPLATE}
    return steer.load(offset_embedding(model.path, path, tensors=tensors, metadata=metadata))


def measure_relative_error(model, steering, exported_model, exported_steering=None):
    """As the export's own check, but on other text and with no allowance for noise."""
    steered, exported, clean = (
        next(compute_logits(each, [steer.ScoreRequest(PROMPT, tiny.TEXT, applied or Steering())]))
        for each, applied in ((model, steering), (exported_model, exported_steering), (model, None))
    )
    return compute_kl_divergence(steered, exported).mean() / compute_kl_divergence(steered, clean).mean()


def test_a_vector_becomes_a_rank_one_adapter(offset_model, vector, cli):
    vector.save("v.gguf")
    result = cli(
        "export",
        "--vector",
        "v.gguf:0.3",
        "--format",
        "lora",
        "-o",
        "a.gguf",
        "-m",
        offset_model.path,
        "--json",
    )
    [row], adapter = result["rows"], LoraAdapter.load("a.gguf")
    assert 0 < row["kl"] < 0.02 * row["effect"]
    assert (adapter.rank, list(adapter.factors)) == (
        1,
        [f"blk.{layer}.ffn_down.weight" for layer in (1, 2, 3)],
    )
    assert (
        measure_relative_error(offset_model, Steering(0.3 * vector), offset_model, Steering(lora=adapter))
        < 0.02
    )


def test_a_merge_holds_every_kind_of_edit_and_keeps_a_tied_embedding(family, tmp_path):
    model = family("gpt2")
    first, second = (
        steer.ControlVector({layer: tiny.generate_weight(f"{name}{layer}", [32]) for layer in layers})
        for name, layers in (("first", (1, 2)), ("second", (2, 3)))
    )
    adapter = generate_adapter(
        model, ["blk.0.attn_qkv.weight", "blk.2.ffn_up.weight", "blk.2.ffn_down.weight"]
    )
    steering = Steering(0.3 * second, project_out=first, clamp=(second.only(3), 1), lora=0.1 * adapter)
    result = steer.export_steering(model, steering, path := tmp_path / "m.gguf", format="gguf")
    with steer.load(path) as merged:
        assert measure_relative_error(model, steering, merged) < 0.05
    source, written = read_tensors(model.path), read_tensors(path)
    changed = {name for name in source if source[name].data.tobytes() != written[name].data.tobytes()}
    assert list(written) == list(source)
    assert changed == set(result["changed_weights"]) and "token_embd.weight" not in changed


def test_a_projection_reaches_an_attention_sink(offset_model, vector, tmp_path):
    embedding = read_tensors(offset_model.path)["token_embd.weight"].data.copy()
    embedding[offset_model.tokenizer.bos] = 3000 * tiny.generate_weight("sink", [1, 32])
    options = {
        "tensors": {"token_embd.weight": embedding},
        "metadata": {"tokenizer.ggml.add_bos_token": True},
    }
    with steer.load(ggufs.rewrite_model(offset_model.path, tmp_path / "sink.gguf", **options)) as model:
        adapter = fitting.SteeringFitter(model, steering := Steering(project_out=vector)).fit_adapter()
        steered, exported, clean = (
            model.capture([PROMPT], at=0, layers=3, steering=each)[0].values
            for each in (steering, adapter, None)
        )
    assert np.linalg.norm(exported - steered) < 0.02 * np.linalg.norm(clean - steered)


# A residual scale; a post-norm and an output scale; experts.
@pytest.mark.parametrize("name", ["granite", "gemma4", "qwen3moe"])
def test_the_fit_adds_the_vector_through_any_kind_of_block(name, tmp_path, monkeypatch):
    metadata = {"granite.residual_scale": 0.25} if name == "granite" else {}
    source_path = random_models.write_model(name, tmp_path / "source.gguf", metadata=metadata)
    with steer.load(offset_embedding(source_path, tmp_path / "offset.gguf", size=1)) as model:
        texts = [corpus.Text(model.encode(f"{word} {tiny.TEXT}"), []) for word in tiny.WORDS]
        monkeypatch.setattr(corpus, "build_training_texts", lambda *_: texts)
        direction = 0.2 * tiny.generate_weight("direction", [1, model.width])[0]
        adapter = fitting.SteeringFitter(model, Steering(steer.ControlVector({1: direction}))).fit_adapter()
        exported, clean = (
            model.capture([f"a {tiny.TEXT}"], at=steer.ALL, layers=1, steering=each)[0].values[0]
            for each in (adapter, None)
        )
    assert (exported - clean).mean(0) @ direction / (direction @ direction) == pytest.approx(1, abs=0.1)


def test_the_fit_does_not_depend_on_how_many_blocks_fit_in_memory(offset_model, vector, monkeypatch):
    texts = corpus.build_held_out_texts(offset_model, Steering())
    monkeypatch.setattr(corpus, "build_training_texts", lambda *_: texts)
    fitter = fitting.SteeringFitter(offset_model, Steering(project_out=vector))
    expected = get_logits(offset_model, fitter.fit_adapter())
    monkeypatch.setattr(fitting, "_MEMORY_FRACTION", 0)
    assert_close(get_logits(offset_model, fitter.fit_adapter()), expected)


def test_no_held_out_prompt_is_a_training_prompt(offset_model):
    training, held_out = (
        {tuple([*text.prompt, *text.continuation][:60]) for text in build_texts(offset_model, Steering())}
        for build_texts in (corpus.build_training_texts, corpus.build_held_out_texts)
    )
    assert len(held_out) > 10 and training.isdisjoint(held_out)


def test_a_split_model_with_experts_merges_into_one_file(family, tmp_path, monkeypatch):
    model = family("qwen3moe")
    ggufs.rewrite_model(model.path, tmp_path / "split.gguf", split=20)
    adapter = generate_adapter(model, ["blk.1.ffn_down_exps.weight", "token_embd.weight", "output.weight"])
    monkeypatch.setattr(merging, "_BLOCK_BYTES", 1000)
    with steer.load(min(tmp_path.glob("split-*"))) as split:
        assert len(split.weights.paths) > 1
        merging.write_merged_model(path := tmp_path / "m.gguf", split.weights, adapter)
    written = read_tensors(path)
    for name, tensor in read_tensors(model.path).items():
        a, b = adapter.factors.get(name, np.zeros((2, 1, 1)))
        assert_close(
            written[name].data, tensor.data + ((b @ a).T if "embd" in name else b @ a).squeeze(), 1e-6
        )
    source_fields, written_fields = (gguf.GGUFReader(each).fields for each in (model.path, path))
    assert written_fields.keys() - source_fields.keys() == {"steer.export"}
    assert (
        written_fields["tokenizer.ggml.tokens"].contents()
        == source_fields["tokenizer.ggml.tokens"].contents()
    )


@pytest.mark.parametrize(("quant", "scale", "expected"), [("q4_0", 1, "Q8_0"), ("q8_0", 0.004, "F16")])
def test_a_changed_tensor_is_precise_enough_to_keep_its_change(family, quant, scale, expected, tmp_path):
    model, name = family("llama", quant), "blk.1.ffn_down.weight"
    adapter = scale * generate_adapter(model, [name])
    merging.write_merged_model(tmp_path / "m.gguf", model.weights, adapter)
    written, (a, b) = read_tensors(tmp_path / "m.gguf")[name], adapter.factors[name]
    assert written.tensor_type.name == expected
    change = gguf.quants.dequantize(written.data, written.tensor_type) - model.weights[name].read_rows()
    assert_close(change, b @ a, 0.2)


@pytest.mark.parametrize("format", ["lora", "gguf", "ollama", "peft"])
def test_an_inaccurate_export_leaves_nothing_behind(model, format, tmp_path, monkeypatch):
    adapter = generate_adapter(model)
    monkeypatch.setattr(fitting.SteeringFitter, "fit_adapter", lambda _: 0.5 * adapter)
    with pytest.raises(steer.UnsupportedError, match="the limit is 5%, so nothing was written"):
        steer.export_steering(model, adapter, tmp_path / "output", format=format)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_nothing_behind(model, tmp_path):
    generate_adapter(model).save(path := tmp_path / "a.gguf")
    arguments = "export", "--lora", path, "--format", "ollama", "-o", tmp_path / "output", "-m", model.path
    assert_cli_error(run_cli_process(*arguments, caps={resource.RLIMIT_FSIZE: 50_000}), "cannot write")
    assert list(tmp_path.iterdir()) == [path]


def test_a_suppressed_token_does_not_disturb_the_measurement(model, tmp_path):
    metadata = {"tokenizer.ggml.suppress_tokens": [5]}
    with steer.load(ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata=metadata)) as other:
        assert other.tokenizer.suppressed_tokens == [5]
        [row] = steer.export_steering(other, generate_adapter(other), tmp_path / "a", format="lora").rows
    assert row["kl"] < 1e-3 * row["effect"]


def test_what_weights_cannot_express_is_refused_by_name(model, vector, cli, tmp_path):
    @dataclasses.dataclass(frozen=True, eq=False)
    class ExtendedSteering(Steering):
        extension: int = 0

    for name, value in {
        "when": steer.Condition(vector, 0.0, 1),
        "cfg": 2,
        "bias": {"cat": 1},
        "ban_words": ["cat"],
        "prefix": "the",
        "positions": "reply",
        "ablate": "1.mlp",
        "for_tokens": 0,
        "corrections": steer.Corrections(),
        "extension": 1,
    }.items():
        with pytest.raises(steer.InputError, match=f"steering has {name}, which cannot be exported"):
            steer.export_steering(
                model, ExtendedSteering(vector, **{name: value}), tmp_path / "a", format="lora"
            )
    for option, value in [
        ("--cfg", 2),
        ("--when", "missing.gguf"),
        ("--corrections", "missing"),
        ("--positions", "reply"),
    ]:
        output = cli("export", option, value, "--format", "lora", "-o", "a", ok=False).output
        assert f"{option} cannot be exported" in output
    assert not list(tmp_path.iterdir())


def test_an_unusable_request_is_refused_and_no_file_is_replaced(model, vector, cli, tmp_path):
    vector.save("v.gguf")
    generate_adapter(model).save("a.gguf")
    contents = {path: path.read_bytes() for path in [*tmp_path.iterdir(), model.path]}
    for arguments, cause in [
        (["--format", "lora", "-o", "b"], "give a --vector"),
        (["--vector", "v.gguf:0", "--format", "lora", "-o", "b"], "nothing to export"),
        (["--lora", "a.gguf", "--format", "lora", "-o", "a.gguf"], "also an input"),
        (["--lora", "a.gguf", "--format", "gguf", "-o", model.path], "also an input"),
        (["--lora", "a.gguf", "--format", "peft", "-o", "."], "not empty"),
        (["--lora", "a.gguf", "--format", "ollama", "-o", "v.gguf"], "existing file"),
        (["--lora", "a.gguf", "--format", "ollama", "-o", "b/c"], "does not exist"),
    ]:
        assert cause in cli("export", *arguments, ok=False).output
    assert {path: path.read_bytes() for path in [*tmp_path.iterdir(), model.path]} == contents


@pytest.mark.parametrize("name", peft_adapters.FAMILIES)
def test_peft_gives_the_adapted_logits(family, name, tmp_path):
    model = family(name)
    adapter, files_hash = peft_adapters.write_adapter(model, tmp_path / "adapter")
    restored = peft.PeftFormat(model.weights).read_adapter(
        tmp_path / "adapter" / peft.WEIGHTS_FILENAME, adapter.factors
    )
    with np.load(tiny.REFERENCE_DIRECTORY / "peft.npz") as reference:
        assert files_hash == reference[f"{name}.hash"]
        for each in (adapter, restored):
            assert_close(get_logits(model, each, tiny.TEXT), reference[f"{name}.logits"], 5e-3)


def test_peft_fills_an_empty_directory(model, cli, tmp_path):
    generate_adapter(model).save("a.gguf")
    (tmp_path / "output").mkdir()
    [row] = cli("export", "--lora", "a.gguf", "--format", "peft", "-o", "output/", "--json")["rows"]
    assert row["kl"] < 1e-3 * row["effect"]
    assert {path.name for path in (tmp_path / "output").iterdir()} == {
        peft.CONFIG_FILENAME,
        peft.WEIGHTS_FILENAME,
    }
    assert "lm_head" in json.loads((tmp_path / "output" / peft.CONFIG_FILENAME).read_text())["target_modules"]


def test_a_template_that_ollama_cannot_follow_is_reported(model, monkeypatch):
    def build_modelfile(source):
        template = steer.backend.chat_template.ChatTemplate(source, "", "", model.tokenizer.template_settings)
        monkeypatch.setattr(model.tokenizer, "chat_template", source and template)
        return modelfile.build_modelfile(model.tokenizer)

    assert not build_modelfile(tiny.TEMPLATE).notes
    assert "raw text" in build_modelfile("").notes[0]
    assert (
        "system message"
        in build_modelfile("{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}").notes[
            0
        ]
    )
    with pytest.raises(steer.UnsupportedError, match="cannot be translated"):
        build_modelfile("{{ messages[-1].content }}")


def assert_predictions_match(prediction, model, prompt, steering, other_steering):
    """A server's top log-probabilities are much closer to those under `steering` than under the other."""
    actual = np.array([each["logprob"] for each in prediction["top_logprobs"]])
    error, other_error = (
        np.linalg.norm(actual - np.sort(log_softmax(get_logits(model, each, prompt)))[::-1][: len(actual)])
        for each in (steering, other_steering)
    )
    assert error < 0.2 * other_error


@requires_program("llama-server")
def test_llama_server_runs_the_adapter_at_a_scale_for_each_request(offset_model, vector, tmp_path):
    steering = Steering(project_out=vector)
    steer.export_steering(offset_model, steering, path := tmp_path / "a.gguf", format="lora")
    body = {"prompt": PROMPT, "n_predict": 1, "temperature": 0, "n_probs": 5}
    with servers.start_llama_server("-m", offset_model.path, "--lora", path) as send_request:
        for scale, steerings in enumerate([(None, steering), (steering, None)]):
            response = send_request("/completion", body | {"lora": [{"id": 0, "scale": scale}]})
            assert_predictions_match(
                response["completion_probabilities"][0], offset_model, PROMPT, *steerings
            )


def check_ollama_export(model, steering, directory, messages):
    """Ollama renders each kind of conversation as the model does, and predicts as the steered model does."""
    with servers.start_ollama(directory.parent) as (run_ollama, send_request):
        run_ollama("create", "steered", "-f", directory / "Modelfile")
        options = {"temperature": 0, "num_predict": 1, "num_thread": 1, "num_ctx": 512}
        body = {"model": "steered", "stream": False, "options": options}
        for conversation in (CONVERSATION, CONVERSATION[1:], CONVERSATION[:2], CONVERSATION[1:2]):
            response = send_request(
                "/api/chat", body | {"messages": conversation, "_debug_render_only": True}
            )
            assert response["_debug_info"]["rendered_template"] == render_prompt(
                model.tokenizer, Chat(conversation)
            )
        response = send_request(
            "/api/chat", body | {"messages": messages, "logprobs": True, "top_logprobs": 5}
        )
    assert response["prompt_eval_count"] == len(model.encode(messages))
    assert_predictions_match(response["logprobs"][0], model, messages, steering, None)


@requires_program("ollama")
def test_ollama_keeps_the_template_and_the_default_system_prompt(offset_model, tmp_path):
    adapter = generate_adapter(offset_model, ["blk.1.ffn_down.weight", "token_embd.weight"])
    steer.export_steering(offset_model, adapter, directory := tmp_path / "export", format="ollama")
    assert 'SYSTEM """Be hot."""' in (directory / "Modelfile").read_text()
    check_ollama_export(offset_model, adapter, directory, CONVERSATION[1:2])


@pytest.mark.real
@requires_program("ollama")
@requires_program("llama-server")
def test_a_real_models_export_runs_in_ollama_and_llama_server(real, tmp_path):
    model, messages = real(f"{SMOLLM2}:q8_0"), [{"role": "user", "content": "How was your day?"}]
    pairs = [
        (f"I feel so {good}", f"I feel so {bad}") for good, bad in (("happy", "sad"), ("great", "awful"))
    ]
    vector = steer.train_vector(model, pairs)
    [row] = steer.export_steering(model, vector, directory := tmp_path / "export", format="ollama").rows
    assert row["effect"] > 0.2 and row["kl"] < 0.05 * row["effect"]
    check_ollama_export(model, vector, directory, messages)
    with servers.start_llama_server("-m", directory / "model.gguf") as send_request:
        response = send_request(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 8}
        )
    with steer.load(directory / "model.gguf") as merged:
        expected, clean = (steer.generate(each, messages, max_tokens=8).text for each in (merged, model))
    assert response["choices"][0]["message"]["content"] == expected != clean
