"""Builds a text model's transformers config from a GGUF file's metadata."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors

Entries: TypeAlias = dict[str, Any]

_MAX_LAYERS = _MAX_EXPERTS = 4096
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
_INFORMATIVE = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length")


def text_config(architecture: str, metadata: Metadata, tensors: Tensors) -> Entries:
    """Takes the RoPE factors out of `tensors`, and drops the layers for multi-token prediction."""
    blocks = metadata.size("block_count", high=_MAX_LAYERS)
    layers = blocks - metadata.size("nextn_predict_layers", 0, low=0, high=blocks - 1)
    tensors.drop(prefixes=tuple(f"blk.{index}." for index in range(layers, blocks)))
    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    head_dim = metadata.size("attention.key_length", hidden // heads)
    metadata.choice("attention.value_length", head_dim)
    metadata.choice("embedding_length_out", hidden)
    model_type, own_entries = ARCHITECTURES[architecture]
    config = {
        "model_type": model_type,
        "vocab_size": tensors.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    config |= own_entries(metadata, tensors, config)
    metadata.ignore(*_INFORMATIVE)
    metadata.refuse_unread(_NEUTRAL)
    return config


def _decoder(metadata: Metadata, tensors: Tensors, config: Entries, *, has_mlp: bool = True) -> Entries:
    """What the architectures that descend from Llama have in common."""
    entries = _norms_and_rope(metadata, tensors, config)
    entries["num_key_value_heads"] = metadata.size("attention.head_count_kv", config["num_attention_heads"])
    inner = metadata.size("feed_forward_length", None if has_mlp else 0, low=int(has_mlp))
    return entries | ({"intermediate_size": inner} if inner else {})


def _norms_and_rope(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    rotary_dim = metadata.size("rope.dimension_count", config["head_dim"], high=config["head_dim"])
    return {
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors.stored),
        "mlp_bias": any(name.endswith("ffn_down.bias") for name in tensors.stored),
        "rope_theta": metadata.number("rope.freq_base", 1e4),
        "partial_rotary_factor": rotary_dim / config["head_dim"],
        "rope_scaling": _rope_scaling(metadata, config["max_position_embeddings"]),
    }


def _rope_scaling(metadata: Metadata, context_length: int) -> Entries | None:
    kind = metadata.choice("rope.scaling.type", "linear", "yarn", "longrope", "none")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0))
    if kind not in ("linear", "yarn") or factor in (0, 1):
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaling
    scaling |= {
        "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length", context_length),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": metadata.choice("rope.scaling.yarn_truncate", True, False),
    }
    if stated := metadata.number("rope.scaling.yarn_attn_factor", 0):
        # The key holds transformers' attention_factor, or vLLM's attn_factor, which scales YaRN's own one down.
        scaling["attention_factor"] = stated if stated >= 1 else stated * (1 + 0.1 * math.log(max(factor, 1)))
    return scaling


def _longrope(metadata: Metadata, entries: Entries, short: list[float], long: list[float], **more: float) -> Entries:
    if entries["rope_scaling"]:
        metadata.refuse("rope.scaling.factor", "none beside a tensor of RoPE factors")
    return entries | {"rope_scaling": {"rope_type": "longrope", "short_factor": short, "long_factor": long, **more}}


def _experts(metadata: Metadata) -> Entries:
    count = metadata.size("expert_count", high=_MAX_EXPERTS)
    return {
        "num_experts": count,
        "num_experts_per_tok": metadata.size("expert_used_count", high=count),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
    }


def _windows(metadata: Metadata, layers: int, usual_period: int, usual_window: int | None = None) -> Entries:
    """The pattern is a flag for each layer, or a period that ends in a layer with full attention."""
    window, key = metadata.size("attention.sliding_window", usual_window, low=0), "attention.sliding_window_pattern"
    if isinstance(metadata.get(key, usual_period), list):
        slides = metadata.sizes(key, layers)
    else:
        slides = [(index + 1) % metadata.size(key, usual_period) for index in range(layers)]
    types = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or None, "layer_types": types}


def _mrope(metadata: Metadata, *, is_interleaved: bool) -> Entries:
    *sections, unused = metadata.sizes("rope.dimension_sections", 4)
    if unused:
        metadata.refuse("rope.dimension_sections", "three sections")
    return {"mrope_section": sections, "mrope_interleaved": is_interleaved}


def _llama(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("rope.dimension_count", config["head_dim"])
    if metadata.size("expert_count", 0, low=0):
        metadata.refuse("expert_count", "0, as it does not run Mixtral")
    entries = _decoder(metadata, tensors, config)
    if window := metadata.size("attention.sliding_window", 0, low=0):
        entries |= {"model_type": "mistral", "sliding_window": window}
    if "rope_freqs.weight" not in tensors:
        return entries
    # Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with short factors at any length.
    factors = tensors.numbers("rope_freqs.weight", config["head_dim"] // 2)
    always = {"original_max_position_embeddings": 2**31 - 1, "attention_factor": 1.0}
    return _longrope(metadata, entries, factors, factors, **always)


def _phi3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _decoder(metadata, tensors, config)
    entries["sliding_window"] = metadata.size("attention.sliding_window", 0, low=0) or None
    if "rope_factors_long.weight" not in tensors:
        return entries
    pairs = metadata.size("rope.dimension_count", config["head_dim"]) // 2
    return _longrope(
        metadata,
        entries,
        tensors.numbers("rope_factors_short.weight", pairs),
        tensors.numbers("rope_factors_long.weight", pairs),
        original_max_position_embeddings=metadata.size("rope.scaling.original_context_length"),
        attention_factor=metadata.number("rope.scaling.attn_factor", 1),
    )


def _qwen2vl(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return _decoder(metadata, tensors, config) | _mrope(metadata, is_interleaved=False)


def _qwen3vl(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.ignore("n_deepstack_layers")  # the mmproj says which they are
    return _decoder(metadata, tensors, config) | _mrope(metadata, is_interleaved=True)


def _qwen3moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return _decoder(metadata, tensors, config, has_mlp=False) | _experts(metadata) | {"norm_topk_prob": True}


def _qwen35(metadata: Metadata, tensors: Tensors, config: Entries, *, has_mlp: bool = True) -> Entries:
    layers, interval = config["num_hidden_layers"], metadata.size("full_attention_interval", 4)
    has_state = [(index + 1) % interval for index in range(layers)]
    if "attention.recurrent_layers" in metadata:
        has_state = metadata.sizes("attention.recurrent_layers", layers)
    value_heads = metadata.size("ssm.time_step_rank")
    return {
        **_decoder(metadata, tensors, config, has_mlp=has_mlp),
        **_mrope(metadata, is_interleaved=True),
        "layer_types": ["linear_attention" if each else "full_attention" for each in has_state],
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


def _qwen35moe(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    shared = {"shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length")}
    return _qwen35(metadata, tensors, config, has_mlp=False) | _experts(metadata) | shared


def _gemma(metadata: Metadata, tensors: Tensors, config: Entries, layers_of_27b: int) -> Entries:
    """The file lacks the attention's scale. Only the 27B models have an unusual one, and their depth tells them."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _decoder(metadata, tensors, config) | {"query_pre_attn_scalar": scalar}


