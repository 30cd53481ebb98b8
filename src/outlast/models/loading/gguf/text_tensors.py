"""Maps the tensors of a text model in a GGUF file to those that its family reads."""

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.tensors import SUFFIXES, Tensors
from outlast.models.loading.gguf.text_config import Entries

_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_LAYER = {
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
_GEMMA_LAYER = _LAYER | {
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
_OWN_LAYERS = {
    "gemma2": _GEMMA_LAYER,
    "gemma3": _GEMMA_LAYER,
    "gemma4": _GEMMA_LAYER,
    "gpt-oss": _LAYER | {"ffn_gate_inp": "mlp.router"},
    "phi3": _LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_GPT2 = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}
_GPT2_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_WITH_FOLDED_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")


def name_text_tensors(architecture: str, config: Entries, tensors: Tensors) -> None:
    tensors.drop(suffixes=(".input_scale", ".k_scale", ".v_scale"))  # for quantized activations and KV caches
    tensors.rename(_GPT2 if architecture == "gpt2" else _MODEL)
    for index in range(config["num_hidden_layers"]):
        if architecture == "gpt2":
            tensors.rename(_GPT2_LAYER, f"blk.{index}.", f"h.{index}.")
        else:
            _layer(architecture, config, tensors, f"blk.{index}.", f"model.layers.{index}.")
    if architecture in _WITH_FOLDED_NORMS:
        for name in list(tensors.named):
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                tensors.undo(name, added=1.0)


def _layer(architecture: str, config: Entries, tensors: Tensors, old: str, new: str) -> None:
    is_qwen35 = architecture.startswith("qwen35")
    if is_qwen35 and f"{old}ssm_out.weight" in tensors:
        _delta_net(config, tensors, old, f"{new}linear_attn.")
    elif architecture != "phi3":
        _unfuse_qkv(tensors, old, has_gates=is_qwen35)
    if architecture == "gemma4":
        tensors.move(f"{old}layer_output_scale.weight", f"{new}layer_scalar")
        tensors.move(f"{old}ffn_gate_inp.scale", f"{new}router.scale")
        tensors.move(f"{old}ffn_down_exps.scale", f"{new}router.per_expert_scale")
    tensors.rename(_OWN_LAYERS.get(architecture, _LAYER), old, new)
    if architecture == "llama":  # llama.cpp rotates adjacent pairs, and transformers a head's two halves
        for name in (f"{new}self_attn.{part}_proj{suffix}" for part in "qk" for suffix in SUFFIXES):
            tensors.undo(name, rows=Swap(config["head_dim"] // 2, 2))
    elif architecture == "gpt-oss":
        tensors.move(f"{old}attn_sinks.weight", f"{new}self_attn.sinks")
        _interleaved_experts(config, tensors, old, f"{new}mlp.experts.")
    elif "num_experts" in config:
        _experts(config, tensors, old, f"{new}experts." if architecture == "gemma4" else f"{new}mlp.experts.")


def _unfuse_qkv(tensors: Tensors, old: str, *, has_gates: bool) -> None:
    for suffix in SUFFIXES:
        if (fused := f"{old}attn_qkv{suffix}") in tensors:
            queries = tensors.shape(f"{old}attn_output.weight")[-1] * (2 if has_gates else 1)
            keys = (tensors.shape(fused)[0] - queries) // 2
            tensors.unfuse(fused, {f"{old}attn_{part}{suffix}": queries if part == "q" else keys for part in "qkv"})


def _delta_net(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    """The file has every key head's first value head, then the second ones. transformers groups them by key head."""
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
    if (per_key := heads // key_heads) > 1:
        for name in ("in_proj_qkv.weight", "conv1d.weight"):
            tensors.undo(new + name, rows=Swap(per_key, key_heads, dim, first_value))
        for name in ("in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"):
            tensors.undo(new + name, rows=Swap(per_key, key_heads))
        tensors.undo(f"{new}in_proj_z.weight", rows=Swap(per_key, key_heads, dim))
        tensors.undo(f"{new}out_proj.weight", columns=Swap(per_key, key_heads, dim))


def _experts(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    count, inner = config["num_experts"], config["moe_intermediate_size"]
    tensors.unstack(f"{old}ffn_down_exps.weight", f"{new}{{}}.down_proj.weight", count)
    if (fused := f"{old}ffn_gate_up_exps.weight") not in tensors:
        for part in ("gate", "up"):
            tensors.unstack(f"{old}ffn_{part}_exps.weight", f"{new}{{}}.{part}_proj.weight", count)
        return
    tensors.unstack(fused, f"{new}{{}}.gate_proj.weight", count)
    for gate, up in ((f"{new}{at}.gate_proj.weight", f"{new}{at}.up_proj.weight") for at in range(count)):
        tensors.named[gate], tensors.named[up] = tensors.split(tensors.named[gate], (inner, inner))


def _interleaved_experts(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    """In gpt-oss, the rows of an expert's gate and up projections alternate."""
    count, alternating = config["num_experts"], Swap(2, config["intermediate_size"])
    for suffix, ending in ((".weight", ""), (".bias", "_bias")):
        tensors.unstack(f"{old}ffn_down_exps{suffix}", f"{new}down_proj{ending}[{{}}]", count)
        stacks = (tensors.slices(f"{old}ffn_{part}_exps{suffix}", count) for part in ("gate", "up"))
        for at, pieces in enumerate(zip(*stacks, strict=True)):
            tensors.join(f"{new}gate_up_proj{ending}[{at}]", pieces, rows=alternating)
