import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

from benchmarks.accuracy import mean_kl
from outlast import LLM
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.config import overridden
from outlast.models.families import built_in_path
from outlast.models.registry import describe
from tests.support.checkpoints import (
    DELTA_NET,
    GEMMA_4,
    GEMMA_4_UNIFIED,
    IS_OLD_TRANSFORMERS,
    edit_config,
    edit_tensors,
    reference_logprobs,
    reference_model,
    save_model,
)
from tests.support.divergence import FLOAT32_LIMIT, PROMPT, divergence, float32_error
from tests.support.planted import family_with, wrong_epsilon, wrong_gelu

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {"type": "longrope", "short_factor": [1.1] * 6, "long_factor": [1, 1.5, 2, 4, 9, 20.0]}
GEMMA = {"sliding_window": 37, "query_pre_attn_scalar": 11}
NO_HEAD_DIM = {"head_dim": ..., "hidden_size": 108}
GPT2 = NO_HEAD_DIM | {"intermediate_size": ..., "num_key_value_heads": ..., "n_inner": 203}
# Every expert is chosen, since a near tie may fall either way. test_experts.py has them choose.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 51}
GROWING_YARN = YARN | {"original_max_position_embeddings": 40, "rope_theta": 1e6, "factor": 16.0}
GROWING_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
VARIANTS = {
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "llama tied, sharded": {"tie_word_embeddings": True, "max_shard_size": "100KB", "dtype": torch.float16},
    "llama 3.1": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "rope_theta": 5e5},
    "llama linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "num_key_value_heads": 6},
    "llama dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama yarn": {"rope_scaling": YARN},
    "llama with wide heads": {"head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 45},
    "mistral without a window": {"sliding_window": None},
    "qwen2": NO_HEAD_DIM | {"sliding_window": 20, "rope_scaling": YARN | {"beta_fast": 16.0, "attention_factor": 1.3}},
    "qwen2 sliding": NO_HEAD_DIM | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": GEMMA | {"num_hidden_layers": 3, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": NO_HEAD_DIM | {"sliding_window": 70},
    "phi3 long": {
        "head_dim": ...,
        "hidden_size": 96,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_scaling": LONGROPE,
    },
    "gpt2": GPT2,
    "gpt2 scaled by layer": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1], "num_hidden_layers": 3},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT | {"intermediate_size": ...},
    "gemma4_text": GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_text with experts": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 3, "moe_intermediate_size": 45}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3, "sliding_window": 37, "swiglu_limit": 1.5},
    "gemma4_unified_text": GEMMA_4_UNIFIED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "ministral3": {"rope_parameters": GROWING_YARN},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3, "sliding_window": 45},
    "olmo3": {"num_hidden_layers": 5, "sliding_window": 37, "rope_scaling": YARN, "rope_theta": 5e5},
    "qwen2_moe": NO_HEAD_DIM | SHARED_EXPERT | {"mlp_only_layers": [1], "num_hidden_layers": 3},
    "qwen2_moe sliding": NO_HEAD_DIM
    | SHARED_EXPERT
    | {"use_sliding_window": True, "sliding_window": 20, "qkv_bias": False},
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "smollm3": {"num_hidden_layers": 5},
    "smollm3 sliding": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 20},
}
# These differ too little from others to start a worker for each at every change.
RARELY = ("gemma4_unified_text", "mixtral", "qwen2_moe", "qwen2_moe sliding", "smollm3 sliding")
NEEDS_NEW_TRANSFORMERS = ("qwen3_", "qwen2_moe", "gemma4", "gpt_oss", "ministral3", "mixtral")
QUICK = ("llama with biases", "gemma2", "qwen3", "gpt2")


def save(folder, variant, **overrides):
    model_type = variant.split()[0]
    if IS_OLD_TRANSFORMERS and model_type.startswith(NEEDS_NEW_TRANSFORMERS):
        pytest.skip("this version of transformers is too old to be the reference")
    return save_model(folder, model_type, **VARIANTS[variant] | overrides)


def _marks(variant):
    return [] if variant in QUICK else [pytest.mark.slow] + [pytest.mark.exhaustive] * (variant in RARELY)


@pytest.mark.parametrize("variant", [pytest.param(variant, marks=_marks(variant)) for variant in VARIANTS])
def test_each_family_matches_transformers(tmp_path, variant):
    assert divergence(save(tmp_path, variant)) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers_in_float32(tmp_path, variant):
    assert float32_error(save(tmp_path, variant), reference_model(tmp_path)) < FLOAT32_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[] if v in QUICK else pytest.mark.exhaustive) for v in VARIANTS]
)
def test_a_planted_bug_fails_in_float32(tmp_path, variant):
    """The native backend's rounding would hide these bugs."""
    reference, model_type = reference_model(save(tmp_path, variant)), variant.split()[0]
    for bug in (wrong_epsilon, wrong_gelu) if model_type.startswith(("gemma", "gpt2")) else (wrong_epsilon,):
        assert float32_error(tmp_path, reference, model_family=family_with(bug, model_type, tmp_path)) > FLOAT32_LIMIT


@pytest.mark.slow
def test_floats_rounded_to_int8_stay_close(tiny):
    assert 1e-5 < divergence(tiny, quantization="int8") < 2e-3


