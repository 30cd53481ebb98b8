"""The families with latent attention, convolutions and Mamba-2, against transformers and against their promises."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from outlast import LLM, InvalidInputError, SamplingParams
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.config import overridden
from outlast.models.families import built_in_path
from outlast.models.registry import describe
from tests.models.layer_kinds import VARIANTS, save
from tests.models.test_invariance import COMMON, JOBS
from tests.support import answer, published, quantizers, run_all
from tests.support.adapters import save_adapter
from tests.support.checkpoints import IS_OLD_TRANSFORMERS, edit_tensors, reference_model
from tests.support.divergence import CHUNKED, FLOAT32_LIMIT, PROMPT, SCORED, divergence, divergence_of, float32_error

pytestmark = pytest.mark.slow

KINDS = ("deepseek_v3", "nemotron_h 3 Ultra", "lfm2_moe")  # one of each kind of layer
TYPES = sorted({variant.split()[0] for variant in VARIANTS})


def cases(names, usual=()):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.exhaustive) for name in names]


def described(config):
    return describe(ModelSource(overridden(config, {}), {}, built_in_path(config["model_type"]), is_dummy=True))[1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_and_its_routing_match_transformers_in_float32(tmp_path, variant):
    assert float32_error(save(tmp_path, variant), reference_model(tmp_path)) < FLOAT32_LIMIT


@pytest.mark.parametrize("variant", cases(VARIANTS, KINDS))
def test_each_family_on_the_native_backend(tmp_path, variant):
    """Rounding flips a few near ties in a router, so this judges by the median."""
    assert divergence(save(tmp_path, variant), average=np.median) < 5e-5


@pytest.mark.parametrize("variant", cases(VARIANTS))
def test_the_names_that_transformers_uses_in_memory(tmp_path, variant):
    reference = reference_model(save(tmp_path, variant))
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert float32_error(tmp_path, reference) < FLOAT32_LIMIT


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        (
            "deepseek_v3",
            ["model.layers.1.mlp.experts.3.gate_proj.weight", "model.layers.1.mlp.gate.e_score_correction_bias"],
        ),
        ("nemotron_h 3 Nano", ["backbone.embeddings.weight", "backbone.layers.1.mixer.experts.3.up_proj.weight"]),
        ("lfm2_moe", ["model.layers.1.feed_forward.experts.3.w1.weight", "model.layers.1.feed_forward.expert_bias"]),
        (
            "granitemoehybrid",
            [f"model.layers.0.block_sparse_moe.{part}.weight" for part in ("input_linear", "router.layer")],
        ),
    ],
)
def test_the_checkpoints_above_have_the_published_names(tmp_path, variant, names):
    save(tmp_path, variant)
    assert set(names) <= load_file(tmp_path / "model.safetensors").keys()


@pytest.mark.parametrize("variant", cases(["deepseek_v3", "nemotron_h 3 Ultra"]))
def test_the_layers_for_multi_token_prediction_are_skipped(tmp_path, variant):
    reference, prefix = (
        reference_model(save(tmp_path, variant)),
        "mtp.layers.0" if "3 " in variant else "model.layers.2",
    )
    edit_tensors(tmp_path, {f"{prefix}.{name}.weight": torch.ones(3) for name in ("eh_proj", "embed_tokens", "norm")})
    assert float32_error(tmp_path, reference) < FLOAT32_LIMIT
    edit_tensors(tmp_path, {"model.layers.7.eh_proj.weight": torch.ones(3)})
    with pytest.raises(ValueError, match=r"unexpected.*layers\.7"):
        LLM(tmp_path)


@pytest.mark.parametrize("variant", cases(VARIANTS, ["deepseek_v3", "nemotron_h 3 Ultra"]))
def test_in_a_batch_on_a_hit_and_through_deaths(tmp_path, faults, new_engine, variant):
    folder = save(tmp_path / "model", variant)
    alone = new_engine(folder, enable_prefix_caching=False, max_num_seqs=1, num_threads=1)
    expected, engine = (
        list(map(answer, run_all(alone, JOBS))),
        new_engine(folder, max_num_batched_tokens=37, num_threads=3),
    )
    for position in (100, 330):
        faults.add("SIGKILL", position=position)
    assert list(map(answer, run_all(engine, JOBS))) == expected
    assert engine.stats().restarts["killed"] == 2
    again = run_all(engine, JOBS)
    assert list(map(answer, again)) == expected
    assert again[0].num_cached_tokens >= (len(again[0].prompt_token_ids) - 8) // 16 * 16


@pytest.mark.parametrize("variant", cases(VARIANTS, ["nemotron_h 3 Ultra", "lfm2_moe"]))
def test_answers_are_the_same_with_draft_tokens(tmp_path, new_engine, variant):
    folder, few = save(tmp_path, variant), {"allowed_token_ids": [5, 6], "temperature": 2, **COMMON}
    jobs = [([5, 6, 7] * 80 + [seed], SamplingParams(seed=seed, **few)) for seed in range(2)]
    plain, drafting = (new_engine(folder, speculation=speculation) for speculation in (False, True))
    assert list(map(answer, run_all(drafting, jobs))) == list(map(answer, run_all(plain, jobs)))
    assert 0 < drafting.stats().accepted_tokens < drafting.stats().drafted_tokens


# Widths that every format can group, and every expert chosen, so that no near tie can fall the other way.
ROUND = {"hidden_size": 192, "intermediate_size": 320, "initializer_range": 0.06, "dtype": torch.float16}
ALL_EXPERTS = {
    "moe_intermediate_size": 128,
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
}
WIDE = {
    "deepseek_v3": ALL_EXPERTS
    | {"kv_lora_rank": 128, "q_lora_rank": 64, "qk_nope_head_dim": 40, "qk_rope_head_dim": 16, "v_head_dim": 32},
    "nemotron_h 3 Ultra": ALL_EXPERTS
    | {"head_dim": 32, "mamba_head_dim": 8, "moe_latent_size": 64, "moe_shared_expert_intermediate_size": 64},
    "lfm2": {"block_multiple_of": 64, "conv_bias": False},
    "granitemoehybrid dense": {
        "intermediate_size": 64,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
    },
}
FORMATS = {
    "gptq": lambda folder: quantizers.as_gptq(folder, desc_act=True, sym=False),
    "awq": quantizers.as_awq,
    "fp8": lambda folder: quantizers.as_fp8(folder, block=(128, 64)),
    "nvfp4": lambda folder: quantizers.as_preset(folder, "NVFP4A16"),
}


def save_wide(folder, variant):
    """Under the names that the tests' quantizers write."""
    save(folder, variant, **ROUND | WIDE[variant])
    tensors = {
        name.replace("backbone.", "model."): each for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("variant", "form"),
    [
        pytest.param(variant, form, marks=() if (variant, form) == ("deepseek_v3", "gptq") else pytest.mark.exhaustive)
        for variant in WIDE
        for form in FORMATS
    ],
)
def test_each_format_matches_its_dequantized_reference(tmp_path, variant, form):
    assert divergence(tmp_path, FORMATS[form](save_wide(tmp_path, variant))) < 5e-4


