"""The families with latent attention, convolutions and Mamba-2, through llama.cpp's converter, against transformers."""

from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

from outlast import InvalidInputError
from outlast.models.loading.gguf.header import read_header
from outlast.models.loading.gguf.source import describe_gguf
from tests.models import layer_kinds
from tests.models.gguf.test_text_families import assert_matches, types_in
from tests.support.checkpoints import edit_config, edit_tensors, reference_model
from tests.support.converter import convert, fit_to_q8_0, rewrite
from tests.support.divergence import divergence

pytestmark = pytest.mark.slow

BLOCKS = {"hidden_size": 192, "intermediate_size": 64, "initializer_range": 0.08}
LATENT = {"kv_lora_rank": 96, "q_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 48, "moe_intermediate_size": 32}
NEMOTRON = {"head_dim": 32, "mamba_head_dim": 8, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
GRANITE = {"shared_intermediate_size": 96}
NO_MAMBA = GRANITE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
YARN = {"type": "yarn", "factor": 40, "mscale": 0.7, "mscale_all_dim": 0.7, "original_max_position_embeddings": 4096}
# Each has its variant of `layer_kinds`, the file's architecture, and the usual values of what the file lacks.
VARIANTS = {
    "DeepSeek-V3": ("deepseek_v3", "deepseek2", LATENT),
    "DeepSeek-V3 with whole queries": (
        "deepseek_v3 with whole queries",
        "deepseek2",
        LATENT | {"q_lora_rank": None, "rope_interleave": True, "rope_scaling": YARN},
    ),
    "GLM-4.7-Flash": ("glm4_moe_lite", "deepseek2", LATENT | {"first_k_dense_replace": 1}),
    "LFM2": ("lfm2", "lfm2", {"block_multiple_of": 32, "conv_bias": False}),
    "LFM2 MoE": ("lfm2_moe", "lfm2moe", {"moe_intermediate_size": 32, "routed_scaling_factor": 1.0}),
    "Nemotron-H": ("nemotron_h", "nemotron_h", {"mamba_head_dim": 8}),
    "Nemotron 3 Nano": ("nemotron_h 3 Nano", "nemotron_h_moe", NEMOTRON),
    "Nemotron 3 Ultra": ("nemotron_h 3 Ultra", "nemotron_h_moe", NEMOTRON | {"moe_latent_size": 96}),
    "Nemotron with biases": (
        "nemotron_h with biases",
        "nemotron_h_moe",
        NEMOTRON | {"hybrid_override_pattern": "*EMEM", "moe_latent_size": 96, "time_step_limit": [0.0, 1e38]},
    ),
    "Granite 3": ("granite", "granite", {"attention_bias": True, "mlp_bias": True}),
    "Granite 4": ("granitemoehybrid", "granitehybrid", GRANITE),
    "Granite 4, dense": ("granitemoehybrid dense", "granitehybrid", GRANITE | {"position_embedding_type": "nope"}),
    "Granite 4 without Mamba": ("granitemoehybrid", "granitemoe", NO_MAMBA),
    "Granite 4, dense without Mamba": ("granitemoehybrid dense", "granite", NO_MAMBA),
}
USUAL = ("DeepSeek-V3", "LFM2 MoE", "Nemotron 3 Ultra", "Granite 3", "Granite 4")


def save(folder, name, **overrides):
    variant, _, usual = VARIANTS[name]
    layer_kinds.save(folder, variant, **(overrides := BLOCKS | usual | overrides))
    edit_config(folder, num_nextn_predict_layers=0)
    if variant.startswith("granitemoehybrid"):  # the converter knows only the published spelling
        edit_config(folder, layer_types=(layer_kinds.VARIANTS[variant] | overrides)["layer_types"])
    return fit_to_q8_0(folder)


def save_and_convert(tmp_path, name, outtype="Q8_0", **options):
    """The converter gets config.json as it is written. transformers 5 would give a dense Nemotron experts' entries."""
    reference = reference_model(folder := save(tmp_path / "model", name))
    with mock.patch.object(AutoConfig, "from_pretrained", side_effect=ValueError):
        return convert(folder, tmp_path / "m.gguf", outtype, **options), reference


def described(path):
    return describe_gguf([read_header(path)])


@pytest.mark.parametrize(
    ("name", "outtype"),
    [
        pytest.param(name, outtype, marks=() if name in USUAL and outtype == "Q8_0" else pytest.mark.exhaustive)
        for name in VARIANTS
        for outtype in ("Q8_0", "BF16")
    ],
)
def test_each_family_matches_transformers(tmp_path, name, outtype):
    path, reference = save_and_convert(tmp_path, name, outtype)
    assert read_header(path).metadata["general.architecture"] == VARIANTS[name][1]
    assert set(types_in(path).values()) == {"F32", outtype}
    assert_matches(path, reference)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "DeepSeek-V3" else pytest.mark.exhaustive) for name in USUAL]
)
def test_on_the_native_backend(tmp_path, name):
    """Rounding flips a few near ties in a router, so this judges by the median."""
    assert divergence(*save_and_convert(tmp_path, name), average=np.median) < 2e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["LFM2 MoE", "Nemotron 3 Nano", "Granite 4"])
