"""Small random checkpoints of the families with latent attention, convolutions and Mamba-2.

DeepSeek's and Nemotron's configs are published ones. No package has the others', so they start from transformers'
defaults.
"""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import published
from tests.support.checkpoints import IS_OLD_TRANSFORMERS, SHAPE, byte_level_tokenizer, save_random

_CUT = {name: value for name, value in SHAPE.items() if name not in ("head_dim", "max_position_embeddings")}
_LATENT = {"kv_lora_rank": 43, "q_lora_rank": 37, "qk_nope_head_dim": 21, "qk_rope_head_dim": 12, "v_head_dim": 19}
_LATENT |= {"num_key_value_heads": 6, "moe_intermediate_size": 45, "n_routed_experts": 24}
_NEMOTRON = {"mamba_num_heads": 16, "mamba_head_dim": 7, "ssm_state_size": 19, "num_hidden_layers": 5}
_NEMOTRON_3 = _NEMOTRON | {"head_dim": 24, "n_routed_experts": 24, "moe_intermediate_size": 45}
_NEMOTRON_3 |= {"moe_shared_expert_intermediate_size": 51}
_LFM2 = {"hidden_size": 108, "num_hidden_layers": 3}
_GRANITE = {"hidden_size": 108, "embedding_multiplier": 12, "attention_multiplier": 0.1}
_GRANITE |= {"residual_multiplier": 0.22, "logits_scaling": 2}
_GRANITE_4 = _GRANITE | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_GRANITE_4 |= {"mamba_n_heads": 6, "mamba_d_state": 19, "shared_intermediate_size": 51}
_PUBLISHED = {
    "deepseek_v3": "deepseek-ai--DeepSeek-V3",
    "deepseek_v3 with whole queries": "deepseek-ai--DeepSeek-V3",
    "nemotron_h": "nvidia--Nemotron-H-56B-Base-8K",
    "nemotron_h 3 Nano": "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron_h 3 Ultra": "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16",
    "nemotron_h with biases": "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
}
VARIANTS = {
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "deepseek_v3 with whole queries": _LATENT
    | {"first_k_dense_replace": 0, "q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    | {"norm_topk_prob": False, "n_shared_experts": 2}
    | {
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
            "original_max_position_embeddings": 4096,
        }
    },
    "glm4_moe_lite": _LATENT,
    "nemotron_h": _NEMOTRON | {"attention_head_dim": 128, "hybrid_override_pattern": "M-M*-"},
    "nemotron_h 3 Nano": _NEMOTRON_3 | {"hybrid_override_pattern": "MEM*E"},
    "nemotron_h 3 Ultra": _NEMOTRON_3
    | {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"], "moe_latent_size": 35}
    | {"time_step_limit": [0.0, 1e38]},  # transformers overflows on the published 1e308
    "nemotron_h with biases": _NEMOTRON_3
    | {"hybrid_override_pattern": "*-MEM", "moe_latent_size": 35, "use_bias": True, "mlp_bias": True}
    | {"use_conv_bias": False, "time_step_limit": [0.01, 0.1]},
    "lfm2": _LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 150, "block_multiple_of": 7, "conv_bias": True},
    "lfm2_moe": _LFM2
    | {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1, "moe_intermediate_size": 45}
    | {"num_experts": 9, "routed_scaling_factor": 1.5},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE_4 | {"intermediate_size": 45, "position_embedding_type": "nope"},
    "granitemoehybrid dense": _GRANITE_4
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
}


def _config(variant, overrides):
    config = {"model_type": variant.split()[0]}
    if variant in _PUBLISHED:
        config = json.loads((published.model_configs() / f"{_PUBLISHED[variant]}_config.json").read_text())
    dropped = ("auto_map", "quantization_config", "torch_dtype", "dtype")
    return {name: value for name, value in config.items() if name not in dropped} | _CUT | VARIANTS[variant] | overrides


def save(folder, variant, *, dtype=torch.bfloat16, **overrides):
    """The tensors get the names of published checkpoints, and a published config keeps its own spelling."""
    if IS_OLD_TRANSFORMERS:
        pytest.skip("this version of transformers is too old to be the reference")
    config = _config(variant, overrides)

    def build():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.normal_(std=0.2)
        return model

    byte_level_tokenizer().save_pretrained(folder)
    save_random(folder, build, dtype=dtype)
    if variant in _PUBLISHED:
        Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)
