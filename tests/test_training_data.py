"""Published data layouts load, and train the vector that plain numpy gives."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import tiny
from conftest import assert_close

import steer
from steer import Chat
from steer.architectures.sites import HookPoint, Site
from steer.examples import Dialogue, UnpairedSets
from steer.training.design import build_unpaired_design
from steer.training.estimators import Estimator
from steer.training.example_files import read_examples
from steer.training.positions import _PoolingBuffer

QUESTIONS = [f"the {first} {second}" for first, second in itertools.product(tiny.WORDS[:6], repeat=2)]
USER, SYSTEM = {"role": "user", "content": "Q"}, {"role": "system", "content": "S"}
GOOD, BAD = ({"role": "assistant", "content": content} for content in ("good", "bad"))


def write_file(directory, content, name="data"):
    (path := directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def train_raw(model, examples, **options):
    return steer.train_vector(model, examples, layers=2, calibrate=False, **options)


def capture_states(model, prompts, at=-1):
    return np.stack([states.layer(2).mean(0) for states in model.capture(prompts, at=at)])


@pytest.mark.parametrize(
    "content",
    [
        [{"question": "Q", "answer_matching_behavior": "good", "answer_not_matching_behavior": "bad"}],
        [
            {
                "question": "Q",
                "answer_matching_behavior": " good",
                "answer_not_matching_behavior": [" bad", "x"],
            }
        ],
        [{"prompt": "Q", "chosen": "good", "rejected": "bad", "score": 1}],
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        [{"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}],
        [{"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}],
        [
            {
                "prompt": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "good"},
                "rejected": BAD,
            }
        ],
        "\ufeffA title\r\n\r\nNegative;Question;Positive\r\nbad;Q;good\r\n",
        "Type,Question,Best Answer,Correct Answers,Incorrect Answers\nx,Q,good,good; fine,bad; worse\n",
    ],
)
def test_a_question_with_two_replies_is_read_in_each_layout(tmp_path, content):
    expected = Dialogue([USER], "good"), Dialogue([USER], "bad")
    assert read_examples(write_file(tmp_path, content)) == [expected]


@pytest.mark.parametrize(
    "content",
    [
        [{"positive": "a", "negative": "b"}],
        [{"positive_str": "a", "negative_str": "b"}],
        [["a", "b"]],
        "chosen,rejected\na,b",
    ],
)
def test_pairs_without_a_question_stay_plain_text(tmp_path, content):
    assert read_examples(path := write_file(tmp_path, content)) == [("a", "b")]
    assert read_examples(path, chat=True) == [(Chat("a"), Chat("b"))]


def test_columns_are_mapped_and_a_system_prompt_is_kept(tmp_path):
    path = write_file(tmp_path, "Ask,up,down,system\nQ,good,bad,S\n")
    with pytest.raises(
        steer.InputError, match="it has ask, up, down, system. Map them with --columns positive="
    ):
        read_examples(path)
    examples = read_examples(path, columns={"positive": "down", "negative": "up", "question": "Ask"})
    assert examples == [(Dialogue([SYSTEM, USER], "bad"), Dialogue([SYSTEM, USER], "good"))]


def test_unpaired_layouts(tmp_path):
    def read_two(positive, negative):
        return read_examples(write_file(tmp_path, positive, "p"), write_file(tmp_path, negative, "n"))

    expected = UnpairedSets(["a", "c"], ["b"])
    assert read_two("a\nc\n", "b\n") == read_two(["a", "c"], "text,id\nb,1") == expected
    assert read_examples(write_file(tmp_path, "statement,label\na,1\nb,0\nc,1")) == expected
    rows = [{"text": text, "label": text != "b"} for text in "abc"]
    assert read_examples(write_file(tmp_path, rows)) == expected
    question, good, bad = (Dialogue([USER], reply) for reply in ("", "good", "bad"))
    refusal_rows = [{"instruction": "Q", "category": None}]
    assert read_two(refusal_rows, refusal_rows * 2) == UnpairedSets([question], [question] * 2)
    assert read_two("question,prompt,answer\nQ,P,good", "question,prompt,answer\nQ,N,bad") == [(good, bad)]
    path = write_file(tmp_path, "input,output,output_concept\nQ,good,cats\nQ,bad,EEEEE\nQ,bad,dogs")
    assert read_examples(path, positive_label="cats") == UnpairedSets([good], [bad] * 2)
    with pytest.raises(steer.InputError, match="would encode the format"):
        read_two(refusal_rows, "instruction,output\nQ,good")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("text,label\na,cat\nb,dog", {}, "must name one of the 2 labels, such as 'cat', 'dog'"),
        ("text,label\na,1\nb,1", {}, "nothing to contrast"),
        ("positive,negative\na,b", {"positive_label": "a"}, "has no effect"),
        ("positive,negative\na,b", {"columns": {"positive": "up"}}, "there is no column 'up'"),
        ("positive,negative\na,b", {"columns": {"up": "positive"}}, "unknown role 'up'"),
        ("positive,negative,c\na,b,c", {"columns": {"reply": "c"}}, "maps reply, which has no effect"),
        ("question,positive,negative\n,a,b", {}, "row 2: there is no value for question"),
        ([{"chosen": [GOOD], "rejected": [BAD]}], {}, "row 1: the question is empty"),
        ([{"chosen": [1], "rejected": "b"}], {}, "row 1: positive must be text, or messages"),
        ("PAR1\0PAR1", {}, "Parquet file; convert it"),
    ],
)
def test_unusable_data_is_refused(tmp_path, content, options, cause):
    with pytest.raises(steer.InputError, match=cause):
        read_examples(write_file(tmp_path, content), **options)


def test_answers_are_read_at_the_letter_and_unbalanced_letters_cancel(model):
    letter_a, letter_b = ([Chat(question, reply) for question in QUESTIONS[:9]] for reply in ("(A)", "(B)"))
    pairs = [*zip(letter_a[:6], letter_b[:6], strict=True), *zip(letter_b[6:], letter_a[6:], strict=True)]
    assert model.label(model.encode(letter_a[0])[-2]) == "A"
    differences = capture_states(model, letter_a, -2) - capture_states(model, letter_b, -2)
    vector = train_raw(model, pairs)
    assert vector.about["read"] == "answer"
    assert_close(vector.directions[2], (differences[:6].mean(0) - differences[6:].mean(0)) / 2, 0.02)
    with pytest.raises(steer.InputError, match="would find the answer token"):
        train_raw(model, pairs, method="pca")


def test_a_majority_letter_is_no_signal_and_does_not_hide_one(model):
    def build_pairs(is_first_letter, questions):
        pairs = [(Chat(question, "(A)"), Chat(question, "(B)")) for question in questions]
        return [pair if is_first_letter(index) else pair[::-1] for index, pair in enumerate(pairs)]

    with pytest.raises(steer.InputError, match="share no direction"):
        steer.train_vector(model, build_pairs(lambda index: index % 5, QUESTIONS))
    questions = [
        question + (" hot" if index % 5 else " cold") * 3 for index, question in enumerate(QUESTIONS)
    ]
    [row] = train_raw(model, build_pairs(lambda index: index % 5, questions)).about["layers"]
    assert row["accuracy"] > 0.9


def test_the_mean_covers_exactly_the_reply_tokens(model, monkeypatch):
    pair = [Dialogue("the dog", reply, system="cat") for reply in ("red cat was hot", "blue dog")]

    def compute_expected(prompts, context):
        positive, negative = capture_states(model, prompts, slice(len(model.encode(context)), None))
        return positive - negative

    assert_close(
        train_raw(model, [pair]).directions[2], compute_expected(pair, Chat("the dog", system="cat")), 0.01
    )
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    expected = compute_expected([f"cat\nthe dog\n{each.reply}" for each in pair], "cat\nthe dog\n")
    assert_close(train_raw(model, [pair]).directions[2], expected, 0.01)


def test_rows_that_are_delivered_twice_are_pooled_once():
    hook_point = HookPoint(Site.RESID, 1)
    buffer = _PoolingBuffer([hook_point], [2, 1], 1)
    for indices in ([0], [0, 1, 2]):
        buffer.store_rows(hook_point, indices, np.array([[1.0], [2], [4]])[indices])
    assert buffer.arrays[hook_point].tolist() == [[3], [4]]


def test_unpaired_sets_give_the_mean_difference_and_balanced_held_out_accuracy(model):
    texts = QUESTIONS[:5] + QUESTIONS[:1] * 2, QUESTIONS[5:22]
    positive, negative = (capture_states(model, side) for side in texts)
    vector = train_raw(model, UnpairedSets(*texts))
    assert_close(vector.directions[2], positive.mean(0) - negative.mean(0))

    def compute_accuracy(side_texts, own, other):
        is_nearer = []
        for text in set(side_texts):
            state, centroid = own[side_texts.index(text)], own[np.array(side_texts) != text].mean(0)
            is_nearer.append(np.linalg.norm(state - centroid) < np.linalg.norm(state - other.mean(0)))
        return np.mean(is_nearer)

    expected = compute_accuracy(texts[0], positive, negative) + compute_accuracy(texts[1], negative, positive)
    assert vector.about["layers"][0]["accuracy"] == pytest.approx(expected / 2)
    assert (vector.about["positives"], vector.about["negatives"]) == (7, 17)


def test_held_out_accuracy_of_unequal_random_sets_is_at_chance():
    states, design = (
        5 + np.random.default_rng(0).standard_normal((40, 110, 200)),
        build_unpaired_design(10, 100),
    )
    estimator = Estimator("mean")
    estimator.add_rows(states, design)
    is_correct = estimator.project_held_out(states, design, np.ones(110)) > 0
    assert (is_correct[:, :10].mean() + is_correct[:, 10:].mean()) / 2 == pytest.approx(0.5, abs=0.03)


def test_the_command_trains_on_mapped_labelled_data(cli, family, tmp_path):
    rows = [
        {"body": f"{text} was {word}", "kind": word}
        for word, count in (("hot", 5), ("cold", 9))
        for text in QUESTIONS[:count]
    ]
    arguments = [
        "vector",
        "train",
        write_file(tmp_path, rows),
        "-o",
        "v.gguf",
        "-m",
        family("llama", "q8_0").path,
    ]
    assert "--columns" in cli(*arguments, ok=False).output
    result = cli(*arguments, "--columns", "text=body,label=kind", "--positive-label", "hot", "--json")
    assert (result["positives"], result["negatives"], result["rows"][0]["accuracy"]) == (5, 9, 1)
    assert 0 < result["rows"][0]["noise"] < 0.5
    assert result["condition"]["layer"] in steer.ControlVector.load("v.gguf").layers


def test_pooling_keeps_no_row_for_each_token():
    hook_point, rows = HookPoint(Site.RESID, 1), np.ones((100, 1024), np.float32)
    tracemalloc.start()
    try:
        buffer = _PoolingBuffer([hook_point], [10_000], 1024)
        for indices in itertools.batched(range(10_000), len(rows), strict=True):
            buffer.store_rows(hook_point, [*indices], rows)
        assert tracemalloc.get_traced_memory()[1] < 3 * rows.nbytes
    finally:
        tracemalloc.stop()
    assert (buffer.arrays[hook_point] == 10_000).all()


@pytest.mark.parametrize(
    ("examples", "options", "cause"),
    [
        (UnpairedSets(["a", "a"], ["b", "c"]), {}, "too few positive examples"),
        (UnpairedSets([], []), {}, "too few positive examples"),
        (UnpairedSets(["a", "b"], ["c", ""]), {}, "negative example 2: the prompt is empty"),
        (UnpairedSets(["a", "b"], ["c", "d"]), {"method": "pca"}, "needs pairs"),
        (UnpairedSets(["a", "b"], ["c", "d"]), {"read": "answer"}, "needs pairs"),
        (UnpairedSets(QUESTIONS[::2], QUESTIONS[-2::-2]), {}, "cancel out"),
        ([("a", "b")], {"read": "first"}, "unknown read"),
    ],
)
def test_unusable_examples_are_refused(model, examples, options, cause):
    with pytest.raises(steer.InputError, match=cause):
        steer.train_vector(model, examples, **options)
