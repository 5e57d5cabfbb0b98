"""Every chat template of the pinned llama.cpp, against llama-cpp-python's rendering of the same turns."""

import datetime
import functools

import pytest
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_source import get_source_directory

import steer
from steer.backend.chat_template import ChatTemplate, TemplateSettings

QUESTION, FOLLOW_UP = {"role": "user", "content": "Why?"}, {"role": "user", "content": "And then?"}

# They take speech markup, language codes or tool definitions, and no plain conversation.
REFUSED = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
# Their finished turns omit the empty reasoning block that precedes an answer when it is generated.
EMPTY_BLOCKS = {
    "Apriel-1.6-15b-Thinker-fixed": "Here are my reasoning steps:\n\n[BEGIN FINAL RESPONSE]\n",
    "ByteDance-Seed-OSS": "answering the question.</seed:cot_budget_reflect>\n</seed:think>",
    "Cohere2MoE": "<|START_THINKING|><|END_THINKING|><|START_TEXT|>",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "<|START_THINKING|><|END_THINKING|><|START_RESPONSE|>",
    "IFM-K2-Horizon": "assistant\n<ifm|think>\n</ifm|think>",
    "MiniMax-M2": "]~b]ai\n<think>\n\n</think>\n\n",
    "NVIDIA-Nemotron-Nano-v2": "Assistant\n<think>\n\n</think>\n\n",
    "Qwen-QwQ-32B": "assistant\n<think>\n</think>",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "<｜Assistant｜><think>\n\n</think>\n\n",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜Assistant｜><think>\n</think>",
    "deepseek-ai-DeepSeek-V3.2": "<｜Assistant｜><think></think>",
    "google-gemma-4-31B-it": "<|turn>model\n<|channel>thought\n<channel|>",
    "llama-cpp-deepseek-r1": "<｜Assistant｜><think>\n\n</think>\n\n",
    "llama-cpp-rwkv-world": "Assistant: <think>\n</think>",
    "openbmb-MiniCPM5-1B": "assistant\n<think>\n\n</think>\n\n",
}
# The variables that the reference needs, other than enable_thinking.
OFF_VARIABLES = {
    "ByteDance-Seed-OSS": {"thinking_budget": 0},
    "Cohere2MoE": {"reasoning": False},
    "Kimi-K3": {"thinking": False},
    "MiniMax-M3": {"thinking_mode": "disabled"},
    "muse-spark": {"disable_reasoning": True},
}
ON_VARIABLES = {
    "MiniMax-M3": {"thinking_mode": "enabled"},
    "ibm-granite-granite-3.3-2B-Instruct": {"thinking": True},
    "tencent-Hy3": {"reasoning_effort": "high"},
}


