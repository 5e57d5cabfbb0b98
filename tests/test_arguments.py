"""Every public argument gives the right result, or a `SteerError` that names the parameter."""

import csv
import inspect
import io
import itertools
from collections import namedtuple

import llama_cpp
import numpy as np
import pandas
import pytest
import tiny
from conftest import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import steer
from steer import Case, Chat, Sampling, Steering

HOT, COLD = " the hot dog was", " the cold dog was"
PAIRS = [(HOT, COLD), (" the hot cat", " the cold cat")]
TEXTS = [f" the {word}" for word in tiny.WORDS[:4]]
FRAME = pandas.DataFrame([pair[::-1] for pair in PAIRS], columns=["Negative", "positive"])
RESULT_TYPES = {"Embeddings", "Generation", "Model", "Result", "Solution", "States", "Stream", "Projector"}
PLAIN_TYPES = {
    "ContinuationScore",
    "CorrectionMatch",
    "HookPoint",
    "Operation",
    "ScoreRequest",
    "Site",
}  # parsed where they are used


@pytest.fixture(scope="module")
def calls(model, tmp_path_factory):
    """Each public callable with valid arguments."""
    directory = tmp_path_factory.mktemp("arguments")
    vector = steer.ControlVector(tiny.generate_directions(4, 32), "llama", 4)
    [states] = model.capture([HOT])
    projector = steer.Projector.fit(model, TEXTS, components=1)
    vector.save(directory / "v.gguf")
    states.save(directory / "s.npz")
    (table := directory / "t.csv").write_text(
        "positive,negative,text,label,axis,prompt,target\na,b,c,d,e,f,g\n"
    )
    (pairs_table := directory / "pairs.csv").write_text("positive,negative\na,b\n")
    (directory / "patch.csv").write_text("prompt,source,correct,wrong\na,b,c,d\n")
    factors = {"blk.1.ffn_down.weight": (np.ones((1, 64)), np.ones((32, 1)))}
    (adapter := steer.LoraAdapter(factors, "llama")).save(directory / "a.gguf")
    (store := steer.Corrections(directory / "c.db")).add(HOT, "cat")
    short = {"max_tokens": 2}
    contrast = {"prompt": HOT, "versus": COLD}
    readers = (steer.read_pairs, steer.read_cases, steer.read_texts, steer.read_labelled, steer.read_axes)
    with_model = {
        steer.across: contrast | {"specs": [model.path] * 2},
        steer.quants: contrast | {"specs": [model.path] * 2, "pairs": PAIRS},
        steer.attention: {"prompt": HOT},
        steer.axes: {"words": {"heat": (["hot"], ["cold"])}},
        steer.compare: short | {"cases": [Case(HOT, "cat")], "methods": ["none"]},
        steer.contrast: contrast,
        steer.contrast_vector: {"target": "dog", "default": "cat"},
        steer.create_app: {},
        steer.evaluate_choices: {"questions": [(HOT, "cat", "dog")], "steering": vector, "scales": [1]},
        steer.evaluate_perplexity: {"text": tiny.TEXT, "steering": vector, "scales": [1]},
        steer.export_steering: {"steering": adapter, "path": directory / "export.gguf", "format": "lora"},
        steer.generate: short | {"prompt": HOT},
        steer.stream: short | {"prompt": HOT},
        steer.generate_many: short | {"jobs": [(HOT, Steering())]},
        steer.lens: {"states": states},
        steer.logit_lens: {"states": states},
        steer.offsets: {"pairs": {"heat": PAIRS}},
        steer.patch: {"prompt": HOT, "source": COLD, "target": "cat"},
        steer.patch_pairs: {"pairs": [(HOT, COLD, "cat", "dog")], "at": -1},
        steer.show_corrections: {"corrections": store},
        steer.import_corrections: {"corrections": steer.Corrections(), "path": table},
        steer.show_lora: {"adapter": adapter},
        steer.train_lora: {"instruction": "hot", "prompts": tiny.WORDS[:8], "rank": 1},
        steer.train_instruction_vector: {"instruction": "hot", "prompts": tiny.WORDS[:8]},
        steer.train_persona_vector: {"positive": "hot", "negative": "cold", "calibrate": False},
        steer.persona_pairs: {"positive": "hot", "negative": "cold"},
        steer.probe: {"examples": list(zip(TEXTS, "aabb", strict=True)), "layers": 1},
        steer.rank: {"prompt": HOT, "target": "cat"},
        steer.show_vector: {"vector": vector},
        steer.solve: {"prompt": HOT, "target": "cat", "static": False},
        steer.svd_vector: {"texts": TEXTS},
        steer.sweep: short | {"prompt": HOT, "steering": Steering(vector), "scales": [1]},
        steer.score_continuations: {"requests": [(HOT, "cat")]},
        steer.tokens: {"prompt": HOT},
        steer.train_vector: {"pairs": PAIRS},
        steer.Projector.fit: {"texts": TEXTS, "components": 1},
        steer.ControlVector.from_states: {"states": states},
    }
    return (
        {
            function: arguments
            | ({"model": model} if "model" in inspect.signature(function).parameters else {})
            for function, arguments in with_model.items()
        }
        | {reader: {"path": table} for reader in readers}
        | {
            steer.read_prompt_files: {"positive": table, "negative": table},
            steer.read_prompts: {"path": table},
            steer.read_examples: {"path": pairs_table},
            steer.read_patch_pairs: {"path": pairs_table.with_name("patch.csv")},
            steer.UnpairedSets: {"positive": TEXTS[:2], "negative": TEXTS[2:]},
            steer.Dialogue: {"messages": HOT, "reply": "cat"},
            steer.Correction: {"prompt": HOT, "target": "cat"},
            steer.Corrections: {},
            steer.Corrections.load: {"path": directory / "c.db"},
            store.add: {"prompt": HOT, "target": "cat"},
            store.add_many: {"corrections": [(HOT, "cat")]},
            model.match_corrections: {"corrections": store, "texts": [HOT]},
            steer.Clamp: {"vector": [1.0], "value": 1},
            steer.ProjectOut: {"vector": [1.0]},
            steer.Condition: {"vector": vector, "threshold": 0, "layer": 1},
            steer.LogitDifference: {"correct": "cat", "wrong": "dog"},
            steer.LoraAdapter: {"factors": factors, "architecture": "llama"},
            steer.LoraAdapter.load: {"path": directory / "a.gguf"},
            adapter.save: {"path": directory / "out-adapter.gguf"},
            steer.read_questions: {"path": table},
            steer.Question: {"prompt": HOT, "matching": "cat", "others": ["dog"]},
            steer.load: {"spec": model.path},
            steer.get_model: {"spec": model.path},
            steer.mean: {"states": [states]},
            Case: {"prompt": HOT, "target": "cat"},
            steer.Add: {"vector": [1.0]},
            steer.Replace: {"values": [1.0]},
            steer.Intervention: {"hook_point": ("resid", 1), "operation": steer.Add([1.0])},
            Chat: {"messages": HOT},
            Sampling: {"temperature": 1},
            Steering: {"vector": vector},
            steer.ControlVector: {"directions": {1: [1.0]}},
            steer.ControlVector.load: {"path": directory / "v.gguf"},
            steer.States.load: {"path": directory / "s.npz"},
            model.capture: {"texts": [HOT]},
            model.embed: {"texts": [HOT]},
            model.encode: {"prompt": HOT},
            model.label: {"token": 1},
            model.token_embeddings: {"tokens": [1]},
            projector.state_of: {"text": HOT},
            projector.vector: {"state": [1.0]},
            projector.randomised: {},
            states.layer: {"layer": 1},
            states.save: {"path": directory / "out.npz"},
            vector.only: {"layers": [1]},
            vector.save: {"path": directory / "out.gguf"},
            vector.apply_to: {"llama": llama_cpp.Llama(str(model.path), verbose=False)},
            steer.tokens(model, HOT).save: {"path": directory / "out.json"},
        }
    )


