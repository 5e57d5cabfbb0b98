"""Rewrites evaluation.npz, from the tiny llama in transformers. Run it as regenerate.py is run."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

REFERENCE_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(REFERENCE_DIRECTORY.parent))
import tiny  # noqa: E402
from evaluation_data import CORPUS, QUESTIONS, SCALES, WINDOW  # noqa: E402


@torch.no_grad()
def compute_log_probabilities(model, tokens, directions):
    """(position, vocabulary), with each direction added to the output of its block."""
    handles = [
        model.model.layers[layer].register_forward_hook(
            lambda module, inputs, output, direction=direction: output + torch.from_numpy(direction)
        )
        for layer, direction in directions.items()
    ]
    logits = model(torch.tensor([tokens])).logits[0]
    for handle in handles:
        handle.remove()
    return logits.double().log_softmax(-1)


def score_answer(model, tokenizer, prompt, answer, directions):
    start, tokens = len(tokenizer(prompt).input_ids), tokenizer(prompt + answer).input_ids
    rows = compute_log_probabilities(model, tokens, directions)
    return sum(float(rows[index - 1, tokens[index]]) for index in range(start, len(tokens)))


def compute_shares(model, tokenizer, directions, *, chat):
    shares = []
    for question, matching, others in QUESTIONS:
        prompt, space = (f"<|user|>{question}<|end|><|bot|>", "") if chat else (question, " ")
        scores = [
            score_answer(model, tokenizer, prompt, space + each, directions) for each in (matching, *others)
        ]
        shares.append(torch.tensor(scores).softmax(0).numpy())
    return [[each[0] for each in shares], [each.argmax() == 0 for each in shares]]


def compute_perplexity_and_kl(model, windows, first_target, directions):
    losses, divergences = [], []
    for tokens in windows:
        clean, steered = (
            compute_log_probabilities(model, tokens, each)[first_target - 1 : -1] for each in ({}, directions)
        )
        losses += torch.nn.functional.nll_loss(steered, torch.tensor(tokens[first_target:]), reduction="none")
        divergences += torch.nn.functional.kl_div(steered, clean, reduction="none", log_target=True).sum(-1)
    return np.exp(np.mean(losses)), np.mean(divergences)


def record_references(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))
    vector = tiny.generate_directions(4, 32)
    by_scale = [{layer: scale * direction for layer, direction in vector.items()} for scale in SCALES]
    by_layer = [{layer: scale * direction} for layer, direction in vector.items() for scale in SCALES]
    tokens = tokenizer(CORPUS).input_ids
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, WINDOW)]
    references = {}
    for by, settings in {"scale": by_scale, "layer": by_layer}.items():
        references |= {
            f"raw.{by}": [compute_shares(model, tokenizer, each, chat=False) for each in settings],
            f"chat.{by}": [compute_shares(model, tokenizer, each, chat=True) for each in settings],
            f"windows.{by}": [
                compute_perplexity_and_kl(model, windows, WINDOW // 2 + 1, each) for each in settings
            ],
            f"whole.{by}": [compute_perplexity_and_kl(model, [tokens], 1, each) for each in settings],
        }
    np.savez_compressed(REFERENCE_DIRECTORY / "evaluation.npz", **references)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record_references(tiny.write_checkpoint(Path(directory), "llama"))
