"""GPT-2: learned position embeddings, and Conv1D weights that are stored transposed."""

from steer.architectures.converter import GELU_ACTIVATIONS, Converter

CONVERTER = Converter(
    architecture="gpt2",
    model_type="gpt2",
    supported_values=frozendict(
        hidden_act=GELU_ACTIVATIONS, scale_attn_weights=(True,), scale_attn_by_inverse_layer_idx=(False,)
    ),
    f32_tensors=("position_embd",),
    has_transposed_weights=True,
)
