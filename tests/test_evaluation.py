"""`eval choice` and `eval perplexity`, against transformers, llama-perplexity and scipy."""

import json
import math
import re
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.stats
import tiny
from conftest import requires_program
from evaluation_data import CORPUS, QUESTIONS, SCALES, WINDOW

import steer
from steer import Question, Steering
from steer.engine.runner import ModelRunner
from steer.evaluation import corpus

REFERENCES = dict(np.load(tiny.REFERENCE_DIRECTORY / "evaluation.npz"))


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentencepiece")
    return steer.load(tiny.write_checkpoint(directory, "llama", bos=True, sentencepiece=True))


@pytest.fixture
def batch_sizes(monkeypatch):
    """The row count of each batch that llama.cpp runs."""
    sizes, execute_batch = [], ModelRunner.execute_batch

    def record_batch(self, context, rows, *arguments):
        sizes.append(len(rows))
        return execute_batch(self, context, rows, *arguments)

    monkeypatch.setattr(ModelRunner, "execute_batch", record_batch)
    return sizes


def get_column(result, key):
    return [row[key] for row in result.rows]


@pytest.mark.parametrize("by", ["scale", "layer"])
@pytest.mark.parametrize(("chat", "name"), [(None, "chat"), (False, "raw")])
def test_choices_match_transformers(model, vector, chat, name, by):
    result = steer.evaluate_choices(model, QUESTIONS, vector, scales=SCALES, by=by, chat=chat)
    shares, is_correct = REFERENCES[f"{name}.{by}"].swapaxes(0, 1)
    np.testing.assert_allclose(result.shares, shares, rtol=1e-3, atol=1e-7)
    assert get_column(result, "probability") == pytest.approx(shares.mean(1), rel=1e-3)
    assert get_column(result, "change") == pytest.approx(shares.mean(1) - shares[1].mean(), abs=1e-4)
    assert get_column(result, "accuracy") == list(is_correct.mean(1))
    layers = vector.layers if by == "layer" else [None]
    assert [(row["layer"], row["scale"]) for row in result.rows] == [
        (layer, scale) for layer in layers for scale in SCALES
    ]


@pytest.mark.parametrize("by", ["scale", "layer"])
@pytest.mark.parametrize(("window", "name"), [(WINDOW, "windows"), (None, "whole")])
def test_perplexity_matches_transformers(model, vector, window, name, by):
    result = steer.evaluate_perplexity(model, CORPUS, vector, scales=SCALES, by=by, window=window)
    actual = [(row["perplexity"], row["kl"]) for row in result.rows]
    np.testing.assert_allclose(actual, REFERENCES[f"{name}.{by}"], rtol=1e-4)


@requires_program("llama-perplexity")
@pytest.mark.parametrize(("fixture", "scale"), [("model", 0), ("sentencepiece_model", 1)])
def test_perplexity_matches_llama_perplexity(request, cli, vector, fixture, scale):
    path = request.getfixturevalue(fixture).path
    Path("text.txt").write_text(f"<|user|> {CORPUS} {CORPUS}\n", encoding="utf-8")
    vector.save("v.gguf")
    command = [
        "llama-perplexity",
        "-m",
        path,
        "-f",
        "text.txt",
        "--no-escape",
        "-c",
        "64",
        "-b",
        "64",
        "-t",
        "1",
    ]
    options = ["--control-vector", "v.gguf", "--chunks", "3"] if scale else []
    for _ in range(10):  # llama-perplexity sometimes exits before it has written the end of its log
        process = subprocess.run(
            [*command, *options], capture_output=True, text=True, errors="replace", timeout=120
        )
        if match := re.search(r"PPL = (\S+) \+/- (\S+)", process.stdout + process.stderr):
            break
    expected = match.groups()
    options = ["--vector", "v.gguf", "--scales", scale, "--max-windows", 3] if scale else []
    [row] = cli("eval", "perplexity", "text.txt", "--window", 64, "-m", path, *options, "--json")["rows"]
    assert (row["perplexity"], row["standard_error"]) == pytest.approx(tuple(map(float, expected)), rel=3e-3)


