"""Phi-1, Phi-1.5 and Phi-2: attention and MLP in parallel."""

from steer.architectures.converter import GELU_ACTIVATIONS, Converter

CONVERTER = Converter(
    architecture="phi2",
    model_type="phi",
    supported_values=frozendict(hidden_act=GELU_ACTIVATIONS, qk_layernorm=(False,)),
    requires_output_weight=True,
)
