"""The noise estimate, the gate and precise mode on quantised models, with the float model as the reference.

The pairs in `pairs.csv` were not used to tune the estimator or the gate.
"""

import click
import numpy as np
from common import (
    BENCH_DIRECTORY,
    COLD,
    GPT2,
    HOT,
    PYTHIA,
    SMOLLM2,
    STEER,
    format_model_name,
    measure_process,
    print_header,
    print_row,
)
from scipy.stats import spearmanr

import steer
from steer.arrays import compute_cosine, compute_norm

PAIRS = steer.read_pairs(BENCH_DIRECTORY / "pairs.csv")
POLES = ("positive", "negative")
QUANTS = ("q8_0", "q4_k_m", "q4_0")
TOP_COUNT, REFERENCE_TOP_COUNT = 10, 20
MIN_COSINE = 0.995


def compute_contrasts(spec: str, top: int, **options: bool) -> tuple[np.ndarray, list[dict]]:
    """The differences and lens rows of all pairs. Each pair is captured separately, as in `steer lens`."""
    with steer.load(spec, **options) as model:
        results = [
            steer.lens(model, positive - negative, top=top)
            for positive, negative in map(model.capture, PAIRS)
        ]
    differences = np.concatenate([result["values"][:, 0] for result in results])
    return differences, [row for result in results for row in result.rows]


def collect_tokens(rows: list[dict], *, signal_only: bool, top: int) -> set[tuple[int, str, int]]:
    """(row index, pole, token id) for the first `top` entries of each pole."""
    min_visibility = 1 if signal_only else 0
    return {
        (row_index, pole, entry["id"])
        for row_index, row in enumerate(rows)
        for pole in POLES
        for entry in row[pole][:top]
        if entry["visibility"] >= min_visibility
    }


def format_coverage(tokens: set, expected: set) -> str:
    """The fraction of `expected` that is in `tokens`."""
    common_count = len(tokens & expected)
    return f"{common_count / max(1, len(expected)):.0%} ({common_count} of {len(expected)})"


def time_lens_command(spec: str, *, noise: bool) -> float:
    """The duration of the `steer lens` process, with the noise estimate enabled or patched out."""
    script = (
        "import steer.model, steer.cli; steer.model._count_noise_samples = lambda runs: 0; steer.cli.main()"
    )
    program = [STEER] if noise else [STEER.with_name("python"), "-c", script]
    return measure_process(*program, "lens", HOT, "--vs", COLD, "-m", spec).seconds


def evaluate_estimates(spec: str) -> list[tuple]:
    """Print how well each quant's noise estimate matches its error. Returns the rows of the error table."""
    reference, reference_rows = compute_contrasts(spec, REFERENCE_TOP_COUNT)
    reference_signal = collect_tokens(reference_rows, signal_only=True, top=TOP_COUNT)
    reference_top = collect_tokens(reference_rows, signal_only=False, top=TOP_COUNT)
    reference_candidates = collect_tokens(reference_rows, signal_only=False, top=REFERENCE_TOP_COUNT)
    error_rows = []
    for variant in (*QUANTS, "q8_0 precise"):
        precise, name = variant.endswith("precise"), f"{format_model_name(spec)} {variant}"
        quantized_spec = f"{spec}:{variant.split()[0]}"
        differences, rows = compute_contrasts(quantized_spec, TOP_COUNT, precise=precise)
        errors = compute_norm(differences - reference) / compute_norm(reference)
        estimates = np.array([row["noise"] for row in rows])
        signal = collect_tokens(rows, signal_only=True, top=TOP_COUNT)
        time_ratio = ""
        if not precise:
            with_noise, without_noise = (
                time_lens_command(quantized_spec, noise=noise) for noise in (True, False)
            )
            time_ratio = f"{with_noise / without_noise:.2f}x"
        print_row(
            name,
            f"{spearmanr(estimates, errors).statistic:.2f}",
            f"{np.mean(np.abs(np.log2(estimates / errors)) <= 1):.1%}",
            format_coverage(reference_candidates, signal),
            format_coverage(signal, reference_signal),
            time_ratio,
        )
        cosines = compute_cosine(differences, reference)
        common_tokens = collect_tokens(rows, signal_only=False, top=TOP_COUNT) & reference_top
        error_rows.append(
            (
                name,
                f"{np.median(errors):.1%}",
                f"{cosines.mean():.4f}",
                f"{cosines.min():.4f}",
                f"{np.count_nonzero(cosines < MIN_COSINE)} of {len(cosines)}",
                f"{len(common_tokens) / len(rows) / len(POLES):.1f}",
            )
        )
    return error_rows


def evaluate_transfer(spec: str) -> list[tuple]:
    """A table row for each precision: how vectors transfer between it and the float model."""
    result = steer.quants([spec, *(f"{spec}:{quant}" for quant in QUANTS)], HOT, COLD, target="marmalade")
    reference_quant = result["summary"][0]["quant"]
    transfers = {(row["trained_on"], row["applied_on"]): row for row in result["transfer"]}
    return [
        (
            f"{format_model_name(spec)} {summary['quant']}",
            ", ".join(f"{name} {fraction:.0%}" for name, fraction in summary["types"].items()),
            transfers[summary["quant"], reference_quant]["cosine"],
            transfers[reference_quant, summary["quant"]]["effect"],
            f"{summary['ranks'][0]:,}",
            summary["least_bias"],
        )
        for summary in result["summary"]
    ]


@click.command(help=__doc__)
@click.option("-m", "--model", "specs", multiple=True, default=[SMOLLM2, GPT2, PYTHIA], show_default=True)
def main(specs: tuple[str, ...]) -> None:
    error_rows, transfer_rows = [], []
    print_header(
        "Model",
        "Rank correlation",
        "Within 2x",
        "Marked, and in the float top 20",
        "Float's signal still marked",
        "Time with estimate",
    )
    for spec in specs:
        error_rows += evaluate_estimates(spec)
        transfer_rows += evaluate_transfer(spec)
    print_header(
        "Model", "Median error", "Mean cosine", "Worst cosine", f"Rows under {MIN_COSINE}", "Top 10 kept"
    )
    for row in error_rows:
        print_row(*row)
    print_header(
        "Model",
        "Tensor types",
        "Vector's cosine with float's",
        "Float's vector here: effect",
        "Target's rank",
        "Least bias",
    )
    for row in transfer_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
