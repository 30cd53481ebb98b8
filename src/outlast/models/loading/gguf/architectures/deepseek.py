"""DeepSeek-V3 and R1, and GLM-4.7-Flash."""

from msgspec.structs import replace

from outlast.common.ipc.worker_config import Conversion, StoredTensor, Swap
from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_rope_scaling, read_sigmoid_experts
from outlast.models.loading.gguf.text_tensors import LAYER, name_experts

_LAYER = LAYER | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}
_V3_EXPERTS, _V3_GROUPS = 256, {"n_group": 8, "topk_group": 4}


def _deepseek2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    if not tensors.any_ends_with("exp_probs_b.bias"):  # GLM's files do not name their gating function
        tensors.refuse("it lacks DeepSeek-V3's router, and may be a DeepSeek-V2")
    heads, rotated = config["num_attention_heads"], metadata.size("rope.dimension_count")
    metadata.choice("attention.head_count_kv", 1, heads)
    # In a file that has the _mla lengths, the plain ones are those of the latent cache.
    key_dim = metadata.size("attention.key_length_mla", config["head_dim"], low=rotated + 1)
    value_dim = metadata.size("attention.value_length_mla", metadata.size("attention.value_length"))
    # The file has a tenth of the second of YaRN's two weights. The published models' first one is the same.
    weight = 10 * metadata.number("rope.scaling.yarn_log_multiplier", 0)
    if (scaling := read_rope_scaling(metadata, config)) and weight:
        scaling |= {"mscale": weight, "mscale_all_dim": weight}
    entries = {
        **read_sigmoid_experts(metadata),
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, low=0),
        "intermediate_size": metadata.size("feed_forward_length"),
        "q_lora_rank": metadata.size("attention.q_lora_rank", 0, low=0) or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": value_dim,
        "attention_bias": tensors.any_ends_with("attn_output.bias"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.number("rope.freq_base", 1e4),
        "rope_scaling": scaling,
    }
    lacks_groups = entries["num_experts"] == _V3_EXPERTS and "expert_group_count" not in metadata  # as early files do
    return entries | (_V3_GROUPS if lacks_groups else {})


def _name_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    if f"{old}attn_kv_b.weight" in tensors:  # ik_llama.cpp's converter writes the halves as well
        tensors.drop(prefixes=(f"{old}attn_k_b.", f"{old}attn_v_b."))
    else:
        _join_halves(config, tensors, old, f"{new}self_attn.kv_b_proj.weight")
    tensors.rename(_LAYER, old, new)
    tensors.move(f"{old}exp_probs_b.bias", f"{new}mlp.gate.e_score_correction_bias")
    name_experts(config, tensors, old, f"{new}mlp.experts.")


def _join_halves(config: Entries, tensors: Tensors, old: str, name: str) -> None:
    """The converter cuts the up projection into a stack of the heads' keys, transposed, and one of their values."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key_dim, value_dim = config["qk_nope_head_dim"], config["v_head_dim"]
    shapes = {f"{old}attn_k_b.weight": (heads, rank, key_dim), f"{old}attn_v_b.weight": (heads, value_dim, rank)}
    for half, shape in shapes.items():
        if tensors.shape(half) != shape:
            tensors.refuse(f"{half} has the shape {list(tensors.shape(half))} instead of {list(shape)}")
    pieces: list[StoredTensor] = []
    for keys, values in zip(*(tensors.slices(half, heads) for half in shapes), strict=True):
        pieces += replace(keys, shape=(key_dim, rank), conversion=Conversion(columns=Swap(rank, key_dim))), values
    tensors.join(name, pieces, (heads * (key_dim + value_dim), rank))


ARCHITECTURES = {"deepseek2": Architecture("deepseek_v3", _deepseek2, _name_layer)}
