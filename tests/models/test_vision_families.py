import inspect
import json

import pytest
import safetensors.torch
import torch

from outlast import LLM, SamplingParams
from tests.support import answer, run_all
from tests.support.checkpoints import edit_config, edit_tensors, reference_logprobs
from tests.support.divergence import FLOAT32_LIMIT, SCORED, divergence_of, largest_error
from tests.support.planted import family_with, wrong_epsilon, wrong_gelu
from tests.support.vision import (
    FAMILIES,
    IMAGE,
    REAL_VISION_MODEL,
    disc,
    noise,
    reference_inputs,
    save_vision_model,
    vision_reference,
)

pytestmark = pytest.mark.slow

IMAGES = [noise(200, 120), noise(60, 290, 1), noise(40, 40, 2)]
PARAMS = SCORED.clone()
PARAMS.logit_bias = dict.fromkeys(range(4, 8), -100)  # transformers would look for another image


def divergence(folder, model_type, model=None, options=None, reference_options=None, measure=divergence_of, **args):
    """Chunks of 13 tokens end inside each image. Gemma 4 needs room for a whole one."""
    text = "Look: {0} and then {0}{0} at last.".format(FAMILIES[model_type][3])
    with LLM(folder, max_logprobs=-1, max_num_batched_tokens=75 if model_type == "gemma4" else 13, **args) as llm:
        [result] = llm.generate(
            {"prompt": text, "multi_modal_data": {"image": IMAGES}, "mm_processor_kwargs": options}, PARAMS
        )
    ids, inputs = reference_inputs(folder, text, IMAGES, **(reference_options or options or {}))
    assert result.prompt_token_ids == ids
    model = model or vision_reference(folder)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (torch.tensor([ids + result.outputs[0].token_ids[:-1]]) == IMAGE).int()
    return measure(result, model, **inputs)


def float32_limit(model_type):
    """In Qwen3.5, transformers' own float32 is 3e-5 from its float64."""
    return FLOAT32_LIMIT * (2 if model_type == "qwen3_5" else 1)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_matches_transformers(tmp_path, model_type):
    assert divergence(save_vision_model(tmp_path, model_type), model_type) < 2e-5
    assert divergence(tmp_path, model_type, measure=largest_error, backend="torch") < float32_limit(model_type)


@pytest.mark.parametrize("bug", [wrong_epsilon, wrong_gelu])
@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name == "idefics3" else pytest.mark.exhaustive) for name in FAMILIES]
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
