"""The ban index against regular expressions, and whole-word bans in generation."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steer
from steer import Sampling, Steering
from steer.steering.logits_processors import build_logits_processors

PROMPT = " the hot"
WORDS = ["dog", "do", "hot cat", "é", "mar"]
FRAGMENTS = [" dog", "DO", "g", " hot", " cat", " ", "\n", ",", "É", "é", "—", " mar", "m", "a", "r", "1"]


def contains_word(text):
    return bool(re.search(r"(?i)(?<![^\W_])(dog|do|hot\s+cat|é|mar)(?![^\W_])", text))


def contains_text(text):
    return any(word in text.lower() for word in WORDS)


def is_allowed(model, steering, tokens):
    """Whether a generation of exactly `tokens` passes the bans at every step."""
    [processor] = build_logits_processors(model.tokenizer, [0], steering, max_tokens=len(tokens))
    for token in tokens:
        processor.process_logits(logits := np.zeros(model.n_vocab))
        if np.isinf(logits[token]):
            return False
        processor.accept_token(token)
    return True


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.booleans()), min_size=1, max_size=5))
def test_exactly_the_texts_with_a_ban_are_blocked_in_any_tokenisation(model, fragments):
    tokens = []
    for text, as_bytes in fragments:
        byte_tokens = [model.tokenizer.tokens_by_piece[bytes([byte])] for byte in text.encode()]
        tokens += byte_tokens if as_bytes else model.encode(text)
    text = model.tokenizer.decode(tokens)
    assert is_allowed(model, Steering(ban_words=WORDS), tokens) != contains_word(text)
    assert is_allowed(model, Steering(ban=WORDS), tokens) != contains_text(text)


@pytest.mark.parametrize("max_checked_tokens", [2, 200])
@pytest.mark.parametrize("names", [["ban"], ["ban_words"], ["ban", "ban_words"]])
def test_greedy_bans_choose_the_token_of_the_full_mask(model, monkeypatch, names, max_checked_tokens):
    monkeypatch.setattr("steer.steering.bans._MAX_CHECKED_TOKENS", max_checked_tokens)
    texts = {"ban": ["do", "t c", "é", "<|end|>", "bos"], "ban_words": WORDS}
    steering, rng = Steering(**{name: texts[name] for name in names}), np.random.default_rng(0)
    likely_tokens = [*model.encode("".join(FRAGMENTS)), model.tokenizer.eos, model.tokenizer.bos]
    likely_tokens += [model.tokenizer.tokens_by_piece[bytes([byte])] for byte in "dogé—".encode()]
    prompt, changed_count = model.encode(" marmalade"), 0
    for _ in range(60):
        chains = [
            build_logits_processors(model.tokenizer, prompt, steering, max_tokens=8, is_argmax=is_argmax)
            for is_argmax in (False, True)
        ]
        for _ in range(8):
            logits = rng.standard_normal(model.n_vocab)
            logits[likely_tokens] = rng.normal(10, 8, len(likely_tokens))
            rows = [logits.copy(), logits.copy()]
            for chain, row in zip(chains, rows, strict=True):
                for processor in chain:
                    processor.process_logits(row)
            token = int(rows[0].argmax())
            assert token == rows[1].argmax()
            changed_count += token != logits.argmax()
            for processor in [*chains[0], *chains[1]]:
                processor.accept_token(token)
    assert changed_count > 10


@pytest.mark.parametrize(
    ("word", "text", "expected"),
    [
        ("oh", " John ohm", True),
        ("oh", " oh<|end|>", False),
        ("end", " a<|end|>", True),
        ("don't", " DON’T", False),
        ("café", " cafe\u0301", False),
        ("cafe", " cafe\u0301", True),
        ("c++", " C++", False),
        ("北京", "在北京的", False),
        ("да", " даже", True),
    ],
)
def test_word_boundaries(model, word, text, expected):
    assert is_allowed(model, Steering(ban_words=[word]), model.encode(text)) == expected


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(3, seed=1)])
def test_a_banned_word_is_never_generated_at_any_length(model, sampling):
    pushed = {"bias": {"dog, dog. DOG": 200}}
    assert contains_word(steer.generate(model, PROMPT, Steering(**pushed), max_tokens=1).text)
    for max_tokens in range(1, 9):
        steering = Steering(ban_words=WORDS, **pushed)
        assert not contains_word(
            steer.generate(model, PROMPT, steering, max_tokens=max_tokens, sampling=sampling).text
        )


def test_a_longer_word_is_penalised_only_if_the_prompt_lacks_it(model):
    def compute_losses(prompt):
        clean, banned = (
            [
                score.margins[0]
                for score in steer.score_continuations(
                    model, [(prompt, word, each) for word in ("dog", "dogs")]
                )
            ]
            for each in (Steering(), Steering(ban_words=["dog"]))
        )
        return np.subtract(clean, banned)

    assert compute_losses(PROMPT) == pytest.approx([np.inf, 10], abs=0.01)
    assert compute_losses(" dogs and") == pytest.approx([np.inf, 0], abs=0.01)


def test_commands_read_words_and_files(cli, tmp_path):
    (tmp_path / "bans.txt").write_bytes("\ufeffred \r\n\r\nhot cat\r\nblue\r\n".encode())
    options = ["--ban-file", "bans.txt", "--ban-word", "dog", "--json"]
    for target, is_banned in {"red": True, "blue": True, "dog": True, "hot cat": True, "cat": False}.items():
        assert (cli("rank", PROMPT, target, *options)["rows"][-1]["prob"] == 0) == is_banned


def test_a_longer_word_is_generated_unless_the_text_would_end_inside_it(model):
    steering = Steering(bias={"dogs": 200}, ban_words=["dog"])
    assert steer.generate(model, PROMPT, steering, max_tokens=2).text == " dogs"
    assert steer.generate(model, PROMPT, steering, max_tokens=1).text != " dog"
