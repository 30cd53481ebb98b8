"""Gives the tensors that many architectures have in common the names that their families read."""

from collections.abc import Mapping, Sequence

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.tensors import SUFFIXES, Tensors
from outlast.models.loading.gguf.text_config import Entries

MODEL = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
POOLING = {"cls.output": "score", "dense_2": "dense_2", "dense_3": "dense_3"}
LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


def name_layer(config: Entries, tensors: Tensors, old: str, new: str, modules: Mapping[str, str] = LAYER) -> None:
    """A layer like Llama's, with or without experts. `old` and `new` are the prefixes of its tensors' names."""
    unfuse_qkv(tensors, old)
    tensors.rename(modules, old, new)
    name_experts(config, tensors, old, f"{new}mlp.experts.")


def name_paired_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    """A layer of an architecture for which llama.cpp rotates adjacent pairs."""
    name_layer(config, tensors, old, new)
    unpair(tensors, f"{new}self_attn.", config["head_dim"])


def unpair(tensors: Tensors, attention: str, head_dim: int) -> None:
    """Reorders queries and keys from adjacent pairs to the two halves of a head, which transformers rotates."""
    for name in (f"{attention}{part}_proj{suffix}" for part in "qk" for suffix in SUFFIXES):
        tensors.undo(name, rows=Swap(head_dim // 2, 2))


def unfuse_qkv(tensors: Tensors, old: str, *, has_gates: bool = False) -> None:
    for suffix in SUFFIXES:
        if (fused := f"{old}attn_qkv{suffix}") in tensors:
            queries = tensors.shape(f"{old}attn_output.weight")[-1] * (2 if has_gates else 1)
            keys = (tensors.shape(fused)[0] - queries) // 2
            tensors.unfuse(fused, {f"{old}attn_{part}{suffix}": queries if part == "q" else keys for part in "qkv"})


def name_experts(
    config: Entries,
    tensors: Tensors,
    old: str,
    new: str,
    modules: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    if "num_experts" not in config:
        return
    count, inner = config["num_experts"], config["moe_intermediate_size"]
    gate, up, down = (f"{new}{{}}.{module}.weight" for module in modules)
    tensors.unstack(f"{old}ffn_down_exps.weight", down, count)
    if (fused := f"{old}ffn_gate_up_exps.weight") not in tensors:
        tensors.unstack(f"{old}ffn_gate_exps.weight", gate, count)
        tensors.unstack(f"{old}ffn_up_exps.weight", up, count)
        return
    tensors.unstack(fused, gate, count)
    for first, second in ((gate.format(at), up.format(at)) for at in range(count)):
        tensors.named[first], tensors.named[second] = tensors.split(tensors.named[first], (inner, inner))
