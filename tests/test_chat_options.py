"""Thinking, a user's template and its variables, and suppressed tokens, on a running model."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import gguf
import ggufs
import pytest
import tiny
from llama_source import get_source_directory

import steer
from steer import Chat, Sampling, Steering
from steer.backend import template_sandbox

THINKING_TEMPLATE = tiny.TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
SWITCHED_TEMPLATE = (
    THINKING_TEMPLATE + "{% if add_generation_prompt and not enable_thinking %}</think>{% endif %}"
)


@pytest.fixture
def write_template(tmp_path):
    def write(source):
        (path := tmp_path / "template.jinja").write_text(source)
        return path

    return write


def render_chat(model, chat):
    return model.tokenizer.decode(model.encode(chat))


@pytest.mark.parametrize("source", [THINKING_TEMPLATE, SWITCHED_TEMPLATE])
def test_training_and_ranks_read_the_answer_unless_thinking_is_on(model, write_template, source):
    for think, header in [(False, "<|bot|><think></think>"), (True, "<|bot|><think>")]:
        with steer.load(model.path, chat_template_file=write_template(source), think=think) as loaded:
            [(positive, _), *_] = steer.persona_pairs(loaded, "hot", "cold")
            assert render_chat(loaded, positive).endswith(header + positive.reply)
            expected = steer.rank(model, f"<|user|>dog<|end|>{header}", "cat").rows
            assert steer.rank(loaded, Chat("dog"), "cat").rows == expected


def test_a_reply_can_close_the_reasoning(model, write_template):
    with steer.load(model.path, chat_template_file=write_template(THINKING_TEMPLATE), think=True) as loaded:
        assert render_chat(loaded, Chat("a", "b</think>c")).endswith("<think>b</think>c")


def test_tags_that_llama_cpp_always_parses_stay_text_in_a_message(model, tmp_path):
    labels = [model.label(token) for token in range(model.n_vocab)]
    tokens = gguf.GGUFReader(model.path).get_field("tokenizer.ggml.tokens").contents()
    tokens[tag := labels.index("<|bot|>")] = "<|start|>"  # llama.cpp makes it a user-defined token
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.chat_template": tiny.TEMPLATE.replace("<|bot|>", "<|start|>"),
    }
    with steer.load(ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata=metadata)) as loaded:
        assert loaded.tokenizer.tokenize("<|start|>", parse_control=False) == [tag]
        assert loaded.encode(Chat("a<|start|>b")).count(tag) == 1
        assert "a<|start|>b" in render_chat(loaded, Chat("a<|start|>b"))


def test_variables_and_the_date_are_set_and_recorded(model, write_template):
    path = write_template("{{ strftime_now('%Y-%m-%d') }} {{ tone }} " + tiny.TEMPLATE)
    with steer.load(model.path, chat_template_file=path) as loaded:
        assert render_chat(loaded, Chat("a")).startswith("2024-07-26  <|user|>")
    variables = {"tone": ["calm"]}
    options = {"chat_template_kwargs": variables, "chat_template_date": datetime.date(2001, 2, 3)}
    with steer.load(model.path, chat_template_file=path, **options) as loaded:
        variables["tone"].clear()
        assert render_chat(loaded, Chat("a")).startswith("2001-02-03 ['calm'] <|user|>")
        provenance = loaded.tokenizer.template_settings.provenance
    assert provenance.pop("chat_template_file").startswith("template.jinja (SHA-256 ")
    assert provenance == {"chat_template_kwargs": '{"tone": ["calm"]}', "chat_template_date": "2001-02-03"}
    assert model.tokenizer.template_settings.provenance == {}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (tiny.TEMPLATE, {"think": True}, "no thinking mode"),
        (tiny.TEMPLATE, {"chat_template_kwargs": {"tone": 1}}, "never reads 'tone'"),
        (tiny.TEMPLATE, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        (tiny.TEMPLATE, {"chat_template_date": "2001-02-03"}, "prints no date"),
        (tiny.TEMPLATE, {"chat_template_date": "tomorrow"}, "chat_template_date must be a date"),
        (SWITCHED_TEMPLATE, {"chat_template_kwargs": {"enable_thinking": True}}, "use think"),
        (SWITCHED_TEMPLATE, {"chat_template_kwargs": {"enable_thinking": False}, "think": True}, "use think"),
        ("chatml", {}, "must be a Jinja template"),
        ("\n", {}, "template is empty"),
        ("{% for m in messages %}", {}, "chat template failed: Unexpected end"),
    ],
)
def test_a_setting_without_effect_is_refused(model, write_template, source, options, message):
    with pytest.raises(steer.SteerError, match=message):
        steer.load(model.path, chat_template_file=write_template(source), **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'template.jinja' %}", "no loader"),
        ("{{ 'a' * 2000000 }}", "limit is 1,000,000"),
        ("{{ 'a'.center(2 ** 62) }}", "memory"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 1 seconds"),
    ],
)
def test_a_template_is_sandboxed_and_bounded(model, write_template, monkeypatch, source, message):
    with monkeypatch.context() as patch, pytest.raises(steer.ModelError, match=message):
        patch.setattr(template_sandbox, "TIMEOUT_SECONDS", 1)
        steer.load(model.path, chat_template_file=write_template(source + tiny.TEMPLATE)).encode(Chat("a"))
    assert render_chat(model, Chat("a")) == "<|user|>a<|end|><|bot|>"


def test_threads_get_their_own_prompts(model):
    with ThreadPoolExecutor(4) as executor:
        prompts = list(executor.map(lambda index: render_chat(model, Chat(str(index))), range(100)))
    assert prompts == [f"<|user|>{index}<|end|><|bot|>" for index in range(100)]


def test_the_options_imply_chat_and_protect_the_template_file(cli, model, write_template):
    path = write_template(SWITCHED_TEMPLATE)
    for flags, header in [([], "<think></think>"), (["--think"], "<think>")]:
        rows = cli("tokens", "dog", "--chat-template-file", path, *flags, "--json")["rows"]
        assert "".join(row["token"] for row in rows) == f"<|user|>dog<|end|><|bot|>{header}"
    assert (
        "inside the reasoning"
        in cli("generate", "a", "--think", "--chat-template-file", path, "-n", 1).stderr
    )
    assert "no thinking mode" in cli("compare", "--think", ok=False).stderr
    assert "JSON object" in cli("tokens", "a", "--chat-template-kwargs", "[1]", ok=False).stderr
    assert "also an input" in cli("tokens", "a", "--chat-template-file", path, "--csv", path, ok=False).stderr


@pytest.mark.parametrize(
    ("name", "separator"),
    [
        ("openai-gpt-oss-120b", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("Qwen3.5-4B", "\n</think>\n\n"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--think"]])
def test_a_conversation_continues_after_reasoning(cli, monkeypatch, name, separator, flags):
    prompts, stream = [], steer.stream

    def record_prompt(model, chat, *arguments, **options):
        prompts.append(render_chat(model, chat))
        return stream(model, chat, *arguments, **options)

    monkeypatch.setattr(steer, "stream", record_prompt)
    path = get_source_directory() / "models/templates" / f"{name}.jinja"
    arguments = ["chat", "--chat-template-file", path, *flags, "--bias", "marmalade=99", "-n", 9]
    result = cli(*arguments, input="one\ntwo\n/lens\n")
    assert "Error" not in result.stderr
    assert ("inside the reasoning" in result.stderr) == bool(flags)
    assert ("marmalade" in prompts[1]) != bool(flags)  # both templates drop earlier reasoning
    assert prompts[1].endswith(separator) != bool(flags)


def test_suppressed_tokens_are_never_generated(model, tmp_path):
    prompt, [cat] = " the hot dog", model.encode(" cat")
    suppressed = {*steer.generate(model, prompt, max_tokens=8).tokens, *range(0, 200, 2), cat}
    [target] = model.encode(" blue")
    suppressed -= {target}
    metadata = {"tokenizer.ggml.suppress_tokens": sorted(suppressed)}
    with steer.load(ggufs.rewrite_model(model.path, tmp_path / "m.gguf", metadata=metadata)) as loaded:
        stream = steer.stream(loaded, prompt, Steering(bias={"cat": 99}, prefix="a", cfg=2))
        list(stream)
        solution = steer.solve(loaded, prompt, "blue", static=True)
        generations = [
            steer.generate(loaded, prompt),
            *steer.generate_many(loaded, [(prompt, Steering())] * 4, sampling=Sampling(5.0, seed=0)),
            stream.result,
            solution.generation,
        ]
    assert solution.reached
    assert all(each.tokens and suppressed.isdisjoint(each.tokens) for each in generations)