@pytest.mark.parametrize("variant", cases(WIDE))
@pytest.mark.parametrize(
    ("args", "low", "high"),
    [
        ({"quantization": "int8"}, 3e-6, 2e-3),
        ({"quantization": "int4"}, 2e-4, 0.1),
        ({"kv_cache_dtype": "int8"}, 0, 1e-3),
    ],
    ids=["int8", "int4", "int8 cache"],
)
def test_weights_and_caches_are_rounded_as_they_load(tmp_path, variant, args, low, high):
    assert low < divergence(save_wide(tmp_path, variant), **args) < high


@pytest.mark.exhaustive
def test_granite_with_a_quantized_module_for_each_expert(tmp_path):
    wide = ROUND | WIDE["granitemoehybrid dense"] | {"num_local_experts": 2}
    reference = quantizers.as_gptq(save(tmp_path, "granitemoehybrid", **wide))
    stacks = (f"{at}.block_sparse_moe.{part}_linear" for at in range(3) for part in ("input", "output"))
    edit_tensors(tmp_path, {f"model.layers.{stack}.weight": None for stack in stacks})
    assert divergence(tmp_path, reference) < 5e-5


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("variant", "modules"),
    [
        pytest.param("deepseek_v3", r".*\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj)", marks=pytest.mark.exhaustive),
        pytest.param("lfm2", r".*\.(in_proj|out_proj|q_proj|w1|w2)", marks=pytest.mark.exhaustive),
        pytest.param(
            "granitemoehybrid dense", r".*\.(in_proj|q_proj|input_linear|output_linear)", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_an_adapter_matches_peft(tmp_path, variant, modules):
    folder = save(tmp_path / "model", variant)
    request, adapted = save_adapter(tmp_path / "lora", reference_model(folder), target_modules=modules)
    with LLM(folder, enable_lora=True, **CHUNKED) as llm:
        [result] = llm.generate([PROMPT], SCORED, lora_request=request, use_tqdm=False)
    assert divergence_of(result, adapted, np.median) < 1e-4 < divergence_of(result, reference_model(folder), np.median)


@pytest.mark.exhaustive
def test_an_adapter_of_the_absorbed_matrix_is_refused_by_name(tmp_path):
    folder = save(tmp_path / "model", "deepseek_v3")
    request, _ = save_adapter(tmp_path / "lora", reference_model(folder), target_modules=["kv_b_proj"])
    with LLM(folder, enable_lora=True) as llm, pytest.raises(ValueError, match=r"kv_b_proj.*merge"):
        llm.generate([PROMPT], lora_request=request, use_tqdm=False)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        pytest.param("deepseek-ai--DeepSeek-V3", 671, marks=pytest.mark.exhaustive),
        ("nvidia--Nemotron-H-56B-Base-8K", 56),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.6),
        pytest.param("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", 550, marks=pytest.mark.exhaustive),
    ],
)
def test_a_whole_published_config_has_its_published_size(name, billions):
    model = described(json.loads((published.model_configs() / f"{name}_config.json").read_text()))
    assert sum(weight.size for weight in model.weights()) / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="it has other defaults, and lacks some families")
