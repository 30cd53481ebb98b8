"""The rarer fields of `SamplingParams`, and what a conversation changes about an answer's text."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from outlast import LLM, BeamSearchParams, InvalidInputError, RequestOutputKind, SamplingParams
from outlast.frontend import resolver
from tests.support import answer
from tests.support.agents import save_agent_model
from tests.support.checkpoints import save_model
from tests.support.vocabularies import ggml_tokenizer

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "A"}]
THINKING = {"chat_template_kwargs": {"opens_thinking": True}, "use_tqdm": False}


def generate(llm, prompt="The ferry", **params):
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with LLM(save_agent_model(tmp_path_factory.mktemp("thinker")), speculation=False) as llm:
        yield llm


def test_they_replay_after_a_death_and_under_speculation(thinker, faults):
    common = SamplingParams(
        seed=1, allowed_token_ids=[50, 51], max_tokens=200, logprob_token_ids=[9, 51], thinking_token_budget=40
    )
    detection = {"min_pattern_size": 2, "max_pattern_size": 9, "min_count": 3}
    params = [common, replace(common, repetition_detection=detection, min_tokens=60)]
    expected = [thinker.chat(ASK, each, **THINKING)[0] for each in params]
    closing, start = thinker.tokenizer.convert_tokens_to_ids("</think>"), len(expected[0].prompt_token_ids)
    # The template's line break after <think> counts as reasoning.
    assert [at for at, token in enumerate(expected[0].outputs[0].token_ids) if token == closing] == [39]
    assert expected[1].outputs[0].finish_reason == "repetition"
    with LLM(thinker.model_config.model, speculation=True) as llm:
        for each, result, position in zip(params, expected, (38, 50), strict=True):
            faults.add("SIGKILL", position=start + position)
            assert answer(llm.chat(ASK, each, **THINKING)[0]) == answer(result)
        assert (faults.fired, llm.stats().accepted_tokens > 0) == (2, True)


@pytest.mark.parametrize("search", [{"temperature": 0}, {"use_beam_search": True, "n": 2}], ids=["samples", "beams"])
def test_a_stop_in_hidden_reasoning_does_not_end_a_chat(thinker, search):
    allowed = thinker.tokenizer.convert_tokens_to_ids(["7", "8"])
    params = SamplingParams(allowed_token_ids=allowed, stop=["7", "8"], thinking_token_budget=4, **search)
    for output in thinker.chat(ASK, params, **THINKING)[0].outputs:
        assert (len(output.text), len(output.token_ids), output.finish_reason) == (3, 5, "stop")


def test_a_stop_applies_at_once_where_a_grammar_allows_no_reasoning(thinker):
    params = SamplingParams(structured_outputs={"regex": "789"}, stop="8")
    assert thinker.chat(ASK, params, **THINKING)[0].outputs[0].text == "7"


def test_the_closing_tag_as_a_stop_gives_the_reasoning_alone(thinker):
    params = SamplingParams(allowed_token_ids=[50], stop="</think>", thinking_token_budget=4, skip_special_tokens=False)
    [output] = thinker.chat(ASK, params, **THINKING)[0].outputs
    assert (len(output.token_ids), output.stop_reason) == (4, "</think>")


def test_only_a_new_message_loses_the_space_of_sentencepiece(tmp_path):
    save_model(tmp_path, vocab_size=32_000, num_hidden_layers=1)
    tokenizer = ggml_tokenizer("llama-spm")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    params = SamplingParams(allowed_token_ids=[tokenizer.convert_tokens_to_ids("▁Hello")], max_tokens=2)
    begun = [*ASK, {"role": "assistant", "content": "Well"}]
    with LLM(tmp_path) as llm:
        results = [
            *llm.chat(ASK, params, use_tqdm=False),
            *llm.chat(begun, params, use_tqdm=False, continue_final_message=True, add_generation_prompt=False),
            *llm.generate("A", params, use_tqdm=False),
            *llm.chat(ASK, SamplingParams(structured_outputs={"choice": [" Hello"]}), use_tqdm=False),
        ]
    assert [each.outputs[0].text for each in results] == ["Hello Hello", " Hello Hello", " Hello Hello", " Hello"]


def test_a_byte_level_tokenizers_first_space_is_the_models_own(llm):
    params = SamplingParams(allowed_token_ids=llm.tokenizer.encode(" ", add_special_tokens=False), max_tokens=1)
    assert llm.chat(ASK, params, use_tqdm=False)[0].outputs[0].text == " "


def test_an_answer_with_no_limit_ends_where_its_logprobs_would_not_fit(thinker, monkeypatch):
    monkeypatch.setattr(resolver, "MAX_LOGPROB_ENTRIES", 21 * 2 * 7)
    outputs = generate(thinker, n=2, logprobs=20, max_tokens=None, ignore_eos=True).outputs
    assert [(len(each.logprobs), each.finish_reason) for each in outputs] == [(7, "length")] * 2


def test_max_new_tokens_is_a_cap_only_if_the_operator_gave_it(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 4}))
    for model, config, most in ((tmp_path, "auto", 12), (tiny, str(tmp_path), 4)):
        with LLM(model, generation_config=config) as llm:
            assert [llm._engine.processor.default_params(max_tokens=asked).max_tokens for asked in (None, 12)] == [
                4,
                most,
            ]
            assert len(generate(llm, max_tokens=12, ignore_eos=True).outputs[0].token_ids) == 12


@pytest.mark.parametrize("form", [dict, SimpleNamespace])
def test_guided_options_request(llm, form):
    params, options = SamplingParams(), form(guided_regex="[ab]{3}", guided_json=None, guided_json_object=False)
    [result] = llm.generate("A", params, use_tqdm=False, guided_options_request=options)
    assert (len(text := result.outputs[0].text), text.strip("ab"), params.structured_outputs) == (3, "", None)
    with pytest.raises(InvalidInputError, match="guided_options_request must be one of"):
        llm.generate("A", guided_options_request=form(regex="a"))


def test_stream_interval(llm):
    params = SamplingParams(max_tokens=300, ignore_eos=True, stream_interval=100, output_kind=RequestOutputKind.DELTA)
    sizes = [len(result.outputs[0].token_ids) for result in llm.stream("A", params)]
    assert (sum(sizes), [size for size in sizes[1:-1] if size < 100]) == (300, [])


def test_prompt_logprob_start_and_skip_reading_prefix_cache(llm):
    prompt = list(range(5, 60))
    whole = generate(llm, prompt, prompt_logprobs=0).prompt_logprobs
    assert generate(llm, prompt, prompt_logprobs=0, prompt_logprob_start=9).prompt_logprobs == [None] * 10 + whole[10:]
    cached = [generate(llm, prompt, skip_reading_prefix_cache=skips).num_cached_tokens for skips in (False, True)]
    assert cached == [48, 0]


def test_beam_search_keeps_to_allowed_tokens(llm):
    [result] = llm.beam_search([[5]], BeamSearchParams(2, 4, allowed_token_ids=[40, 41]))
    assert {token for beam in result.sequences for token in beam.tokens[1:]} <= {40, 41}
