"""Qwen4 with experts, as what it adds to Qwen3.5."""

import itertools

from outlast.models.layers.ngrams import USUAL_SEED, odd_multipliers, primes_from
from outlast.models.loading.gguf.architectures import qwen
from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries
from outlast.models.loading.gguf.text_tensors import MODEL

_QWEN35 = qwen.ARCHITECTURES["qwen35moe"]
_TABLE = "per_layer_token_embd.weight"
_READER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_INDEXER = {"q_proj": "q_proj", "k_proj": "k_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_NGRAM_NORMS = ("norm_key", "norm_query", "norm_conv")
_NGRAMS = {"key": "key_proj", "value": "value_proj", "conv1d": "conv1d"} | {name: name for name in _NGRAM_NORMS}


def _read_config(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _QWEN35.read_config(metadata, tensors, config)
    ratio, is_sparse = metadata.size_in_some_layers("attention.compress_ratios", config["num_hidden_layers"])
    if is_sparse != [kind == "full_attention" for kind in entries["layer_types"]]:
        metadata.refuse("attention.compress_ratios", "a ratio in just the layers with attention")
    return entries | {
        "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp knows no other
        "hc_count": metadata.size("hyper_connection.count"),
        "hc_lowrank": metadata.size("hyper_connection.low_rank"),
        "indexer_n_heads": metadata.size("attention.indexer.head_count"),
        "indexer_head_dim": metadata.size("attention.indexer.key_length"),
        "indexer_budget": metadata.size("attention.indexer.top_k"),
        "indexer_compress_ratio": ratio,
        **(_read_ngrams(metadata, tensors, config) if "ple.layers" in metadata else {}),
    }


def _read_ngrams(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    """The file has the hash's constants, and a config has what they follow from."""
    tokens, per_length = metadata.size("ple.ngram_size", low=2, high=16), metadata.size("ple.heads_per_ngram", high=64)
    heads, shape = (tokens - 1) * per_length, tensors.shape(_TABLE)
    sizes = primes_from(metadata.sizes("ple.head_vocab_sizes", heads)[0], heads)
    for key, values in (
        ("ple.head_vocab_sizes", sizes),
        ("ple.head_offsets", (0, *itertools.accumulate(sizes[:-1]))),
        ("ple.layer_multipliers", odd_multipliers(USUAL_SEED, tokens, config["vocab_size"])),
    ):
        if metadata.get(key) != list(values):
            metadata.refuse(key, str(list(values)))
    metadata.ignore("ple.image_token_id")  # the vocabulary has it
    return {
        "ple_layer_ids": [metadata.size("ple.layers", low=0, high=config["num_hidden_layers"] - 1) + 1],
        "ple_embed_dim": heads * metadata.size("embedding_length_per_layer_input", shape[-1]),
        "ple_conv_kernel_size": metadata.size("ple.conv_kernel"),
        "ngram_size": tokens,
        "heads_per_ngram": per_length,
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": shape[0],
        "eos_token_id": metadata.size("ple.eos_token_id", low=0),
    }


def _name_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    _QWEN35.name_layer(config, tensors, old, new)
    for before, after in ((f"{old}hc_attn_", f"{new}attn"), (f"{old}hc_ffn_", f"{new}mlp")):
        parts = {f"{before}down.weight": config["hc_lowrank"], f"{before}inject.weight": config["hc_count"]}
        tensors.unfuse(f"{before}down_inject.weight", parts)
        tensors.rename(_READER | {"inject": "block_inject_weight"}, before, f"{after}_hyper_connection.")
    tensors.rename(_INDEXER, f"{old}indexer.", f"{new}self_attn.indexer.")
    if f"{old}ple_key.weight" in tensors:
        tensors.rename(_NGRAMS, f"{old}ple_", f"{new}ple.")
        tensors.move(_TABLE, f"{new}ple.ple_embedding.ngram_embedding.weight")
        for name in _NGRAM_NORMS:
            tensors.undo(f"{new}ple.{name}.weight", added=1.0)


_MODULES = MODEL | {f"output_hc_{old}": f"model.hyper_connection_mixer.{new}" for old, new in _READER.items()}
ARCHITECTURES = {"qwen4exp": Architecture("qwen4_exp_text", _read_config, _name_layer, _MODULES, folds_norms=True)}
