"""Speculation together with tight limits, other families and other features."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

from outlast import LLM, SamplingParams, StructuredOutputsParams
from tests.fallback.tiny import needs_transformers_5
from tests.models import layer_kinds
from tests.models.test_families import save
from tests.speculation.test_prediction import QWEN, save_with_predictor
from tests.speculation.test_same_answers import COMPACT, REPETITIVE, VARIED, answers
from tests.support import answer
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_tensors, reference_model
from tests.support.vision import about, noise, save_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

LONG_TEXT = StructuredOutputsParams(regex=f"[ab]{{3}}({'the ferry to the harbour ' * 6})[0-9]+")
MIXED = [
    *VARIED,
    *REPETITIVE[2:],
    SamplingParams(seed=4, max_tokens=200, min_tokens=40, logprobs=1, structured_outputs=COMPACT),
    SamplingParams(seed=5, max_tokens=110, logprobs=1, stop=["7"], structured_outputs=LONG_TEXT),
]


def save_any(folder, variant):
    if variant.startswith("MTP"):
        return save_with_predictor(folder, variant.split()[1])
    return layer_kinds.save(folder, variant) if variant in layer_kinds.VARIANTS else save(folder, variant)


@pytest.mark.parametrize(
    ("variant", "draft", "step_tokens"),
    [
        ("mistral", "nemotron_h", 2),
        ("qwen3", "nemotron_h", 9),
        ("gemma2", "gemma2", 5),
        ("phi3 long", "phi3 long", 20),
        ("nemotron_h", "nemotron_h", 7),
        ("lfm2", "deepseek_v3", 16),
        ("MTP qwen3_5_text", None, 6),
        ("MTP glm4_moe_lite", None, 1),
        ("MTP glm4_moe_lite", None, 13),
    ],
)
def test_in_small_steps_and_a_small_cache(tmp_path, eager, variant, draft, step_tokens):
    folder, prompts = save_any(tmp_path / "model", variant), [list(range(4, 104))] * len(MIXED)
    with LLM(folder, speculation=False, max_model_len=400) as plain:
        expected = list(map(answer, plain.generate(prompts, MIXED, use_tqdm=False)))
    draft = draft and {"model": save_any(tmp_path / "draft", draft), "quantization": "int8"}
    limits = {"max_num_batched_tokens": step_tokens, "max_model_len": 400, "kv_cache_memory_bytes": 300_000}
    with LLM(folder, speculative_config=draft, **limits) as llm:
        eager.add("no memory", position=140)
        assert list(map(answer, llm.generate(prompts, MIXED, use_tqdm=False))) == expected
        stats = llm.stats()
    assert {cause: count for cause, count in stats.restarts.items() if count} == {"out_of_memory": 1}
    assert stats.drafted_tokens or step_tokens < 4


def test_a_prediction_layer_with_an_adapter(tmp_path, eager):
    folder = save_with_predictor(tmp_path / "model", "qwen3_5_text")
    adapter, _ = save_adapter(tmp_path / "adapter", reference_model(folder), target_modules=["q_proj", "up_proj"])
    with LLM(folder, enable_lora=True, speculation=False) as plain, LLM(folder, enable_lora=True) as llm:
        assert answers(llm, VARIED[:2], lora_request=adapter) == answers(plain, VARIED[:2], lora_request=adapter)
        assert (llm.stats().drafted_tokens > 50, any(llm.stats().restarts.values())) == (True, False)


def test_a_prediction_layer_with_an_image(tmp_path, eager):
    folder, prompt = save_vision_model(tmp_path / "model", "qwen3_5"), about(noise(60, 60))
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    first = next(name for name in tensors if ".self_attn.q_proj" in name).partition("self_attn")[0]
    size, (layer, *norms, projection) = len(tensors[f"{first}input_layernorm.weight"]), QWEN
    added = {f"{layer}.{name[len(first) :]}": each.flip(0) for name, each in tensors.items() if name.startswith(first)}
    added |= {f"{norm}.weight": torch.zeros(size) for norm in norms}
    edit_tensors(folder, added | {f"{projection}.weight": torch.eye(size).repeat(1, 2)})
    params = [replace(each, n=1) for each in VARIED[:2]]
    with LLM(folder, speculation=False) as plain, LLM(folder, max_num_batched_tokens=9) as llm:
        assert answers(llm, params, prompt) == answers(plain, params, prompt)
        assert (llm.stats().drafted_tokens > 50, any(llm.stats().restarts.values())) == (True, False)


@needs_transformers_5
def test_a_draft_for_a_model_on_transformers_code(tiny, llm, eager):
    with LLM(tiny, model_impl="transformers", draft_model=tiny, num_threads=1) as drafting:
        got, expected = (each.generate("The ferry", REPETITIVE[0], use_tqdm=False)[0] for each in (drafting, llm))
        assert got.outputs[0].token_ids == expected.outputs[0].token_ids
        assert drafting.stats().accepted_tokens > 50
