"""Checks of every feature on one model, against stock llama.cpp and identities of the forward pass.

Each check passes, fails an assertion if a result is wrong, or raises `UnsupportedError` if steer refuses.
"""

import ctypes
import functools

import gguf
import llama_cpp
import numpy as np
import tiny
from conftest import assert_close
from random_models import CONTEXT_LENGTH

import steer
from steer.architectures.sites import LOGITS
from steer.engine.capture import capture_rows
from steer.engine.engine import Engine
from steer.graph.layout import Capability
from steer.scoring import compute_logits

PAIR = "the hot dog was", "the cold dog was"
# Longer than the fixtures' sliding windows, recurrent chunks and compressed blocks.
TOKENS = np.random.default_rng(0).integers(40, 250, 300).tolist()
TOLERANCE, GREEDY_TOLERANCE = 0.005, 0.1  # generation has a 16-bit cache, whose error deep models amplify


class Subject:
    """A model in steer, and the same file in llama-cpp-python's own `Llama`."""

    def __init__(self, path):
        self.model = steer.load(path, threads=1)
        self._stock = llama_cpp.Llama(
            str(path),
            n_ctx=CONTEXT_LENGTH,
            n_threads=1,
            n_threads_batch=1,
            logits_all=True,
            type_k=0,
            type_v=0,
            verbose=False,
        )
        steer.backend.bindings.initialize_backend.__wrapped__()  # `Llama` leaves its own log callback

    def close(self):
        self.model.close()
        self._stock.close()

    def compute_stock_logits(self, tokens, directions=None):
        buffer = np.zeros((self.model.n_layers, self.model.width), np.float32)
        for layer, direction in (directions or {}).items():
            buffer[layer] = direction
        data = buffer[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama_cpp.llama_set_adapter_cvec(
            self._stock.ctx, data, buffer[1:].size, self.model.width, 1, len(buffer)
        )
        self._stock.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._stock.ctx), True)
        self._stock.eval(tokens)
        return np.array(self._stock.scores[: len(tokens)])

    def compute_last_logits(self, tokens, steering=None):
        return steer.rank(self.model, tokens, "dog", steering)["logits"][0]

    @functools.cached_property
    def is_additive(self):
        return Capability.ADDITIVE_BLOCKS in self.model.layout.capabilities


def _assert_greedy(subject, prompt, generation, directions=None):
    """Each token is stock llama.cpp's first choice, or tied with it."""
    logits = subject.compute_stock_logits(prompt + generation.tokens, directions)[len(prompt) - 1 :]
    for row, token in zip(logits, generation.tokens, strict=False):
        assert row[token] >= row.max() - GREEDY_TOLERANCE * np.abs(row).max()


def check_scoring(subject):
    """Random texts that share prefixes give stock llama.cpp's logits, in one batch or from the cache."""
    generator, texts = np.random.default_rng(0), [TOKENS[:150], TOKENS[:3]]
    for reuse_cache in (False, True, True):
        for _ in range(5):
            base = texts[generator.integers(len(texts))]
            prefix = base[: generator.choice([len(base), generator.integers(len(base))])]
            texts.append(prefix + generator.integers(40, 250, generator.integers(2, 9)).tolist())
        requests = [steer.ScoreRequest(text[:-1], text[-1:]) for text in texts[-7:]]
        for text, logits in zip(
            texts[-7:], compute_logits(subject.model, requests, reuse_cache=reuse_cache), strict=True
        ):
            assert_close(logits, subject.compute_stock_logits(text)[-2:], TOLERANCE)


def check_generation(subject):
    """Uneven batches, and a conversation that outgrows its cache and then branches."""
    model = subject.model
    texts = [TOKENS[:70], TOKENS[:70] + TOKENS[:9], TOKENS[:5] + TOKENS[9:11], TOKENS[:2], TOKENS[3:43]]
    jobs = [(text, steer.Steering()) for text in texts]
    for text, generation in zip(texts, steer.generate_many(model, jobs, max_tokens=5), strict=True):
        _assert_greedy(subject, text, generation)
    conversation = TOKENS[:40]
    for turn in (TOKENS[40:110], TOKENS[110:113], TOKENS[113:]):
        generation = steer.generate(model, conversation := conversation + turn, max_tokens=4)
        _assert_greedy(subject, conversation, generation)
        conversation = conversation + generation.tokens
    branch = conversation[:101] + TOKENS[:3]
    _assert_greedy(subject, branch, steer.generate(model, branch, max_tokens=4))


