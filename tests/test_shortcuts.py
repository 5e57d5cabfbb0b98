"""Block skipping, product sharing and the callback's node table change the work and not the results."""

import dataclasses

import numpy as np
import pytest
import random_models
import tiny
from conftest import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from test_scheduler import ScriptedSampler

import steer
from steer import Add, Intervention, ProjectOut
from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.backend.graph_node import GraphNode, ProductTruncation
from steer.engine import block_skipping
from steer.engine.capture import capture_rows
from steer.engine.engine import Engine
from steer.engine.hooks import HookDispatcher
from steer.engine.request import Request, Run
from steer.engine.runner import ModelRunner
from steer.graph.layout import Capability
from steer.lora.adapter import LoraAdapter, LoraIntervention
from steer.lora.gguf_format import LoraFactors
from steer.scoring import score_continuations

SHORTCUTS = {Capability.BLOCK_SKIPPING, Capability.SHARED_PRODUCTS}
TOKENS = np.random.default_rng(0).integers(97, 123, 600).tolist()
DIRECTION = tiny.generate_weight("direction", [32])


def add_at(site, layer, scale=1, positions=range(9999)):
    return Intervention((site, layer), Add(scale * DIRECTION), positions)


def create_engine(model):
    """It shares every product, however small."""
    return Engine(model._engine.model, model.layout, min_reused_tokens=1, min_saved_multiplications=0)


def capture_separately(model, runs, hook_point=LOGITS):
    layout = dataclasses.replace(model.layout, capabilities=model.layout.capabilities - SHORTCUTS)
    engine = Engine(model._engine.model, layout)
    return np.concatenate([capture_rows(engine, [run], [hook_point])[hook_point] for run in runs])


@pytest.fixture
def first_layers(monkeypatch):
    """The first layer of each row that runs."""
    layers, execute_batch = [], ModelRunner.execute_batch

    def record_batch(self, context, rows, reads):
        layers.extend(row.block_input.first_layer if row.block_input else 0 for row in rows)
        return execute_batch(self, context, rows, reads)

    monkeypatch.setattr(ModelRunner, "execute_batch", record_batch)
    return layers


@pytest.fixture
def omitted_row_counts(monkeypatch):
    """The omitted rows of each truncated product."""
    counts, truncate_node = [], ProductTruncation.truncate_node
    monkeypatch.setattr(
        ProductTruncation,
        "truncate_node",
        lambda self: counts.append(len(self.omitted_rows)) or truncate_node(self),
    )
    return counts


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_variants_start_at_their_first_modified_block(family, first_layers, name):
    """Each run spans two batches."""
    model = family(name)
    last_layer = model.n_layers - 1
    variants = [(), *((add_at("resid", last_layer - 1, scale),) for scale in (1, 2)), (add_at("resid", 0),)]
    runs = [Run(TOKENS, [300, 599], variant) for variant in variants]
    logits = model.capture_rows(runs, [LOGITS])[LOGITS]
    assert set(first_layers) == {0, 1, last_layer}
    assert first_layers.count(0) == len(TOKENS)
    assert_close(logits, capture_separately(model, runs))


def test_a_skipped_block_computes_nothing(model, monkeypatch):
    computed_names, is_watched = set(), HookDispatcher.is_watched

    def record_node(self, node):
        is_skipping, result = self._block_input or self._skipped_nodes, is_watched(self, node)
        if is_skipping and node.is_computed:
            computed_names.add(node.name)
        return result

    monkeypatch.setattr(HookDispatcher, "is_watched", record_node)
    model.capture_rows([Run(TOKENS, [599], (add_at("resid", 1, scale),)) for scale in (1, 2, 3)], [LOGITS])
    assert {name for name in computed_names if name.startswith(b"attn_norm")} == {
        b"attn_norm-2",
        b"attn_norm-3",
    }


interventions = st.builds(
    add_at,
    st.sampled_from(["resid", "resid", "attn_out", "mlp_out"]),
    st.integers(0, 3),
    st.sampled_from([1, -1]),
    st.sampled_from([range(9999), range(3), range(4, 5), range(6, 9999)]),
)
runs_strategy = st.builds(
    lambda length, suffix, variant: Run(
        TOKENS[:length] + suffix, [0, length + len(suffix) - 1], tuple(variant)
    ),
    st.sampled_from([5, 30, 90]),
    st.lists(st.integers(97, 98), max_size=2),
    st.lists(interventions, max_size=2),
)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@settings(max_examples=12)
@given(st.lists(runs_strategy, min_size=4, max_size=12), st.sampled_from([LOGITS, HookPoint(Site.RESID, 1)]))
def test_any_mix_of_variants_gives_the_separate_results(family, monkeypatch, name, runs, hook_point):
    monkeypatch.setattr(block_skipping, "_CALL_OVERHEAD_ROWS", 0)
    rows = capture_rows(create_engine(family(name)), runs, [hook_point])[hook_point]
    assert_close(rows, capture_separately(family(name), runs, hook_point))


def test_an_adapter_starts_at_its_first_block(model, first_layers):
    a, b = tiny.generate_weight("a", [2, 32]), tiny.generate_weight("b", [32, 2])
    adapter = LoraAdapter({"blk.2.attn_q.weight": LoraFactors(a, b)}, model.architecture)
    runs = [Run(TOKENS[:200], [199], (LoraIntervention(adapter * scale),)) for scale in (1, 2, 3, 4)]
    logits = capture_rows(create_engine(model), runs, [LOGITS])[LOGITS]
    assert set(first_layers) == {0, 2}
    assert_close(logits, capture_separately(model, runs))


