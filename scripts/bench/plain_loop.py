"""The baseline for `steer.compare`: `llama_cpp.Llama`, one case and one setting at a time, 32 tokens each."""

import llama_cpp
import numpy as np

import steer
from steer.recall.methods import BIAS, DEFAULT_METHODS, Method, SteeringFactory, TokenizedCase

FIXED_SHARE = 0.04


def build_jobs(
    model: steer.Model, cases: list[steer.Case], *, sweep_cfg_shares: bool
) -> list[list[tuple[TokenizedCase, steer.Steering]]]:
    """For each case, every setting that `steer.compare` chooses from.

    Without `sweep_cfg_shares`, CFG runs at `FIXED_SHARE` only. The vectors are built here, so that the
    loop's time excludes them.
    """
    tokenized_cases = [TokenizedCase.encode_case(model, case, chat=False) for case in cases]
    factory = SteeringFactory(model, tokenized_cases, layers=None, components=8)
    methods = [Method.parse_name(name) for name in DEFAULT_METHODS]
    settings = []
    for method in methods:
        factory.prepare_cases(method, tokenized_cases)
        has_fixed_share = method.name == "random" or (method.name == "cfg" and not sweep_cfg_shares)
        settings += [
            (method, setting) for setting in method.list_settings(FIXED_SHARE if has_fixed_share else None)
        ]
    return [
        [(case, factory.build_steering(method, case, setting)) for method, setting in settings]
        for case in tokenized_cases
    ]


class DecodeLoop:
    def __init__(self, model: steer.Model) -> None:
        threads = {"n_threads": model.config.threads, "n_threads_batch": model.config.threads}
        self.steered_llama, self.clean_llama = (
            llama_cpp.Llama(str(model.path), verbose=False, **threads) for _ in range(2)
        )
        self._zero_vector = steer.ControlVector({1: np.zeros(model.width)})

    def compute_logits(self, llama: llama_cpp.Llama, tokens: list[int]) -> np.ndarray:
        llama.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),)).copy()

    def generate_tokens(
        self, case: TokenizedCase, steering: steer.Steering, max_tokens: int = 32
    ) -> list[int]:
        (steering.vector or self._zero_vector).apply_to(self.steered_llama)
        self.clean_llama.reset()
        input_tokens = self.steered_llama.tokenize(f"{steering.prefix} {case.prompt}".strip().encode())
        tokens = []
        for step in range(max_tokens):
            logits = self.compute_logits(self.steered_llama, input_tokens)
            if steering.cfg != 1:
                clean_logits = self.compute_logits(self.clean_llama, input_tokens)
                logits = clean_logits + steering.cfg * (logits - clean_logits)
            if steering.bias and step < len(case.tokens):
                logits[case.tokens[step]] += BIAS
            if (input_tokens := [int(logits.argmax())]) == [self.steered_llama.token_eos()]:
                break
            tokens += input_tokens
        return tokens
