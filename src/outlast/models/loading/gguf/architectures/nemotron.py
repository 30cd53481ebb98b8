"""Nemotron-H and Nemotron 3."""

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.architectures.mamba import name_mamba
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_sigmoid_experts
from outlast.models.loading.gguf.text_tensors import name_experts, unfuse_qkv

_MODEL = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f", "output": "lm_head"}
_BLOCK = {
    "attn_norm": "norm",
    "attn_q": "mixer.q_proj",
    "attn_k": "mixer.k_proj",
    "attn_v": "mixer.v_proj",
    "attn_output": "mixer.o_proj",
    "ffn_up": "mixer.up_proj",
    "ffn_down": "mixer.down_proj",
    "ffn_gate_inp": "mixer.gate",
    "ffn_up_shexp": "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


def _nemotron_h(metadata: Metadata, tensors: Tensors, config: Entries, mlp_letter: str = "-") -> Entries:
    blocks, heads = config["num_hidden_layers"], metadata.size("ssm.time_step_rank")
    kv_heads, attends = metadata.size_in_some_layers("attention.head_count_kv", blocks)
    inner, is_mlp = metadata.size_in_some_layers("feed_forward_length", blocks)
    metadata.choice("attention.value_length", config["head_dim"])
    metadata.ignore("rope.dimension_count", "rope.freq_base")  # the model has no positions
    eps = metadata.number("attention.layer_norm_rms_epsilon", 0) or None
    return {
        "hybrid_override_pattern": "".join(
            mlp_letter if is_mlp[at] else "*" if attends[at] else "M" for at in range(blocks)
        ),
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon", eps),
        "mamba_num_heads": heads,
        "mamba_head_dim": metadata.size("ssm.inner_size") // heads,
        "n_groups": metadata.size("ssm.group_count"),
        "ssm_state_size": metadata.size("ssm.state_size"),
        "conv_kernel": metadata.size("ssm.conv_kernel"),
        "use_bias": tensors.any_ends_with("ssm_in.bias"),
        "use_conv_bias": tensors.any_ends_with("ssm_conv1d.bias"),
        "attention_bias": tensors.any_ends_with("attn_output.bias"),
        "mlp_bias": tensors.any_ends_with("ffn_down.bias", "ffn_down_shexp.bias"),
    }


def _nemotron_h_moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return {
        **_nemotron_h(metadata, tensors, config, "E"),
        **read_sigmoid_experts(metadata),
        "moe_shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.size("moe_latent_size", 0, low=0) or None,
    }


def _name_block(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    """The converter reorders queries and keys alike, which changes nothing without RoPE."""
    name_mamba(tensors, old, f"{new}mixer.")
    unfuse_qkv(tensors, old)
    tensors.rename(_BLOCK, old, new)
    tensors.move(f"{old}exp_probs_b.bias", f"{new}mixer.gate.e_score_correction_bias")
    name_experts(config, tensors, old, f"{new}mixer.experts.")


ARCHITECTURES = {
    "nemotron_h": Architecture("nemotron_h", _nemotron_h, _name_block, _MODEL, "backbone.layers"),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h_moe, _name_block, _MODEL, "backbone.layers"),
}
