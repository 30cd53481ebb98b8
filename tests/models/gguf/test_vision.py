"""Each vision family, through llama.cpp's converters, against transformers on the checkpoint that was converted."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from outlast import LLM, SamplingParams
from outlast.common.errors import InvalidInputError
from outlast.models.loading.gguf.header import read_header
from outlast.models.loading.gguf.source import describe_gguf
from tests.models.test_families import EXPERTS, GROWING_YARN
from tests.models.test_vision_families import IMAGES, PARAMS
from tests.support import vision
from tests.support.checkpoints import edit_tensors
from tests.support.converter import convert, convert_llava_encoder, fit_to_q8_0, rewrite
from tests.support.divergence import FLOAT32_LIMIT, divergence_of, largest_error

pytestmark = pytest.mark.slow

CLIP = {"hidden_size": 96, "intermediate_size": 160}
QWEN = {"min_pixels": 3136, "max_pixels": 50176}
# Widths that Q8_0 can store, and the usual values of the settings that the files lack.
CHANGES = {
    "qwen2_vl": {"vision_config": {"embed_dim": 96, "depth": 3}},  # the converter needs three layers
    "qwen2_5_vl": {"vision_config": CLIP | {"window_size": 112, "depth": 4, "fullatt_block_indexes": [1, 3]}},
    "qwen3_vl": {"vision_config": CLIP},
    "qwen3_vl_moe": {"vision_config": CLIP},
    "gemma3": {
        "vision_config": CLIP,
        "text_config": {"query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": None},
    },
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 96, "output_proj_dims": 96}},
    "mistral3": {"vision_config": CLIP | {"image_size": 140}},
    "mistral3 over ministral3": {
        "vision_config": CLIP | {"image_size": 140, "hidden_act": "silu"},
        "text_config": {"model_type": "ministral3", "rope_parameters": GROWING_YARN},
    },
    "qwen3_5": {"vision_config": CLIP},
    "qwen3_5_moe": {"vision_config": CLIP, "text_config": EXPERTS | {"shared_expert_intermediate_size": 51}},
    "idefics3": {"vision_config": CLIP, "text_config": {"architectures": ["VLlama3ForCausalLM"]}},
    "llava": {"vision_config": CLIP},
    "gemma4": {"vision_config": CLIP, "text_config": {"hidden_size_per_layer_input": 0}},
    "gemma4 causal": {"vision_config": CLIP, "text_config": {"use_bidirectional_attention": None}},
}
TOKENS = "tokenizer.ggml.tokens"
EVERY_TIME = ("qwen2_5_vl", "gemma4", "idefics3")
COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


def converted(tmp_path, monkeypatch, variant, outtype):
    """Returns the checkpoint, and the model's file with its mmproj beside it."""
    model_type, folder = variant.split()[0], tmp_path / "checkpoint"
    settings, processor, *rest = vision.FAMILIES[model_type.replace("3_5_moe", "3_5")]
    settings = settings | {name: settings[name] | changes for name, changes in CHANGES[variant].items()}
    monkeypatch.setitem(vision.FAMILIES, model_type, (settings, processor | COLOURS, *rest))
    fit_to_q8_0(vision.save_vision_model(folder, model_type))
    if model_type == "qwen3_vl_moe":  # the converter expects the experts as they were published
        held = vision.vision_reference(folder).state_dict()
        edit_tensors(folder, {name: each.mT.contiguous() for name, each in held.items() if ".experts." in name})
    (files := tmp_path / "files").mkdir()
    if model_type == "llava":
        convert_llava_encoder(folder, files / "mmproj-m.gguf")
    else:
        convert(folder, files / "mmproj-m.gguf", outtype, mmproj=True)
    return folder, convert(folder, files / "m.gguf")


