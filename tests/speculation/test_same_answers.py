"""Text and logprobs are the same with speculation and without, whatever the drafts come from."""

import shutil
from dataclasses import replace

import pytest

from outlast import LLM, SamplingParams, StructuredOutputsParams
from tests.models.test_families import save
from tests.support import PROSE, answer
from tests.support.adapters import save_adapter
from tests.support.checkpoints import VOCAB_SIZE, save_model
from tests.support.vision import about, noise

FEW = {"allowed_token_ids": [40, 41, 42], "max_tokens": 120, "logprobs": 2}  # so that the text repeats itself
REPETITIVE = [
    SamplingParams(temperature=0, **FEW),
    SamplingParams(seed=1, top_p=0.9, n=2, **FEW),
    SamplingParams(seed=2, frequency_penalty=0.05, repetition_penalty=1.1, prompt_logprobs=1, **FEW),
    SamplingParams(seed=3, min_tokens=70, stop_token_ids=[42], **FEW),
]
FIELDS = {
    "the_name_of_the_ferry": {"type": "string", "maxLength": 6},
    "is_the_harbour_open_today": {"type": "boolean"},
    "the_weather_at_the_crossing": {"enum": ["calm and clear", "rough, with fog"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
COMPACT = StructuredOutputsParams(json=SCHEMA, disable_any_whitespace=True)
FREE = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=2)
VARIED = [
    replace(FREE, temperature=0),
    replace(FREE, temperature=0.7, top_k=20, repetition_penalty=1.2, n=2),
    SamplingParams(seed=2, max_tokens=200, logprobs=2, structured_outputs=StructuredOutputsParams(json=SCHEMA)),
]


def answers(llm, params, prompt="The ferry", **more):
    """Each request alone, and then all together."""
    alone = [llm.generate(prompt, each, use_tqdm=False, **more)[0] for each in params]
    return list(map(answer, alone + llm.generate([prompt] * len(params), params, use_tqdm=False, **more)))


def accepted_share(llm):
    return llm.stats().accepted_tokens / llm.stats().generated_tokens


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_with_prompt_lookup(tiny, tmp_path, eager, model_type):
    folder = tiny if model_type == "llama" else save_model(tmp_path / "model", model_type, sliding_window=20)
    with LLM(folder, speculation=False) as plain, LLM(folder) as llm:
        assert answers(llm, REPETITIVE) == answers(plain, REPETITIVE)
        assert plain.stats().drafted_tokens == 0
        assert 100 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
        assert sum(llm.stats().accepted_by_position) == llm.stats().accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "qwen3_5_text"])
def test_forced_tokens_take_no_step_even_under_load(tmp_path, faults, variant):
    folder = save(tmp_path / "model", variant)
    params = [SamplingParams(seed=seed, max_tokens=200, logprobs=1, structured_outputs=COMPACT) for seed in range(20)]
    with LLM(folder, speculation=False) as plain, LLM(folder) as llm:
        expected = list(map(answer, plain.generate(["A"] * 20, params, use_tqdm=False)))
        faults.add("SIGKILL", position=30)
        assert list(map(answer, llm.generate(["A"] * 20, params, use_tqdm=False))) == expected
        assert (faults.fired, accepted_share(llm) > 0.7) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "qwen3_5_text", pytest.param("gemma2", marks=pytest.mark.exhaustive)])
def test_with_a_draft_model_through_deaths(tmp_path, eager, variant):
    """The draft is the model itself in fewer bits. Its files go once it is loaded."""
    folder = save(tmp_path / "model", variant)
    draft = {"model": shutil.copytree(folder, tmp_path / "draft"), "quantization": "int8"}
    with LLM(folder, speculation=False) as plain, LLM(folder, speculative_config=draft) as llm:
        expected = answers(plain, VARIED, PROSE[:600])
        shutil.rmtree(draft["model"])
        for ahead in (20, 40):
            eager.add("SIGKILL", position=len(llm.get_tokenizer().encode(PROSE[:600])) + ahead)
        assert answers(llm, VARIED, PROSE[:600]) == expected
        assert (eager.fired, accepted_share(llm) > 0.5) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 100, VOCAB_SIZE + 100])
def test_with_an_unrelated_draft_of_another_padding_and_a_short_context(tiny, llm, tmp_path, eager, vocab_size):
    draft = save_model(tmp_path / "draft", vocab_size=vocab_size, max_position_embeddings=128)
    params = [*VARIED, replace(FREE, allowed_token_ids=[40, 41]), replace(FREE, logit_bias={VOCAB_SIZE - 1: 3})]
    with LLM(tiny, draft_model=draft) as drafting:
        assert answers(drafting, params, list(range(4, 304))) == answers(llm, params, list(range(4, 304)))
        assert drafting.stats().drafted_tokens > 100


@pytest.mark.slow
def test_with_an_adapter(tiny, reference, tmp_path, eager):
    adapter, _ = save_adapter(tmp_path / "adapter", reference, lora_alpha=0.3)
    with LLM(tiny, enable_lora=True, speculation=False) as plain, LLM(tiny, enable_lora=True, draft_model=tiny) as llm:
        assert answers(llm, VARIED[:2], lora_request=adapter) == answers(plain, VARIED[:2], lora_request=adapter)
        assert accepted_share(llm) > 0.1


@pytest.mark.slow
def test_with_an_image(tiny_qwen_vl, seeing, eager):
    prompt = about(noise(60, 60))
    with LLM(tiny_qwen_vl, draft_model=tiny_qwen_vl) as llm:
        assert answers(llm, VARIED[:2], prompt) == answers(seeing, VARIED[:2], prompt)
        assert llm.stats().accepted_tokens > 0


@pytest.mark.slow
def test_on_the_torch_backend_only_when_asked_for(tiny, eager):
    """Its bits depend on the batch, but in float32 not enough to change a greedy token."""
    found = []
    for args in ({}, {"draft_model": tiny}):
        with LLM(tiny, backend="torch", num_threads=1, **args) as llm:
            results = llm.generate(["The ferry"] * 2, [REPETITIVE[0], VARIED[0]], use_tqdm=False)
            found.append(([each.outputs[0].token_ids for each in results], accepted_share(llm)))
    (expected, unasked), (got, asked) = found
    assert (got, unasked, asked > 0.7) == (expected, 0, True)