def list_parameters(calls):
    return [(function, name) for function in calls for name in inspect.signature(function).parameters]


def test_the_table_of_calls_is_complete_and_valid(calls):
    public = {name for name in steer.__all__ if callable(getattr(steer, name)) and not name.endswith("Error")}
    assert public - {function.__name__ for function in calls} == RESULT_TYPES | PLAIN_TYPES | {
        "cached_models",
        "example_cases",
        "list_models",
        "remove_model",
        "serve",  # does not return; see test_server.py
    }
    for function, arguments in calls.items():
        function(**arguments)


@pytest.mark.parametrize("value", [object(), b"the", float("nan"), [object()], {"a": object()}], ids=type)
def test_a_value_of_no_usable_type_is_refused_by_name(calls, value):
    for function, name in list_parameters(calls):
        with pytest.raises(steer.InputError, match=name):
            function(**calls[function] | {name: value})


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(-5, 5), st.sampled_from([-(2**70), 2**70]), st.floats(),
    st.sampled_from(["", " ", "dog", " the cat", "\0", "\ud800", "<|end|>", np.int64(1), np.float32(0.5)]),
    st.sampled_from([np.array(1), np.ones(2), slice(9, 0), range(0), Chat("dog")]),
)  # fmt: skip
values = st.recursive(
    scalars,
    lambda items: (
        st.lists(items, max_size=2) | st.dictionaries(st.sampled_from(["a", "role", 1]), items, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=1500)
@given(st.data(), values)
def test_any_value_gives_a_result_or_a_steer_error(calls, tmp_path, monkeypatch, data, value):
    monkeypatch.chdir(tmp_path)
    function, name = data.draw(st.sampled_from(list_parameters(calls)))
    try:
        function(**calls[function] | {name: value})
    except steer.SteerError as error:
        assert str(error)


@pytest.mark.parametrize(
    "pairs",
    [
        lambda: csv.DictReader(io.StringIO(FRAME.to_csv(index=False))),
        lambda: FRAME,
        lambda: FRAME.itertuples(),
        lambda: (row for _, row in FRAME.iterrows()),
        lambda: zip(*zip(*PAIRS, strict=True), strict=True),
        lambda: np.array(PAIRS),
        lambda: [namedtuple("Row", "negative positive")(*pair[::-1]) for pair in PAIRS],
    ],
)
def test_pairs_in_any_usual_form(model, pairs):
    assert steer.train_vector(model, pairs()) == steer.train_vector(model, PAIRS)
    assert (
        steer.offsets(model, {"a": pairs()}, layers=1).rows
        == steer.offsets(model, {"a": PAIRS}, layers=1).rows
    )


def test_other_usual_forms(model, vector):
    for texts in (FRAME[["positive"]], FRAME["positive"], iter(FRAME["positive"])):
        assert_close(model.embed(texts).hidden, model.embed([first for first, _ in PAIRS]).hidden)
    assert (
        steer.axes(model, {"t": ("hot", "cold")}).rows == steer.axes(model, {"t": (["hot"], ["cold"])}).rows
    )
    assert Case("a", "b", related="toast").related == ("toast",)
    assert Steering(ban=map(str.strip, [" a "])).ban == ("a",)
    assert steer.generate(model, HOT, vector, max_tokens=4) == steer.generate(
        model, HOT, Steering(vector), max_tokens=4
    )
    assert model.encode([{"role": "user", "content": HOT}]) == model.encode(Chat(HOT))
    assert model.encode(np.array([1, 2])) == [1, 2]
    assert steer.patch(model, model.encode(HOT), model.encode(COLD), [["cat"], ["dog"]], layers=[1]).rows == (
        steer.patch(model, HOT, COLD, (["cat"], ["dog"]), layers=1).rows
    )
    cases = pandas.DataFrame({"Prompt": [f"{HOT} "], "target": [" cat "], "fact": [None]})
    assert (
        steer.compare(model, cases, ["none"]).rows == steer.compare(model, [Case(HOT, "cat")], ["none"]).rows
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.capture([HOT], layers=0.75), "layers must be an integer or a list, not 0.75"),
        (lambda model: steer.generate(model, HOT, max_tokens=2.5), "max_tokens must be an integer"),
        (lambda model: model.embed(FRAME), r"texts\[0\] must be text"),
        (lambda model: model.capture([HOT], layers=itertools.count()), "too many items in layers"),
        (lambda model: steer.train_vector(model, [{HOT, COLD}]), r"pairs\[0\] must be a tuple"),
        (lambda model: steer.train_vector(model, ["ab", "cd"]), r"pairs\[0\] must be a tuple"),
        (lambda model: steer.lens(model, model.capture([HOT], site="heads")[0]), "cannot read .* heads"),
        (lambda model: Sampling(top_p=0.5), "top_p and seed need a temperature"),
        (lambda model: Steering(cfg=2), "cfg needs a vector"),
        (lambda model: steer.offsets(model, {"a": PAIRS}, target="cat"), "need inject"),
    ],
)
def test_an_ambiguous_argument_is_refused(model, call, cause):
    with pytest.raises(steer.InputError, match=cause):
        call(model)


