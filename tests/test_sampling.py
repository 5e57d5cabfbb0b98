"""Sampling, against llama.cpp's own programs and sampler chain."""

import subprocess

import llama_cpp
import numpy as np
import pytest
from conftest import requires_program

import steer
from steer import Sampling, Steering
from steer.backend.bindings import llama
from steer.backend.samplers import Candidates, NativeSampler
from steer.sampling import SamplerChain

PROMPT = "the hot dog was fried and the cat"
NO_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def format_flags(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def draw_tokens(sampling, logits, count):
    chain, logits = SamplerChain(sampling, [0], count), np.asarray(logits, np.float32)
    return [chain.sample_token(logits) for _ in range(count)]


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 40, "top_p": 0.9, "min_p": 0.05}]
)
def test_a_seed_gives_the_tokens_of_llama_cpp_python(model, filters):
    reference = llama_cpp.Llama(str(model.path), seed=7, verbose=False)
    tokens = steer.generate(model, PROMPT, max_tokens=12, sampling=Sampling(1.4, seed=7, **filters)).tokens
    expected = reference.generate(model.encode(PROMPT), temp=1.4, **NO_FILTERS | filters)
    assert len(tokens) > 5
    assert tokens == [next(expected) for _ in tokens]


@requires_program("llama-completion")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.2, "top_k": 10, "top_p": 0.8, "min_p": 0.02, "repeat_penalty": 1.5},
        {"temperature": 0.7, "top_k": 5, "repeat_penalty": 0.5, "repeat_last_n": 3},
        {"temperature": 0, "repeat_penalty": 0.3},
    ],
)
def test_the_options_give_the_text_of_llama_completion(cli, model, options):
    def is_text_equal(seed):
        flags = format_flags(NO_FILTERS | options | {"seed": seed})
        command = ["llama-completion", "-m", model.path, "-p", PROMPT, "-n", "8", "-t", "1", "-no-cnv", "-sp"]
        command += ["--no-display-prompt", *(flag.replace("--temperature", "--temp") for flag in flags)]
        process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True)
        [row] = cli("generate", PROMPT, "-n", 8, *flags, "--json")["rows"]
        return row["text"].strip() == process.stdout.decode(errors="replace").partition("<|end|>")[0].strip()

    # Another build of llama.cpp rounds differently, which can swap two nearly equal logits.
    assert sum(map(is_text_equal, range(5))) >= 3


def test_top_p_sorts_a_fraction_of_a_large_vocabulary_and_draws_the_same_tokens(monkeypatch):
    logits = np.random.default_rng(0).normal(0, 4, 262_144).astype(np.float32)
    samplers, expected = [NativeSampler("top_p", 0.95, 0), NativeSampler("dist", 3)], []
    for _ in range(8):
        candidates = Candidates(np.arange(len(logits)), logits)
        for sampler in samplers:
            sampler.apply_to(candidates)
        expected.append(candidates.selected_token)
    assert len(candidates.logits) > 256  # so llama.cpp sorted the whole vocabulary
    sizes, apply_to = [], NativeSampler.apply_to
    monkeypatch.setattr(
        NativeSampler, "apply_to", lambda self, each: (sizes.append(len(each.logits)), apply_to(self, each))
    )
    assert draw_tokens(Sampling(1, 0.95, 3), logits, 8) == expected
    assert max(sizes) < len(logits) / 8


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, [0.1, 0.6, 0.25, 0.05]),
        ({"top_p": 0.8}, [0, 0.706, 0.294, 0]),
        ({"top_k": 3}, [0.105, 0.632, 0.263, 0]),
        ({"min_p": 0.3}, [0, 0.706, 0.294, 0]),
    ],
)
def test_draws_follow_the_distribution(filters, expected):
    tokens = draw_tokens(Sampling(1, seed=0, **filters), np.log([0.1, 0.6, 0.25, 0.05]), 1500)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 1500, expected, atol=0.035)


def test_a_greedy_penalty_covers_its_window_and_the_prompt():
    assert draw_tokens(Sampling(repeat_penalty=9, repeat_last_n=2), [4, 3, 2, 1], 5) == [1, 2, 0, 1, 2]
    assert draw_tokens(Sampling(repeat_penalty=9, repeat_last_n=2**70), [-1, -2, -3, -4], 4) == [1, 2, 3, 0]


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-9, 1, 1e30])
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2**70}, {"top_k": 200}, {"top_p": 1e-300}, {"top_p": 1 - 1e-12}, {"min_p": 1}]
)
def test_extreme_values_draw_only_possible_tokens(temperature, options):
    logits = np.full(2000, -np.inf)
    logits[[700, 900]] = 1e30, 1e29
    tokens = set(draw_tokens(Sampling(temperature, seed=0, **options), logits, 5))
    assert tokens == {700} or (temperature == 1e30 and tokens <= {700, 900})


@pytest.mark.parametrize("logits", [[-np.inf, -np.inf], [1, np.nan], [1, np.inf]])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1, 0.5), Sampling(repeat_penalty=2)])
def test_logits_without_a_distribution_are_refused(logits, sampling):
    with pytest.raises(steer.InputError, match="finite"):
        draw_tokens(sampling, logits, 1)


def test_every_seed_is_repeatable_and_has_its_own_stream():
    seeds = [0, 2**32 - 1, 2**32, 2**70]
    first, repeated = ([draw_tokens(Sampling(1, seed=seed), [0] * 99, 5) for seed in seeds] for _ in "ab")
    unseeded = [draw_tokens(Sampling(1), [0] * 99, 5) for _ in "ab"]
    assert first == repeated
    assert len(set(map(tuple, first + unseeded))) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"min_p": 0.1},
        {"repeat_last_n": 8},
        {"repeat_penalty": 0},
        {"repeat_last_n": 0, "repeat_penalty": 2},
        {"top_k": -1, "temperature": 1},
        {"min_p": 1.5, "temperature": 1},
    ],
)
def test_an_invalid_or_ineffective_option_is_refused(cli, options):
    name = next(iter(options))
    with pytest.raises(steer.InputError, match=name):
        Sampling(**options)
    assert name in cli("generate", "a", *format_flags(options), ok=False).stderr.replace("-", "_")


def test_native_samplers_are_freed_when_a_generation_ends(model, monkeypatch):
    live_pointers, initialize, free = set(), NativeSampler.__init__, llama.llama_sampler_free

    def record_sampler(self, *arguments):
        initialize(self, *arguments)
        live_pointers.add(id(self._pointer))

    monkeypatch.setattr(NativeSampler, "__init__", record_sampler)
    monkeypatch.setattr(
        llama, "llama_sampler_free", lambda pointer: (live_pointers.remove(id(pointer)), free(pointer))
    )
    sampling = Sampling(1, seed=0, repeat_penalty=1.1)
    stream = steer.stream(model, PROMPT, sampling=sampling)
    next(reader := iter(stream))
    assert len(live_pointers) == 2
    steer.generate_many(model, [(PROMPT, Steering())] * 3, max_tokens=3, sampling=sampling)
    assert len(live_pointers) == 2
    del reader
    assert not live_pointers
