import ctypes
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ggufs
import numpy as np
import psutil
import pytest
import tiny
from conftest import assert_close

import steer
from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.backend import bindings
from steer.backend.graph_node import GraphNode
from steer.engine.hooks import HookDispatcher
from steer.engine.request import Run


@pytest.mark.parametrize("name", ["llama", "lfm2", "gemma3"])
def test_a_prompt_longer_than_a_batch_returns_every_position(family, name):
    model, tokens = family(name), np.random.default_rng(0).integers(0, 256, 700).tolist()
    [states] = model.capture([tokens], at=steer.ALL)
    assert states.values.shape == (4, 700, 32)
    for position in (0, 255, 256, 512, 699):
        assert_close(states.values[:, position], model.capture([tokens[: position + 1]])[0].values[:, 0])


def test_more_sequences_than_llama_cpp_has_ids(model):
    texts = [[1, 2, first, second] for first in range(20) for second in range(30)]
    states = model.capture(texts)
    for index in (0, 255, 256, 599):
        assert_close(states[index].values, model.capture([texts[index]])[0].values)


def test_early_exit_does_not_affect_current_or_later_captures(model):
    [expected] = model.capture([tiny.TEXT])
    [partial] = model.capture([tiny.TEXT], layers=1)
    np.testing.assert_array_equal(partial.layer(1), expected.layer(1))
    np.testing.assert_array_equal(model.capture([tiny.TEXT])[0].values, expected.values)


def test_the_backend_option_selects_the_backend(model, backend):
    assert model.info()["backend"].startswith("RPC") == (backend == "rpc")


def test_nothing_is_computed_past_the_deepest_layer(model, monkeypatch):
    names, is_watched = set(), HookDispatcher.is_watched
    monkeypatch.setattr(
        HookDispatcher, "is_watched", lambda self, node: names.add(node.name) or is_watched(self, node)
    )
    model.capture([tiny.TEXT], layers=1)
    assert b"l_out-1" in names
    # A second backend splits the graph, and stopping would end only one split.
    assert (b"l_out-2" in names) == (model.info()["backend"] != "CPU")


def test_positions_are_zero_based_and_words_resolve_to_their_last_token(model):
    assert model.capture(["the hot marmalade was"], at="marmalade")[0].tokens[-2] == "e"
    assert model.capture([" the hot marmalade was"], at="marmalade")[0].positions == (8,)  # mar|m|a|l|a|d|e
    with pytest.raises(steer.InputError, match=r"ambiguous: it ends at positions \[0, 2\]"):
        model.capture([" dog and dog"], at="dog")
    with pytest.raises(steer.InputError, match="does not end at a token"):
        model.capture([" dog"], at="do")
    with pytest.raises(steer.InputError, match="no position 1 in the 1 tokens"):
        model.capture([" dog"], at=1)
    with pytest.raises(steer.InputError, match="no layer -5: this model has layers 0 to 3"):
        model.capture([" dog"], layers=-5)


def test_token_embeddings_are_the_checkpoints_rows(model):
    for output, name in ((False, "model.embed_tokens.weight"), (True, "lm_head.weight")):
        np.testing.assert_array_equal(
            model.token_embeddings([5, 300], output=output), tiny.generate_weight(name, [320, 32])[[5, 300]]
        )


def test_unregistered_architecture_is_supported_after_capability_detection(model, vector, tmp_path):
    with steer.load(
        ggufs.rewrite_model(model.path, tmp_path / "m.gguf", architecture="mistral3")
    ) as other_model:
        steering = steer.Steering(steer.ControlVector(vector.directions))
        assert_close(
            other_model.capture([tiny.TEXT], steering=steering)[0].values,
            model.capture([tiny.TEXT], steering=steering)[0].values,
        )
        assert steer.generate(other_model, tiny.TEXT, steering, max_tokens=4) == steer.generate(
            model, tiny.TEXT, steering, max_tokens=4
        )
        assert (
            steer.contrast(other_model, tiny.TEXT).rows[-1]["positive"][0]["id"]
            == steer.contrast(model, tiny.TEXT).rows[-1]["positive"][0]["id"]
        )
        assert_close(*(each.capture([tiny.TEXT], site="heads")[0].values for each in (other_model, model)))


def test_the_logit_lens_applies_a_logit_scale(model, tmp_path):
    path = ggufs.rewrite_model(
        model.path, tmp_path / "m.gguf", architecture="granite", metadata={"granite.logit_scale": 4.0}
    )
    with steer.load(path) as other_model:
        [states] = other_model.capture(["the hot"], layers=-1)
        tokens, unembedding = other_model.encode("the hot"), other_model.unembedding
        expected = other_model.capture_rows([Run(tokens, [len(tokens) - 1])], [LOGITS])[LOGITS]
        normalized = unembedding.apply_final_norm(states.values[0])
        assert_close(unembedding.apply_bias_and_softcap(unembedding.project_rows(normalized)), expected)
        assert steer.contrast(other_model, "the hot").rows[-1]["positive"]


