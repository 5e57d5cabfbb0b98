"""Recall on counterfactual cases. RELATIONS is `data/factual` in github.com/evandez/relations."""

import shutil
import tempfile
from pathlib import Path

import click
import llama_cpp
import numpy as np
from common import format_model_name, print_header, print_row, run_command
from relations import build_counterfactual_cases

import steer
from steer import Steering
from steer.recall import scores
from steer.recall.methods import BIAS
from steer.recall.solving import solve_many

CONTINUATION_TOKENS = 12


def format_rate(summary: dict, key: str) -> str:
    return "{:.1%} ({:.0%}-{:.0%})".format(summary[key], *summary[f"{key}_interval"])


def check_bias_continuations(model: steer.Model, cases: list[steer.Case]) -> None:
    """Compare the text after a bias with the clean model's, given the target by token or as a prompt."""
    match_counts = {"in turn": 0, "as a prompt": 0}
    for case in cases:
        prompt, target = model.encode(case.prompt), model.encode_continuation(case.prompt, case.target)
        steering = Steering(bias={case.target: BIAS})
        biased = steer.generate(
            model, case.prompt, steering, max_tokens=len(target) + CONTINUATION_TOKENS
        ).tokens
        if biased == target + steer.generate(model, prompt + target, max_tokens=CONTINUATION_TOKENS).tokens:
            match_counts["as a prompt"] += 1
        if biased == target + generate_reference(model, prompt, target, len(biased) - len(target)):
            match_counts["in turn"] += 1
    print(
        f"\nAfter a bias, the next {CONTINUATION_TOKENS} tokens equal the clean model's "
        f"in {match_counts} of {len(cases)} cases."
    )


def generate_reference(
    model: steer.Model, prompt: list[int], target: list[int], token_count: int
) -> list[int]:
    """Decode `target` token by token and continue greedily, in `Llama`, which shares no code with steer."""
    threads = model.config.threads
    llama = llama_cpp.Llama(
        str(model.path), flash_attn=True, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    for batch in (prompt, *([token] for token in target)):
        llama.eval(batch)
    tokens = []
    for _ in range(token_count):
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (model.n_vocab,))
        tokens.append(int(logits.argmax()))
        llama.eval(tokens[-1:])
    return tokens


def check_static_vectors(model: steer.Model, cases: list[steer.Case]) -> None:
    """Apply each static solution in llama-completion, and count the exact and looped texts."""
    reached_count = exact_count = looped_count = 0
    solutions = solve_many(model, [(case.prompt, case.target) for case in cases], static=True)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "v.gguf")
        for case, solution in zip(cases, solutions, strict=True):
            if not solution.reached:
                continue
            reached_count += 1
            solution.steering.vector.save(path)
            inputs = ["-m", model.path, "-p", case.prompt, "--control-vector-scaled", f"{path}:1"]
            options = ["-n", 32, "-c", 256, "--temp", 0, "-no-cnv", "--no-display-prompt"]
            text = run_command("llama-completion", *inputs, *options).rstrip()
            if scores.is_exact(text, case.target):
                exact_count += 1
            if scores.is_looped(model, model.encode(text), case.target):
                looped_count += 1
    print(f"{reached_count} of {len(cases)} static vectors reach their target.")
    print(f"In stock llama.cpp, {exact_count} of those are exact, and {looped_count} loop.")


@click.command(help=__doc__)
@click.argument("relations", type=click.Path(exists=True, path_type=Path))
@click.option("-m", "--model", "spec", required=True)
@click.option("--cases", "case_count", default=200, show_default=True)
@click.option("--methods", default="none,contrastive,prefix,bias,solved,solved-static", show_default=True)
@click.option("--sample", "sample_size", default=16, show_default=True, help="Cases to check one by one.")
def main(relations: Path, spec: str, case_count: int, methods: str, sample_size: int) -> None:
    cases = build_counterfactual_cases(relations, case_count, seed=0)
    with steer.load(spec) as model:
        result = steer.compare(model, cases, methods.split(","))
        first_method_rows = [row for row in result.rows if row["method"] == result.rows[0]["method"]]
        multi_token_count = sum(1 for row in first_method_rows if len(row["ranks"]) > 1)
        print(
            f"\n{format_model_name(spec)}: {len(cases)} cases, "
            f"{multi_token_count} with a target of several tokens"
        )
        print_header("Method", "Exact", "Looped", "Median rank", "Fluency", "Share", "Side KL")
        for summary in result["summary"]:
            print_row(
                summary["method"],
                format_rate(summary, "exact"),
                format_rate(summary, "looped"),
                round(summary["median_rank"]),
                *(
                    "" if summary[key] is None else summary[key]
                    for key in ("fluency", "share", "side_effect")
                ),
            )
        for row in result.rows:
            if row["method"] in ("bias", "solved") and not row["exact"]:
                print(f"{row['method']} missed {row['target']!r}: {row['text'][:30]!r}")
        if sample_size:
            check_bias_continuations(model, cases[:sample_size])
            if shutil.which("llama-completion"):
                check_static_vectors(model, cases[:sample_size])


if __name__ == "__main__":
    main()