@pytest.mark.parametrize(
    ("outtype", "backend", "measure", "limit"),
    [
        ("Q8_0", "native", divergence_of, 5e-4),  # integer kernels round their inputs
        pytest.param("F16", "native", divergence_of, 2e-5, marks=pytest.mark.exhaustive),
        pytest.param("Q8_0", "torch", largest_error, 2 * FLOAT32_LIMIT, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name in EVERY_TIME else pytest.mark.exhaustive) for name in CHANGES]
)
def test_each_family_matches_transformers(tmp_path, monkeypatch, variant, outtype, backend, measure, limit):
    folder, path = converted(tmp_path, monkeypatch, variant, outtype)
    text = "Look: {0} and then {0}{0} at last.".format(vision.FAMILIES[variant.split()[0]][3])
    ids, inputs = vision.reference_inputs(folder, text, IMAGES)
    options = QWEN if "qwen" in variant else {"max_soft_tokens": 70} if "gemma4" in variant else None
    with LLM(
        path,
        backend=backend,
        dtype="float32" if backend == "torch" else "auto",
        max_logprobs=-1,
        mm_processor_kwargs=options,
    ) as llm:
        [result] = llm.generate({"prompt": text, "multi_modal_data": {"image": IMAGES}}, PARAMS)
    assert result.prompt_token_ids == ids
    model = vision.vision_reference(folder)
    inputs = vision.with_image_mask(model, ids + result.outputs[0].token_ids[:-1], inputs)
    assert measure(result, model, **inputs) < limit


@pytest.mark.exhaustive
def test_gemma_3_without_the_token_for_its_features(tmp_path, monkeypatch):
    """The converter cuts the vocabulary to SentencePiece's, which lacks it."""
    _, path = converted(tmp_path, monkeypatch, "gemma3", "F16")

    def scores():
        with LLM(path) as llm:
            [result] = llm.generate(
                {"prompt": "<start_of_image>What?", "multi_modal_data": {"image": IMAGES[0]}},
                SamplingParams(temperature=0, max_tokens=8, logprobs=0),
            )
        return (
            vision.IMAGE in result.prompt_token_ids,
            result.outputs[0].token_ids,
            result.outputs[0].cumulative_logprob,
        )

    has_token, *expected = scores()
    tokens = [token.replace("<image_soft_token>", "<unused>") for token in read_header(path).metadata[TOKENS]]
    Path(rewrite(path, tmp_path / "cut.gguf", metadata={TOKENS: tokens})).replace(path)
    assert (has_token, scores()) == (True, (False, *expected))


def test_an_mmproj_that_cannot_run_leaves_the_text_model(tmp_path, monkeypatch):
    _, path = converted(tmp_path, monkeypatch, "idefics3", "F16")
    model, mmproj = read_header(path), Path(path).with_name("mmproj-m.gguf")

    def described(**changes):
        return describe_gguf([model], read_header(rewrite(mmproj, tmp_path / "changed.gguf", **changes)))

    assert described().config["model_type"] == "idefics3"
    text_only = described(metadata={"clip.projector_type": "internvl"})
    assert (text_only.config, text_only.image_processor_config) == (describe_gguf([model]).config, None)
    assert "takes no images" in text_only.notice
    assert "'internvl'" in text_only.notice
    for changes, cause in (
        ({"tensors": {"mm.model.fc.weight": torch.ones(7, 384)}}, "is for a model with 7 hidden dimensions"),
        ({"tensors": {"v.blk.0.ls1.weight": torch.ones(96)}}, "unexpected tensors .* v.blk.0.ls1.weight"),
        ({"metadata": {"clip.vision.swiglu_clamp": 7.0}}, "clip.vision.swiglu_clamp = 7.0"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            described(**changes)
    with pytest.raises(InvalidInputError, match="is an mmproj file"):
        describe_gguf([read_header(mmproj)])


@pytest.mark.exhaustive
def test_a_real_model_answers_as_its_safetensors_do(tmp_path):
    folder = snapshot_download(vision.REAL_VISION_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    convert(folder, tmp_path / "mmproj-m.gguf", "BF16", mmproj=True)
    image = {"type": "image_url", "image_url": {"url": vision.data_url(vision.saved(vision.disc("red")))}}
    messages, results = [{"role": "user", "content": [image, {"type": "text", "text": "What colour is it?"}]}], []
    for model in (folder, convert(folder, tmp_path / "m.gguf", "BF16", real_vocabulary=True)):
        with LLM(model, mm_processor_kwargs={"do_image_splitting": False}, max_model_len=512) as llm:
            [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=30))
        results.append((result.prompt_token_ids, result.outputs[0].text, result.outputs[0].finish_reason))
    assert results[0] == results[1]
    assert "red" in results[1][1].lower()
