"""Configs that others wrote, through family selection, the check of their keys, and sizing."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from transformers import MODEL_MAPPING, AutoConfig

from outlast import EngineArgs, InvalidInputError
from outlast.api.resolving import settings
from outlast.common.ipc.worker_config import ModelSource
from outlast.common.machine import memory_file
from outlast.models.config import overridden
from outlast.models.config_check import known_keys, refuse_unread_keys
from outlast.models.families import built_in_path, built_in_types
from outlast.models.registry import describe, has_family
from outlast.worker.loading import loader, sizing
from tests.support.checkpoints import edit_config, reference_model, save_model
from tests.support.divergence import FLOAT32_LIMIT, float32_error
from tests.support.published import config_files
from tests.support.rig import new_progress

pytestmark = pytest.mark.slow

_BILLIONS = re.compile(r"-(\d+(?:\.\d+)?)([BM])(?:-|$)", re.IGNORECASE)


def published(name):
    return json.loads(config_files()[name].read_text())


def check(config):
    refuse_unread_keys(ModelSource(overridden(config, {}), {}, built_in_path(config["model_type"]), is_dummy=True))


def size(folder, name):
    """As `outlast doctor` does, on a machine that holds any model."""
    shutil.copy(path := config_files()[name], folder / "config.json")
    (beside := folder / "hf_quant_config.json").unlink(missing_ok=True)
    if (quantization := path.with_name(f"{name}_hf_quant_config.json")).exists():
        shutil.copy(quantization, beside)
    args = EngineArgs(str(folder), load_format="dummy", model_impl="vllm", backend="native", num_threads=1)
    config, progress = replace(settings.resolve(args).worker, memory_bytes=1 << 43), new_progress()
    _, model = describe(config.model)
    backend = loader.create_backend(config, progress, memory_file("weights"), memory_file("cache"))
    reader = loader.create_reader(config, model, progress, lambda share: None)
    return config, model, sizing.sizes_of(model, config, backend, reader)


def has_many_experts(name):
    config = published(name)
    return any(
        value > 32 for key, value in config.get("text_config", config).items() if key.endswith("_experts") and value
    )


def with_few_experts(config):
    text = config.get("text_config") or config
    text |= {name: min(count, 32) for name, count in text.items() if re.fullmatch("n.*_experts", name) and count}
    return config


@pytest.mark.timeout(900)
@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_is_sized_as_its_name_says_or_refused_by_its_type(tmp_path, large):
    sized = []
    for name in config_files():
        if not has_family(model_type := published(name)["model_type"]):
            with pytest.raises(InvalidInputError, match=model_type):
                size(tmp_path, name)
        elif has_many_experts(name) == large:
            config, model, sizes = size(tmp_path, name)
            parameters = sum(weight.size for weight in model.weights())
            if stated := _BILLIONS.search(name):
                unit = 1e9 if stated[2].upper() == "B" else 1e6
                assert parameters == pytest.approx(float(stated[1]) * unit, rel=0.12), name
            bits = 8 * sizes.weight_bytes / parameters
            assert (4 < bits < 10) if config.model.config["quantization_config"] else (12 < bits < 14), name
            assert sizes.geometry.tokens_held(sizes.blocks) >= config.max_model_len, name
            sized.append(name)
    assert len(sized) > 15


def test_the_readme_names_every_family():
    table = (Path(__file__).parents[2] / "README.md").read_text().partition("| Models | `model_type`")[2]
    assert sorted(re.findall(r"`([\w-]+)`", table.partition("\n\n")[0])) == sorted(built_in_types())


def test_none_with_many_experts_has_a_key_that_is_refused():
    """Sizing them takes minutes."""
    configs = [published(name) for name in config_files() if has_many_experts(name)]
    configs = [config for config in configs if has_family(config["model_type"])]
    assert len(configs) > 15
    for config in configs:
        check(with_few_experts(config))


LLAMA, GEMMA, QWEN = "meta-llama--Meta-Llama-3.1-8B", "nvidia--Gemma-4-31B-IT-NVFP4", "Qwen--Qwen3.5-27B"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def with_entries(name, section, entries):
    config = published(name)
    config.get(section, config).update(entries)
    return config


@pytest.mark.parametrize(
    ("name", "section", "entries", "named"),
    [
        (LLAMA, None, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        (LLAMA, None, {"residual_multiplier": 0.22}, "residual_multiplier"),
        (LLAMA, None, {"attention_multiplier": 1.0}, "attention_multiplier"),
        (LLAMA, None, {"scale_emb": 12}, "scale_emb"),
        (LLAMA, None, {"rotary_dim": 64}, "rotary_dim"),
        (LLAMA, None, {"clip_qkv": 8.0}, "clip_qkv"),
        (LLAMA, None, {"use_qk_norm": True}, "use_qk_norm"),
        (LLAMA, None, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, None, {"no_rope_layers": [1, 0] * 16}, "no_rope_layers"),
        (LLAMA, None, {"is_causal": False}, "is_causal"),
        (LLAMA, None, {"sliding_window": 4096}, "sliding_window"),
        (LLAMA, None, {"layer_types": ["full_attention", "chunked_attention"] * 16}, r"layer_types\[1\]"),
        (LLAMA, None, {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta"),
        (LLAMA, None, {"rope_scaling": {"type": "dynamic", "alpha": 1000.0}}, "rope_scaling.alpha"),
        ("Qwen--Qwen3-8B", None, {"dual_chunk_attention_config": {"chunk_size": 262144}}, "dual_chunk_attention"),
        ("mistralai--Mixtral-8x7B-v0.1", None, {"scoring_func": "sigmoid"}, "scoring_func"),
        ("openai-community--gpt2", None, {"rotary_pct": 0.25}, "rotary_pct"),
        (QWEN, "text_config", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN, "vision_config", {"use_rms_norm": True}, "vision_config.use_rms_norm"),
        (QWEN, None, {"logit_scale": 0.5}, "logit_scale"),
        (
            GEMMA,
            "text_config",
            {"rope_parameters": {"full_attention": {}, "sliding_attention": YARN}},
            "sliding_attention",
        ),
    ],
)
def test_a_key_that_would_change_the_answers_is_refused_by_name(name, section, entries, named):
    with pytest.raises(InvalidInputError, match=f"config.json has .*{named}"):
        check(with_entries(name, section, entries))


@pytest.mark.parametrize("name", [LLAMA, GEMMA, "Qwen--Qwen3-8B"])
def test_keys_that_change_nothing_are_accepted_and_unread(name):
    def outline(config):
        check(config)
        return describe(ModelSource(overridden(config, {}), {}, built_in_path(config["model_type"])))[1].outline()

    of_tools = {"unsloth_fixed": True, "unsloth_version": "2025.1", "_attn_implementation_autoset": True, "notes": "a"}
    of_training = {"gradient_checkpointing": True, "attention_probs_dropout_prob": 0.1, "router_z_loss_coef": 0.001}
    of_training |= {"use_flash_attention_2": True, "attention_softmax_in_fp32": True, "max_grad_norm": 1.0}
    of_generation = {"temperature": 0.6, "top_k": 20, "num_logits_to_keep": 1, "cache_implementation": "hybrid"}
    neutral = {"is_causal": True, "logit_scale": 1.0, "embedding_multiplier": 1, "clip_qkv": None, "use_mrope": False}
    entries = of_tools | of_training | of_generation | neutral | {"position_embedding_type": "rope"}
    assert outline(with_entries(name, "text_config", entries)) == outline(published(name))


@pytest.mark.parametrize(
    ("model_type", "entries"),
    [
        pytest.param("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}, id="Phi-4-mini"),
        pytest.param("gemma2", {"sliding_window_size": 4096, "hidden_act": "gelu"}, id="Gemma 2 9B"),
        pytest.param("gemma3_text", {"_sliding_window_pattern": 6}, id="Gemma 3 270M"),
        pytest.param("mistral", {"activation": "silu", "layer_norm_eps": 1e-6}, id="under a second name"),
        pytest.param("llama", {"sliding_window": 4096, "max_position_embeddings": 4096}, id="a window over all"),
    ],
)
def test_keys_that_say_what_is_computed_anyway(model_type, entries):
    config = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False)) | entries
    check(config)
    name = next(iter(entries))
    if model_type != "gemma3_text":  # there layer_types overrules it
        with pytest.raises(InvalidInputError, match=name):
            check(config | {name: 7})


def test_the_engine_refuses_it_unless_it_is_overridden_or_the_family_is_the_users(tmp_path):
    reference = reference_model(save_model(tmp_path))
    edit_config(tmp_path, logit_scale=0.5)
    with pytest.raises(InvalidInputError, match=r"logit_scale = 0.5, .* llama models.* hf_overrides"):
        settings.resolve(EngineArgs(str(tmp_path)))
    (tmp_path / "mine.py").write_text("from outlast.models import Family\n\nclass Mine(Family): ...")
    for args in ({"hf_overrides": {"logit_scale": None}}, {"model_family": f"{tmp_path}/mine.py:Mine"}):
        assert float32_error(tmp_path, reference, **args) < FLOAT32_LIMIT


def test_yarns_attn_factor_scales_its_own_amplitude(tmp_path):
    """transformers ignores this key, and has attention_factor for the product."""
    reference = reference_model(save_model(tmp_path, "qwen3", rope_scaling=YARN | {"attention_factor": 1.0}))
    assert float32_error(tmp_path, reference, rope_scaling=YARN | {"attn_factor": 0.8782488562869419}) < FLOAT32_LIMIT


# What transformers' model code reads that is of no concern.
_OF_NO_CONCERN = re.compile(
    r"dropout|pdrop|initializer|loss|jitter|^time_step_(min|max|floor)$|^rescale_prenorm"  # training
    r"|^output_|^use_cache|token_(id|index)$|^problem_type|^num_labels|^summary_|^add_cross|mtp|nextn"  # other uses
    r"|^reorder_and_upcast|kernels$|^residual_in_fp32|^num_logits_to_keep"  # how it is computed
    r"|^chunk_size_feed_forward$|^deterministic_flash_attn$|^return_dict$|^is_encoder_decoder$"  # in encoders
    r"|^sinusoidal_pos_embds$|^(hidden_)?dim$"  # what DistilBERT's tensors show
    r"|bias$|_size$|_dims?$|channels$|^tie_word|^n_layer$|_config$"  # what the tensors show
    r"|_experts$|max_position|^layer_types$|^sliding_window$"  # what is read only if another key turns it on
)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", built_in_types())
def test_what_transformers_reads_is_read_or_refused(model_type):
    """This holds a new family to the rule with no test of its own."""
    theirs = AutoConfig.for_model(model_type)
    code = inspect.getsource(inspect.getmodule(MODEL_MAPPING[type(theirs.get_text_config())]))
    config = with_few_experts(overridden(json.loads(theirs.to_json_string(use_diff=False)), {}))
    text = config.get("text_config") or config
    config |= {"mm_tokens_per_image": 49} if model_type == "gemma3" else {}  # its defaults do not fit each other
    for name in (name for name in text if name.startswith("indexer_") and text[name] is None):  # qwen4_exp has none
        text[name] = getattr(AutoConfig.for_model("qwen4_moe_text"), name)
    check(config)
    family, _ = describe(ModelSource(config, {}, built_in_path(model_type), is_dummy=True))

    def is_ignored(name):
        changed = {name: not text[name] if isinstance(text[name], bool) else 3}
        try:
            check(config | ({"text_config": text | changed} if "text_config" in config else changed))
        except InvalidInputError:
            return False
        return True

    used = {name for name in text if re.search(rf"config\.{name}\b", code) and not _OF_NO_CONCERN.search(name)}
    assert used
    assert list(filter(is_ignored, sorted(used - known_keys(getattr(family, "text", family))))) == []
