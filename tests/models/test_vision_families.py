import json
import shutil

import pytest
import safetensors.torch
import torch

from outlast import LLM, EngineArgs, SamplingParams
from outlast.api.resolving import settings
from outlast.models.loading.lora import AdapterFiles, identify_adapter
from outlast.models.registry import describe
from tests.models.test_families import GROWING_YARN
from tests.support import answer, run_all
from tests.support.checkpoints import VOCAB_SIZE, edit_config, edit_tensors, reference_logprobs
from tests.support.divergence import FLOAT32_LIMIT, SCORED, divergence_of, float32_error, largest_error
from tests.support.planted import family_with, wrong_epsilon, wrong_gelu
from tests.support.published import config_files
from tests.support.quantizers import as_fp8
from tests.support.vision import (
    FAMILIES,
    REAL_VISION_MODEL,
    disc,
    noise,
    reference_inputs,
    save_vision_model,
    vision_reference,
    with_image_mask,
)

pytestmark = pytest.mark.slow

IMAGES = [noise(200, 120), noise(60, 290, 1), noise(40, 40, 2)]
PARAMS = SCORED.clone()
PARAMS.logit_bias = dict.fromkeys(range(4, 8), -100)  # transformers would look for another image


def divergence(folder, model_type, model=None, options=None, reference_options=None, measure=divergence_of, **args):
    """Chunks of 13 tokens end inside each image. Gemma 4 needs room for a whole one."""
    text = "Look: {0} and then {0}{0} at last.".format(FAMILIES[model_type][3])
    with LLM(folder, max_logprobs=-1, max_num_batched_tokens=75 if "gemma4" in model_type else 13, **args) as llm:
        [result] = llm.generate(
            {"prompt": text, "multi_modal_data": {"image": IMAGES}, "mm_processor_kwargs": options}, PARAMS
        )
    ids, inputs = reference_inputs(folder, text, IMAGES, **(reference_options or options or {}))
    assert result.prompt_token_ids == ids
    model = model or vision_reference(folder)
    return measure(result, model, **with_image_mask(model, ids + result.outputs[0].token_ids[:-1], inputs))


def float32_limit(model_type):
    """In Qwen3.5, transformers' own float32 is 3e-5 from its float64."""
    return FLOAT32_LIMIT * (2 if model_type == "qwen3_5" else 1)


RARELY = ("qwen3_vl_moe", "gemma4_unified")


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=pytest.mark.exhaustive if name in RARELY else ()) for name in FAMILIES]
)
def test_each_family_matches_transformers(tmp_path, model_type):
    assert divergence(save_vision_model(tmp_path, model_type), model_type) < 2e-5


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name == "qwen3_vl" else pytest.mark.exhaustive) for name in FAMILIES]
)
def test_each_family_matches_transformers_in_float32(tmp_path, model_type):
    folder = save_vision_model(tmp_path, model_type)
    assert divergence(folder, model_type, measure=largest_error, backend="torch") < float32_limit(model_type)


@pytest.mark.parametrize(
    ("model_type", "bug"),
    [
        pytest.param(name, bug, marks=() if name == "idefics3" else pytest.mark.exhaustive)
        for name in FAMILIES
        for bug in (wrong_epsilon, wrong_gelu)
        if (name, bug) != ("gemma4_unified", wrong_gelu)  # it has no activation
    ],
)
def test_a_bug_planted_in_the_vision_encoder_fails_in_float32(tmp_path, model_type, bug):
    family = family_with(bug, model_type, save_vision_model(tmp_path, model_type))
    error = divergence(tmp_path, model_type, measure=largest_error, backend="torch", model_family=family)
    assert error > float32_limit(model_type)


def test_a_requests_options_lie_over_the_engines(tiny_qwen_vl):
    size = {"size": {"shortest_edge": 7000, "longest_edge": 12000}}
    engine = {"min_pixels": 7000, "max_pixels": 99999}
    assert divergence(tiny_qwen_vl, "qwen2_vl", None, {"max_pixels": 12000}, size, mm_processor_kwargs=engine) < 2e-5


def test_idefics3_without_splitting(tmp_path):
    assert divergence(save_vision_model(tmp_path, "idefics3"), "idefics3", None, {"do_image_splitting": False}) < 2e-5


@pytest.mark.exhaustive
def test_gemma_3_with_crops_and_without_a_config_for_its_image_processor(tmp_path):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 50, "pan_and_scan_max_num_crops": 3}
    folder, bare = save_vision_model(tmp_path / "model", "gemma3"), tmp_path / "bare"
    shutil.copytree(folder, bare, ignore=shutil.ignore_patterns("preprocessor_config.json"))
    text = "<start_of_image>Which?"
    ids, inputs = reference_inputs(folder, text, IMAGES[1:2], **options)
    with LLM(bare, max_logprobs=-1, mm_processor_kwargs=options) as llm:
        [result] = llm.generate({"prompt": text, "multi_modal_data": {"image": IMAGES[1]}}, PARAMS)
    assert (result.prompt_token_ids, len(inputs["pixel_values"])) == (ids, 4)
    model = vision_reference(folder)
    assert divergence_of(result, model, **with_image_mask(model, ids + result.outputs[0].token_ids[:-1], inputs)) < 2e-5


