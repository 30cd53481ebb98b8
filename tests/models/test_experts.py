"""MoE models with real top-k routing, and their quantized forms."""

import numpy as np
import pytest
import torch

from outlast import LLM
from tests.models.test_families import save
from tests.support.checkpoints import edit_tensors, reference_model
from tests.support.divergence import FLOAT32_LIMIT, divergence, float32_error
from tests.support.quantizers import SHAPE, as_awq, as_compressed_tensors, as_fp8, as_gptq, as_mxfp4

pytestmark = pytest.mark.slow

CHOOSING = {
    "qwen3_moe": {"num_experts": 7},
    "qwen3_5_moe_text": {"num_experts": 7},
    "gemma4_text with experts": {"num_experts": 7},
    "gpt_oss": {"num_local_experts": 7},
}
WIDE = SHAPE | {"moe_intermediate_size": 128}
FORMATS = {
    "gptq": lambda folder: as_gptq(save(folder, "qwen3_moe", **WIDE), desc_act=True, sym=False),
    "awq": lambda folder: as_awq(save(folder, "qwen3_moe", **WIDE)),
    "one expert in 8 bits": lambda folder: as_gptq(
        save(folder, "qwen3_moe", **WIDE), dynamic={"+:.*experts.1.up_proj": {"bits": 8}}
    ),
    "compressed-tensors": lambda folder: as_compressed_tensors(
        save(folder, "qwen3_moe", **WIDE), num_bits=4, group_size=32, symmetric=False, ignore=["re:.*experts.2.*"]
    ),
    "compressed-tensors with its routers": lambda folder: as_compressed_tensors(
        save(folder, "qwen3_moe", **WIDE), strategy="channel", also=["model.layers.0.mlp.gate"]
    ),
    "mxfp4": lambda folder: as_mxfp4(save(folder, "gpt_oss", **SHAPE | {"intermediate_size": 96})),
}


@pytest.mark.parametrize("variant", ["mixtral", "qwen2_moe", "qwen3_next"])
def test_routing_in_float32(tmp_path, variant):
    count = {"num_local_experts" if variant == "mixtral" else "num_experts": 7}
    assert float32_error(tmp_path, reference_model(save(tmp_path, variant, **count))) < FLOAT32_LIMIT


@pytest.mark.parametrize("variant", CHOOSING)
def test_routing_matches_transformers(tmp_path, variant):
    """Rounding in the native kernels flips a few near ties in the router, so they are judged by the median."""
    reference = reference_model(save(tmp_path, variant, **CHOOSING[variant]))
    assert divergence(tmp_path, reference, backend="torch") < 1e-9
    assert divergence(tmp_path, reference, np.median) < 1e-4


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantized_reference(tmp_path, name):
    assert divergence(tmp_path, FORMATS[name](tmp_path)) < 5e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["mixtral", "qwen2_moe", "qwen3_next", "olmo3", "ministral3"])
def test_more_families_in_fp8_and_rounded_as_they_load(tmp_path, variant):
    sizes = WIDE | {"shared_expert_intermediate_size": 64} if "qwen" in variant else SHAPE
    folder = save(tmp_path, variant, **sizes)
    assert 1e-6 < divergence(folder, quantization="int8") < 2e-3 < divergence(folder, quantization="int4") < 0.1
    assert divergence(folder, as_fp8(folder)) < 5e-4


@pytest.mark.parametrize(("quantization", "low", "high"), [("int8", 1e-5, 2e-3), ("int4", 2e-3, 0.1)])
def test_experts_are_rounded_as_they_load(tmp_path, quantization, low, high):
    assert low < divergence(save(tmp_path, "gpt_oss", **SHAPE), quantization=quantization) < high


def test_a_stack_of_another_size_is_refused(tmp_path):
    stack = reference_model(save(tmp_path, "gpt_oss")).model.layers[0].mlp.experts.down_proj
    for experts, message in [(stack[:2], r"lacks .*down_proj\[2\]"), (torch.cat([stack, stack]), "unexpected")]:
        edit_tensors(tmp_path, {"model.layers.0.mlp.experts.down_proj": experts.clone()})
        with pytest.raises(ValueError, match=message):
            LLM(tmp_path)


def test_gpt_oss_in_another_format_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"quant_method.*mxfp4.*gptq"):
        LLM(save(tmp_path, "gpt_oss"), hf_overrides={"quantization_config": {"quant_method": "gptq", "bits": 4}})
