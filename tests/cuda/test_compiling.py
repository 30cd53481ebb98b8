"""Compiles models of published widths, with two layers, for each GPU generation."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.random_checkpoints import CONFIGS

pytestmark = pytest.mark.slow

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
NARROW = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 50257}
EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
CASES = {
    "llama": ("llama", {}, {}),
    "gemma in 4 bits": ("gemma", {}, {}),
    "heads of 512, int8": ("llama", NARROW | {"head_dim": 512}, {"dtype": "float16", "quantization": "int8"}),
    "heads of 64": ("llama", NARROW | {"head_dim": 64, "num_attention_heads": 56}, {}),
    "heads of 512, float32": ("llama", NARROW | {"head_dim": 512}, {"dtype": "float32"}),
    "an 8-bit cache": ("gemma", {"quantization_config": None}, {"kv_cache_dtype": "int8"}),
    "gpt-oss": ("gpt-oss", {}, {}),
    "qwen3.5 with experts": ("qwen3.5", EXPERTS | {"layer_types": ["linear_attention", "full_attention"]}, {}),
    "128 experts, whose wide tiles no graph reaches": ("qwen3-moe", {}, {}),
    "latent attention": ("glm-flash", {"mlp_layer_types": None, "n_routed_experts": 8}, {}),
    "mamba-2": ("nemotron", {"layers_block_type": ["mamba", "moe", "attention"], "n_routed_experts": 8}, {}),
    "experts in int4": ("qwen3.5", EXPERTS | {"full_attention_interval": 2}, {"quantization": "int4"}),
}
# Llama and Gemma between them use every kernel. The other shapes target the GPU with the least shared memory.
ON_HOPPER_TOO = ("an 8-bit cache", "qwen3.5 with experts")
TARGETS = [
    pytest.param(case, each, marks=() if (case, each) == ("gemma in 4 bits", 86) else pytest.mark.exhaustive)
    for case in CASES
    for each in (SHARED_BYTES if case in ("llama", "gemma in 4 bits") else [86, 90] if case in ON_HOPPER_TOO else [86])
]


def save_config(folder, name, shape):
    config = CONFIGS[name]().to_dict() | {"num_hidden_layers": 2, "layer_types": None} | shape
    (folder / "config.json").write_text(json.dumps(config))


def compiled(tmp_path, capability, name, shape, args):
    """Checks that every kernel compiles at the start, is in the self-check and fits, and returns them."""
    save_config(tmp_path, name, shape)
    words = [sys.executable, "-m", "tests.cuda.ahead_of_time", tmp_path, str(capability), json.dumps(args)]
    printed = subprocess.check_output(words, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = json.loads(printed)
    assert {"_attend", "_merge", "_add_norm", "_sample"} <= {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["late"] or kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels if not kernel["checked"]] == []
    return kernels


@pytest.mark.parametrize(("case", "capability"), TARGETS)
def test_every_kernel_compiles_at_the_start_and_fits(tmp_path, case, capability):
    compiled(tmp_path, capability, *CASES[case])


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [80, 90])
def test_a_mix_of_weight_formats_compiles(tmp_path, capability):
    formats = {"embed_tokens": "Q6_K", "q_proj": "Q4_K", "o_proj": "FP8 in blocks"}
    formats |= {"gate_proj": "IQ4_XS", "up_proj": "NVFP4", "down_proj": "Q6_K"}
    shape = NARROW | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
    kernels = compiled(tmp_path, capability, "llama", shape | {"moe_intermediate_size": 512}, {"formats": formats})

    def forms(name):
        return {tuple(kernel["form"]) for kernel in kernels if kernel["name"] == name}

    of_experts = {(4, "integer", "table"), (4, "fp8", "table"), (6, "integer", "integer")}
    assert forms("_grouped_matmul") == of_experts
    assert forms("_matmul") == forms("_dequantize") == of_experts | {(4, "integer", "integer"), (8, "float", "e4m3")}
