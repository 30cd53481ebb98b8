"""LFM2, dense and MoE."""

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import SIGMOID, Entries, read_experts, read_norms_and_rope
from outlast.models.loading.gguf.text_tensors import LAYER, MODEL, name_experts, unfuse_qkv

_MODEL = MODEL | dict.fromkeys(("output_norm", "token_embd_norm"), "model.embedding_norm")
_LAYER = LAYER | {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "ffn_gate_inp": "feed_forward.gate",
}


def _lfm2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = read_norms_and_rope(metadata, tensors, config)
    kv_heads, attends = metadata.size_in_some_layers("attention.head_count_kv", config["num_hidden_layers"])
    return entries | {
        "num_key_value_heads": kv_heads,
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "norm_eps": entries["rms_norm_eps"],
        "intermediate_size": metadata.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": metadata.size("shortconv.l_cache"),
        "conv_bias": tensors.any_ends_with("shortconv.conv.bias"),
    }


def _lfm2moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("expert_gating_func", SIGMOID)
    return {
        **_lfm2(metadata, tensors, config),
        **read_experts(metadata),
        "num_dense_layers": metadata.size("leading_dense_block_count", 0, low=0),
        "use_expert_bias": tensors.any_ends_with("exp_probs_b.bias"),
    }


def _name_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    unfuse_qkv(tensors, old)
    tensors.rename(_LAYER, old, new)
    tensors.move(f"{old}exp_probs_b.bias", f"{new}feed_forward.expert_bias")
    name_experts(config, tensors, old, f"{new}feed_forward.experts.", ("w1", "w3", "w2"))


ARCHITECTURES = {
    "lfm2": Architecture("lfm2", _lfm2, _name_layer, _MODEL),
    "lfm2moe": Architecture("lfm2_moe", _lfm2moe, _name_layer, _MODEL),
}
