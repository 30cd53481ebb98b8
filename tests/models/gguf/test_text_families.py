"""Each text family, through llama.cpp's converter, against transformers on the checkpoint that was converted."""

import json
from unittest import mock

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outlast.models.loading.gguf import reader
from tests.models.test_families import VARIANTS as PLAIN
from tests.models.test_families import YARN
from tests.support.checkpoints import (
    VOCAB_SIZE,
    byte_level_tokenizer,
    edit_config,
    edit_tensors,
    reference_model,
    save_model,
    save_random,
)
from tests.support.converter import convert, fit_to_q8_0, rewrite
from tests.support.divergence import FLOAT32_LIMIT, float32_error
from tests.support.published import config_files
from tests.support.quantizers import as_mxfp4

pytestmark = pytest.mark.slow

BLOCKS = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}
NO_HEAD_DIM = {"head_dim": ..., "hidden_size": 96}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
GEMMA = {"query_pre_attn_scalar": 32}
GEMMA_4 = {"global_head_dim": 64}
# The files lack some settings, which are therefore given their usual values.
VARIANTS = {
    "llama with biases": {},
    "llama 3.1": {"tie_word_embeddings": True},
    "llama linear": {},
    "llama yarn": {},
    "mistral without a window": {},
    "qwen2": NO_HEAD_DIM | {"rope_scaling": YARN | {"beta_fast": 16.0, "attention_factor": 1.3, "truncate": False}},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": {"linear_value_head_dim": 32},
    "qwen3_5_moe_text": EXPERTS | {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 32},
    "gemma4_text with experts": GEMMA_4 | {"moe_intermediate_size": 64},
    "gpt_oss": {"swiglu_limit": 7.0, "num_experts_per_tok": 2},
    "phi3": NO_HEAD_DIM,
    "phi3 long": NO_HEAD_DIM,
    "gpt2": NO_HEAD_DIM | {"intermediate_size": ..., "n_inner": 160, "n_ctx": 2048},
    "ministral3": {},
    "mixtral": {"num_experts_per_tok": 2, "sliding_window": None},
    "olmo3": {},
    "qwen2_moe": NO_HEAD_DIM | EXPERTS | {"mlp_only_layers": [], "shared_expert_intermediate_size": 32},
    "qwen3_next": EXPERTS | {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32},
    "smollm3": {"no_rope_layers": [1, 0, 1, 1, 0]},
}


def save(folder, variant, **overrides):
    save_model(folder, variant.split()[0], **PLAIN[variant] | BLOCKS | VARIANTS[variant] | overrides)
    return fit_to_q8_0(folder)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def assert_matches(path, reference):
    """Reads in the smallest slices, so that these small matrices take several."""
    with mock.patch.multiple(reader, _SLICE_ELEMENTS=1, _STORED_SLICE_ELEMENTS=1):
        assert float32_error(str(path), reference) < 2 * FLOAT32_LIMIT


@pytest.mark.parametrize(
    ("variant", "outtype"),
    [
        pytest.param(
            variant, outtype, marks=() if outtype == "Q8_0" or variant == "gpt_oss" else pytest.mark.exhaustive
        )
        for variant in VARIANTS
        for outtype in ("Q8_0", "F16", "BF16")
    ],
)
def test_each_family_matches_transformers(tmp_path, variant, outtype):
    path = convert(folder := save(tmp_path / "model", variant), tmp_path / "m.gguf", outtype)
    assert set(types_in(path).values()) == {"F32", outtype}
    assert_matches(path, reference_model(folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "meta-llama--Meta-Llama-3.1-8B",
        "Qwen--Qwen3-30B-A3B",
        "Qwen--Qwen3.5-35B-A3B",
        "google--gemma-4-26B-A4B",
        "openai--gpt-oss-20b",
        "mistralai--Mixtral-8x7B-v0.1",
        "HuggingFaceTB--SmolLM3-3B",
    ],
)
def test_a_published_config_before_and_after_the_converter(tmp_path, name):
    """Only its depth, width and vocabulary are cut."""
    published = json.loads(config_files()[name].read_text())
    settings = {key: value for key, value in published.get("text_config", published).items() if "token_id" not in key}
    cuts = {"num_hidden_layers": 6, "layer_types": settings.get("layer_types", [])[:6], "mtp_num_hidden_layers": 0}
    cuts |= {"hidden_size": 256, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 16}
    cuts |= {"num_local_experts": 16, "vocab_size": VOCAB_SIZE, "quantization_config": ...}
    cuts |= {"no_rope_layers": settings.get("no_rope_layers", [])[:6]}
    settings = {key: cuts.get(key, value) for key, value in settings.items() if cuts.get(key) is not ...}
    config = AutoConfig.for_model(**{"head_dim": 128, "pad_token_id": None} | settings)
    byte_level_tokenizer().save_pretrained(tmp_path)
    folder = save_random(tmp_path, lambda: AutoModelForCausalLM.from_config(config))
    reference = reference_model(folder)
    assert float32_error(folder, reference) < 2 * FLOAT32_LIMIT
    assert_matches(convert(folder, tmp_path / "m.gguf", "BF16"), reference)


