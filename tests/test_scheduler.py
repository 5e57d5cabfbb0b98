"""Whatever the scheduler and the KV cache do, a request gets the logits that it would get alone."""

import contextlib
from typing import NamedTuple

import ggufs
import numpy as np
import pytest
import tiny
from conftest import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import steer
from steer import Add, Intervention, Steering
from steer.architectures.sites import LOGITS
from steer.backend.context import Context, ContextCapacity
from steer.backend.loaded_model import LoadedModel
from steer.engine import engine as engine_module
from steer.engine.capture import capture_rows
from steer.engine.engine import Engine
from steer.engine.request import Request, Run

FULL_ATTENTION, SLIDING_WINDOW, HYBRID, RECURRENT = "llama", "gemma3", "lfm2", "mamba"
MEMORY_TYPES = [FULL_ATTENTION, SLIDING_WINDOW, HYBRID, RECURRENT]
LONG_PROMPT = np.random.default_rng(0).integers(97, 123, 100).tolist()
DIRECTION = tiny.generate_weight("direction", [32])
INTERVENTIONS = [
    (),
    (Intervention(("resid", 1), Add(DIRECTION)),),
    (Intervention(("resid", 1), Add(DIRECTION), range(5, 22)),),
    (Intervention(("resid", 0), Add(-DIRECTION), range(12, 99)),),
]


@pytest.fixture(scope="module")
def models(family, tmp_path_factory):
    mamba_path = ggufs.write_mamba_model(family("llama").path, tmp_path_factory.mktemp("mamba") / "m.gguf")
    return {name: steer.load(mamba_path) if name == RECURRENT else family(name) for name in MEMORY_TYPES}


@pytest.fixture
def batches(monkeypatch):
    """The (context, batch) of each decode call."""
    recorded, decode_batch = [], Context.decode_batch

    def record_batch(context, batch, observer=None):
        recorded.append((context, batch._replace(sequence_ids=[list(ids) for ids in batch.sequence_ids])))
        decode_batch(context, batch, observer)

    monkeypatch.setattr(Context, "decode_batch", record_batch)
    return recorded


def count_rows(batches):
    return sum(len(batch.tokens) for _, batch in batches)


class ScriptedSampler:
    hook_points = (LOGITS,)

    def __init__(self, tokens):
        self.tokens, self.logits = tokens, []

    def sample_token(self, outputs):
        self.logits.append([output[LOGITS].copy() for output in outputs])
        return self.tokens[len(self.logits) - 1]


class Arrival(NamedTuple):
    parent: int  # the earlier request whose tokens it starts with
    cut: int  # how many of them to drop from the end
    suffix: list[int]
    reply: list[int]
    branches: list[tuple[Intervention, ...]]
    is_scored: bool  # teacher-forced instead of generated
    reads: list[int]  # the streams to advance by one token before the next arrival
    closes: list[int]


token_lists = st.lists(st.integers(97, 99), min_size=1, max_size=8)
arrivals = st.builds(
    Arrival,
    parent=st.integers(0, 20),
    cut=st.sampled_from([0, 0, 0, 1, 3, 9, 15]),
    suffix=st.just([]) | token_lists,
    reply=token_lists,
    branches=st.lists(st.sampled_from([(), *INTERVENTIONS]), min_size=1, max_size=2),
    is_scored=st.sampled_from([False, False, False, True]),
    reads=st.lists(st.integers(0, 20), max_size=12),
    closes=st.lists(st.integers(0, 40), max_size=1),
)


@pytest.mark.parametrize("name", MEMORY_TYPES)
@pytest.mark.parametrize(("is_exact", "tolerance"), [(True, 1e-3), (False, 5e-2)], ids=["float32", "float16"])
@settings(max_examples=25)
@given(st.lists(arrivals, min_size=4, max_size=12), st.integers(30, 200), st.integers(2, 5))
def test_any_arrival_order_eviction_or_cache_hit_gives_the_lone_logits(
    models, monkeypatch, name, is_exact, tolerance, schedule, cell_count, sequence_count
):
    monkeypatch.setattr(
        engine_module, "_MAX_GENERATION_CAPACITY", ContextCapacity(cell_count, sequence_count)
    )
    model = models[name]
    with contextlib.closing(LoadedModel(model.path)) as loaded:
        engine = Engine(loaded, model.layout, min_reused_tokens=1)
        choose_type = engine._choose_context_type
        engine._choose_context_type = lambda *arguments: choose_type(*arguments)._replace(is_exact=is_exact)
        texts, streams, checks = [LONG_PROMPT[:20]], [], []
        for arrival in schedule:
            parent = texts[-1 - arrival.parent % len(texts)]
            prompt = parent[: max(1, len(parent) - arrival.cut)] + arrival.suffix
            texts += [prompt, prompt + arrival.reply]
            forced = [
                Run(prompt + arrival.reply[:-1], range(len(prompt) - 1, len(texts[-1]) - 1), branch)
                for branch in arrival.branches
            ]
            sampler = ScriptedSampler(arrival.reply)
            if arrival.is_scored:
                logits = capture_rows(engine, forced, [LOGITS], exact=False, private=False)[LOGITS]
                sampler.logits = list(np.stack(np.split(logits, len(forced)), axis=1))
            else:
                runs = [Run(prompt, interventions=branch) for branch in arrival.branches]
                streams.append(
                    engine.stream_tokens(Request(runs, sampler=sampler, max_tokens=len(arrival.reply)))
                )
                next(streams[-1])
            checks.append((forced, sampler))
            for index in arrival.reads if streams else ():
                next(streams[index % len(streams)], None)
            for index in arrival.closes:
                if index < len(streams):
                    streams[index].close()
        for stream in streams:
            list(stream)
    for forced, sampler in checks:
        for run, actual in zip(forced, np.swapaxes(sampler.logits, 0, 1), strict=True):
            assert_close(actual, model.capture_rows([run], [LOGITS])[LOGITS][: len(actual)], tolerance)