def read_template(name):
    return (get_source_directory() / "models/templates" / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def build_template(name, **settings):
    return ChatTemplate(read_template(name), "<s>", "</s>", TemplateSettings(**settings))


@functools.cache
def compile_reference(name):
    return Jinja2ChatFormatter(read_template(name), "</s>", "<s>")._environment


def render_reference(name, messages, *, think=False, add_generation_prompt=False):
    return compile_reference(name).render(
        messages=messages,
        add_generation_prompt=add_generation_prompt,
        bos_token="<s>",
        eos_token="</s>",
        strftime_now=datetime.date(2024, 7, 26).strftime,
        enable_thinking=think,
        **(ON_VARIABLES if think else OFF_VARIABLES).get(name, {}),
    )


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("parametrize"):
        names = {path.stem for path in (get_source_directory() / "models/templates").glob("*.jinja")}
        assert names > REFUSED | EMPTY_BLOCKS.keys()
        metafunc.parametrize("name", sorted(names - REFUSED), scope="module")


def test_a_reply_is_the_start_of_the_assistants_answer(name):
    template = build_template(name)
    prompt = template.render_prompt([QUESTION], "I think")
    if name in EMPTY_BLOCKS:
        assert prompt.endswith(EMPTY_BLOCKS[name] + "I think")
        assert prompt.startswith(render_reference(name, [QUESTION], add_generation_prompt=True))
    else:
        finished = render_reference(name, [QUESTION, {"role": "assistant", "content": "I think so."}])
        assert prompt == finished.rpartition(" so.")[0]
    assert prompt.rfind("<think>") <= prompt.rfind("</think>")
    assert template.render_prompt([QUESTION]) == prompt.removesuffix("I think").removesuffix(" ")


def test_thinking_starts_in_the_reasoning_or_is_refused(name):
    template = build_template(name, think=True)
    if not template.turn_format.reasoning:
        with pytest.raises(steer.InputError, match="no thinking mode"):
            template.validate_settings()
        assert "enable_thinking" not in template.source
        assert "<think>" not in build_template(name).render_prompt([QUESTION])
        return
    prompt = template.render_prompt([QUESTION])
    assert prompt != build_template(name).render_prompt([QUESTION])
    assert prompt.startswith(render_reference(name, [QUESTION], think=True, add_generation_prompt=True))
    reasoning = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hmm")
    finished = render_reference(
        name, [QUESTION, {"role": "assistant", "content": "So"} | reasoning], think=True
    )
    if "Hmm" in finished and name not in EMPTY_BLOCKS:
        assert finished.startswith(f"{prompt}Hmm{template.turn_format.separator}So")


def test_the_second_turn_holds_the_first_answer(name):
    for think in (False, True):
        template = build_template(name, think=think)
        separator = template.turn_format.separator if think else ""
        if think and not separator:
            continue
        generated = f"Hmm{separator}So" if think else "So"
        prompt = template.render_prompt([QUESTION, {"role": "assistant", "content": generated}, FOLLOW_UP])
        fields = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hmm") if think else {}
        fields = fields or ({"reasoning_content": ""} if name == "IFM-K2-Horizon" else {})
        history = [QUESTION, {"role": "assistant", "content": "So"} | fields, FOLLOW_UP]
        expected = render_reference(name, history, think=think, add_generation_prompt=True)
        assert prompt.partition("And then?")[0] == expected.partition("And then?")[0]
        assert prompt.rpartition("And then?")[2] == template.render_prompt([QUESTION]).rpartition("Why?")[2]


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_template_that_takes_no_conversation_gives_its_own_error(name):
    with pytest.raises(steer.ModelError, match="chat template failed: .*(undefined|expects|must provide)"):
        build_template(name).render_prompt([QUESTION])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>analysis<|message|>Hmm"),
        ("Qwen3.5-4B", "assistant\n<think>\nHmm"),
        ("google-gemma-4-31B-it", "<|turn>model\n<|channel>thought\nHmm"),
        ("Kimi-K2-Thinking", "<|im_middle|><think>Hmm"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST][THINK]Hmm"),
    ],
)
def test_with_thinking_a_reply_starts_the_reasoning(name, expected):
    assert build_template(name, think=True).render_prompt([QUESTION], "Hmm").endswith(expected)


@pytest.mark.parametrize("name", ["Apertus-8B-Instruct", "ibm-granite-granite-3.3-2B-Instruct"])
def test_a_reply_is_refused_where_the_start_of_the_reasoning_is_unknown(name):
    with pytest.raises(steer.InputError, match="does not show where that starts"):
        build_template(name, think=True).render_prompt([QUESTION], "Hmm")


@pytest.mark.parametrize(
    ("name", "think", "generated"),
    [
        ("GLM-4.7-Flash", False, "So"),
        ("Kimi-K3", False, "So<|close|>response<|sep|><|close|>message<|sep|>"),
        ("Kimi-K3", True, "Hmm<|close|>think<|sep|><|open|>response<|sep|>So<|close|>response<|sep|>"),
        ("MiniMax-M3", True, "Hmm</mm:think>So"),
    ],
)
def test_the_first_turn_stays_a_prefix_where_the_template_keeps_it(name, think, generated):
    template = build_template(name, think=think)
    second = template.render_prompt([QUESTION, {"role": "assistant", "content": generated}, FOLLOW_UP])
    assert second.startswith(template.render_prompt([QUESTION]) + generated)
    assert second.count("<|close|>response") <= 1


def test_a_switch_inside_a_message_keeps_its_header():
    messages = [{"role": "system", "content": "/no_think"}, QUESTION]
    prompt = build_template("NVIDIA-Nemotron-Nano-v2").render_prompt(messages)
    assert prompt.endswith("Assistant\n<think></think>")


def test_only_the_given_date_is_printed(name):
    template = build_template(name, date="1999-03-04")
    default_prompt, prompt = (each.render_prompt([QUESTION]) for each in (build_template(name), template))
    reads_date = "strftime_now(" in template.source or "date_string" in template.source
    if reads_date and name != "LFM2.5-VL":  # it prints the date only with tools
        template.validate_settings()
        assert "2024" in default_prompt
        assert "1999" in prompt
    else:
        assert prompt == default_prompt