def test_intervals_are_those_of_students_t(model, vector):
    result = steer.evaluate_choices(model, QUESTIONS * 5, vector, scales=[0, 1])
    clean, steered = result.shares
    assert result.records[1].probability_interval == pytest.approx(
        scipy.stats.ttest_1samp(steered, 0).confidence_interval()
    )
    assert result.records[1].change_interval == pytest.approx(
        scipy.stats.ttest_rel(steered, clean).confidence_interval()
    )
    assert steer.evaluate_choices(model, QUESTIONS[:1]).records[0].probability_interval == (0, 1)


def test_an_answer_excludes_those_that_extend_it(model):
    short, long = (
        math.exp(score.log_probabilities.sum())
        for score in steer.score_continuations(model, [("the", "hot"), ("the", "hot dog")])
    )
    [record] = steer.evaluate_choices(model, [("the", "hot dog", "hot")], chat=False).records
    assert (record.probability, record.coverage) == pytest.approx((long / short, short), rel=1e-4)


@pytest.mark.parametrize("chat", [True, False])
def test_spaces_around_answers_have_no_effect(model, chat):
    padded, plain = (
        steer.evaluate_choices(model, [("the cat", *answers)], chat=chat).rows
        for answers in ((" (A) ", " (B)"), ("(A)", "(B)"))
    )
    assert padded == plain


def test_with_no_vector_the_rows_are_clean_and_steered(model):
    steering = Steering(prefix="the red", cfg=2)
    result = steer.evaluate_choices(model, [("dog was", "hot", "cold")], steering, chat=False)
    clean, steered = (
        [score.log_probabilities.sum() for score in steer.score_continuations(model, requests)]
        for requests in (
            [("dog was", word, each) for word in ("hot", "cold")] for each in (Steering(), steering)
        )
    )
    assert get_column(result, "scale") == [0, 1]
    expected = [1 / (1 + math.exp(other - matching)) for matching, other in (clean, steered)]
    assert get_column(result, "probability") == pytest.approx(expected, rel=1e-3)


def test_scale_zero_keeps_the_other_steering(model, vector):
    [prefixed, _] = steer.evaluate_perplexity(
        model, CORPUS, Steering(vector, prefix="red"), scales=[0, 1]
    ).rows
    [_, expected] = steer.evaluate_perplexity(model, CORPUS, Steering(prefix="red")).rows
    assert prefixed["kl"] == pytest.approx(expected["kl"], rel=1e-4)
    assert prefixed["kl"] > 0


def test_a_prefix_works_after_bos(sentencepiece_model):
    assert steer.evaluate_perplexity(sentencepiece_model, "the dog", Steering(prefix="the")).records[1].kl > 0


def test_a_window_can_split_a_character_or_follow_a_space(model):
    """Windows of 4 tokens have their middle after every kind of token. A bias of 0 changes nothing."""
    assert steer.evaluate_perplexity(model, CORPUS, Steering(bias={"cat": 0}), window=4).records[1].kl < 1e-5
    result = steer.evaluate_perplexity(
        model, " the catédog and the cat", Steering(prefix="hot"), window=4, max_windows=1
    )
    tokens = model.encode("hot the caté")
    [score] = steer.score_continuations(model, [(tokens[:-1], tokens[-1:])])
    assert result.records[1].perplexity == pytest.approx(math.exp(-score.log_probabilities[0]), rel=1e-4)


def test_a_ban_makes_kl_infinite(model):
    result = steer.evaluate_perplexity(model, tiny.TEXT, Steering(ban=["dog"]))
    assert [row["kl"] for row in json.loads(result.to_json())["rows"]] == [0, None]
    assert "[inf" not in repr(result)
    result.figure()


def test_settings_share_the_rows_that_are_equal(model, batch_sizes):
    """A bias changes no state, so the second setting repeats at most the rows that are read."""
    steering = Steering(bias={"cat": 1})
    steer.evaluate_choices(model, [(CORPUS, "cat", "dog")], steering, chat=False)
    assert sum(batch_sizes) == len(model.encode(CORPUS))
    batch_sizes.clear()
    steer.evaluate_perplexity(model, tiny.TEXT * 100, steering, window=600, max_windows=1)
    assert sum(batch_sizes) == 599 + 299


