"""Sites that are inferred from the graph, on random models of architectures that steer cannot convert."""

import architecture_checks
import architecture_table
import pytest
import random_models
import tiny
from architecture_checks import PAIR
from conftest import assert_close
from llama_cpp import Llama

import steer
from steer.store import subprocess_tasks

# Each differs from the others in its stream, its writes, its memory or its output head.
ARCHITECTURES = [
    "qwen35", "gemma4", "gpt-oss", "granite", "phi3", "cohere2", "deepseek2", "nemotron_h", "plamo2",
    "glm5-next", "cogvlm", "kimi-k3",
]  # fmt: skip
HADAMARD_METADATA = {
    "prism.hadamard.version": 1,
    "prism.hadamard.block_size": 128,
    "prism.hadamard.transform": "normalized-sylvester-walsh-hadamard",
    "prism.hadamard.axis": "input-last-dimension",
    "prism.hadamard.sign_mode": "identity",
    "prism.hadamard.weight_names": ["output.weight", "blk.1.attn_output.weight", "blk.1.ffn_down.weight"],
    "prism.hadamard.inverse_weight_names": ["token_embd.weight"],
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_feature_is_right_or_refused_as_the_manual_says(name, tmp_path):
    passed = architecture_table.run_checks(name, tmp_path)
    assert {"scoring", "generation"} <= passed
    assert architecture_table.format_cells(passed) == architecture_table.read_table()[name]


@pytest.mark.parametrize("name", ["qwen4exp", "minimax-01"])
def test_a_graph_that_aborts_on_shared_rows_runs_each_sequence_alone(name, tmp_path):
    with steer.load(random_models.write_model(name, tmp_path / "model.gguf")) as model:
        for text, states in zip(PAIR, model.capture(PAIR), strict=True):
            assert_close(states.values, model.capture([text])[0].values)


def test_weight_scales_are_part_of_the_writes_and_of_the_unembedding(tmp_path):
    subject = architecture_checks.Subject(
        random_models.write_model("qwen3", tmp_path / "m.gguf", has_scales=True)
    )
    assert {"output.scale", "blk.1.ffn_down.scale"} <= subject.model.weights.keys()
    for key in ("logit_lens", "sublayers", "heads", "neurons"):
        architecture_checks.CHECKS[key](subject)
    subject.close()


def test_rotated_weights_are_refused_where_a_readout_needs_them(tmp_path):
    subject = architecture_checks.Subject(
        random_models.write_model("qwen3", tmp_path / "m.gguf", metadata=HADAMARD_METADATA)
    )
    model = subject.model
    for call in (
        lambda: steer.contrast(model, *PAIR),
        lambda: steer.contrast(model, PAIR[0]),
        lambda: model.token_embeddings([5]),
        lambda: model.capture(PAIR, site="heads", layers=1),
        lambda: model.capture(PAIR, site="neurons", layers=1),
    ):
        with pytest.raises(steer.UnsupportedError, match="qwen3 model"):
            call()
    architecture_checks.check_steering(subject)
    architecture_checks.check_stock_vector(subject)
    subject.close()


def test_layers_can_differ_in_head_count_and_mlp_width(tmp_path):
    metadata = {
        "deci.attention.head_count": [2, 4, 2, 4],
        "deci.attention.key_length": 128,
        "deci.attention.value_length": 128,
        "deci.feed_forward_length": [384, 128, 384, 256],
    }
    subject = architecture_checks.Subject(
        random_models.write_model("deci", tmp_path / "m.gguf", metadata=metadata)
    )
    for key in ("heads", "attention", "neurons"):
        architecture_checks.CHECKS[key](subject)
    assert len(steer.attention(subject.model, PAIR[0]).rows) == 12
    with pytest.raises(steer.InputError, match=r"256 at layers \[0, 2\]; 512 at layers \[1, 3\]"):
        subject.model.capture(PAIR, site="heads")
    subject.close()


@pytest.mark.parametrize(("name", "scale"), [("granite", 8.0), ("command-r", 0.0625)])
def test_a_solved_vector_allows_for_the_logit_scale(name, scale, tmp_path):
    path = random_models.write_model(name, tmp_path / "model.gguf", metadata={f"{name}.logit_scale": scale})
    with steer.load(path) as model:
        solution = steer.solve(model, "the hot dog was", "red")
        assert steer.generate(model, "the hot dog was", solution.steering, max_tokens=1).text == " red"


def test_a_vector_is_not_applied_to_a_llama_that_would_ignore_it(tmp_path):
    path = random_models.write_model("nemotron_h", tmp_path / "model.gguf")
    vector = steer.ControlVector(tiny.generate_directions(4, 256))
    with pytest.raises(steer.UnsupportedError, match="ignores control vectors"):
        vector.apply_to(Llama(str(path), verbose=False))


def test_the_self_check_runs_once_for_each_version_of_a_file(model, tmp_path, monkeypatch):
    path, calls, run = tmp_path / "model.gguf", [], subprocess_tasks.run_in_subprocess
    monkeypatch.setattr(
        subprocess_tasks, "run_in_subprocess", lambda *arguments: calls.append(1) or run(*arguments)
    )
    path.write_bytes(model.path.read_bytes())
    assert [steer.load(path).layout for _ in range(2)] == [model.layout] * 2
    assert len(calls) == 1
    path.write_bytes(model.path.read_bytes())
    steer.load(path)
    assert len(calls) == 2
