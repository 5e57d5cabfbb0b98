"""Stop texts, system messages and files of prompts."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer import Chat, Steering
from steer.engine.runner import ModelRunner
from steer.report.records import serialize_value
from steer.steering.stop_texts import StopMatcher

PROMPT, REPLY = "the hot dog was", " red cat and é blue dog"
FORCED = Steering(bias={REPLY: 99})
PROMPTS = ["the cat was", "a, b", "the cat was", "red"]


@pytest.mark.parametrize(
    ("stop", "expected", "generated"),
    [
        (" red", "", " red"),
        ("ca", " red ", " red cat"),
        ("ed cat a", " r", " red cat and"),
        ("é", " red cat and ", " red cat and é"),
        (["blue", "t", "cat"], " red ", " red cat"),
        (["red cow", "dog"], " red cat and é blue ", REPLY),
    ],
)
def test_a_stop_text_ends_the_generation_and_is_not_output(model, stop, expected, generated):
    options = {"stop": stop, "max_tokens": len(model.encode(REPLY))}
    stream = steer.stream(model, PROMPT, FORCED, **options)
    assert "".join(stream) == expected
    assert stream.result == steer.Generation(expected, model.encode(generated), "stop")
    assert stream.result == steer.generate(model, PROMPT, FORCED, **options)


def test_the_start_of_a_stop_text_is_output_once_the_generation_ends(model):
    stream = steer.stream(model, PROMPT, FORCED, max_tokens=2, stop="d cat and")
    assert next(reader := iter(stream)) == stream.result.text == " re"
    assert (list(reader), stream.result.text, stream.result.stop) == (["d cat"], " red cat", "length")
    ended = steer.generate(model, PROMPT, Steering(bias={"dog<|end|>": 99}), stop="g<|")
    assert (ended.text, ended.stop) == (" dog", "end")


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_the_matcher_agrees_with_a_search_of_the_whole_text(pieces, stop):
    texts = ["".join(pieces[:count]) for count in range(len(pieces) + 1)]
    count = next((index for index, text in enumerate(texts) if any(map(text.count, stop))), len(pieces))
    end = min((texts[count].index(each) for each in stop if each in texts[count]), default=None)
    output = b"".join(StopMatcher(stop).filter_pieces(map(str.encode, pieces[:count])))
    assert output.decode() == texts[count][:end]


def test_a_stopped_job_leaves_its_batch(model, monkeypatch):
    row_counts, execute_batch = [], ModelRunner.execute_batch

    def record_batch(self, context, rows, *arguments, **options):
        row_counts.append(len(rows))
        return execute_batch(self, context, rows, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "execute_batch", record_batch)
    jobs = [("a", FORCED), ("b", Steering(bias={"hot dog was fried": 99}))]
    generations = steer.generate_many(model, jobs, max_tokens=4, stop="cat")
    assert [generation.stop for generation in generations] == ["stop", "length"]
    assert row_counts == [2, 2, 1, 1]


@pytest.mark.parametrize("stop", ["", ["a", ""], "\ud800", [1]])
def test_an_invalid_stop_text_is_refused(model, stop):
    with pytest.raises(steer.InputError, match="stop"):
        steer.generate(model, PROMPT, stop=stop)


def test_stop_options_reach_generate_and_chat(cli):
    flags = ["--bias", "red cat and=99", "--stop", "zzz", "--stop", "at an"]
    assert cli("generate", PROMPT, *flags).stdout == " red c\n"
    assert "red c\n" in cli("chat", *flags, input="hi\n").stdout


def test_a_system_message_comes_first_and_implies_chat(cli, model):
    rows = cli("tokens", "dog", "--system", "be<|end|>", "--json")["rows"]
    tokens = [row["token"] for row in rows]
    assert "".join(tokens) == "<|user|>be<|end|><|end|><|user|>dog<|end|><|bot|>"
    assert tokens.count("<|end|>") == 2
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "the dog"}]
    assert model.build_run(Chat("dog", system="be"), Steering(prefix="the")).tokens == model.encode(messages)
    with pytest.raises(steer.InputError, match="already starts"):
        Chat(messages, system="be")


def test_a_system_message_that_the_template_drops_is_refused(cli):
    Path("t.jinja").write_text("{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}")
    result = cli("tokens", "dog", "--system", "be", "--chat-template-file", "t.jinja", ok=False)
    assert "drops system messages" in result.stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffthe cat was\r\na, b\r\n\r\nthe cat was\r\nred"),
        ("p.csv", 'id,Prompt,text\n1,the cat was,x\n2,"a, b",x\n,,\n3,the cat was,x\n4,red,x\n'),
        ("p.tsv", "text\n" + "\n".join(PROMPTS)),
        ("p.jsonl", "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS)),
    ],
)
def test_a_file_gives_a_row_per_prompt(cli, model, name, content):
    Path(name).write_text(content)
    rows = cli("generate", "--file", name, "-n", 4, "--system", "be", "--json")["rows"]
    assert rows == [
        {"prompt": prompt, **serialize_value(steer.generate(model, Chat(prompt, system="be"), max_tokens=4))}
        for prompt in PROMPTS
    ]


def test_a_file_is_printed_and_saved(cli):
    flags = ["--bias", "red cat=99", "--stop", "cat", "--csv", "out.csv"]
    lines = cli("generate", "--file", "-", *flags, input="one\ntwo\n").stdout.splitlines()
    assert [line.split() for line in lines[-2:]] == [["one", "red", "stop"], ["two", "red", "stop"]]
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == ["one", "two"]
    assert "also an input" in cli("generate", "--file", "out.csv", *flags, ok=False).stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "a\n\n" + "b " * 20, "p.txt, row 3: the text has"),
        ("p.csv", "prompt\na\n\n" + "b " * 20, "p.csv, row 4: the text has"),
        ("p.csv", "prompt,text\na,b\n,c\n", "p.csv, row 3: there is no value for prompt"),
        ("p.txt", "\n", "p.txt"),
    ],
)
def test_a_bad_row_is_named(cli, name, content, message):
    Path(name).write_text(content)
    assert message in cli("generate", "--file", name, "--context", 16, ok=False).stderr


def test_generate_takes_either_a_prompt_or_a_file(cli):
    for arguments in ([], ["a", "--file", "p.txt"]):
        assert "give one of" in cli("generate", *arguments, ok=False).stderr
