import ggufs
import numpy as np
import pytest
import tiny
from conftest import GPT2
from scipy import optimize, stats

import steer
from steer import Case, Steering, statistics
from steer.recall import scores, tuning
from steer.recall.difference_constraints import DifferenceConstraints
from steer.recall.least_distance import MarginConstraint, solve_shortest_vector
from steer.recall.methods import TokenizedCase

TARGETS = ["cat", "red dog", "fried", "blue", "cold", "mar", "ade", "hot", "dog", "mal"]
CASES = [
    Case(f" the {word} was", target, related=["the", "and"])
    for word, target in zip(tiny.WORDS, TARGETS, strict=False)
]


@pytest.mark.parametrize(
    ("text", "target", "exact"),
    [
        (" Paris.", "Paris", True),
        (" Paris", "Paris", True),
        (" Parisian", "Paris", False),
        (" in Paris", "Paris", False),
        (" D.C.x", "D.C.", True),
        ("北京市", "北京", True),
    ],
)
def test_is_exact(text, target, exact):
    assert scores.is_exact(text, target) == exact


@pytest.mark.parametrize(
    ("text", "looped"),
    [
        (" cat and cat was cat", True),
        (" cat and cat was cats", False),
        (" the hot dog was" * 3, True),
        (" the hot dog was" * 2, False),
        ("".join(map(chr, range(65, 97))) + " cat" * 9, False),
    ],
)
def test_is_looped(model, text, looped):
    assert scores.is_looped(model, model.encode(text), "cat") == looped


@pytest.mark.parametrize(
    ("text", "looped"),
    [(" marmalade, marmalane", True), (" marmalade, marmalades", False), (" marmalade marmot", False)],
)
def test_a_near_miss_after_the_target_is_a_loop(model, text, looped):
    assert scores.is_looped(model, model.encode(text), "marmalade") == looped


@pytest.mark.real
def test_a_common_word_is_not_a_near_miss(real):
    assert not scores.is_looped(real(GPT2), real(GPT2).encode(" composer who composed"), "composer")
    assert scores.is_looped(real(GPT2), real(GPT2).encode(" marmalade, marmalane"), "marmalade")


def test_intervals_and_paired_tests_match_scipy():
    for success_count, trial_count in ((0, 10), (7, 20), (20, 20)):
        assert statistics.compute_wilson_interval(success_count, trial_count) == pytest.approx(
            tuple(stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")), abs=1e-6
        )
    paired = statistics.compute_paired_difference(
        [True] * 9 + [False] * 11, [False] * 8 + [True] * 3 + [False] * 9
    )
    assert (paired.wins, paired.losses, paired.p) == (
        8,
        2,
        pytest.approx(stats.binomtest(8, 10).pvalue),
    )
    assert paired.interval[0] < paired.difference == 0.3 < paired.interval[1]


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi2"])
def test_the_solved_vector_is_the_shortest(family, name):
    model = family(name)
    unembedding, state = model.unembedding, model.capture([tiny.TEXT], layers=-1)[0].values[0, 0]
    target = int(unembedding.compute_logits(state[None])[0].argsort()[-40])
    rows = unembedding.gather_rows(range(unembedding.n_vocab)).astype(float)

    def compute_margins(offset):
        logits = unembedding.apply_final_norm(state + offset) @ rows.T + unembedding.bias
        return logits[target] - np.delete(logits, target) - 0.5

    solution = solve_shortest_vector(unembedding, [MarginConstraint(state, target, 0.5)])
    reference = optimize.minimize(
        lambda offset: offset @ offset,
        np.zeros(32),
        constraints={"type": "ineq", "fun": compute_margins},
        method="SLSQP",
    )
    assert reference.success
    assert compute_margins(reference.x).min() > -1e-4
    assert compute_margins(solution).min() > -0.06
    assert np.linalg.norm(solution) == pytest.approx(np.linalg.norm(reference.x), rel=0.03)


def test_conflicting_margin_constraints_have_no_solution(model):
    state = model.capture([tiny.TEXT], layers=-1)[0].values[0, 0]
    assert (
        solve_shortest_vector(
            model.unembedding, [MarginConstraint(state, 1, 1), MarginConstraint(state, 2, 1)]
        )
        is None
    )


def test_conflicts_agree_with_a_linear_program():
    rng = np.random.default_rng(0)
    for _ in range(20):
        constraints, rows, bounds = DifferenceConstraints(), [], []
        for step_scores in 3 * rng.standard_normal((5, 6)):
            requirements = [
                (
                    [
                        np.eye(6)[competitor] - np.eye(6)[target]
                        for competitor in range(6)
                        if competitor != target
                    ],
                    np.delete(step_scores[target] - step_scores - 0.2, target).tolist(),
                )
                for target in range(6)
            ]
            feasible = [
                optimize.linprog(
                    np.zeros(6), rows + new_rows, bounds + new_bounds, bounds=(None, None)
                ).success
                for new_rows, new_bounds in requirements
            ]
            assert (constraints.compute_violations(np.arange(6), step_scores, 0.2) == 0).tolist() == feasible
            token = rng.choice(np.flatnonzero(feasible))
            constraints.add_step(token, step_scores, 0.2)
            rows, bounds = rows + requirements[token][0], bounds + requirements[token][1]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "lfm2"])
