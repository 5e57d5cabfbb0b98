"""Speed jobs that decode: compare, generation, chat and sweep."""

import functools
import itertools
import random
import sys
import time

import numpy as np
import plain_loop
from common import HOT, print_row, read_questions, time_function, time_interleaved
from speed_config import SpeedConfig

import steer
from steer import data
from steer.recall import scores
from steer.scoring import ScoreRequest, compute_logits

LARGE_MODEL_WIDTH = 1024  # models at least this wide get smaller workloads
VECTOR_SHARE = 0.002
CHECKED_CASE_COUNT = 12
CHAT_REPLY_TOKENS = 24
SHORT_CHAT_TURNS, LONG_CHAT_TURNS = 5, 30
SWEEP_TOKENS = 32


def measure_compare(config: SpeedConfig) -> None:
    """The baseline loop takes many minutes, so its time is extrapolated from a sample of the cases."""
    rng, targets = random.Random(0), [case.target for case in steer.example_cases()]
    cases = [
        steer.Case(" ".join(line.split()[:7]), rng.choice(targets)) for line in data.read_lines("prose.txt")
    ]
    with config.load_model() as model:
        case_count, sample_size = (100, 3) if model.width < LARGE_MODEL_WIDTH else (12, 1)
        results, quant, loop = [], model.quant.upper(), plain_loop.DecodeLoop(model)
        steer_seconds = time_function(
            lambda: results.append(steer.compare(model, cases[:case_count])), repeats=1
        )
        clean_rows = [row for row in results[0].rows if row["method"] == "none"][:CHECKED_CASE_COUNT]
        checked_jobs = plain_loop.build_jobs(model, cases[:CHECKED_CASE_COUNT], sweep_cfg_shares=False)
        match_count = sum(
            1
            for (clean_job, *_), row in zip(checked_jobs, clean_rows, strict=True)
            if model.tokenizer.decode(loop.generate_tokens(*clean_job, max_tokens=3)) in row["text"]
        )
        for label, sweep_cfg_shares in (("every setting", True), ("CFG at one share", False)):
            jobs_by_case = plain_loop.build_jobs(model, cases[:case_count], sweep_cfg_shares=sweep_cfg_shares)
            jobs = list(itertools.chain.from_iterable(jobs_by_case[:sample_size]))
            sample_seconds = time_function(
                lambda jobs=jobs: [loop.generate_tokens(*job) for job in jobs], repeats=1
            )
            config.print_comparison(
                f"Compare, {case_count} cases",
                {quant: steer_seconds},
                {f"Llama loop {quant}, {label}": sample_seconds * case_count / sample_size},
                f"{match_count} of {CHECKED_CASE_COUNT} texts start alike",
            )


def measure_generation(config: SpeedConfig) -> None:
    prompt, quant = data.read_lines("prose.txt")[0], config.quants[-1].upper()
    with config.load_model() as model:
        token_count, round_count = (128, 7) if model.width < LARGE_MODEL_WIDTH else (24, 3)
        vector = steer.contrast_vector(model, "river", "road", share=VECTOR_SHARE)
        llama = plain_loop.DecodeLoop(model).clean_llama

        def generate_with_llama() -> None:
            llama.reset()
            completion = llama(prompt, max_tokens=token_count, temperature=0)
            assert completion["usage"]["completion_tokens"] == token_count

        def generate_with_steer(steering: steer.Steering) -> None:
            if len(steer.generate(model, prompt, steering, max_tokens=token_count).tokens) != token_count:
                sys.exit(f"generation ended before {token_count} tokens")

        steerings = {
            "plain": steer.Steering(),
            "vector": steer.Steering(vector),
            "bias": steer.Steering(bias={"Marmalade": 30}),
            "CFG": steer.Steering(vector, cfg=1.5),
        }
        functions = {"Llama": generate_with_llama} | {
            name: functools.partial(generate_with_steer, steering) for name, steering in steerings.items()
        }
        seconds = dict(zip(functions, time_interleaved([*functions.values()], round_count), strict=True))
    for name, baseline in (("vector", "Llama"), ("bias", "Llama"), ("CFG", "plain")):
        print_row(
            f"Generate {token_count} tokens, {name}",
            config.model_name,
            f"{quant} {seconds[name]:.3f}",
            f"{baseline} {quant} {seconds[baseline]:.3f}",
            f"{seconds[name] / seconds[baseline]:.2f} of the time",
            "as many tokens",
        )


