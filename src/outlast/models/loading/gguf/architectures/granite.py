"""Granite 3 and 4. A Granite 4 without Mamba layers is converted to `granite` or `granitemoe`."""

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.architectures.mamba import name_mamba
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_experts, read_norms_and_rope
from outlast.models.loading.gguf.text_tensors import LAYER, name_experts, name_paired_layer, unfuse_qkv, unpair

_HYBRID_LAYER = LAYER | {
    "ffn_gate_inp": "block_sparse_moe.router",
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}


def _granite(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    kv_heads, attends = metadata.size_in_some_layers("attention.head_count_kv", config["num_hidden_layers"])
    has_rope = metadata.choice("rope.scaling.finetuned", True, False)  # llama.cpp gives the key this meaning here
    entries: Entries = read_norms_and_rope(metadata, tensors, config) | {
        "num_key_value_heads": kv_heads,
        "intermediate_size": metadata.size("feed_forward_length"),
        "attention_multiplier": metadata.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.number("embedding_scale", 0) or 1,
        "residual_multiplier": metadata.number("residual_scale", 0) or 1,
        "logits_scaling": metadata.number("logit_scale", 0) or 1,
    }
    entries |= _feed_forward(metadata, tensors, entries["intermediate_size"])
    metadata.ignore("ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank")
    if has_rope and all(attends) and "num_experts" not in entries:
        return entries | {"model_type": "granite", "intermediate_size": entries["shared_intermediate_size"]}
    return {
        **entries,
        **({} if all(attends) else _mamba(metadata, tensors, config["hidden_size"])),
        "layer_types": ["attention" if each else "mamba" for each in attends],
        "position_embedding_type": "rope" if has_rope else "nope",
    }


def _feed_forward(metadata: Metadata, tensors: Tensors, inner: int) -> Entries:
    shared = metadata.size("expert_shared_feed_forward_length", 0, low=0)
    if not metadata.size("expert_count", 0, low=0):
        metadata.ignore("expert_used_count")
        return {"num_local_experts": 0, "shared_intermediate_size": shared or inner}
    if not shared:
        tensors.refuse("it has experts and no shared MLP, as Granite 3's MoE does")
    experts = read_experts(metadata, inner)
    return experts | {"num_local_experts": experts["num_experts"], "shared_intermediate_size": shared}


def _mamba(metadata: Metadata, tensors: Tensors, hidden: int) -> Entries:
    expand, rest = divmod(metadata.size("ssm.inner_size"), hidden)
    if rest:
        metadata.refuse("ssm.inner_size", f"a multiple of {hidden}")
    return {
        "mamba_expand": expand,
        "mamba_n_heads": metadata.size("ssm.time_step_rank"),
        "mamba_n_groups": metadata.size("ssm.group_count"),
        "mamba_d_state": metadata.size("ssm.state_size"),
        "mamba_d_conv": metadata.size("ssm.conv_kernel"),
        "mamba_proj_bias": tensors.any_ends_with("ssm_in.bias"),
        "mamba_conv_bias": tensors.any_ends_with("ssm_conv1d.bias"),
    }


def _name_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    if config["model_type"] == "granite":
        name_paired_layer(config, tensors, old, new)
        return
    ending = "_shexp" if config["num_local_experts"] else ""
    halves = [tensors.take(f"{old}ffn_{part}{ending}.weight") for part in ("gate", "up")]
    tensors.join(f"{new}shared_mlp.input_linear.weight", halves)
    name_mamba(tensors, old, f"{new}mamba.")
    unfuse_qkv(tensors, old)
    tensors.rename(_HYBRID_LAYER, old, new)
    unpair(tensors, f"{new}self_attn.", config["head_dim"])
    name_experts(config, tensors, old, f"{new}block_sparse_moe.experts.")


ARCHITECTURES = dict.fromkeys(
    ("granite", "granitehybrid", "granitemoe"), Architecture("granitemoehybrid", _granite, _name_layer)
)