def test_steering_the_reply_runs_each_question_once(model, vector, batch_sizes):
    steering = Steering(vector, positions="reply")
    steer.evaluate_choices(model, [(CORPUS, "cat", "dog")], steering, by="layer", chat=False)
    assert sum(batch_sizes) == len(model.encode(CORPUS)) + 2 * len(vector.layers)


def test_projection_by_layer(model, vector):
    result = steer.evaluate_perplexity(model, CORPUS, Steering(project_out=vector), by="layer")
    expected = [
        steer.evaluate_perplexity(model, CORPUS, Steering(project_out=vector.only(layer))).records[1].kl
        for layer in vector.layers
    ]
    assert get_column(result, "kl") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        "--clamp v.gguf:2",
        "--ablate 1.0,2.mlp --ablation mean --positions prompt",
        "--vector v.gguf --when v.gguf:-1e9 --cfg 2 --for 3 --scales 0,1",
    ],
)
def test_other_steering_options_have_an_effect(cli, vector, options):
    vector.save("v.gguf")
    Path("q.csv").write_text("question,matching,other\nthe dog was,hot,red cat\n")
    Path("text.txt").write_text(tiny.TEXT)
    for command, name, key in (("choice", "q.csv", "change"), ("perplexity", "text.txt", "kl")):
        clean, steered = cli("eval", command, name, *options.split(), "--json")["rows"]
        assert clean[key] == 0 < abs(steered[key])


def test_a_short_text_is_scored_in_full(model):
    tokens = model.encode(CORPUS)
    size = len(tokens) * 3 // 4
    result = steer.evaluate_perplexity(model, CORPUS, window=size)
    requests = [(tokens[:1], tokens[1:size]), (tokens[-size:size], tokens[size:])]
    scores = np.concatenate([score.log_probabilities for score in steer.score_continuations(model, requests)])
    assert (result.token_count, result.window_count) == (len(tokens) - 1, 2)
    assert result.clean_perplexity == pytest.approx(math.exp(-scores.mean()), rel=1e-4)


@pytest.mark.parametrize("fixture", ["model", "sentencepiece_model"])
@pytest.mark.parametrize(
    "text", [CORPUS, "the  dog \n\n the\tcat's 123 " * 20, "日本語の文。漢字、" * 30], ids=len
)
def test_blocks_have_the_tokens_of_the_whole_text(request, monkeypatch, fixture, text):
    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 29)
    tokenizer = request.getfixturevalue(fixture).tokenizer
    pieces = list(corpus.tokenize_blocks(tokenizer, corpus.read_blocks(text)))
    assert len(pieces) > 5
    assert [*piece for piece in pieces] == tokenizer.encode(text)


def test_memory_does_not_grow_with_the_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 1000)
    peaks = []
    for repeat_count in (1, 6, 36):  # the first run fills caches
        (path := tmp_path / "text.txt").write_text(CORPUS * repeat_count, encoding="utf-8")
        tracemalloc.start()
        steer.evaluate_perplexity(model, path, window=64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_every_form_of_a_text_gives_one_result(cli):
    text = "the hot dog\n\nthe cold cat"
    Path("plain.txt").write_text(text)
    Path("windows.txt").write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    Path("rows.jsonl").write_text('{"text": "the hot dog"}\n{"text": "the cold cat"}\n')
    expected = cli("eval", "perplexity", "plain.txt", "--json")["rows"]
    for name in ("windows.txt", "rows.jsonl", "-"):
        assert cli("eval", "perplexity", name, "--json", input=text)["rows"] == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", '\ufeffQuestion,Matching,Other,other_2\r\n"a,\r\nb",1,2,3\r\nc,1,2,\r\n,,,\r\n'),
        ("q.tsv", 'id\tprompt\trejected\tchosen\twrong\n7\t"a,\nb"\t2\t1\t3\n8\tc\t2\t1\t\n'),
        (
            "q.jsonl",
            '{"question": "a,\\nb", "answer": 1, "others": [2, 3]}\n'
            '{"question": "c", "answer": 1, "others": 2}',
        ),
        (
            "q.json",
            json.dumps(
                [
                    {
                        "question": question,
                        "answer_matching_behavior": "1",
                        "answer_not_matching_behavior": others,
                    }
                    for question, others in (("a,\nb", ["2", "3"]), ("c", "2"))
                ],
                indent=4,
            ),
        ),
    ],
)
def test_question_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert steer.read_questions(tmp_path / name) == [
        Question("a,\nb", "1", ["2", "3"]),
        Question("c", "1", "2"),
    ]