def test_values_do_not_change_with_their_arguments():
    bias, message, direction = {"a": 1}, {"role": "user", "content": "a"}, np.ones(2, np.float32)
    steering, chat, vector = Steering(bias=bias), Chat([message]), steer.ControlVector({1: direction})
    bias["a"], message["content"], direction[0] = 2, "b", 2
    assert (steering.bias, chat.turns[0]["content"], vector.directions[1][0]) == ({"a": 1}, "a", 1)
    for mapping in (steering.bias, vector.directions):
        with pytest.raises(TypeError):
            mapping[1] = 0


def test_layers_count_from_the_end(model, vector):
    assert (vector.only([1, -1]).layers, vector.only(2).layers) == ((1, 3), (2,))
    [states] = model.capture([HOT])
    np.testing.assert_array_equal(states.layer(-1), states.layer(3))
    with pytest.raises(steer.InputError, match="layer -1 was not captured"):
        model.capture([HOT], layers=1)[0].layer(-1)


def test_arithmetic_with_builtins(model, vector, tmp_path):
    [states] = model.capture([HOT])
    assert sum([vector, vector]) == 2 * vector
    assert_close(sum([states, states]).values, 2 * states.values)
    for value in (vector, states):
        with pytest.raises(steer.InputError, match="divisor must be a number other than 0"):
            value / 0
    scaled = -3 * steer.contrast_vector(model, "dog", "cat", share=np.float32(0.25))
    scaled.save(tmp_path / "v.gguf")
    assert steer.ControlVector.load(tmp_path / "v.gguf").about["share"] == 0.75