def measure_chat(config: SpeedConfig) -> None:
    """Each turn adds a question and a reply of fixed length. Each conversation starts with an empty cache."""
    questions = read_questions()
    with config.load_model() as model:
        vector = steer.contrast_vector(model, "river", "road", share=VECTOR_SHARE)
        steering = steer.Steering(vector, ban=[model.label(model.tokenizer.eos)])

    def time_conversation(turn_count: int) -> float:
        with steer.load(model.path) as new_model:
            steer.generate(new_model, "Hello", steering, max_tokens=1)  # warm-up
            messages, start = [], time.perf_counter()
            for question in questions[:turn_count]:
                messages.append({"role": "user", "content": question})
                reply = steer.generate(
                    new_model, steer.Chat(messages), steering, max_tokens=CHAT_REPLY_TOKENS
                )
                messages.append({"role": "assistant", "content": reply.text})
            return time.perf_counter() - start

    rounds = [(time_conversation(SHORT_CHAT_TURNS), time_conversation(LONG_CHAT_TURNS)) for _ in range(3)]
    short_seconds, long_seconds = map(min, zip(*rounds, strict=True))
    quant = model.quant.upper()
    print_row(
        f"Chat, {LONG_CHAT_TURNS} turns",
        config.model_name,
        f"{quant} {long_seconds:.2f}",
        f"{SHORT_CHAT_TURNS} turns {quant} {short_seconds:.2f}",
        f"{long_seconds / short_seconds:.1f} times the time",
        f"{CHAT_REPLY_TOKENS} tokens a reply",
    )


def measure_sweep(config: SpeedConfig) -> None:
    with config.load_model() as model:
        measure_model_sweep(model, config.model_name)


def measure_model_sweep(model: steer.Model, model_name: str) -> None:
    """A sweep generates and scores, so the sequential baseline is timed with and without scoring."""
    vector = steer.contrast_vector(model, 500, 600, share=VECTOR_SHARE)
    scales = np.linspace(0, 1.75, 8).tolist()
    jobs = [(HOT, steer.Steering(scale * vector)) for scale in scales]
    sweep_results, sequential_results = [], []

    def run_sweep() -> None:
        sweep_results.append(steer.sweep(model, HOT, steer.Steering(vector), scales=scales))

    def generate_batch() -> None:
        steer.generate_many(model, jobs, max_tokens=SWEEP_TOKENS)

    def generate_sequentially() -> None:
        sequential_results.append([steer.generate(model, *job, max_tokens=SWEEP_TOKENS) for job in jobs])

    def score_sequentially() -> None:
        generations = sequential_results[0]
        for (_, steering), generation in zip(jobs, generations, strict=True):
            scores.evaluate_generations(model, [(HOT, "", generation)])
            list(compute_logits(model, [ScoreRequest(HOT, generations[0].tokens[:5], steering)]))

    sweep_seconds, batch_seconds, sequential_seconds, scoring_seconds = time_interleaved(
        [run_sweep, generate_batch, generate_sequentially, score_sequentially], round_count=2
    )
    match_count = sum(
        1
        for row, generation in zip(sweep_results[0].rows, sequential_results[0], strict=True)
        if row["text"][:4] == generation.text[:4]
    )
    quant = model.quant.upper()
    for job, seconds, baseline_seconds in (
        (f"Sweep, {len(scales)} scales", sweep_seconds, sequential_seconds + scoring_seconds),
        ("Its generation alone", batch_seconds, sequential_seconds),
    ):
        print_row(
            job,
            model_name,
            f"{quant} {seconds:.2f}",
            f"{len(scales)} runs {quant} {baseline_seconds:.2f}",
            f"{baseline_seconds / seconds:.1f}x",
            f"{match_count} of {len(scales)} texts start alike",
        )
