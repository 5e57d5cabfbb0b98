"""GPT-NeoX and Pythia: a fused QKV projection, with attention and MLP usually in parallel."""

from steer.architectures.converter import GELU_ACTIVATIONS, Config, Converter, Metadata
from steer.arrays import Array


def _build_metadata(config: Config) -> Metadata:
    return {"use_parallel_residual": config.get("use_parallel_residual", True)}


def _group_qkv(name: str, tensor: Array, config: Config) -> Array:
    """GPT-NeoX interleaves Q, K and V per head, whereas llama.cpp expects all of Q, then K, then V."""
    if ".attn_qkv." not in name:
        return tensor
    return tensor.reshape(-1, 3, config["head_dim"], *tensor.shape[1:]).swapaxes(0, 1).reshape(tensor.shape)


CONVERTER = Converter(
    architecture="gptneox",
    model_type="gpt_neox",
    supported_values=frozendict(hidden_act=GELU_ACTIVATIONS),
    build_metadata=_build_metadata,
    transform_tensor=_group_qkv,
    requires_output_weight=True,
)