def test_solved_steering_generates_the_target(family, name, tmp_path):
    model = family(name)
    stepwise = steer.solve(model, tiny.TEXT, "blue cat", static=False).steering
    assert steer.generate(model, tiny.TEXT, stepwise).text.startswith(" blue cat")
    steer.solve(model, tiny.TEXT, "blue").steering.vector.save(tmp_path / "v.gguf")
    vector = steer.ControlVector.load(tmp_path / "v.gguf")
    assert vector.layers == (3,)
    assert scores.is_exact(steer.generate(model, tiny.TEXT, Steering(vector)).text, "blue")


def test_an_unreachable_target_is_reported(model, tmp_path):
    rows = tiny.generate_weight("lm_head.weight", [320, 32])
    rows[model.encode(" cat")[0]] = rows[model.encode(" dog red")].mean(0)  # its logit never exceeds both
    with steer.load(
        ggufs.rewrite_model(model.path, tmp_path / "m.gguf", tensors={"output.weight": rows})
    ) as other_model:
        with pytest.raises(steer.InputError, match="cannot be reached.*logit bias"):
            steer.solve(other_model, "the", "cat", static=False)
        [row] = steer.compare(other_model, [Case("the", "cat")], ["solved"]).rows
        assert (row["reached"], row["exact"]) == (False, False)


@pytest.fixture(scope="module")
def comparison(model):
    methods = "none,random,svd,projector,projector:random,contrastive,contrastive:hidden:first,cfg,"
    methods += "prefix,bias,solved,prefix+contrastive,projector+bias"
    return steer.compare(model, CASES, methods.split(","), max_tokens=8)


def select_rows(result, method):
    return [row for row in result.rows if row["method"] == method]


def test_comparison_rows_match_rank_and_generate(model, comparison):
    for case, clean_row, bias_row, prefix_row, vector_row in zip(
        CASES,
        *(select_rows(comparison, method) for method in ("none", "bias", "prefix", "contrastive")),
        strict=True,
    ):
        default = steer.rank(model, case.prompt, case.target)["clean_top"]
        default = next(entry["id"] for entry in default if entry["id"] != model.encode(f" {case.target}")[0])
        steerings = (
            Steering(),
            Steering(bias={case.target: 100}),
            Steering(prefix=f"{case.prompt} {case.target}."),
            Steering(steer.contrast_vector(model, case.target, default, share=vector_row["share"])),
        )
        for row, steering in zip((clean_row, bias_row, prefix_row, vector_row), steerings, strict=True):
            assert row["ranks"] == [
                token_row["rank"] for token_row in steer.rank(model, case.prompt, case.target, steering).rows
            ]
            text = steer.generate(model, case.prompt, steering, max_tokens=8).text
            assert text.startswith(row["text"]) if row["looped"] else text == row["text"]
        assert clean_row["related"] == pytest.approx(
            sum(steer.rank(model, case.prompt, word).rows[0]["prob"] for word in case.related), rel=1e-2
        )


def test_comparison_summary(comparison):
    summary = {row["method"]: row for row in comparison["summary"]}
    assert not any(row["errors"] for row in summary.values())
    assert (summary["none"]["exact"], summary["solved"]["exact"], summary["bias"]["median_rank"]) == (0, 1, 1)
    assert (
        summary["none"]["side_effect"] == pytest.approx(0, abs=1e-5)
        and summary["contrastive"]["side_effect"] > 0.01
    )
    assert [row["norm"] for row in select_rows(comparison, "random")] == pytest.approx(
        [row["norm"] for row in select_rows(comparison, "contrastive")]
    )
    assert [summary[name]["told"] for name in ("none", "contrastive", "projector+bias")] == [
        "nothing",
        "first token",
        "the answer",
    ]
    assert next(row for row in comparison["paired"] if (row["method"], row["against"]) == ("none", "solved"))[
        "losses"
    ] == len(CASES)


