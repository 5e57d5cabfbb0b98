"""Every other job, as a library call and as a command, on a small input and on one ten times the size."""

import csv
import itertools
import os
import tempfile
from pathlib import Path

import click
from common import GPT2, STEER, generate_sentences, measure_process, print_header, print_row, time_function

import steer


def write_csv(path: Path, header: list[str], rows: list) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def build_jobs(model: steer.Model, directory: Path, scale: int) -> dict:
    """Name -> (library call, command), with inputs that grow with `scale`."""
    words = " ".join(generate_sentences(2 * scale, 3)).split()[: 10 * scale]
    hot, cold = (" ".join([*words[:-3], word, *words[-2:]]) for word in ("hot", "cold"))
    texts = generate_sentences(20 * scale, 4)
    pairs, labelled = (
        [(f"{first} happy", f"{second} sad") for first, second in itertools.batched(texts, 2, strict=True)],
        [(text, "ab"[index % 2]) for index, text in enumerate(texts)],
    )
    cases = [steer.Case(" ".join(text.split()[:6]), "marmalade") for text in texts[: 6 * scale]]
    nouns = sorted({word for text in generate_sentences(99) for word in text.split()})[: 8 * scale]
    axes = {"first": (nouns[::4], nouns[1::4]), "second": (nouns[2::4], nouns[3::4])}
    paths = {
        "pairs": write_csv(directory / "pairs.csv", ["positive", "negative"], pairs),
        "labels": write_csv(directory / "labels.csv", ["text", "label"], labelled),
        "cases": write_csv(
            directory / "cases.csv", ["prompt", "target"], [(case.prompt, case.target) for case in cases]
        ),
        "axes": write_csv(
            directory / "axes.csv",
            ["axis", "positive", "negative"],
            [(name, *map(",".join, sides)) for name, sides in axes.items()],
        ),
    }
    vector = steer.contrast_vector(model, "river", "road")
    vector.save(vector_path := directory / "river.gguf")
    (text_path := directory / "texts.txt").write_text("\n".join(texts))
    prompts = texts[: 4 * scale]
    (prompts_path := directory / "prompts.txt").write_text("\n".join(prompts))
    choices = [(text, "river", "road") for text in prompts]
    choices_path = write_csv(directory / "choices.csv", ["question", "matching", "other"], choices)
    facts = [(f"Where is Town{index}?", "Peru") for index in range(1000 * scale)]
    facts_path = write_csv(directory / "facts.csv", ["prompt", "target"], facts)
    scales = [index / scale for index in range(1, 2 * scale + 1)]
    return {
        **{
            f"lens by {by}; 10 words": (
                lambda by=by: steer.contrast(model, hot, cold, by=by),
                ["lens", hot, "--vs", cold, "--by", by],
            )
            for by in ("layer", "position", "sublayer", "head", "neuron")
        },
        "attention; 10 words": (lambda: steer.attention(model, hot, cold), ["attention", hot, "--vs", cold]),
        "patch; 10 words": (
            lambda: steer.patch(model, hot, cold, "a"),
            ["patch", hot, "--from", cold, "--target", "a"],
        ),
        "rank; 10 words": (lambda: steer.rank(model, hot, "marmalade"), ["rank", hot, "marmalade"]),
        "solve; 10 words": (
            lambda: steer.solve(model, hot, "marmalade"),
            ["vector", "solve", hot, "marmalade", "-o", directory / "v.gguf"],
        ),
        "embed; 20 texts": (lambda: model.embed(texts), ["embed", *texts, "-o", directory / "x.npz"]),
        "axes; 8 words": (lambda: steer.axes(model, axes), ["axes", paths["axes"]]),
        "offsets; 10 pairs": (lambda: steer.offsets(model, {"a": pairs}), ["offsets", paths["pairs"]]),
        "probe; 20 texts": (lambda: steer.probe(model, labelled), ["probe", paths["labels"]]),
        "train pca; 10 pairs": (
            lambda: steer.train_vector(model, pairs, method="pca"),
            ["vector", "train", paths["pairs"], "--method", "pca", "-o", directory / "v.gguf"],
        ),
        "generate; 4 prompts of 16 tokens": (
            lambda: steer.generate_many(model, [(text, vector) for text in prompts], max_tokens=16),
            ["generate", "--file", prompts_path, "-n", 16, "--vector", vector_path],
        ),
        "sweep; 2 scales": (
            lambda: steer.sweep(model, texts[0], vector, scales=scales, max_tokens=16),
            ["sweep", texts[0], "--vector", vector_path, "--scales", ",".join(map(str, scales)), "-n", 16],
        ),
        "eval choice; 4 questions": (
            lambda: steer.evaluate_choices(model, choices, vector, scales=[1], chat=False),
            ["eval", "choice", choices_path, "--vector", vector_path, "--scales", 1],
        ),
        "eval perplexity; 20 texts": (
            lambda: steer.evaluate_perplexity(model, text_path),
            ["eval", "perplexity", text_path],
        ),
        "correction import; 1,000 rows": (
            lambda: steer.import_corrections(steer.Corrections(), facts_path),
            ["correction", "import", facts_path, "--corrections", directory / f"{scale}.db"],
        ),
        "compare two methods; 6 cases": (
            lambda: steer.compare(model, cases, ["none", "bias"]),
            ["compare", paths["cases"], "--methods", "none,bias"],
        ),
    }


@click.command(help=__doc__)
@click.option("-m", "--model", "spec", default=GPT2, show_default=True)
@click.option("--bulk", is_flag=True, help="Also train on 10,000 pairs, convert and quantise.")
def main(spec: str, bulk: bool) -> None:
    with tempfile.TemporaryDirectory() as directory_name, steer.load(spec) as model:
        directory, cells_by_job = Path(directory_name), {}
        for scale, repeats in ((1, 2), (10, 1)):
            for job, (call, arguments) in build_jobs(model, directory, scale).items():
                usage = measure_process(STEER, *arguments, "-m", spec, repeats=1)
                cells_by_job.setdefault(job, []).extend(
                    [
                        f"{time_function(call, repeats):.2f}",
                        f"{usage.seconds:.2f}",
                        round(usage.peak_megabytes),
                    ]
                )
        columns = ("Library, s", "Command, s", "Peak MB")
        print_header("Job and small input", *columns, *(f"10x: {column}" for column in columns))
        for job, cells in cells_by_job.items():
            print_row(job, *cells)
        if not bulk:
            return

        print_header("Command", "Seconds", "Peak MB")
        words = sorted({word for text in generate_sentences(999) for word in text.split()})
        for pair_count in (1000, 10_000):
            pairs = [
                [f"{words[index % 500]} {words[index // 500]} {last_word}" for last_word in ("happy", "sad")]
                for index in range(pair_count)
            ]
            arguments = [
                "vector",
                "train",
                write_csv(directory / "pairs.csv", ["positive", "negative"], pairs),
                "--method",
                "pca",
                "-o",
                directory / "v.gguf",
            ]
            print_row(
                f"train pca, {pair_count:,} short pairs",
                *measure_process(STEER, *arguments, "-m", spec, repeats=1),
            )
        os.environ["STEER_CACHE"] = directory_name
        print_row("convert", *measure_process(STEER, "model", "get", spec, repeats=1))
        for quant in ("q8_0", "q4_k_m"):
            print_row(
                f"quantise to {quant}",
                *measure_process(STEER, "model", "get", spec, "--quant", quant, repeats=1),
            )


if __name__ == "__main__":
    main()