@pytest.mark.parametrize("model_type", TYPES)
def test_a_constant_that_a_config_leaves_out_is_that_of_transformers(model_type):
    """No tensor's shape would tell."""
    layers = {"lfm2_moe": ["conv", "full_attention"] * 2, "granitemoehybrid": ["mamba", "attention"] * 2}
    given = {"layer_types": layers[model_type]} if model_type in layers else {}
    config = json.loads(AutoConfig.for_model(model_type, num_hidden_layers=4, **given).to_json_string(use_diff=False))
    expected = described(config).outline()
    constants = [
        name for name in config if re.search("eps|rope_[pi]|_act|scal|multipl|position|limit|_group$|_prob", name)
    ]
    assert len(constants) > 2
    assert described({name: value for name, value in config.items() if name not in constants}).outline() == expected


@pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="it lacks some families")
@pytest.mark.parametrize(
    ("model_type", "entry", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 7),
        ("deepseek_v3", "topk_group", 9),
        ("deepseek_v3", "kv_lora_rank", 1024),
        ("glm4_moe_lite", "partial_rotary_factor", 0.5),
        ("nemotron_h", "layers_block_type", ["mamba", "mlp", "mlp", "attention"]),
        ("nemotron_h", "sliding_window", 100),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("nemotron_h", "time_step_limit", [1, 0]),
        ("lfm2", "layer_types", ["sliding_attention"] * 4),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_d_head", 3),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(model_type, entry, value):
    config = overridden(
        json.loads(AutoConfig.for_model(model_type, num_hidden_layers=4).to_json_string(use_diff=False)), {}
    )
    with pytest.raises(InvalidInputError, match=entry):
        described(config | {entry: value})
