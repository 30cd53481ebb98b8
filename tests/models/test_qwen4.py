"""Qwen4's sparse attention, hyper-connections and n-gram embeddings, against transformers and their promises."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from outlast import LLM, EngineArgs, InvalidInputError, SamplingParams
from outlast.api.resolving import settings
from outlast.models.registry import describe
from outlast.worker.loading.profiling import profile_models
from tests.models import qwen4
from tests.models import test_vision_families as vision
from tests.models.qwen4 import VARIANTS, WIDE, save
from tests.models.test_invariance import COMMON, JOBS
from tests.models.test_layer_kinds import FORMATS, cases, described
from tests.models.test_published_configs import check
from tests.support import answer, quantizers, run_all
from tests.support.adapters import save_adapter
from tests.support.checkpoints import EOS, edit_config, edit_tensors, reference_model
from tests.support.divergence import (
    CHUNKED,
    FLOAT32_LIMIT,
    PROMPT,
    SCORED,
    divergence,
    divergence_of,
    float32_error,
    largest_error,
)
from tests.support.vision import FAMILIES, save_vision_model

pytestmark = pytest.mark.slow

MOE = "qwen4_exp_text"


@pytest.fixture(autouse=True)
def _ties(monkeypatch):
    qwen4.break_ties_in_order(monkeypatch)


@pytest.fixture
def _with_ends(monkeypatch):
    """An n-gram does not reach back past the end of a text."""
    prompt = [*PROMPT[:9], EOS, 5, *PROMPT[11:50], EOS, EOS, *PROMPT[52:74], 5, *PROMPT[75:]]
    monkeypatch.setattr("tests.support.divergence.PROMPT", prompt)


@pytest.mark.usefixtures("_with_ends")
@pytest.mark.parametrize("model_type", VARIANTS)
def test_each_type_matches_transformers_in_float32_before_and_after_tokens_are_dropped(tmp_path, model_type):
    reference = reference_model(save(tmp_path, model_type))
    assert float32_error(tmp_path, reference) < FLOAT32_LIMIT
    assert float32_error(tmp_path, reference, hf_overrides={"indexer_budget": 40}) > 100 * FLOAT32_LIMIT


@pytest.mark.usefixtures("_with_ends")
@pytest.mark.parametrize("model_type", cases(VARIANTS, ["qwen4_moe_text"]))
def test_each_type_on_the_native_backend(tmp_path, model_type):
    """Rounding flips a few near ties in the indexer, so the second comparison judges by the median."""
    assert divergence(save(tmp_path / "all", model_type, indexer_budget=2048)) < 2e-5
    assert divergence(save(tmp_path / "some", model_type), average=np.median) < 2e-5


@pytest.mark.exhaustive
def test_the_default_budget_and_indexer_with_a_prompt_that_passes_it(tmp_path, monkeypatch):
    defaults = dict.fromkeys(("indexer_budget", "indexer_head_dim", "indexer_n_heads"), ...)
    folder = save(tmp_path, "qwen4_text", max_position_embeddings=4096, **defaults)
    with LLM(folder, max_logprobs=-1) as llm:
        [result] = llm.generate([np.random.default_rng(1).integers(0, 500, 3000).tolist()], SCORED, use_tqdm=False)

    def late(divergences):
        return np.median(divergences[2500:])

    reference = reference_model(folder)
    assert divergence_of(result, reference, late) < 2e-5
    reference.model.layers[1].self_attn.indexer.token_budget = 4096
    assert divergence_of(result, reference, late) > 1e-4


@pytest.mark.exhaustive
def test_the_table_in_shards_and_as_transformers_holds_it(tmp_path):
    reference = reference_model(save(tmp_path, MOE, num_experts=7))
    assert "model.layers.2.ple.ple_embedding.ngram_embedding.shard_4.weight" in load_file(
        tmp_path / "model.safetensors"
    )
    reference.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, {"mtp.fc_hidden.weight": torch.ones(3)})
    assert float32_error(tmp_path, reference) < FLOAT32_LIMIT


def test_hash_constants_that_do_not_follow_from_the_config_are_refused(tmp_path):
    edit_config(save(tmp_path, MOE), seed=1)
    with pytest.raises(InvalidInputError, match="layer_multipliers has other values"):
        settings.resolve(EngineArgs(str(tmp_path)))


@pytest.mark.parametrize("model_type", cases(["qwen4", "qwen4_exp", "qwen4_moe"]))
def test_images(tmp_path, monkeypatch, model_type):
    """Groups of tokens straddle the images' edges, and n-grams see their placeholders."""
    usual, *rest = FAMILIES["qwen3_5"]
    own = VARIANTS[f"{model_type}_text"] | {"rope_parameters": qwen4.ROPE | {"mrope_section": [3, 2, 2]}}
    text = {name: value for name, value in (usual["text_config"] | own).items() if value is not ...}
    monkeypatch.setitem(FAMILIES, model_type, (usual | {"text_config": text}, *rest))
    folder = qwen4.fill_convolutions(save_vision_model(tmp_path, model_type))
    assert vision.divergence(folder, model_type, measure=largest_error, backend="torch") < 2 * FLOAT32_LIMIT

    def median(result, model, **inputs):
        return divergence_of(result, model, np.median, **inputs)

    assert vision.divergence(folder, model_type, measure=median) < 2e-5


