"""Qwen3: the llama graph with an RMS norm on each query and key head."""

from steer.architectures.converter import SILU_ACTIVATIONS, Converter

CONVERTER = Converter(
    architecture="qwen3",
    model_type="qwen3",
    supported_values=frozendict(hidden_act=SILU_ACTIVATIONS),
)
