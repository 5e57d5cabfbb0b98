"""Requests that arrive at any time share batches and one cache, which moves between context types."""

import contextlib

import pytest
import tiny
from conftest import FAMILIES

import steer
from steer import Steering
from steer.generation import GenerationRequest, build_request
from steer.sampling import GREEDY

HOT, COLD = " the hot dog was", " the cold cat was"
NO_END = {"ban": ["<|end|>"]}


def create_request(model, prompt, steering, max_tokens):
    return build_request(model, GenerationRequest(prompt, steering, max_tokens), GREEDY, 0)


def count_rows_until_idle(batcher):
    return sum(iter(batcher.run_step, 0))


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith(("llama", "gemma3", "lfm2"))])
def test_differently_steered_request_joins_the_next_batch_and_the_callback_is_temporary(family, name):
    model = family(name)
    vector = steer.ControlVector.create_for_model(
        model, tiny.generate_directions(model.n_layers, model.width)
    )
    jobs = [(HOT, Steering(**NO_END), 48), (COLD, Steering(vector, **NO_END), 4)]
    expected = [steer.generate(model, *job[:2], max_tokens=job[2]).tokens for job in jobs]
    first, second = (create_request(model, *job) for job in jobs)
    with contextlib.closing(model.create_batcher(512)) as batcher:
        batcher.add_request(first)
        assert [batcher.run_step(), batcher.run_step()] == [len(model.encode(HOT)), 1]
        assert not batcher.has_callback
        batcher.add_request(second)
        row_count = batcher.run_step() + batcher.run_step()
        assert batcher.has_callback
        assert second.tokens
        row_count += count_rows_until_idle(batcher)
        assert not batcher.has_callback
    assert [first.tokens, second.tokens] == expected
    assert row_count == 46 + second.cell_count  # neither move recomputed a row


def test_equally_steered_requests_share_batches_without_the_callback(model, vector):
    requests = [create_request(model, prompt, Steering(vector * 2, **NO_END), 4) for prompt in (HOT, COLD)]
    with contextlib.closing(model.create_batcher(512)) as batcher:
        for request in requests:
            batcher.add_request(request)
        assert list(iter(batcher.run_step, 0))[1:] == [2, 2, 2]
        assert not batcher.has_callback


def test_request_larger_than_the_cache_limit_runs_and_others_wait(model):
    requests = [create_request(model, prompt, Steering(**NO_END), 12) for prompt in (HOT, COLD)]
    with contextlib.closing(model.create_batcher(4)) as batcher:
        for request in requests:
            batcher.add_request(request)
        count_rows_until_idle(batcher)
    assert [len(request.tokens) for request in requests] == [12, 12]


def test_adapter_that_the_callback_cannot_apply_runs_alone(family):
    model, name = family("qwen3moe"), "blk.1.ffn_down_exps.weight"
    count, width = model.weights[name].matrix_count, model.weights[name].width
    factors = (
        tiny.generate_weight("a", [count, 2, width]),
        9 * tiny.generate_weight("b", [count, model.width, 2]),
    )
    steerings = [Steering(), Steering(lora=steer.LoraAdapter({name: factors}, model.architecture))]
    expected = [steer.generate(model, HOT, steering, max_tokens=6).tokens for steering in steerings]
    requests = [create_request(model, HOT, steering, 6) for steering in steerings]
    with contextlib.closing(model.create_batcher(512)) as batcher:
        for request in requests:
            batcher.add_request(request)
        count_rows_until_idle(batcher)
    assert [request.tokens for request in requests] == expected
    assert expected[0] != expected[1]