@pytest.mark.parametrize("model_type", cases(VARIANTS, [MOE]))
def test_in_a_batch_on_a_hit_and_through_deaths(tmp_path, faults, new_engine, model_type):
    folder = save(tmp_path / "model", model_type, **{} if model_type == "qwen4_text" else {"num_experts": 7})
    alone = new_engine(folder, enable_prefix_caching=False, max_num_seqs=1, num_threads=1, speculation=False)
    expected = list(map(answer, run_all(alone, JOBS)))
    engine = new_engine(folder, max_num_batched_tokens=37, num_threads=3)
    for position in (101, 330):
        faults.add("SIGKILL", position=position)
    assert list(map(answer, run_all(engine, JOBS))) == expected
    assert engine.stats().restarts["killed"] == 2
    again = run_all(engine, JOBS)
    assert list(map(answer, again)) == expected
    assert again[0].num_cached_tokens >= (len(again[0].prompt_token_ids) - 8) // 16 * 16


@pytest.mark.parametrize("model_type", cases(VARIANTS, [MOE]))
def test_rejected_draft_tokens_leave_no_trace(tmp_path, new_engine, model_type):
    folder, few = save(tmp_path, model_type), {"allowed_token_ids": [5, 6], "temperature": 2, **COMMON}
    jobs = [([5, 6, 7] * 20 + [seed], SamplingParams(seed=seed, **few | {"max_tokens": 200})) for seed in range(2)]
    plain, drafting = (new_engine(folder, speculation=speculation) for speculation in (False, True))
    assert list(map(answer, run_all(drafting, jobs))) == list(map(answer, run_all(plain, jobs)))
    assert 0 < drafting.stats().accepted_tokens < drafting.stats().drafted_tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", [*FORMATS, "a table in fp8"])
def test_each_format_matches_its_dequantized_reference(tmp_path, monkeypatch, form):
    every = quantizers._linears

    def with_whole_words(*args):
        """GPTQ and AWQ pack eight outputs together, so their tools skip the gates that have fewer."""
        return {name: linear for name, linear in every(*args).items() if len(linear.weight) % 8 == 0}

    if form in ("gptq", "awq"):
        monkeypatch.setattr(quantizers, "_linears", with_whole_words)
    save(tmp_path, MOE, **WIDE)
    assert divergence(tmp_path, FORMATS.get(form, qwen4.with_fp8_table)(tmp_path)) < 5e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("args", "low", "high"),
    [
        ({"quantization": "int8"}, 3e-6, 2e-3),
        ({"quantization": "int4"}, 2e-4, 0.1),
        ({"kv_cache_dtype": "int8"}, 0, 1e-3),
        ({"backend": "torch", "dtype": "bfloat16", "hf_overrides": {"indexer_budget": 300}}, 1e-6, 5e-3),
    ],
    ids=["int8", "int4", "int8 cache", "bfloat16"],
)
def test_lower_precisions(tmp_path, args, low, high):
    assert low < divergence(save(tmp_path, MOE, **WIDE), **args) < high


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_matches_peft_and_one_of_the_table_is_refused(tmp_path):
    folder = save(tmp_path / "model", MOE)
    modules = r".*\.(q_proj|index_qk_proj|in_proj_z|input_mix_weight_\w+|block_inject_weight|key_proj|value_proj)"
    request, adapted = save_adapter(tmp_path / "lora", reference_model(folder), target_modules=modules)
    of_table, _ = save_adapter(tmp_path / "table", reference_model(folder), target_modules=["ngram_embedding"])
    with LLM(folder, enable_lora=True, **CHUNKED) as llm:
        [result] = llm.generate([PROMPT], SCORED, lora_request=request, use_tqdm=False)
        with pytest.raises(ValueError, match=r"ngram_embedding.*merge"):
            llm.generate([PROMPT], lora_request=of_table, use_tqdm=False)
    assert divergence_of(result, adapted, np.median) < 1e-4 < divergence_of(result, reference_model(folder), np.median)


@pytest.mark.exhaustive
def test_a_model_is_timed_without_its_table(tmp_path):
    """As `outlast doctor` does."""
    args = EngineArgs(save(tmp_path, MOE), load_format="dummy", num_threads=1, max_num_batched_tokens=64)
    config = settings.resolve(args).worker
    assert profile_models(config)[0].decode_rate > 0
    model = describe(config.model)[1]
    assert model.ngram_blocks()[0].table not in model.active_matrices()


def default_config(model_type, **entries):
    moe = {} if model_type == "qwen4_text" else {"ple_layer_ids": [2], "eos_token_id": 1, "num_experts": 16}
    config = AutoConfig.for_model(model_type, num_hidden_layers=4, **moe)
    return json.loads(config.to_json_string(use_diff=False)) | entries


@pytest.mark.parametrize("model_type", ["qwen4_text", "qwen4_moe_text"])
def test_a_constant_that_a_config_leaves_out_is_that_of_transformers(model_type):
    check(config := default_config(model_type))
    constants = "eps|rope|_act|position|hc_|indexer|ngram|seed|ple_[ec]|_prob|gate_type|layer_types"
    fewer = {name: value for name, value in config.items() if not re.search(constants, name)}
    assert described(fewer).outline() == described(config).outline()


@pytest.mark.parametrize(
    ("entry", "value"),
    [
        ("indexer_kv_heads", 2),
        ("indexer_compress_ratio", 32),
        ("indexer_budget", 2047),
        ("indexer_head_dim", 16),
        ("output_gate_type", "gelu"),
        ("hc_count", 1),
        ("layer_types", ["sliding_attention"] * 4),
        ("ple_layer_ids", [5]),
        ("ple_embed_dim", 100),
        ("eos_token_id", None),
        ("ngram_vocab_size_base", 2**30),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(entry, value):
    with pytest.raises(InvalidInputError, match=entry):
        described(default_config("qwen4_moe_text", **{entry: value}))
