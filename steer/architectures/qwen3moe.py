"""Qwen3-MoE: Qwen3 with a mixture of experts in every block."""

from steer.architectures.converter import SILU_ACTIVATIONS, Config, Converter, Metadata


def _build_metadata(config: Config) -> Metadata:
    return {
        "expert_count": config.get("num_experts") or config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
    }


CONVERTER = Converter(
    architecture="qwen3moe",
    model_type="qwen3_moe",
    supported_values=frozendict(
        hidden_act=SILU_ACTIVATIONS,
        norm_topk_prob=(True,),
        mlp_only_layers=([],),
        decoder_sparse_step=(1,),
    ),
    build_metadata=_build_metadata,
    f32_tensors=("ffn_gate_inp",),  # the router,
)