@pytest.mark.parametrize("name", MEMORY_TYPES)
@pytest.mark.parametrize("cfg", [1, 2])
def test_a_conversation_computes_each_token_once(models, batches, name, cfg):
    """It outgrows its context twice, so this also covers copying the cache."""
    model, tokens = models[name], LONG_PROMPT[:40]
    steering = Steering(steer.ControlVector({2: DIRECTION}), cfg=cfg, ban=["<|end|>"])
    steer.generate(model, [1], steering, max_tokens=1)  # runs any self-check
    batches.clear()
    for _ in range(6):
        prompt = tokens + LONG_PROMPT
        tokens = prompt + steer.generate(model, prompt, steering, max_tokens=4).tokens
    assert count_rows(batches) == (len(tokens) - 1) * len(steering.get_cfg_branches())
    with steer.load(model.path) as uncached:
        assert steer.generate(uncached, prompt, steering, max_tokens=4).tokens == tokens[-4:]


def test_a_prefix_is_reused_only_under_the_same_steering(model, vector, batches):
    def count_prompt_rows(steering):
        batches.clear()
        steer.generate(model, LONG_PROMPT, steering, max_tokens=1)
        return count_rows(batches)

    equal_vector = steer.ControlVector(vector.directions)
    counts = [
        count_prompt_rows(each) for each in (0.1 * vector, 0.2 * vector, 0.1 * equal_vector, 0.2 * vector)
    ]
    assert counts == [100, 100, 0, 0]


def test_an_operation_without_a_cache_key_is_never_cached(model):
    class Scale:
        factor = 1

        def transform_rows(self, hidden):
            return self.factor * hidden

    operation = Scale()
    steering = Steering(interventions=[Intervention(("mlp_out", 0), operation)])
    steer.generate(model, LONG_PROMPT, steering, max_tokens=4)
    operation.factor = -3
    with steer.load(model.path) as uncached:
        expected = steer.generate(uncached, LONG_PROMPT, steering, max_tokens=4)
    assert steer.generate(model, LONG_PROMPT, steering, max_tokens=4) == expected


def test_scores_reuse_a_prefix_and_measurements_do_not(model, batches):
    first, second = (steer.ScoreRequest([7, *LONG_PROMPT], [token]) for token in (1, 2))
    list(steer.score_continuations(model, [first]))
    batches.clear()
    list(steer.score_continuations(model, [second]))
    assert count_rows(batches) == 1
    model.capture([second.prompt], layers=1)
    assert count_rows(batches) == 1 + 101


def test_a_lone_vector_uses_llama_cpps_adapter_and_concurrent_streams_share_a_batch(model, vector, batches):
    streams = [
        iter(steer.stream(model, " the dog", Steering(vector * scale, bias={" cat" * 9: 99})))
        for scale in (1, 2, 3)
    ]
    next(streams[0])
    [(context, _)] = batches
    assert not context.type.has_callback
    assert context.steering_key
    for stream in (streams[1], streams[2], streams[2]):
        next(stream)
    assert len(batches[-1][1].tokens) == 2


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=40))
def test_each_distinct_prefix_is_one_row(model, batches, texts):
    batches.clear()
    model.capture(texts, layers=0)
    assert count_rows(batches) == len(
        {tuple(text[: length + 1]) for text in texts for length in range(len(text))}
    )


class Fail:
    def __init__(self, mode):
        self.mode = mode

    def transform_rows(self, hidden):
        return 1 / 0 if self.mode == "exception" else np.full_like(hidden, np.nan)


@pytest.mark.parametrize("name", MEMORY_TYPES)
@pytest.mark.parametrize(("mode", "error"), [("exception", ZeroDivisionError), ("nan", steer.InputError)])
@pytest.mark.parametrize("position", [3, 102])
def test_one_failing_request_does_not_fail_its_batch(models, name, mode, error, position):
    model, banned = models[name], Steering(ban=["<|end|>"])
    failing = Steering(ban=["<|end|>"], interventions=[Intervention(("resid", 1), Fail(mode), position)])
    jobs = [(LONG_PROMPT, banned), (LONG_PROMPT, failing), (LONG_PROMPT[:70], banned), ([10**6], banned)]
    first, failed, third, invalid = steer.generate_many(model, jobs, max_tokens=6, return_exceptions=True)
    assert isinstance(failed, error)
    assert isinstance(invalid, steer.InputError)
    with steer.load(model.path) as uncached:
        assert [first, third] == [steer.generate(uncached, *job, max_tokens=6) for job in jobs[::2]]
    with pytest.raises(error):
        steer.generate_many(model, jobs[:3], max_tokens=6)
