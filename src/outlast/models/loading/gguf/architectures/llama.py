"""Llama, and the architectures that differ little from it."""

from functools import partial

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_decoder, read_experts, read_windows, with_longrope
from outlast.models.loading.gguf.text_tensors import LAYER, name_layer, name_paired_layer

_OLMO_LAYER = LAYER | {"post_ffw_norm": "post_feedforward_layernorm"}
_PHI_LAYER = LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def _llama(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("rope.dimension_count", config["head_dim"])
    entries = read_decoder(metadata, tensors, config)
    if window := metadata.size("attention.sliding_window", 0, low=0):
        entries |= {"model_type": "mistral", "sliding_window": window}
    if metadata.size("expert_count", 0, low=0):
        entries |= {"model_type": "mixtral"} | read_experts(metadata, entries["intermediate_size"])
    if "rope_freqs.weight" not in tensors:
        return entries
    # Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with short factors at any length.
    factors = tensors.numbers("rope_freqs.weight", config["head_dim"] // 2)
    always = {"original_max_position_embeddings": 2**31 - 1, "attention_factor": 1.0}
    return with_longrope(metadata, entries, factors, factors, **always)


def _mistral3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = {"sliding_window": None} | _llama(metadata, tensors, config)
    if "attention.temperature_scale" not in metadata:
        return entries
    # The file has only the second of YaRN's two weights.
    weights = {"mscale": 1.0, "mscale_all_dim": metadata.number("rope.scaling.yarn_log_multiplier", 0)}
    growth = {
        "llama_4_scaling_beta": metadata.number("attention.temperature_scale"),
        "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length"),
    }
    return entries | {"model_type": "ministral3", "rope_scaling": (entries["rope_scaling"] or {}) | weights | growth}


def _smollm3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = read_decoder(metadata, tensors, config)
    if "attention.rope_pattern" in metadata:
        entries["no_rope_layers"] = metadata.sizes("attention.rope_pattern", config["num_hidden_layers"])
    return entries


def _olmo2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    """Olmo 3, and OLMo 2, which is the same without windows."""
    entries = read_decoder(metadata, tensors, config) | read_windows(metadata, config["num_hidden_layers"], 4, 0)
    return entries | {"rope_local_base_freq": metadata.number("rope.freq_base_swa", entries["rope_theta"])}


def _phi3(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = read_decoder(metadata, tensors, config)
    entries["sliding_window"] = metadata.size("attention.sliding_window", 0, low=0) or None
    if "rope_factors_long.weight" not in tensors:
        return entries
    pairs = metadata.size("rope.dimension_count", config["head_dim"]) // 2
    return with_longrope(
        metadata,
        entries,
        tensors.numbers("rope_factors_short.weight", pairs),
        tensors.numbers("rope_factors_long.weight", pairs),
        original_max_position_embeddings=metadata.size("rope.scaling.original_context_length"),
        attention_factor=metadata.number("rope.scaling.attn_factor", 1),
    )


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, name_paired_layer),
    "mistral3": Architecture("mistral", _mistral3, name_paired_layer),
    "olmo2": Architecture("olmo3", _olmo2, partial(name_layer, modules=_OLMO_LAYER)),
    "phi3": Architecture("phi3", _phi3, lambda config, tensors, old, new: tensors.rename(_PHI_LAYER, old, new)),
    "smollm3": Architecture("smollm3", _smollm3, name_paired_layer),
}
