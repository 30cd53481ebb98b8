from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from outlast import LLM
from tests.support.checkpoints import edit_config, edit_tensors, save_model
from tests.support.divergence import divergence
from tests.support.quantizers import SHAPE, as_awq, as_compressed_tensors, as_gptq

pytestmark = pytest.mark.slow

MIXED = {
    "+:.*k_proj": {"bits": 8, "group_size": 32},
    "-:.*up_proj": {},
    "+:.*o_proj": {"desc_act": True},
    "+:.*down_proj": {"group_size": 128},
}
W4 = {"num_bits": 4, "group_size": 64}
PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
FORMATS = {
    "gptq": as_gptq,
    "gptq asymmetric, act-order": partial(as_gptq, sym=False, desc_act=True, group_size=32),
    "gptq v2, a short last group": partial(as_gptq, checkpoint_format="gptq_v2", sym=False, group_size=128),
    "gptq 8 bits, per channel": partial(as_gptq, bits=8, sym=False, group_size=-1, desc_act=True),
    "gptq with overrides": partial(as_gptq, dynamic=MIXED),
    "gptq from AutoGPTQ": partial(as_gptq, separate_config=True),
    "gptq with its head": partial(as_gptq, lm_head=True, sym=False),
    "awq": as_awq,
    "W4A16": partial(as_compressed_tensors, **W4, actorder="weight"),
    "W4A16 with exceptions": partial(
        as_compressed_tensors, **W4, ignore=["re:.*v_proj"], others={"re:.*up_proj": {"strategy": "channel"}}
    ),
    "W4A16 with its head and embedding": partial(
        as_compressed_tensors, **W4, also=["lm_head", "model.embed_tokens"], others={"Embedding": W4}
    ),
    "W4A8": partial(as_compressed_tensors, activations=PER_TOKEN, **W4),
    "W4A16 asymmetric": partial(as_compressed_tensors, num_bits=4, group_size=32, symmetric=False),
    "W8A16": partial(as_compressed_tensors, num_bits=8, strategy="channel", symmetric=False),
    "W8A8": partial(as_compressed_tensors, activations=PER_TOKEN, num_bits=8, strategy="channel"),
    "W8A8 per tensor": partial(
        as_compressed_tensors, activations=PER_TOKEN, num_bits=8, strategy="tensor", symmetric=False
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_dequantized_reference(tmp_path, name):
    """Activations of 8 bits are the only loss."""
    reference = FORMATS[name](save_model(tmp_path, **SHAPE))
    assert divergence(tmp_path, reference) < 5e-4


@pytest.mark.parametrize("name", ["gptq with overrides", "W4A16 asymmetric", "W4A16 with its head and embedding"])
@pytest.mark.exhaustive
def test_the_torch_backend_reads_the_same_weights(tmp_path, name):
    reference = FORMATS[name](save_model(tmp_path, **SHAPE))
    assert divergence(tmp_path, reference, backend="torch") < 1e-9


def test_the_named_quantization_must_be_the_checkpoints(tmp_path, tiny):
    reference = as_gptq(save_model(tmp_path, "qwen2", **SHAPE))
    assert divergence(tmp_path, reference, quantization="gptq_marlin") < 5e-4
    for folder, message in [(tmp_path, "the checkpoint is gptq"), (tiny, "the checkpoint is not quantized")]:
        with pytest.raises(ValueError, match=message):
            LLM(folder, quantization="awq")


Q = "model.layers.1.self_attn.q_proj"
DAMAGE = {
    "in act-order": lambda folder: edit_tensors(folder, {f"{Q}.g_idx": (torch.arange(192) % 3).int()}),
    "groups of unequal size": lambda folder: edit_tensors(folder, {f"{Q}.g_idx": torch.zeros(192).int()}),
    "lacks .*q_proj.qzeros": lambda folder: edit_tensors(folder, {f"{Q}.qzeros": None}),
    "unexpected .*q_proj.bias": lambda folder: edit_tensors(folder, {f"{Q}.bias": torch.ones(192)}),
    "groups of 16": lambda folder: edit_tensors(folder, {f"{Q}.scales": torch.ones(12, 192)}),
    "lacks tensors": lambda folder: edit_config(folder, quantization_config=...),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_what_would_be_misread_is_refused(tmp_path, message):
    as_gptq(save_model(tmp_path, **SHAPE))
    DAMAGE[message](tmp_path)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("lacks .*q_proj.weight_zero_point", {f"{Q}.weight_zero_point": None}),
        ("saved uncompressed", {f"{Q}.weight_packed": None, f"{Q}.weight": torch.ones(192, 192)}),
    ],
)
def test_compressed_tensors_that_would_be_misread_are_refused(tmp_path, message, changes):
    as_compressed_tensors(save_model(tmp_path, **SHAPE), **W4, symmetric=False)
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


def test_compressed_tensors_in_act_order(tmp_path):
    """The library no longer writes it, and many published checkpoints have it."""
    reference = as_compressed_tensors(save_model(tmp_path, **SHAPE), **W4)
    words = torch.randperm(192 // 8, generator=torch.Generator().manual_seed(0))
    columns = (8 * words[:, None] + torch.arange(8)).flatten()
    packed = load_file(tmp_path / "model.safetensors")[f"{Q}.weight_packed"]
    edit_tensors(tmp_path, {f"{Q}.weight_packed": packed[:, words], f"{Q}.weight_g_idx": (columns // 64).int()})
    reference.get_submodule(Q).weight[:] = reference.get_submodule(Q).weight[:, columns]
    assert divergence(tmp_path, reference) < 5e-4