def test_vectors_of_two_architectures_do_not_add(vector):
    for other in (
        steer.ControlVector(vector.directions, "qwen2", 4),
        steer.ControlVector(vector.directions, "qwen2"),
    ):
        with pytest.raises(steer.InputError, match="different models"):
            vector + other
    assert vector + steer.ControlVector(vector.directions, "mistral") == 2 * vector  # transformers' name


def test_a_stream_has_one_iterator(model):
    stream = steer.stream(model, HOT)
    iter(stream)
    with pytest.raises(steer.InputError, match="only once"):
        iter(stream)


def test_equal_jobs_are_independent_samples(model):
    sampling = Sampling(1.0, seed=1)
    first, again = (
        steer.generate_many(model, [(HOT, Steering())] * 3, max_tokens=6, sampling=sampling) for _ in "ab"
    )
    assert first == again
    assert len({tuple(generation.tokens) for generation in first}) == 3
    assert first[0] == steer.generate(model, HOT, max_tokens=6, sampling=sampling)


def test_apply_to_replaces_the_cache_and_refuses_a_closed_llama(model, vector):
    llama = llama_cpp.Llama(str(model.path), verbose=False)
    llama.set_cache(llama_cpp.LlamaRAMCache())
    llama(HOT, max_tokens=4, temperature=0)
    vector.apply_to(llama)
    uncached = llama_cpp.Llama(str(model.path), verbose=False)
    vector.apply_to(uncached)
    assert llama.cache.cache_size == 0
    assert (
        llama(HOT, max_tokens=4, temperature=0)["choices"]
        == uncached(HOT, max_tokens=4, temperature=0)["choices"]
    )
    llama.close()
    with pytest.raises(steer.ClosedError):
        vector.apply_to(llama)