def test_skipping_is_limited_by_the_memory_for_stored_states(model, monkeypatch, first_layers):
    monkeypatch.setattr(block_skipping, "_MAX_STORED_FLOATS", 200 * model.width)
    runs = [Run(TOKENS[:200], [199], (add_at("resid", layer, x),)) for layer in range(3) for x in (1, 2)]
    logits = model.capture_rows(runs, [LOGITS])[LOGITS]
    assert len(set(first_layers)) == 2
    assert_close(logits, capture_separately(model, runs))


def test_variants_of_different_texts_do_not_skip(model, first_layers):
    runs = [Run(TOKENS[start : start + 90], [89], (add_at("resid", 2),)) for start in range(4)]
    model.capture_rows(runs, [LOGITS])
    assert not any(first_layers)


def test_a_later_call_does_not_reuse_the_cache_or_graph_of_skipped_blocks(model, first_layers):
    engine = create_engine(model)
    runs = [Run(TOKENS[:200], [199], (add_at("resid", 2, scale),)) for scale in (1, 2, 3)]
    expected = capture_separately(model, runs)
    for private in (True, False):
        capture_rows(engine, runs, [LOGITS])
        assert first_layers[-1] == 3
        assert_close(capture_rows(engine, runs[:1], [LOGITS], private=private)[LOGITS], expected[:1])


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_cfg_shares_products_and_leaves_a_complete_cache(family, first_layers, omitted_row_counts, name):
    model, prompt, reply = family(name), TOKENS[:20], TOKENS[20:26]
    engine, sampler = create_engine(model), ScriptedSampler(reply)
    # The longer run is modified at a lower block too, so it reads the cache that the shared rows wrote.
    variants = [(add_at("resid", 1), add_at("resid", 0, positions=range(26, 99))), ()]
    request = Request([Run(prompt, (), each) for each in variants], sampler=sampler, max_tokens=len(reply))
    engine.run_requests([request], private=False)
    is_split = model.info()["backend"] != "CPU"
    assert omitted_row_counts == (
        [] if is_split else [20] * 14 + [1] * 14 * 5
    )  # 7 products in each of 2 blocks

    runs = [Run(TOKENS[:30], [29], each) for each in variants]
    first_layers.clear()
    continued = capture_rows(engine, runs, [LOGITS], exact=False, private=False)[LOGITS]
    assert len(first_layers) == 2 * 5
    assert_close(continued, capture_separately(model, runs), 0.05)
    expected = capture_separately(model, [Run(TOKENS[:25], range(19, 25), each) for each in variants])
    assert_close(np.concatenate(np.swapaxes(sampler.logits, 0, 1)), expected, 0.05)


@pytest.mark.parametrize("private", [True, False], ids=["skipping", "sharing"])
def test_an_interrupt_restores_the_graph(model, monkeypatch, private):
    model = steer.load(model.path, gpu_layers=0)
    engine = create_engine(model)
    runs = [Run(TOKENS[:80], [79], (add_at("resid", 2, scale),)) for scale in (1, 2, 3, 4)]
    headers, is_watched = {}, HookDispatcher.is_watched

    def interrupt_at_changed_node(self, node):
        header, result = bytes(node), is_watched(self, node)
        if bytes(node) != header:
            headers[node.address] = header
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HookDispatcher, "is_watched", interrupt_at_changed_node)
        capture_rows(engine, runs, [LOGITS], private=private)
    assert all(bytes(GraphNode.from_address(address)) == header for address, header in headers.items())
    assert_close(
        capture_rows(engine, runs, [LOGITS], private=private)[LOGITS], capture_separately(model, runs)
    )


def test_a_reused_graph_offers_only_watched_nodes_until_the_interventions_change(model, monkeypatch):
    names, is_watched = [], HookDispatcher.is_watched
    monkeypatch.setattr(
        HookDispatcher, "is_watched", lambda self, node: names.append(node.name) or is_watched(self, node)
    )
    variant = Intervention(("resid", 1), ProjectOut(DIRECTION)), add_at("mlp_out", 2, 9, range(10, 12))
    sampler = ScriptedSampler(TOKENS[5:17])
    create_engine(model).run_requests(
        [Request([Run(TOKENS[:5], (), variant)], sampler=sampler, max_tokens=12)]
    )
    assert names.count(b"l_out-1") == 12
    assert names.count(b"l_out-0") == 4  # the prompt, the first step, and positions 10 and 12
    expected = capture_separately(model, [Run(TOKENS[:16], range(4, 16), variant)])
    assert_close(np.concatenate(sampler.logits), expected, 0.05)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen35", {Capability.BLOCK_SKIPPING}),  # a hybrid
        ("gemma4", {Capability.SHARED_PRODUCTS}),  # each block reads an embedding of its own
        ("hrm_text", set()),  # it repeats its blocks, and adds the embedding again
    ],
)
def test_the_graph_decides_which_shortcuts_are_enabled(name, expected, tmp_path):
    with steer.load(random_models.write_model(name, tmp_path / "model.gguf")) as model:
        assert model.layout.capabilities & SHORTCUTS == expected


@pytest.mark.parametrize("name", ["llama", "phi2"])
def test_a_difference_of_two_tokens_needs_only_their_rows_of_the_unembedding(family, monkeypatch, name):
    model, prompt = family(name), "the hot dog was"
    answers = "cat", "dog"
    assert all(len(model.encode_continuation(prompt, answer)) == 1 for answer in answers)
    correct, wrong = score_continuations(model, [(prompt, answer) for answer in answers])
    monkeypatch.delattr("steer.backend.context.Context.get_logits")
    result = steer.patch(model, prompt, "the cold dog was", steer.LogitDifference(*answers))
    assert result.unpatched == pytest.approx(
        (correct.log_probabilities - wrong.log_probabilities)[0], abs=1e-3
    )