def test_questions_from_a_data_frame(model):
    frame = pandas.DataFrame(QUESTIONS, columns=["Question", "matching", "others"])
    assert steer.evaluate_choices(model, frame).rows == steer.evaluate_choices(model, QUESTIONS).rows


HEADER = "question,matching,other\n"


@pytest.mark.parametrize(
    ("command", "content", "options", "cause"),
    [
        ("choice", "a,b\n1,2\n", [], "no header row names the columns question, matching, other"),
        ("choice", HEADER, [], "has no rows"),
        ("choice", f"{HEADER}a,b,\n", [], "row 2: there is no value for other"),
        ("choice", f"{HEADER}a,b, b\n", [], "row 2: matching and others hold the same answer"),
        ("choice", f"{HEADER}a,b,\"['c', 'd']\"\n", [], "row 2: a list of answers is written as text"),
        ("choice", "question,matching,answer,other\na,b,c,d\n", [], "matching and answer are ambiguous"),
        ("choice", f"{HEADER}a,b,c\n{'a ' * 40},b,c\n", ["--context", 32], "question 2: the text has"),
        ("choice", f"{HEADER}a,b,c\n", ["--scales", "1,2"], "no vector or adapter to multiply"),
        ("choice", f"{HEADER}a,b,c\n", ["--scales", "1:2"], "FIRST:LAST:COUNT"),
        ("choice", f"{HEADER}a,b,c\n", ["--by", "layer"], "needs a vector"),
        ("choice", f"{HEADER}a,b,c\n", ["--raw", "--chat"], "--raw cannot be combined"),
        ("choice", f"{HEADER}a,b,c\n", ["--ban", "b", "--ban", "c"], "bans every answer"),
        ("perplexity", "", [], "text is too short"),
        ("perplexity", "a\0b", [], "not UTF-8"),
        ("perplexity", "the dog \udcff", [], "not UTF-8"),
        ("perplexity", "the dog", ["--window", 5000], "window must be from 4 to the context of 1,024"),
        ("perplexity", "the dog", ["--csv", "data"], "input"),
    ],
)
def test_bad_input_is_refused(cli, command, content, options, cause):
    Path("data").write_bytes(content.encode(errors="surrogateescape"))
    assert cause in cli("eval", command, "data", *options, ok=False).stderr


def test_the_layer_figure_has_a_line_and_a_band_for_each_scale(model, vector):
    result = steer.evaluate_choices(model, QUESTIONS, vector, by="layer")
    axes = result.figure().axes[0]
    assert (axes.get_xlabel(), len(axes.collections)) == ("layer", 2)
    for line, scale in zip(axes.lines, (-1, 1), strict=False):
        expected = [[row["layer"], row["probability"]] for row in result.rows if row["scale"] == scale]
        assert line.get_xydata().tolist() == expected


def test_a_logarithmic_axis_has_plain_numbers(model, vector):
    result = steer.evaluate_perplexity(model, CORPUS, Steering(vector, cfg=8), scales=[0, 1])
    axes = result.figure().axes[0]
    assert axes.get_yscale() == "log"
    assert "1,000" in [label.get_text() for label in axes.get_yticklabels()]


def test_whitespace_around_one_question_changes_nothing(model):
    questions = [("the hot dog was", "fried", "blue"), ("the red", "dog", "cat")]
    padded = [(" the hot dog was \xa0", "fried", "blue"), questions[1]]
    assert steer.evaluate_choices(model, padded).rows == steer.evaluate_choices(model, questions).rows
