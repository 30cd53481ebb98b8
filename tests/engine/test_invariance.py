"""A request's tokens and logprobs are equal, with ==, however it comes to be run."""

import pytest

from outlast import SamplingParams
from tests.support import PROSE, answer, run_all
from tests.support.checkpoints import BLOCK_BYTES

COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
JOBS = [
    (PROSE[:700], SamplingParams(temperature=0, **COMMON)),
    (PROSE[:650], SamplingParams(seed=1, top_p=0.9, n=3, **COMMON)),
    (PROSE[:400], SamplingParams(seed=2, repetition_penalty=1.3, frequency_penalty=0.5, prompt_logprobs=2, **COMMON)),
    ("The", SamplingParams(seed=3, top_k=20, presence_penalty=1, **COMMON)),
    (PROSE[900:1400], SamplingParams(seed=4, min_p=0.05, **COMMON)),
]


def answers(engine, jobs=JOBS):
    return list(map(answer, run_all(engine, jobs)))


@pytest.fixture(params=[None, "int8"])
def quantization(request):
    return request.param


@pytest.fixture
def alone(new_engine, quantization):
    engine = new_engine(quantization=quantization, enable_prefix_caching=False, max_num_seqs=1, num_threads=1)
    expected = answers(engine)
    assert engine.stats().cached_prompt_tokens == 0
    return expected


def test_in_a_batch_with_other_chunks_and_threads_and_on_a_cache_hit(new_engine, quantization, alone):
    engine = new_engine(quantization=quantization, max_num_batched_tokens=37, num_threads=3)
    assert answers(engine) == alone
    again = run_all(engine, JOBS)
    assert list(map(answer, again)) == alone
    assert again[0].num_cached_tokens == (len(again[0].prompt_token_ids) - 1) // 16 * 16


def test_after_preemption(new_engine, quantization, alone):
    engine = new_engine(quantization=quantization, kv_cache_memory_bytes=26 * BLOCK_BYTES)
    assert answers(engine) == alone
    assert engine.stats().preemptions > 0


def test_choice_i_is_the_request_with_seed_plus_i(engine):
    three, single = run_all(engine, [("A", SamplingParams(seed=7, n=3)), ("A", SamplingParams(seed=9))])
    assert three.outputs[2].token_ids == single.outputs[0].token_ids != three.outputs[0].token_ids


def test_salts_and_resets_keep_caches_apart(llm):
    def cached(salt):
        return llm.generate({"prompt": PROSE[2000:2300], "cache_salt": salt}, use_tqdm=False)[0].num_cached_tokens > 0

    assert [cached("a"), cached("a"), cached("b"), cached(None)] == [False, True, False, False]
    llm.reset_prefix_cache()
    assert not cached("a")
