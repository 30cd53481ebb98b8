"""Small random checkpoints of Qwen4. No package has a published config, so they start from transformers' defaults."""

import functools
import importlib

import pytest
import torch
from safetensors.torch import load_file

from tests.support import quantizers
from tests.support.checkpoints import (
    DELTA_NET,
    IS_OLD_TRANSFORMERS,
    edit_config,
    edit_tensors,
    reference_model,
    save_model,
)

# A row loses tokens from position 35 on.
DENSE = DELTA_NET | {"hc_lowrank": 19, "indexer_head_dim": 30, "indexer_n_heads": 5, "indexer_budget": 32}
DENSE |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
MOE = DENSE | {"intermediate_size": ..., "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
MOE |= {"shared_expert_intermediate_size": 51, "ngram_vocab_size_base": 300, "split_ngram_parts": 5}
MOE |= {"ple_layer_ids": [3], "ple_embed_dim": 112, "output_gate_type": "sigmoid", "indexer_n_heads": 4}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
VARIANTS = {
    "qwen4_text": DENSE,
    "qwen4_exp_text": MOE | {"rope_parameters": ROPE},
    "qwen4_moe_text": MOE
    | {"ple_layer_ids": [1, 3], "ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": None, "seed": 7}
    | {"ple_conv_kernel_size": 3, "hc_count": 3, "indexer_compress_ratio": 8, "eos_token_id": [5, 1]}
    | {"layer_types": ["linear_attention", "indexed_attention"] * 2, "num_hidden_layers": 4},
}
# Widths that every format can group, and a budget that drops nothing, so that no near tie can fall the other way.
WIDE = {name: value for name, value in quantizers.SHAPE.items() if name != "intermediate_size"}
WIDE |= {"hc_lowrank": 64, "linear_key_head_dim": 16, "linear_value_head_dim": 32, "indexer_head_dim": 32}
WIDE |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "ple_embed_dim": 320}
WIDE |= {"indexer_budget": 2048}


def needs_new_transformers():
    if IS_OLD_TRANSFORMERS:
        pytest.skip("this version of transformers is too old to be the reference")


def break_ties_in_order(monkeypatch):
    """Groups tie when no head scores them above 0. transformers then takes any, unless it is told otherwise."""
    needs_new_transformers()
    for name in ("qwen4", "qwen4_exp", "qwen4_moe"):
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        in_order = functools.partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", in_order)


def fill_convolutions(folder):
    """transformers starts those of the n-gram blocks at zero."""
    stored, random = load_file(f"{folder}/model.safetensors"), torch.Generator().manual_seed(0)
    zeros = {name: tensor for name, tensor in stored.items() if ".ple.conv1d." in name}
    edit_tensors(folder, {name: each.clone().normal_(std=0.3, generator=random) for name, each in zeros.items()})
    return str(folder)


def save(folder, model_type, **overrides):
    needs_new_transformers()
    return fill_convolutions(save_model(folder, model_type, **VARIANTS[model_type] | overrides))


def with_fp8_table(folder):
    """Stores the n-gram table as published FP8 checkpoints do, with one scale for all shards. Returns the reference."""
    stored, scale = load_file(f"{folder}/model.safetensors"), 2.0**-10
    shards = {name: (each / scale).to(torch.float8_e4m3fn) for name, each in stored.items() if ".shard_" in name}
    edit_tensors(folder, {name: each.half() * scale for name, each in shards.items()})
    reference = reference_model(folder)
    edit_tensors(folder, shards | {f"{min(shards).partition('.shard_')[0]}.weight_scale": torch.tensor([scale])})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    return reference