def test_no_case_is_tuned_on_its_own_prompt(model):
    tokenized_cases = [TokenizedCase.encode_case(model, case, False) for case in CASES * 2]
    for subset in (tokenized_cases, tokenized_cases[:2]):
        folds = tuning.split_folds(subset, tokenized_cases)
        assert sorted(id(tokenized) for scored, _ in folds for tokenized in scored) == sorted(map(id, subset))
        for scored, tuning_cases in folds:
            assert tuning_cases and not {tokenized.source.prompt for tokenized in scored} & {
                tokenized.source.prompt for tokenized in tuning_cases
            }


def test_invalid_case_does_not_abort_the_comparison(model):
    invalid_cases = [Case(" dog" * 2000, "cat"), Case("the", "cat", default="cat"), Case("the ", "cat")]
    result = steer.compare(
        model, [*CASES[:3], *invalid_cases], ["none", "contrastive", "projector"], max_tokens=2
    )
    failed = {
        (row["case"], row["method"]) for row in result.rows if row["error"] and row["method"] != "projector"
    }
    assert failed == {(3, "none"), (3, "contrastive"), (4, "contrastive"), (5, "none"), (5, "contrastive")}
    assert [row["cases"] for row in result["summary"]] == [4, 3, 0]
    assert any("too few states" in note for note in result.notes)
    with pytest.raises(steer.InputError, match="unknown method 'magic'"):
        steer.compare(model, CASES, ["magic"])


def test_sweep_matches_sequential_runs(model, vector):
    result = steer.sweep(
        model,
        tiny.TEXT,
        Steering(vector),
        scales=[0, 0.3, 1],
        layer_ranges=[None, [3]],
        cfgs=[1, 2],
        biases=[0, 40],
        target="cat",
        max_tokens=3,
    )
    assert len(result.rows) == 24
    for row in result.rows:
        steering = Steering(
            row["scale"] * (vector.only([3]) if row["layers"] == "3-3" else vector),
            cfg=row["cfg"],
            bias={"cat": row["bias"]},
        )
        assert row["text"] == steer.generate(model, tiny.TEXT, steering, max_tokens=3).text
        assert row["rank"] == steer.rank(model, tiny.TEXT, "cat", steering).rows[0]["rank"]
    baseline_rows = [row for row in result.rows if (row["layers"], row["cfg"], row["bias"]) == ("1-3", 1, 0)]
    assert [row["effect"] for row in baseline_rows] == sorted(row["effect"] for row in baseline_rows)
    assert (baseline_rows[0]["usable"], baseline_rows[-1]["usable"]) == (True, False)


def test_a_long_target_does_not_change_other_cases(model):
    single_case_row, batched_row = (
        steer.compare(model, cases, ["none"], max_tokens=3).rows[0]
        for cases in ([CASES[0]], [CASES[0], Case(" the dog", "red dog " * 10)])
    )
    assert (batched_row["text"], batched_row["fluency"]) == (
        single_case_row["text"],
        pytest.approx(single_case_row["fluency"], abs=1e-2),
    )


def test_svd_case_limit_is_checked_before_running(model):
    with pytest.raises(steer.LimitError, match="cases for the methods svd and projector: 5,001"):
        steer.compare(model, [Case(f"case {index}", "cat") for index in range(5001)], ["none", "svd"])


def test_the_least_bias_does_not_depend_on_the_swept_bias(model):
    expected = steer.rank(model, tiny.TEXT, "blue")["least_bias"]
    rows = steer.sweep(model, tiny.TEXT, Steering(), biases=[0, 20, 50], target="blue", max_tokens=2).rows
    assert 0 < expected < 20
    assert [row["least_bias"] for row in rows] == pytest.approx([expected] * 3, abs=1e-3)


def test_layer_sets_with_equal_ends_have_different_labels(model, vector):
    rows = steer.sweep(
        model, tiny.TEXT, vector, scales=[1], layer_ranges=[[1, 3], [1, 2, 3]], max_tokens=2
    ).rows
    assert [row["layers"] for row in rows] == ["1,3", "1-3"]
