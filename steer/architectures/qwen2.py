"""Qwen2 and Qwen2.5: the llama graph with QKV biases."""

from steer.architectures.converter import SILU_ACTIVATIONS, Converter

CONVERTER = Converter(
    architecture="qwen2",
    model_type="qwen2",
    supported_values=frozendict(hidden_act=SILU_ACTIVATIONS),
)