@pytest.mark.exhaustive
def test_ministral_3_with_an_image_size_of_the_requests(tmp_path):
    text = {"model_type": "ministral3", "rope_parameters": GROWING_YARN, "tie_word_embeddings": True}
    folder = save_vision_model(tmp_path, "mistral3", text_config=text, vision_config={"hidden_act": "silu"})
    assert divergence(folder, "mistral3", None, {"size": {"longest_edge": 224}}) < 2e-5


@pytest.mark.exhaustive
def test_a_break_token_that_the_config_has_wrong_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\[IMG_BREAK\] as 12, and the model's config as 11"):
        LLM(save_vision_model(tmp_path, "mistral3"), hf_overrides={"image_break_token_id": 11})


@pytest.mark.exhaustive
def test_an_adapter_of_the_embedding_that_the_encoder_reads_runs_only_on_text(tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    name = "base_model.model.language_model.model.embed_tokens.lora_embedding_"
    factors = {f"{name}A": torch.ones(2, VOCAB_SIZE), f"{name}B": torch.ones(102, 2)}
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    _, model = describe(settings.resolve(EngineArgs(save_vision_model(tmp_path / "model", "mistral3"))).worker.model)
    assert AdapterFiles(identify_adapter(folder), model.without_tower()).rank == 2
    with pytest.raises(ValueError, match="which the vision encoder reads too"):
        AdapterFiles(identify_adapter(folder), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4_unified", "mistral3"])
def test_the_tensor_names_that_transformers_holds(tmp_path, model_type):
    """It saves the published ones."""
    reference, path = vision_reference(save_vision_model(tmp_path, model_type)), tmp_path / "model.safetensors"
    held = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    assert held.keys() - safetensors.torch.load(path.read_bytes()).keys() > {"lm_head.weight"}
    path.unlink()
    safetensors.torch.save_file(held, path)
    assert divergence(tmp_path, model_type, reference) < 2e-5


@pytest.mark.exhaustive
def test_qwen3_vl_moe_from_its_published_config(tmp_path, monkeypatch):
    """Only its depth, width and vocabulary are cut."""
    config = json.loads(config_files()["Qwen--Qwen3-VL-30B-A3B-Instruct"].read_text())
    text = {"num_hidden_layers": 3, "hidden_size": 128, "moe_intermediate_size": 32, "num_experts": 16}
    text |= {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    encoder = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "hidden_size": 192, "intermediate_size": 64}
    cut = {"text_config": config["text_config"] | text, "vision_config": config["vision_config"] | encoder}
    cut["vision_config"]["out_hidden_size"] = 128
    usual, *rest = FAMILIES["qwen3_vl_moe"]
    monkeypatch.setitem(FAMILIES, "qwen3_vl_moe", (usual | cut, *rest))
    folder = save_vision_model(tmp_path, "qwen3_vl_moe")
    assert divergence(folder, "qwen3_vl_moe", measure=largest_error, backend="torch") < FLOAT32_LIMIT


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4_unified", "mistral3"])
@pytest.mark.parametrize("args", [{"backend": "torch", "dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_in_fewer_bits(tmp_path, model_type, args):
    assert 1e-6 < divergence(save_vision_model(tmp_path, model_type), model_type, **args) < 5e-3


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("inner", [pytest.param(96, id="a square stack"), 128])
def test_qwen3_vl_moe_with_its_experts_transposed_as_they_were_published(tmp_path, inner, is_fp8):
    sizes = {"hidden_size": 192, "moe_intermediate_size": inner, "initializer_range": 0.06}
    folder = save_vision_model(tmp_path, "qwen3_vl_moe", text_config=sizes, vision_config={"out_hidden_size": 192})
    reference = vision_reference(folder)
    edit_tensors(folder, stacks := {name: each for name, each in reference.state_dict().items() if ".experts." in name})
    if is_fp8:
        as_fp8(folder, (32, 64), stacked=True, model=reference)
    stored = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    edit_tensors(
        folder, {name: each.mT.contiguous() for name, each in stored.items() if name.startswith(tuple(stacks))}
    )
    assert float32_error(folder, reference) < FLOAT32_LIMIT


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4_unified", "mistral3", "qwen3_vl_moe"])
def test_equal_bits_in_a_batch_on_a_hit_after_a_death_and_when_already_expanded(
    tmp_path, new_engine, faults, model_type
):
    folder, image = save_vision_model(tmp_path / "model", model_type), FAMILIES[model_type][3]
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=2, logit_bias=PARAMS.logit_bias)
    prompts = [{"prompt": f"{image}A" * count, "multi_modal_data": {"image": IMAGES[:count]}} for count in (1, 3, 2)]
    jobs = [(prompt, params) for prompt in (*"ab", *prompts)]
    alone = run_all(new_engine(folder, enable_prefix_caching=False, max_num_seqs=1), jobs)
    engine = new_engine(folder, max_num_batched_tokens=75, num_threads=3)
    faults.add("SIGKILL", position=len(alone[3].prompt_token_ids) + 9)
    assert list(map(answer, run_all(engine, jobs))) == list(map(answer, alone))
    expanded = {"prompt_token_ids": alone[3].prompt_token_ids, "multi_modal_data": {"image": IMAGES}}
    [again] = run_all(engine, [(expanded, params)])
    assert (answer(again), again.prompt_token_ids) == (answer(alone[3]), alone[3].prompt_token_ids)
    assert (again.num_cached_tokens > 0, engine.stats().restarts["killed"]) == (True, 1)


def test_qwen2_vl_with_a_flat_config_and_newer_tensor_names(tmp_path):
    reference = vision_reference(save_vision_model(tmp_path, "qwen2_vl"))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    older = {"rope_parameters": ..., "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 4]}, "rope_theta": 1e6}
    edit_config(tmp_path, **text | older | {"model_type": "qwen2_vl", "text_config": ...})
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "model.safetensors")
    assert divergence(tmp_path, "qwen2_vl", reference) < 2e-5


def test_a_tied_embedding_that_is_stored_as_the_head(tmp_path):
    """Gemma 4's vision encoder has layers of the same names as its text model's."""
    reference = vision_reference(save_vision_model(tmp_path, "gemma4"))
    edit_tensors(
        tmp_path, {"model.language_model.embed_tokens.weight": None, "lm_head.weight": reference.lm_head.weight}
    )
    assert divergence(tmp_path, "gemma4", reference) < 2e-5


def test_a_checkpoint_without_its_vision_encoder_runs_on_text(tmp_path):
    reference = vision_reference(save_vision_model(tmp_path, "qwen3_5"))
    edit_tensors(tmp_path, {name: None for name in reference.state_dict() if "visual" in name})
    with LLM(tmp_path, max_logprobs=-1) as llm:
        assert divergence_of(*llm.generate("Only text", PARAMS), reference) < 2e-5
        with pytest.raises(ValueError, match="text only"):
            llm.generate({"prompt": "<|image_pad|>", "multi_modal_data": {"image": IMAGES[0]}})


def test_images_that_need_a_whole_step_take_turns_with_streams(tmp_path, new_engine, faults):
    folder = save_vision_model(tmp_path / "model", "gemma4")
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=2)
    prompts = [{"prompt": "<|image|>A" * count, "multi_modal_data": {"image": IMAGES[:count]}} for count in (1, 3, 2)]
    jobs = [(prompt, params) for prompt in (*"abcdefgh", *prompts)]
    alone = list(map(answer, run_all(new_engine(folder, enable_prefix_caching=False, max_num_seqs=1), jobs)))
    engine = new_engine(folder, max_num_batched_tokens=70)
    faults.add("SIGKILL", position=100)
    assert list(map(answer, run_all(engine, jobs))) == alone
    [refused] = run_all(engine, [(prompts[0] | {"mm_processor_kwargs": {"max_soft_tokens": 140}}, params)])
    assert "max_num_batched_tokens is 70" in str(refused)


OWN_FAMILY = """
from outlast.models.families.llava import Llava

class Mine(Llava):
    def lay_out(self, process):
        return ["(", *super().lay_out(process), ")"]
"""


def test_a_vision_family_of_ones_own(tmp_path):
    edit_config(save_vision_model(tmp_path, "llava"), model_type="mine")
    (tmp_path / "mine.py").write_text(OWN_FAMILY)
    with LLM(tmp_path, model_family=f"{tmp_path}/mine.py:Mine") as llm:
        [result] = llm.generate({"prompt": "<image>", "multi_modal_data": {"image": IMAGES[0]}})
        assert llm.tokenizer.decode(result.prompt_token_ids) == f"<s>({'<image>' * 25})"


@pytest.mark.exhaustive
def test_smolvlm_on_its_real_weights():
    images, options = [disc("red", (700, 300)), disc("blue", (90, 200))], {"size": {"longest_edge": 600}}
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "What do you see?"}]
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=-1, detokenize=False)
    with LLM(REAL_VISION_MODEL, max_logprobs=-1, max_num_batched_tokens=100, mm_processor_kwargs=options) as llm:
        [result] = llm.chat([{"role": "user", "content": parts}], params)
    ids, inputs = reference_inputs(REAL_VISION_MODEL, result.prompt, images, **options)
    assert result.prompt_token_ids == ids
    output = result.outputs[0]
    expected = reference_logprobs(vision_reference(REAL_VISION_MODEL), ids + output.token_ids[:-1], **inputs)[-24:]
    got = torch.tensor([[position[token].logprob for token in range(len(position))] for position in output.logprobs])
    assert (expected.exp() * (expected - got.double().log_softmax(-1))).sum(-1).mean() < 2e-4