@pytest.mark.slow
def test_int4_is_closer_than_transformers_with_each_group_rounded_to_its_range(tiny, reference):
    rounded = reference_model(tiny)
    for weight in (each for each in rounded.model.layers.parameters() if each.ndim == 2):
        for group in weight.split(64, dim=1):
            low, high = group.aminmax(dim=1, keepdim=True)
            step = (high - low) / 15
            group.copy_((group / step).round() * step)
    plain = mean_kl(*(reference_logprobs(model, PROMPT).numpy() for model in (reference, rounded)))
    assert plain / 2 < divergence(tiny, quantization="int4") < plain


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float32, 0, 1e-10), ("bfloat16", 1e-6, 2e-3)])
def test_the_torch_backend_keeps_to_its_dtype(tiny, dtype, low, high):
    """A float16 cache alone would put float32 past 1e-8."""
    assert low <= divergence(tiny, backend="torch", dtype=dtype) < high


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["olmo3", "qwen3_next", "ministral3"])
def test_layers_of_their_own_in_bfloat16(tmp_path, variant):
    assert 1e-6 < divergence(save(tmp_path, variant), backend="torch", dtype="bfloat16") < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.exhaustive
def test_gemma_past_the_range_of_float16(tmp_path, backend):
    path = Path(save(tmp_path, "gemma2"), "model.safetensors")
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.layers.0.post_feedforward_layernorm.weight"][5] = 3e5
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    assert divergence(tmp_path, dtype=torch.float16, backend=backend) < 2e-4


@pytest.mark.slow
def test_rope_can_be_overridden_in_the_older_spelling(tiny, tmp_path):
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 500.0}
    assert divergence(tiny, reference_model(save_model(tmp_path, **rope)), **rope) < 1e-5


OLDER_CONFIGS = {
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "qwen2 sliding": {},
    "gemma2": {"hidden_act": "gelu", "hidden_activation": ..., "tie_word_embeddings": ...},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 6},
    "olmo3": {"rope_scaling": YARN, "rope_theta": 5e5},
    "phi3 long": {"rope_scaling": LONGROPE | {"type": "su"}, "partial_rotary_factor": 0.75},
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", OLDER_CONFIGS)
def test_older_spellings_of_the_config(tmp_path, variant):
    reference = reference_model(save(tmp_path, variant))
    edit_config(tmp_path, rope_parameters=..., layer_types=..., **OLDER_CONFIGS[variant])
    assert divergence(tmp_path, reference) < 2e-5


@pytest.mark.slow
def test_a_sparse_config_gets_the_defaults_of_transformers(tmp_path):
    folder = Path(save_model(tmp_path, hidden_size=108, head_dim=18, num_key_value_heads=6))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({name: config[name] for name in ("model_type", *sizes)}))
    assert divergence(folder) < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="it has other defaults, and lacks some families")
@pytest.mark.parametrize("model_type", sorted({*(variant.split()[0] for variant in VARIANTS), "qwen2_vl", "qwen3_vl"}))
def test_a_constant_that_a_config_leaves_out_is_that_of_transformers(model_type):
    """No tensor's shape would tell."""

    def outline(config):
        source = ModelSource(overridden(config, {}), {}, built_in_path(model_type), is_dummy=True)
        return describe(source)[1].outline()

    config = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    (text := config.get("text_config", config)).update(num_hidden_layers=6, num_experts=16, num_local_experts=16)
    expected = outline(config)
    constants = [name for name in text if re.search("eps|rope|_act|activation|capping|scal|position|limit", name)]
    for name in constants:
        del text[name]
    assert len(constants) > 2
    assert outline(config) == expected


@pytest.mark.slow
def test_the_text_model_of_a_gemma_3_with_a_vision_encoder(tmp_path):
    reference = reference_model(save(tmp_path, "gemma3_text"))
    text, path = json.loads((tmp_path / "config.json").read_text()), tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    tensors = {f"language_model.{name}": value for name, value in safetensors.torch.load(path.read_bytes()).items()}
    safetensors.torch.save_file(tensors | {"vision_tower.vision_model.post_layernorm.bias": torch.ones(3)}, path)
    assert divergence(tmp_path, reference) < 2e-5


def test_learned_positions_cannot_be_exceeded(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ValueError, match="2048 positions that the model has learned"):
        LLM(save(tmp_path, "gpt2"), max_model_len=2049)


@pytest.mark.slow
def test_gemma_4_as_it_was_published(tmp_path):
    """With two global entries in its config, keys that no layer uses, and an audio encoder."""
    reference = reference_model(save(tmp_path, "gemma4_text with experts", num_kv_shared_layers=2))
    text = json.loads((tmp_path / "config.json").read_text()) | {"per_layer_config": None, "global_head_dim": 40}
    config = {"model_type": "gemma4", "text_config": text | {"num_global_key_value_heads": 1}, "vision_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    unused = ("model.layers.3.self_attn.k_proj.weight", "model.audio_tower.output_proj.bias")
    edit_tensors(tmp_path, {name: torch.ones(3) for name in unused})
    assert divergence(tmp_path, reference) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mixtral", "qwen3_next"])
def test_experts_by_their_published_names_and_as_transformers_holds_them(tmp_path, variant):
    reference, path = reference_model(save(tmp_path, variant)), tmp_path / "model.safetensors"
    published = "block_sparse_moe.experts.2.w3" if variant == "mixtral" else "mlp.experts.2.up_proj"
    assert f"model.layers.0.{published}.weight" in safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "held")
    (tmp_path / "held").replace(path)
    assert float32_error(tmp_path, reference) < FLOAT32_LIMIT


@pytest.mark.slow
def test_a_head_for_several_tokens_is_skipped(tmp_path):
    reference = reference_model(save(tmp_path, "qwen3_5_text"))
    edit_tensors(tmp_path, {f"mtp.{name}.weight": torch.ones(3) for name in ("fc", "embed_tokens")})
    assert divergence(tmp_path, reference) < 2e-5