def test_a_graph_that_ignores_control_vectors_is_steered_by_the_callback(model, vector, tmp_path):
    with steer.load(ggufs.write_plamo2_model(model.path, tmp_path / "m.gguf")) as other_model:
        steering = steer.Steering(10 * steer.ControlVector(vector.directions))
        steered = steer.generate(other_model, "the dog", steering, max_tokens=4)
        assert steered.tokens != steer.generate(other_model, "the dog", max_tokens=4).tokens
        assert steer.generate_many(other_model, [("the dog", steering)] * 2, max_tokens=4) == [steered] * 2


def test_recurrent_model_batches_match_sequential_runs(model, tmp_path):
    with steer.load(ggufs.write_mamba_model(model.path, tmp_path / "m.gguf")) as other_model:
        texts = ["the hot dog", "the hot", "the cold dog was"]
        for text, states in zip(texts, other_model.capture(texts), strict=True):
            assert_close(states.values, other_model.capture([text])[0].values)
        jobs = [(text, steer.Steering()) for text in texts]
        assert steer.generate_many(other_model, jobs, max_tokens=3) == [
            steer.generate(other_model, text, max_tokens=3) for text in texts
        ]


def test_wrong_struct_layout_is_detected():
    fields = dict(bindings.GgmlTensor._fields_) | {"op_params": ctypes.c_int32 * 14}
    shifted_struct = type("Shifted", (ctypes.Structure,), {"_fields_": list(fields.items())})
    with pytest.raises(steer.ModelError, match="lays out its tensors differently"):
        bindings.check_tensor_layout(shifted_struct)


@pytest.mark.parametrize("fault", ["exception", "interrupt", "overflow"])
def test_a_fault_in_the_callback_is_raised_and_does_not_affect_later_calls(model, vector, monkeypatch, fault):
    expected, read_rows = model.capture([tiny.TEXT])[0].values, GraphNode.read_rows

    def read_with_fault(node):
        if fault == "exception":
            raise ZeroDivisionError
        if fault == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        return read_rows(node) * np.float32(np.nan if fault == "overflow" else 1)

    error_type = {
        "exception": ZeroDivisionError,
        "interrupt": KeyboardInterrupt,
        "overflow": steer.InputError,
    }[fault]
    with monkeypatch.context() as patch, pytest.raises(error_type):
        patch.setattr(GraphNode, "read_rows", read_with_fault)
        model.capture([tiny.TEXT], steering=steer.Steering(vector))
    np.testing.assert_array_equal(model.capture([tiny.TEXT])[0].values, expected)


def test_non_finite_logits_are_an_error_not_rank_one(model, tmp_path):
    nan_weight = np.full((tiny.VOCAB_SIZE, 32), np.nan, np.float32)
    with pytest.raises(steer.SteerError, match="logits are not finite"):
        steer.rank(
            steer.load(
                ggufs.rewrite_model(model.path, tmp_path / "m.gguf", tensors={"output.weight": nan_weight})
            ),
            "the",
            "dog",
        )


def test_concurrent_calls_match_sequential_calls(model, vector):
    def run_job(scale):
        steering = steer.Steering(scale * vector)
        return steer.generate(model, tiny.TEXT, steering, max_tokens=8), model.capture(
            [tiny.TEXT], steering=steering
        )[0].values.tolist()

    scales = [0, 1, -1, 2] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_job, scales)) == list(map(run_job, scales))


def test_close_raises_closed_error_in_a_running_thread(model):
    other_model, started = steer.load(model.path), threading.Event()

    def run_job():
        while True:
            other_model.capture_rows([Run([1, 2, 3], [2])], [LOGITS, HookPoint(Site.RESID, 1)])
            started.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_job)
        started.wait(10)
        other_model.close()
        assert isinstance(future.exception(10), steer.ClosedError)


def test_use_after_close(model):
    with steer.load(model.path) as other_model:
        pieces = iter(steer.stream(other_model, "the dog"))
        next(pieces)
    other_model.close()
    for operation in (
        lambda: other_model.capture(["the"]),
        lambda: other_model.capture([[1]]),
        lambda: other_model.label(7),
        lambda: list(pieces),
    ):
        with pytest.raises(steer.ClosedError):
            operation()


def measure_memory_growth(run_job, count):
    """The RSS increase in megabytes over `count` calls, after a warm-up."""
    rss_megabytes = []
    for call_count in (count // 10, count):
        for _ in range(call_count):
            run_job()
        gc.collect()
        rss_megabytes.append(psutil.Process().memory_info().rss / 2**20)
    return rss_megabytes[1] - rss_megabytes[0]


def test_repeated_loads_do_not_leak_memory(model):
    def load_and_close():
        with steer.load(model.path) as other_model:
            other_model.capture(["the dog"])
            steer.generate(other_model, "the dog", max_tokens=1)

    assert measure_memory_growth(load_and_close, 200) < 10


def test_repeated_captures_do_not_leak_memory(model, backend):
    count = 1000 if backend == "rpc" else 10_000  # a call takes several round trips
    assert measure_memory_growth(lambda: model.capture([[1, 2]], layers=0), count) < 3
