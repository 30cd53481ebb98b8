"""Qwen2 to Qwen3.5."""

from functools import partial

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.architectures.base import Architecture, ReadConfig
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_decoder, read_experts
from outlast.models.loading.gguf.text_tensors import name_layer, unfuse_qkv

_DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def _mrope(metadata: Metadata, *, is_interleaved: bool) -> Entries:
    *sections, unused = metadata.sizes("rope.dimension_sections", 4)
    if unused:
        metadata.refuse("rope.dimension_sections", "three sections")
    return {"mrope_section": sections, "mrope_interleaved": is_interleaved}


def _qwen2vl(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return read_decoder(metadata, tensors, config) | _mrope(metadata, is_interleaved=False)


def _qwen3vl(metadata: Metadata, tensors: Tensors, config: Entries, text: ReadConfig = read_decoder) -> Entries:
    metadata.ignore("n_deepstack_layers")  # the mmproj says which they are
    return text(metadata, tensors, config) | _mrope(metadata, is_interleaved=True)


def _qwen3moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return read_decoder(metadata, tensors, config, has_mlp=False) | read_experts(metadata) | {"norm_topk_prob": True}


def _qwen2moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    """Early files lack the experts' sizes."""
    routed, shared = (tensors.shape(f"blk.0.ffn_down_{kind}.weight")[-1] for kind in ("exps", "shexp"))
    return {
        **read_decoder(metadata, tensors, config, has_mlp=False),
        **read_experts(metadata, routed),
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length", shared),
        "qkv_bias": any(f"blk.0.attn_{part}.bias" in tensors for part in ("q", "qkv")),
    }


def _hybrid(metadata: Metadata, tensors: Tensors, config: Entries, *, has_mlp: bool = True) -> Entries:
    layers, interval = config["num_hidden_layers"], metadata.size("full_attention_interval", 4)
    has_state = [(index + 1) % interval for index in range(layers)]
    if "attention.recurrent_layers" in metadata:
        has_state = metadata.sizes("attention.recurrent_layers", layers)
    value_heads = metadata.size("ssm.time_step_rank")
    return {
        **read_decoder(metadata, tensors, config, has_mlp=has_mlp),
        "layer_types": ["linear_attention" if each else "full_attention" for each in has_state],
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


def _qwen3next(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    shared = {"shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length")}
    return _hybrid(metadata, tensors, config, has_mlp=False) | read_experts(metadata) | shared


def _name_hybrid_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    if f"{old}ssm_out.weight" in tensors:
        _name_delta_net(config, tensors, old, f"{new}linear_attn.")
    unfuse_qkv(tensors, old, has_gates=True)
    name_layer(config, tensors, old, new)


def _name_delta_net(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    key_heads, heads, dim = (
        config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "value_head_dim")
    )
    first_value = 2 * key_heads * config["linear_key_head_dim"]
    fused = {
        "attn_qkv_gate": {"attn_qkv": first_value + heads * dim, "attn_gate": heads * dim},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    for name, parts in fused.items():
        tensors.unfuse(f"{old}{name}.weight", {f"{old}{part}.weight": rows for part, rows in parts.items()})
    tensors.rename(_DELTA_NET, old, new)
    tensors.move(f"{old}ssm_dt.bias", f"{new}dt_bias")
    tensors.move(f"{old}ssm_a", f"{new}A_log")
    tensors.undo(f"{new}A_log", is_negative_exp=True)
    # Qwen3.5's file has every key head's first value head, then the second ones. transformers groups them by key head.
    if (per_key := heads // key_heads) > 1 and config["model_type"] != "qwen3_next":
        for name in ("in_proj_qkv.weight", "conv1d.weight"):
            tensors.undo(new + name, rows=Swap(per_key, key_heads, dim, first_value))
        for name in ("in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"):
            tensors.undo(new + name, rows=Swap(per_key, key_heads))
        tensors.undo(f"{new}in_proj_z.weight", rows=Swap(per_key, key_heads, dim))
        tensors.undo(f"{new}out_proj.weight", columns=Swap(per_key, key_heads, dim))


ARCHITECTURES = {
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2moe),
    "qwen2vl": Architecture("qwen2", _qwen2vl),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", partial(_qwen3vl, text=_hybrid), _name_hybrid_layer, folds_norms=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", partial(_qwen3vl, text=_qwen3next), _name_hybrid_layer, folds_norms=True
    ),
    "qwen3moe": Architecture("qwen3_moe", _qwen3moe),
    "qwen3next": Architecture("qwen3_next", _qwen3next, _name_hybrid_layer, folds_norms=True),
    "qwen3vl": Architecture("qwen3", _qwen3vl),
    "qwen3vlmoe": Architecture("qwen3_moe", partial(_qwen3vl, text=_qwen3moe)),
}