def _list_scores(row):
    return np.array([entry["score"] for entry in sorted(row["positive"], key=lambda entry: entry["id"])])


def check_lens(subject):
    """The scores are the file's W_U times the contrast, up to the model's logit scale."""
    model = subject.model
    result = steer.contrast(model, *PAIR, top=model.n_vocab)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model.path).tensors}
    first, second = (model.capture([text])[0].values[:, 0] for text in PAIR)
    expected = (first - second)[-1] @ tensors.get("output.weight", tensors["token_embd.weight"]).T
    scores = _list_scores(result.rows[-1])
    assert_close(scores / np.linalg.norm(scores), expected / np.linalg.norm(expected))


def check_logit_lens(subject):
    model = subject.model
    row = steer.contrast(model, tiny.TEXT, top=model.n_vocab).rows[-1]
    assert_close(_list_scores(row), subject.compute_stock_logits(model.encode(tiny.TEXT))[-1], TOLERANCE)


def check_steering(subject):
    """A trained vector moves each layer's state by itself, and generation follows the steered logits."""
    model, prompt = subject.model, TOKENS[:9]
    pairs = [(f"the {word} dog was", "the and dog was") for word in ("hot", "red", "fried", "cat")]
    vector = steer.train_vector(model, pairs, layers=range(1, model.n_layers), calibrate=False)
    [clean] = model.capture([prompt])
    for layer in {1, model.n_layers // 2, model.n_layers - 1}:
        [steered] = model.capture([prompt], steering=steer.Steering(vector.only(layer)))
        assert_close(steered.layer(layer)[0], clean.layer(layer)[0] + vector.directions[layer])
    logits = subject.compute_last_logits(prompt, steer.Steering(vector * 5))
    assert np.abs(logits - subject.compute_last_logits(prompt)).max() > TOLERANCE * np.abs(logits).max()
    bans = steer.Steering(vector * 5, ban=["<|end|>"])
    [token] = steer.generate(model, prompt, bans, max_tokens=1).tokens
    assert (
        logits[token]
        >= np.delete(logits, model.tokenizer.eos).max() - GREEDY_TOLERANCE * np.abs(logits).max()
    )


def check_stock_vector(subject):
    """A vector does the same in stock llama.cpp, exactly where steer says that it does."""
    model, prompt = subject.model, TOKENS[:9]
    directions = tiny.generate_directions(model.n_layers, model.width)
    steering = steer.Steering(steer.ControlVector.create_for_model(model, directions))
    actual, expected = (
        subject.compute_last_logits(prompt, steering),
        subject.compute_stock_logits(prompt, directions)[-1],
    )
    is_equal = np.abs(actual - expected).max() < TOLERANCE * np.abs(expected).max()
    assert is_equal == (Capability.NATIVE_CONTROL_VECTOR in model.layout.capabilities)
    model.layout.require_capability(Capability.NATIVE_CONTROL_VECTOR)
    _assert_greedy(subject, prompt, steer.generate(model, prompt, steering, max_tokens=4), directions)


def check_patching(subject):
    """The last block's output alone decides the prediction."""
    result = steer.patch(subject.model, *PAIR, "cat", at=-1)
    assert abs(result["values"][-1, 0] - result["source"]) < 1e-3 * max(1, abs(result["source"]))


def check_shortcuts(subject):
    """Variants of a text that skip blocks or share products get the logits that each gets alone."""
    model, prompt = subject.model, TOKENS[:70]
    vector = steer.ControlVector.create_for_model(
        model, tiny.generate_directions(model.n_layers, model.width)
    )
    steerings = [vector.only(model.n_layers // 2), *(vector.only(model.n_layers - 1) * x for x in (-2, 1, 2))]
    runs = [model.build_run(prompt, steer.Steering(each)) for each in (None, *steerings)]
    engine = Engine(model._engine.model, model.layout, min_saved_multiplications=0)
    for exact, tolerance in ((True, TOLERANCE), (False, GREEDY_TOLERANCE)):
        expected = np.concatenate([model.capture_rows([run], [LOGITS], exact=exact)[LOGITS] for run in runs])
        for private in (True, False):
            assert_close(
                capture_rows(engine, runs, [LOGITS], exact=exact, private=private)[LOGITS],
                expected,
                tolerance,
            )


def check_sublayers(subject):
    """The writes sum to the stream. Where blocks do more, a write that is changed changes the stream."""
    model = subject.model
    result = steer.contrast(model, *PAIR, by="sublayer")
    if subject.is_additive:
        assert_close(np.cumsum(result["attn_out"] + result["mlp_out"], axis=0), result["states"].values[:, 0])
        return
    assert any("do not sum" in note for note in result.notes)
    direction, [clean] = tiny.generate_weight("bias", [model.width]), model.capture([PAIR[0]], layers=1)
    steering = steer.Steering(interventions=[steer.Intervention(("mlp_out", 1), steer.Add(100 * direction))])
    [change] = (model.capture([PAIR[0]], layers=1, steering=steering)[0] - clean).values[0]
    assert change @ direction > 0.99 * np.linalg.norm(change) * np.linalg.norm(direction)


def _get_write_projections(model, site, layers):
    rows = steer.contrast(model, *PAIR, by="sublayer", along="cat").rows
    return [row["along"] for row in rows if row["site"] == site and row["layer"] in layers]


def check_heads(subject):
    """The heads sum to the attention write, and patching runs on each of them."""
    model = subject.model
    result = steer.contrast(model, *PAIR, by="head")
    layers = [row["layer"] for row in result["summary"]]
    assert_close(result["writes"].sum(1), steer.contrast(model, *PAIR, by="sublayer")["attn_out"][layers])
    assert len(steer.patch(model, *PAIR, "cat", site="heads", at=-1).rows) == len(result.rows)


def check_attention(subject):
    """A row of a pattern covers the positions so far, and does not depend on later tokens."""
    model = subject.model
    [weights] = steer.attention(model, TOKENS[:80], at=None)["weights"]
    [shorter] = steer.attention(model, TOKENS[:41], at=40)["weights"]
    assert (weights.sum(-1) < 1.001).all() and (weights[:, -1, 0].sum(-1) > 0.01).all()
    assert_close(weights[:, 40, :, :41], shorter[:, 0])
    assert not weights[:, 40, :, 41:].any()


def check_neurons(subject):
    result = steer.contrast(subject.model, *PAIR, by="neuron", along="cat")
    layers = [row["layer"] for row in result["summary"]]
    assert_close(result["along"].sum(1), _get_write_projections(subject.model, "mlp_out", layers))


def check_quantized(subject):
    """At Q8_0 the same sites exist, and the noise estimate is of the size of the real error."""
    try:
        model = steer.load(subject.model.path, quant="q8_0", threads=1)
    except (
        steer.ModelError
    ) as error:  # llama.cpp quantises a fixture tensor that its own graph needs as floats
        assert "unsupported types" in str(error)
        raise steer.UnsupportedError(str(error)) from None
    with model:
        assert model.layout.nodes.keys() == subject.model.layout.nodes.keys()
        assert model.layout.capabilities == subject.model.layout.capabilities
        reference, quantized = (
            first - second
            for first, second in (
                each.capture(PAIR, layers=range(1, model.n_layers)) for each in (subject.model, model)
            )
        )
    error = np.linalg.norm(quantized.values - reference.values, axis=-1)
    assert 0.3 < np.median(quantized.noise / error * np.linalg.norm(reference.values, axis=-1)) < 4


CHECKS = {
    name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")
}
