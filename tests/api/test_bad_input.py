import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast import LLM, InvalidInputError, SamplingParams
from tests.support import run_all


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([5] * 2049, {}, "maximum context length is 2048 tokens. The prompt has 2049"),
        ("x" * 10**7, {}, "maximum context length is 2048 tokens. The prompt has at least"),
        ({"prompt_token_ids": []}, {}, "prompt is empty"),
        ([5, 517], {}, r"prompt must be token ids within the vocabulary \(0 to 516\), got 517"),
        ([-1], {}, "got -1"),
        ([5, 2**200], {}, "a huge integer"),
        ([5, "x"], {}, "prompt must be an integer"),
        ("\ud800", {}, "lone surrogate"),
        (None, {}, "prompt must be a string"),
        ({"prompt": "A", "multi_modal_data": {"image": object()}}, {}, "text only"),
        ("A", {"stop_token_ids": [517]}, "stop_token_ids must be token ids"),
        ("A", {"logit_bias": {517: 1}}, "logit_bias must be token ids"),
        ("A", {"allowed_token_ids": [517]}, "allowed_token_ids must be token ids"),
        ("A", {"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ("A", {"allowed_token_ids": [1], "min_tokens": 1}, "No token is left"),
        ("A", {"logprobs": 21}, r"max_logprobs \(20\)"),
        ("A", {"temperature": float("nan")}, "temperature must be at least 0 and finite"),
        ("A", {"top_p": -0.1}, "top_p must be at least 0"),
        ("A", {"logprob_token_ids": [517]}, "logprob_token_ids must be token ids within"),
        ("A", {"logprob_token_ids": [1, 2], "logprobs": 5}, "the number of logprob_token_ids"),
        ("A", {"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection: min_count"),
        ("A", {"thinking_token_budget": -2}, "thinking_token_budget must be at least -1"),
        ("A", {"thinking_token_budget": 2}, "tokens of its own for <think>"),
        ("A", {"trace_decode_token_ids": [1]}, "trace_decode_token_ids is not supported"),
        ("A", {"n": 10**9}, "n must be between 1 and 1,024"),
        ("A", {"n": 2, "temperature": 0}, "greedy"),
        ("A", {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("A", {"stop": [""]}, "empty string"),
        ("A", {"stop": ["x"] * 500_000}, "stop may have at most 1,024"),
        ("A", {"logits_processors": [print]}, "logits_processors is not supported"),
    ],
    ids=lambda value: str(value)[:30].encode(errors="replace").decode(),
)
def test_the_cause_is_named_and_the_neighbour_is_served(engine, prompt, fields, message):
    params = SamplingParams()
    vars(params).update(fields)  # as a client that assigns after construction
    failed, fine = run_all(engine, [(prompt, params), ("A", SamplingParams())])
    with pytest.raises(ValueError, match=message):
        raise failed
    assert fine.finished


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 5),
    st.sampled_from([516, 517, 2**31, 2**63, 2**64, -(2**64), 10**400, 1e-320, 0.5]),
    st.floats(),
    st.text(st.characters(), max_size=3),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(SCALARS, SCALARS, max_size=2)
FIELDS = st.sampled_from([field.name for field in dataclasses.fields(SamplingParams)])
PROMPTS = st.just("A") | VALUES | st.dictionaries(st.sampled_from(["prompt", "prompt_token_ids", "cache_salt"]), VALUES)


@settings(max_examples=600)
@given(st.just("A") | PROMPTS, st.dictionaries(FIELDS, VALUES, max_size=2))
@pytest.mark.slow
def test_any_request_is_served_or_refused(engine, prompt, fields):
    params = SamplingParams(max_tokens=2, logit_bias={1: 4})
    vars(params).update(fields)
    [result] = run_all(engine, [(prompt, params)])
    assert isinstance(result, InvalidInputError) or result.finished
    assert not any(engine.stats().restarts.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 4096}, "trained for 2048"),
        ({"max_num_seqs": 0}, "max_num_seqs must be between"),
        ({"quantization": "bitsandbytes"}, "quantization must be one of"),
        ({"quantization": "int8", "backend": "torch"}, "native backend only"),
        ({"instruction_set": "sse"}, "cannot run the instruction set 'sse'"),
        ({"kv_cache_memory_bytes": 1}, "at least one block"),
        ({"task": "reward"}, "task=reward is not supported"),
        ({"enable_prompt_adapter": True}, "no prompt adapters"),
    ],
)
@pytest.mark.slow
def test_bad_engine_arguments(tiny, arguments, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, **arguments)
