"""Gemma 2 to 4, and EmbeddingGemma."""

import math

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import (
    Entries,
    read_decoder,
    read_experts,
    read_norms_and_rope,
    read_windows,
)
from outlast.models.loading.gguf.text_tensors import (
    LAYER,
    MODEL,
    name_experts,
    unfuse_qkv,
)

_MODEL = MODEL | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER = LAYER | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}


def _gemma(metadata: Metadata, tensors: Tensors, config: Entries, layers_of_27b: int) -> Entries:
    """The file lacks the attention's scale. Only the 27B models have an unusual one, and their depth tells them."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return read_decoder(metadata, tensors, config) | {"query_pre_attn_scalar": scalar}


def _gemma2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _gemma(metadata, tensors, config, 46) | read_windows(metadata, config["num_hidden_layers"], 2, 4096)
    metadata.choice("rope.freq_base_swa", metadata.get("rope.freq_base", 1e4))
    return entries | {
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30),
    }


def _gemma3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return {
        **_gemma(metadata, tensors, config, 62),
        **read_windows(metadata, config["num_hidden_layers"], 6, 0),
        "rope_local_base_freq": metadata.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0),
    }


def _embedding(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("attention.causal", False)
    return _gemma3(metadata, tensors, config) | {"use_bidirectional_attention": True}


def _gemma4(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    layers, full_dim = config["num_hidden_layers"], config["head_dim"]
    local_dim = metadata.size("attention.key_length_swa")
    metadata.choice("attention.value_length_swa", local_dim)
    metadata.choice("rope.dimension_count_swa", local_dim)
    metadata.choice("rope.dimension_count", full_dim)
    entries = read_norms_and_rope(metadata, tensors, config) | read_windows(metadata, layers, 6)
    is_full = [each == "full_attention" for each in entries["layer_types"]]
    kv_heads, inner = metadata.sizes("attention.head_count_kv", layers), metadata.sizes("feed_forward_length", layers)
    # The frequencies that do not rotate are stored as huge divisors.
    divisors = tensors.numbers("rope_freqs.weight", full_dim // 2)
    rotated = divisors.count(1)
    if min(divisors[rotated:], default=math.inf) < 1e20 or entries["rope_scaling"] or not is_full[-1]:
        tensors.refuse("its RoPE scaling or its last layer is not that of Gemma 4")
    entries |= {
        "head_dim": local_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": full_dim if is_full[index] else local_dim, "num_key_value_heads": kv_heads[index]}
            for index in range(layers)
        },
        "attention_k_eq_v": any(
            f"blk.{index}.attn_k.weight" in tensors and f"blk.{index}.attn_v.weight" not in tensors
            for index in range(layers)
        ),
        "num_kv_shared_layers": metadata.size("attention.shared_kv_layers", 0, low=0, high=layers - 1),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input", 0, low=0),
        "partial_rotary_factor": 2 * rotated / full_dim,
        "rope_scaling": {"rope_type": "proportional"},
        "rope_local_base_freq": metadata.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0),
    }
    if "per_layer_token_embd.weight" in tensors:
        entries["vocab_size_per_layer_input"] = tensors.shape("per_layer_token_embd.weight")[0]
    if "blk.0.ffn_gate_inp.weight" not in tensors:
        metadata.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
        return entries
    experts = read_experts(metadata)
    return entries | experts | {"enable_moe_block": True, "top_k_experts": experts["num_experts_per_tok"]}


def _name_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    unfuse_qkv(tensors, old)
    tensors.move(f"{old}layer_output_scale.weight", f"{new}layer_scalar")
    tensors.move(f"{old}ffn_gate_inp.scale", f"{new}router.scale")
    tensors.move(f"{old}ffn_down_exps.scale", f"{new}router.per_expert_scale")
    tensors.rename(_LAYER, old, new)
    name_experts(config, tensors, old, f"{new}experts.")


ARCHITECTURES = {
    "gemma-embedding": Architecture("gemma3_text", _embedding, _name_layer, folds_norms=True),
    "gemma2": Architecture("gemma2", _gemma2, _name_layer, folds_norms=True),
    "gemma3": Architecture("gemma3_text", _gemma3, _name_layer, folds_norms=True),
    "gemma4": Architecture("gemma4_text", _gemma4, _name_layer, _MODEL),
}