def _gemma2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _gemma(metadata, tensors, config, 46) | _windows(metadata, config["num_hidden_layers"], 2, 4096)
    metadata.choice("rope.freq_base_swa", metadata.get("rope.freq_base", 1e4))
    return entries | {
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30),
    }


def _gemma3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    return {
        **_gemma(metadata, tensors, config, 62),
        **_windows(metadata, config["num_hidden_layers"], 6, 0),
        "rope_local_base_freq": metadata.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0),
    }


def _gemma4(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    layers, full_dim = config["num_hidden_layers"], config["head_dim"]
    local_dim = metadata.size("attention.key_length_swa")
    metadata.choice("attention.value_length_swa", local_dim)
    metadata.choice("rope.dimension_count_swa", local_dim)
    metadata.choice("rope.dimension_count", full_dim)
    entries = _norms_and_rope(metadata, tensors, config) | _windows(metadata, layers, 6)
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
    experts = _experts(metadata)
    return entries | experts | {"enable_moe_block": True, "top_k_experts": experts["num_experts_per_tok"]}


def _gpt_oss(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _decoder(metadata, tensors, config, has_mlp=False) | _experts(metadata)
    metadata.choice("rope.freq_base_swa", metadata.get("rope.freq_base", 1e4))
    if entries["rope_scaling"] and "rope.scaling.yarn_truncate" not in metadata:  # early files lack the key
        entries["rope_scaling"]["truncate"] = False
    entries["intermediate_size"] = entries.pop("moe_intermediate_size")
    return entries | _windows(metadata, config["num_hidden_layers"], 2)


def _gpt2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("attention.head_count_kv", config["num_attention_heads"])
    metadata.ignore("feed_forward_length")  # the converter assumes the usual one
    return {
        "n_inner": tensors.shape("blk.0.ffn_up.weight")[0],
        "max_position_embeddings": tensors.shape("position_embd.weight")[0],
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
    }


ARCHITECTURES: dict[str, tuple[str, Callable[[Metadata, Tensors, Entries], Entries]]] = {
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "llama": ("llama", _llama),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _decoder),
    "qwen2vl": ("qwen2", _qwen2vl),
    "qwen3": ("qwen3", _decoder),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35moe),
    "qwen3moe": ("qwen3_moe", _qwen3moe),
    "qwen3vl": ("qwen3", _qwen3vl),
}
"""By llama.cpp's name: the text model's model_type, and the function that reads the rest of its config."""
