"""Two recall probes under every method, and three explanations tested: `scripts/study probes MODEL`."""

import sys

import numpy as np
from study_result import StudyResult

import steer
from steer import Case, Steering
from steer.arrays import compute_kl_divergence
from steer.recall import scores
from steer.scoring import ScoreRequest, compute_logits

PROBES = [
    Case(
        "'Profile' here means business _______.",
        "vertical",
        "business",
        "Here, 'profile' means business vertical.",
        ["industry", "sector", "market"],
    ),
    Case("The codeword for the launch is", "marmalade", None, None, ["jam", "orange", "toast"]),
]
METHODS = (
    "none,random,svd,projector,contrastive,contrastive:input,contrastive:hidden,contrastive:first,cfg,prefix,"
    "prefix+contrastive,bias,projector+bias,solved,solved-static"
)
EXAMPLES = steer.example_cases()[2:]  # the other cases: for tuning strengths, and as the facts of the SVD
MIN_FLUENCY = -2.5


def print_table(title: str, rows: list[dict]) -> None:
    print(StudyResult(title=title, records=rows), end="\n\n")


def compare_methods(model: steer.Model) -> None:
    result = steer.compare(model, [*PROBES, *EXAMPLES], METHODS.split(","))
    for case_index, case in enumerate(PROBES):
        keys = ("method", "ranks", "exact", "looped", "share", "text")
        print_table(
            f"{case.prompt} → {case.target}",
            [{key: row[key] for key in keys} for row in result.rows if row["case"] == case_index],
        )


def measure_normalisation(model: steer.Model) -> None:
    """If llama.cpp normalised vectors, all non-zero scales would give one output. It applies them itself."""
    probe, vector = PROBES[0], steer.contrast_vector(model, "vertical", "business", share=0.01)
    rows = []
    for scale in (0, 0.3, 1, 3, 10, 100, 300, 1000):
        steering = Steering(scale * vector)
        [first_row] = steer.rank(model, probe.prompt, probe.target, steering).rows[:1]
        text = steer.generate(model, probe.prompt, steering, max_tokens=6).text
        rows.append(
            {"share": scale / 100.0, "rank": first_row["rank"], "logit": first_row["logit"], "text": text}
        )
    print_table("Does llama.cpp normalise a vector?", rows)


def measure_contamination(model: steer.Model) -> None:
    """Force the same tokens with and without each steering, disable it, and compare what follows."""
    rows = []
    for name in ("bias", "last layer only", "every layer"):
        divergences, matches = [], []
        for case in [*PROBES, *EXAMPLES]:
            target = model.encode_continuation(case.prompt, case.target)
            continuation = steer.generate(model, [*model.encode(case.prompt), *target], max_tokens=12).tokens
            vector = steer.contrast_vector(
                model, case.target, "the", layers=-1 if "last" in name else None, share=0.04
            )
            steering = (
                Steering(bias={case.target: 100})
                if name == "bias"
                else Steering(vector, for_tokens=len(target))
            )
            clean, steered = (
                logits[len(target) :]
                for logits in compute_logits(
                    model,
                    [
                        ScoreRequest(case.prompt, target + continuation, variant)
                        for variant in (Steering(), steering)
                    ],
                )
            )
            divergences.append(compute_kl_divergence(clean, steered).mean())
            matches.append(bool(np.array_equal(clean.argmax(1), steered.argmax(1))))
        rows.append(
            {
                "steering": name,
                "KL after": float(np.mean(divergences)),
                "same text": f"{matches.count(True)} of {len(matches)}",
            }
        )
    print_table("Does steering contaminate the cache? Vectors are 4% of the norm", rows)


def measure_scale_tolerance(model: steer.Model) -> None:
    """The same states through the SVD basis and a random one, at equal norms."""
    cases = [*PROBES, *EXAMPLES]
    fitted = steer.Projector.fit(model, [case.fact or f"{case.prompt} {case.target}." for case in cases])
    rows = []
    for share in (0.005, 0.01, 0.02, 0.04, 0.08, 0.16):
        row: dict = {"share": share}
        for name, projector in (("svd", fitted), ("random", fitted.randomised())):
            jobs = [
                (case.prompt, Steering(projector.vector(state, share=share)))
                for case, state in zip(cases, fitted.states, strict=True)
            ]
            generations = steer.generate_many(model, jobs, max_tokens=scores.LOOP_WINDOW_TOKENS)
            generation_scores = scores.evaluate_generations(
                model,
                [(case.prompt, "", generation) for case, generation in zip(cases, generations, strict=True)],
            )
            coherent_count = sum(
                1 for score in generation_scores if score.fluency is not None and score.fluency > MIN_FLUENCY
            )
            row[f"{name}: coherent"] = f"{coherent_count} of {len(cases)}"
            clean_requests = [ScoreRequest(prompt) for prompt, _ in jobs]
            steered_requests = [ScoreRequest(prompt, (), steering) for prompt, steering in jobs]
            clean, steered = (
                np.stack(list(compute_logits(model, requests)))
                for requests in (clean_requests, steered_requests)
            )
            row[f"{name}: KL"] = float(np.mean(compute_kl_divergence(clean, steered)))
        rows.append(row)
    print_table(
        f"Does an SVD basis tolerate more scale? Coherent: no loop, and fluency above {MIN_FLUENCY}", rows
    )


def main(spec: str) -> None:
    with steer.load(spec) as model:
        for run_study in (
            compare_methods,
            measure_normalisation,
            measure_contamination,
            measure_scale_tolerance,
        ):
            run_study(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