@pytest.mark.parametrize("variant", ["llama with biases", "qwen3_5_moe_text"])
def test_the_converter_may_fuse_matrices(tmp_path, variant):
    folder = save(tmp_path / "model", variant)
    path = convert(folder, tmp_path / "fused.gguf", "Q8_0", fuse_qkv=True, fuse_gate_up_exps=True)
    assert "blk.1.attn_qkv.weight" in types_in(path)
    assert_matches(path, reference_model(folder))


def test_qwen3_next_as_early_converters_left_it(tmp_path):
    reference = reference_model(folder := save(tmp_path / "model", "qwen3_next"))
    tensors = {f"blk.{at}.attn_{part}.weight": None for at in (0, 2) for part in ("qkv", "gate")}
    tensors |= {f"blk.{at}.ssm_in.weight": reference.model.layers[at].linear_attn.in_proj_qkvz.weight for at in (0, 2)}
    assert_matches(rewrite(convert(folder, tmp_path / "m.gguf"), tmp_path / "early.gguf", tensors=tensors), reference)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    reference = as_mxfp4(folder := save(tmp_path / "model", "gpt_oss"))
    path = convert(folder, tmp_path / "m.gguf", "Q8_0")
    assert set(types_in(path).values()) == {"F32", "Q8_0", "MXFP4"}
    assert_matches(path, reference)


def test_a_file_may_be_split(tmp_path):
    convert(folder := save(tmp_path / "model", "llama 3.1"), tmp_path / "m.gguf", split_max_tensors=8)
    assert_matches(tmp_path / "m-00001-of-00003.gguf", reference_model(folder))


def test_the_layer_for_multi_token_prediction_is_skipped(tmp_path):
    reference = reference_model(folder := save(tmp_path / "model", "qwen3_5_text"))
    edit_config(folder, mtp_num_hidden_layers=1)
    edit_tensors(folder, {"mtp.fc.weight": torch.ones(96, 192), "mtp.layers.0.input_layernorm.weight": torch.ones(96)})
    path = convert(folder, tmp_path / "m.gguf")
    assert "blk.3.attn_norm.weight" in types_in(path)
    assert_matches(path, reference)


def test_a_window_is_used_if_a_llama_file_states_one(tmp_path):
    folder = save(tmp_path / "model", "mistral without a window", sliding_window=45)
    window = {"llama.attention.sliding_window": 45}
    path = rewrite(convert(folder, tmp_path / "m.gguf"), tmp_path / "window.gguf", metadata=window)
    assert_matches(path, reference_model(folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("variant", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_has_its_own_attention_scale(tmp_path, variant, layers):
    folder = save(tmp_path / "model", variant, num_hidden_layers=layers, query_pre_attn_scalar=96 // 6)
    assert float32_error(convert(folder, tmp_path / "m.gguf"), reference_model(folder)) < 10 * FLOAT32_LIMIT


def test_interleaved_experts_may_differ_in_type(tmp_path):
    folder, name = save(tmp_path / "model", "gpt_oss"), "blk.0.ffn_up_exps.weight"
    path = convert(folder, tmp_path / "m.gguf", "Q8_0")
    [up] = [gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors if each.name == name]
    assert_matches(rewrite(path, tmp_path / "mixed.gguf", tensors={name: up}), reference_model(folder))
