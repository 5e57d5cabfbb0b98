"""The real vocabularies of the pinned llama.cpp: tokenisation, word spacing, escaping and end tokens."""

import contextlib
import os
from types import SimpleNamespace

from llama_source import get_source_directory
from test_chat_templates import read_template

from steer import Chat
from steer.backend import bindings
from steer.backend.bindings import llama
from steer.backend.chat_template import TemplateSettings
from steer.backend.tokenizer import Tokenizer
from steer.prompts import encode_prompt
from steer.words import tokenize_continuation

ENCODERS = {"bert-bge", "nomic-bert-moe"}  # their models are refused, and their pieces do not keep spaces
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# The template of the vocabulary's own model, and the token that ends its turns.
TEMPLATES = {
    "command-r": ("CohereForAI-c4ai-command-r-plus-tool_use", "<|END_OF_TURN_TOKEN|>"),
    "gemma-4": ("google-gemma-4-31B-it", "<turn|>"),
    "llama-bpe": ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>"),
    "phi-3": ("microsoft-Phi-3.5-mini-instruct", "<|end|>"),
    "qwen2": ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>"),
    "qwen35": ("Qwen3.5-4B", "<|im_end|>"),
}


def pytest_generate_tests(metafunc):
    paths = sorted((get_source_directory() / "models").glob("ggml-vocab-*.gguf"))
    metafunc.parametrize("path", paths, ids=get_name, scope="module")


def get_name(path):
    return path.stem.removeprefix("ggml-vocab-")


@contextlib.contextmanager
def open_tokenizer(path):
    params = llama.llama_model_default_params()
    params.vocab_only = True
    with bindings.guard_native_call():
        pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
    tokenizer = Tokenizer(SimpleNamespace(pointer=pointer, acquire_lock=contextlib.nullcontext), {})
    source = read_template(TEMPLATES[get_name(path)][0]) if get_name(path) in TEMPLATES else PLAIN_TEMPLATE
    tokenizer.template_settings = TemplateSettings(source=source)
    yield tokenizer
    llama.llama_model_free(pointer)


def check_reference_tokens(tokenizer, path):
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.tokenize(text, parse_control=False) == list(map(int, line.split())), text


def check_word_spacing(tokenizer):
    for prompt, word, whole in [
        ("The capital is", "Paris", "The capital is Paris"),
        ("Answer: (", "A", "Answer: (A"),
        ("List:\n", "hot dog", "List:\nhot dog"),
    ]:
        context, expected = tokenizer.encode(prompt), tokenizer.encode(whole)
        if expected[: len(context)] == context:
            assert context + tokenize_continuation(tokenizer, context, word) == expected
    for reply, whole in [("", "Paris"), ("It is", "It is Paris")]:
        context = encode_prompt(tokenizer, Chat("Capital?", reply))
        expected = encode_prompt(tokenizer, Chat("Capital?", whole))
        assert context + tokenize_continuation(tokenizer, context, "Paris") == expected


def check_escaping(tokenizer):
    def list_markup(chat):
        return [token for token in encode_prompt(tokenizer, chat) if token in markup]

    source = tokenizer.chat_template.source
    markup = {
        token
        for token in range(tokenizer.size)
        if tokenizer.is_control_token(token)
        or (tokenizer.is_markup_token(token) and tokenizer.get_label(token) in source)
    }
    content = "a " + "b".join(map(tokenizer.get_label, sorted(markup)[:300])) + " c"
    assert list_markup(Chat(content, content)) == list_markup(Chat("a", "c"))
    assert tokenizer.decode(encode_prompt(tokenizer, Chat(content, content))).count(content) == 2


def check_end_of_turn(tokenizer, expected_label):
    turns = [
        {"role": role, "content": text}
        for role, text in [("user", "a"), ("assistant", "Paris"), ("user", "b")]
    ]
    tokens = encode_prompt(tokenizer, Chat(turns))
    start = next(index for index in range(len(tokens)) if tokenizer.decode(tokens[:index]).endswith("Paris"))
    assert tokenizer.get_label(tokens[start]) == expected_label
    assert tokenizer.is_end_token(tokens[start])
    assert tokens[:2] != [tokenizer.bos] * 2


def test_a_real_vocabulary(path):
    with open_tokenizer(path) as tokenizer:
        if path.with_suffix(".gguf.inp").exists():
            check_reference_tokens(tokenizer, path)
        if (name := get_name(path)) not in ENCODERS:
            check_word_spacing(tokenizer)
            check_escaping(tokenizer)
            check_end_of_turn(
                tokenizer, TEMPLATES[name][1] if name in TEMPLATES else tokenizer.get_label(tokenizer.eos)
            )
