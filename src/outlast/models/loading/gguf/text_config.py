"""Reads the parts of a transformers config that many architectures have in common, from a GGUF file's metadata."""

import math
from typing import Any, TypeAlias

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors

Entries: TypeAlias = dict[str, Any]

POOLING_ENTRY = "gguf_pooling"  # stands in for the files of sentence-transformers
SIGMOID = 2  # of llama.cpp's gating functions
_MAX_EXPERTS = 4096
_POOLING_MODES = (None, "mean", "cls", "lasttoken", None)  # by pooling_type. The last is a classifier's own
_MAX_LABELS = 1 << 16


def read_decoder(metadata: Metadata, tensors: Tensors, config: Entries, *, has_mlp: bool = True) -> Entries:
    """What the architectures that descend from Llama have in common."""
    entries = read_norms_and_rope(metadata, tensors, config)
    entries["num_key_value_heads"] = metadata.size("attention.head_count_kv", config["num_attention_heads"])
    inner = metadata.size("feed_forward_length", None if has_mlp else 0, low=int(has_mlp))
    return entries | ({"intermediate_size": inner} if inner else {})


def read_norms_and_rope(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("attention.value_length", config["head_dim"])
    rotary_dim = metadata.size("rope.dimension_count", config["head_dim"], high=config["head_dim"])
    return {
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": tensors.any_ends_with("attn_output.bias"),
        "mlp_bias": tensors.any_ends_with("ffn_down.bias"),
        "rope_theta": metadata.number("rope.freq_base", 1e4),
        "partial_rotary_factor": rotary_dim / config["head_dim"],
        "rope_scaling": read_rope_scaling(metadata, config),
    }


def read_rope_scaling(metadata: Metadata, config: Entries) -> Entries | None:
    context_length = config["max_position_embeddings"]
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


def with_longrope(
    metadata: Metadata, entries: Entries, short: list[float], long: list[float], **more: float
) -> Entries:
    if entries["rope_scaling"]:
        metadata.refuse("rope.scaling.factor", "none beside a tensor of RoPE factors")
    return entries | {"rope_scaling": {"rope_type": "longrope", "short_factor": short, "long_factor": long, **more}}


def read_experts(metadata: Metadata, usual_size: int | None = None) -> Entries:
    count = metadata.size("expert_count", high=_MAX_EXPERTS)
    return {
        "num_experts": count,
        "num_experts_per_tok": metadata.size("expert_used_count", high=count),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length", usual_size),
    }


def read_sigmoid_experts(metadata: Metadata) -> Entries:
    """Experts behind DeepSeek-V3's router."""
    metadata.choice("expert_gating_func", SIGMOID)
    entries, groups = read_experts(metadata), metadata.size("expert_group_count", 1, low=0) or 1
    return entries | {
        "n_routed_experts": entries["num_experts"],
        "n_shared_experts": metadata.size("expert_shared_count", low=0),
        "n_group": groups,
        "topk_group": metadata.size("expert_group_used_count", groups, low=0) or groups,
        "norm_topk_prob": metadata.choice("expert_weights_norm", False, True),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1,
    }


def read_pooling(metadata: Metadata, tensors: Tensors) -> Entries:
    """What makes the model embed or classify, if anything does."""
    kind = metadata.size("pooling_type", 0, low=0, high=len(_POOLING_MODES) - 1)
    names = metadata.get("classifier.output_labels", [])  # the converter writes these for some embedders too
    if "cls.output.weight" in tensors:
        if (labels := math.prod(tensors.shape("cls.output.weight")[:-1])) > _MAX_LABELS:
            tensors.refuse(f"its classifier has over {_MAX_LABELS:,} labels")
        is_named = isinstance(names, list) and len(names) == labels
        return {
            "architectures": ["ForSequenceClassification"],
            "num_labels": labels,
            "id2label": {str(index): name for index, name in enumerate(names)} if is_named else None,
            POOLING_ENTRY: {"contrast": [1.0, -1.0] if names == ["yes", "no"] and kind == 4 else []},
        }
    dense = [name for name in ("dense_2", "dense_3") if f"{name}.weight" in tensors]
    metadata.ignore(*(f"{name}_feat_{side}" for name in dense for side in ("in", "out")))
    shapes = {name: tensors.shape(f"{name}.weight") for name in dense}
    layers = [[name, math.prod(shape[:-1]), shape[-1]] for name, shape in shapes.items()]
    return {POOLING_ENTRY: {"mode": _POOLING_MODES[kind], "dense": layers}} if kind or dense else {}


def read_windows(metadata: Metadata, layers: int, usual_period: int, usual_window: int | None = None) -> Entries:
    """The pattern is a flag for each layer, or a period that ends in a layer with full attention."""
    window, key = metadata.size("attention.sliding_window", usual_window, low=0), "attention.sliding_window_pattern"
    if isinstance(metadata.get(key, usual_period), list):
        slides = metadata.sizes(key, layers)
    else:
        slides = [(index + 1) % metadata.size(key, usual_period) for index in range(layers)]
    types = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or None, "layer_types": types}
