"""GGUF files derived from a valid one: other architectures, invalid metadata, shards."""

import gguf
import tiny

_SSM_METADATA = {"conv_kernel": 4, "inner_size": 64, "state_size": 8, "time_step_rank": 4}


def rewrite_model(
    source_path, output_path, *, architecture=None, metadata=None, shapes=None, tensors=None, split=0
):
    """Copy a model. `metadata` sets keys (None drops one), and `shapes` replaces all its tensors."""
    reader = gguf.GGUFReader(source_path)
    source_architecture = reader.get_field("general.architecture").contents()
    target_architecture = architecture or source_architecture
    values = {
        key.replace(f"{source_architecture}.", f"{target_architecture}."): field.contents()
        for key, field in reader.fields.items()
    }
    writer = gguf.GGUFWriter(output_path, target_architecture, split_max_tensors=split)
    add_by_type = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in (values | (metadata or {})).items():
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            add_by_type[type(value)](key, value)
    weights = (
        {name: tiny.generate_weight(name, shape) for name, shape in shapes.items()}
        if shapes
        else {tensor.name: tensor.data for tensor in reader.tensors}
    )
    for name, data in (weights | (tensors or {})).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output_path


def _build_shapes(block_shapes, **extra_shapes):
    shapes = {"token_embd.weight": [tiny.VOCAB_SIZE, 32], "output_norm.weight": [32]} | extra_shapes
    return shapes | {
        f"blk.{layer}.{name}": shape for layer in range(4) for name, shape in block_shapes.items()
    }


def write_plamo2_model(source_path, output_path):
    """Write a model whose graph never adds a control vector."""
    block_shapes = {
        "attn_norm.weight": [32],
        "attn_qkv.weight": [64, 32],
        "attn_q_norm.weight": [4, 8],
        "attn_k_norm.weight": [2, 8],
        "attn_output.weight": [32, 32],
        "post_attention_norm": [32],
        "ffn_norm.weight": [32],
        "ffn_up.weight": [128, 32],
        "ffn_down.weight": [32, 64],
        "post_ffw_norm": [32],
    }
    ssm_shapes = {
        "in.weight": [128, 32],
        "conv1d.weight": [64, 4],
        "x.weight": [80, 64],
        "dt.weight": [4, 64],
        "dt.bias": [4],
        "a": [4],
        "d": [4],
        "out.weight": [32, 64],
        "dt_norm": [64],
        "b_norm": [8],
        "c_norm": [8],
    }
    shapes = {
        name: shape
        for name, shape in _build_shapes(block_shapes).items()
        if not name.startswith(("blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_o"))
    }
    shapes |= {f"blk.0.ssm_{name}": shape for name, shape in ssm_shapes.items()}
    metadata = {f"plamo2.ssm.{key}": value for key, value in (_SSM_METADATA | {"group_count": 0}).items()}
    return rewrite_model(
        source_path,
        output_path,
        architecture="plamo2",
        shapes=shapes,
        metadata=metadata | {"plamo2.attention.head_count_kv": [0, 2, 2, 2]},
    )


def write_mamba_model(source_path, output_path):
    """Write a purely recurrent model."""
    block_shapes = {
        "attn_norm.weight": [32],
        "ssm_in.weight": [128, 32],
        "ssm_conv1d.weight": [64, 4],
        "ssm_conv1d.bias": [64],
        "ssm_x.weight": [20, 64],
        "ssm_dt.weight": [64, 4],
        "ssm_dt.bias": [64],
        "ssm_a": [64, 8],
        "ssm_d": [64],
        "ssm_out.weight": [32, 64],
    }
    return rewrite_model(
        source_path,
        output_path,
        architecture="mamba",
        shapes=_build_shapes(block_shapes),
        # A negative A makes the state decay. Otherwise it overflows on a long sequence.
        tensors={f"blk.{layer}.ssm_a": -abs(tiny.generate_weight("ssm_a", [64, 8])) for layer in range(4)},
        metadata={f"mamba.ssm.{key}": value for key, value in _SSM_METADATA.items()},
    )


def write_bert_model(source_path, output_path):
    """Write an encoder whose metadata does not declare non-causal attention."""
    matrices = {f"attn_{projection}.weight": [32, 32] for projection in ("q", "k", "v", "output")} | {
        "ffn_up.weight": [64, 32],
        "ffn_down.weight": [32, 64],
    }
    norms = {
        f"{name}_norm.{suffix}": [32]
        for name in ("attn_output", "layer_output")
        for suffix in ("weight", "bias")
    }
    shapes = _build_shapes(
        matrices | norms,
        **{"position_embd.weight": [1024, 32], "token_embd_norm.weight": [32], "token_embd_norm.bias": [32]},
    )
    del shapes["output_norm.weight"]
    metadata = {
        "bert.attention.layer_norm_epsilon": 1e-5,
        "bert.attention.head_count_kv": 4,
        "tokenizer.ggml.token_type_count": 2,
    }
    return rewrite_model(source_path, output_path, architecture="bert", shapes=shapes, metadata=metadata)