def test_the_converter_may_fuse_matrices(tmp_path, name):
    path, reference = save_and_convert(tmp_path, name, fuse_qkv=True)
    assert any("attn_qkv" in each for each in types_in(path))
    assert_matches(path, reference)


@pytest.mark.parametrize("keeps_halves", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_deepseek_as_early_converters_and_ik_llama_cpp_left_it(tmp_path, keeps_halves):
    """These have the up projection whole and the heads' own lengths, and do not state V3's groups of experts."""
    folder = save(tmp_path / "model", "DeepSeek-V3", n_routed_experts=256)
    reference, path = reference_model(folder), convert(folder, tmp_path / "m.gguf", "Q8_0")
    tensors = {} if keeps_halves else {f"blk.{at}.attn_{part}_b.weight": None for at in range(2) for part in "kv"}
    for at, layer in enumerate(reference.model.layers):
        tensors[f"blk.{at}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight
    metadata = {"attention.key_length": 32 + 12, "attention.value_length": 48, "attention.head_count_kv": 6}
    metadata |= dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"])
    metadata |= dict.fromkeys(["expert_group_count", "expert_group_used_count"])
    metadata = {f"deepseek2.{key}": value for key, value in metadata.items()}
    assert_matches(rewrite(path, tmp_path / "early.gguf", metadata=metadata, tensors=tensors), reference)


@pytest.mark.exhaustive
def test_the_halves_of_the_up_projection_may_differ_in_type(tmp_path):
    """They do in most of llama-quantize's mixes, since the keys' rows are too short for a K-quant."""
    (path, reference), name = save_and_convert(tmp_path, "GLM-4.7-Flash"), "blk.0.attn_v_b.weight"
    [values] = [each for each in gguf.GGUFReader(path).tensors if each.name == name]
    tensors = {name: gguf.dequantize(values.data, values.tensor_type)}
    assert_matches(rewrite(path, tmp_path / "mixed.gguf", tensors=tensors), reference)


@pytest.mark.exhaustive
def test_lfm2_as_early_converters_named_its_last_norm(tmp_path):
    path, reference = save_and_convert(tmp_path, "LFM2")
    names = {"output_norm.weight", "token_embd_norm.weight"}
    [used] = names & types_in(path).keys()
    tensors = dict.fromkeys(names, reference.model.embedding_norm.weight) | {used: None}
    assert_matches(rewrite(path, tmp_path / "other.gguf", tensors=tensors), reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "copies", "blocks"),
    [
        ("GLM-4.7-Flash", {"model.layers.1.": "model.layers.2."}, 3),
        ("Nemotron 3 Nano", {"backbone.layers.3.": "mtp.layers.0.", "backbone.layers.4.": "mtp.layers.1."}, 6),
    ],
)
def test_the_layer_for_multi_token_prediction_is_skipped(tmp_path, name, copies, blocks):
    reference = reference_model(folder := save(tmp_path / "model", name))
    stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    extra = {key.replace(old, new): stored[key].clone() for old, new in copies.items() for key in stored if old in key}
    edit_tensors(folder, extra | {f"{min(copies.values())}eh_proj.weight": torch.ones(192, 384)})
    edit_config(folder, num_nextn_predict_layers=1)
    path = convert(folder, tmp_path / "m.gguf")
    assert f"blk.{blocks - 1}.nextn.eh_proj.weight" in types_in(path)
    assert_matches(path, reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "error"),
    [
        ("DeepSeek-V3", {"expert_gating_func": None}, {"blk.1.exp_probs_b.bias": None}, "DeepSeek-V2"),
        ("DeepSeek-V3", {"expert_gating_func": 1}, {}, "expert_gating_func"),
        ("DeepSeek-V3", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("DeepSeek-V3", {}, {"blk.0.attn_k_b.weight": np.ones((6, 32, 96))}, r"attn_k_b.*\[6, 96, 32\]"),
        ("LFM2", {"attention.sliding_window": 30}, {}, "sliding_window"),
        ("Nemotron-H", {"feed_forward_length": [0, 64, 0, 0, 32]}, {}, "feed_forward_length.*same size"),
        ("Granite 4 without Mamba", {"expert_shared_feed_forward_length": None}, {}, "no shared MLP"),
    ],
)
def test_a_relative_that_computes_something_else_is_refused(tmp_path, name, metadata, tensors, error):
    path, _ = save_and_convert(tmp_path, name)
    metadata = {f"{VARIANTS[name][1]}.{key}": value for key, value in metadata.items()}
    with pytest.raises(InvalidInputError, match=error):
        described(rewrite(path, tmp_path / "other.gguf", metadata=metadata, tensors=tensors))
