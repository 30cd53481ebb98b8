import asyncio
import tracemalloc

import pytest

from outlast import LLM, SamplingParams
from outlast.common import machine
from tests.support import collect, run_all, wait_until
from tests.support.checkpoints import BLOCK_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("count", [5_000, pytest.param(50_000, marks=pytest.mark.exhaustive)])
def test_thousands_of_requests_at_once(engine, count):
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    results = run_all(engine, [(f"Row {row}", params) for row in range(count)])
    assert all(len(result.outputs[0].token_ids) == 2 for result in results)
    assert [result.prompt for result in results] == [f"Row {row}" for row in range(count)]


@pytest.mark.slow
def test_a_waiting_request_costs_under_ten_kilobytes(faults, new_engine):
    engine = new_engine(max_num_seqs=1)
    faults.add("hang")

    async def main():
        tracemalloc.start()
        streams = (engine.generate(f"Row {row}", SamplingParams(), str(row)) for row in range(5000))
        tasks = [asyncio.create_task(collect(stream)) for stream in streams]
        await asyncio.to_thread(wait_until, lambda: engine.stats().waiting == len(tasks))
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held / len(tasks)

    assert asyncio.run(main()) < 10_000


def test_a_tiny_pool_refuses_what_cannot_fit_and_ends_what_fills_it(new_engine):
    engine = new_engine(kv_cache_memory_bytes=4 * BLOCK_BYTES)
    endless = SamplingParams(max_tokens=None, ignore_eos=True)
    refused, *others = run_all(engine, [([5] * 65, endless), *(([at] * 10, endless) for at in range(6))])
    assert isinstance(refused, ValueError)
    assert "65 tokens and the whole KV cache holds 64" in str(refused)
    assert [(len(r.outputs[0].token_ids), r.outputs[0].finish_reason) for r in others] == [(55, "length")] * 6
    assert engine.stats().preemptions > 0


@pytest.mark.slow
def test_lower_priority_values_run_first(tiny, faults):
    faults.add("dawdle", times=30)
    with LLM(tiny, max_num_seqs=1) as llm:
        params = SamplingParams(max_tokens=30, ignore_eos=True)
        results = llm.generate(list("abcde"), params, priority=[-9, 3, 1, 2, 1], use_tqdm=False)
    assert [result.prompt for result in sorted(results, key=lambda r: r.metrics.first_token_time)] == list("acedb")


@pytest.mark.slow
def test_what_cannot_fit_in_memory_is_refused_at_the_start(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 200 << 20)
    with pytest.raises(ValueError, match=r"kv_cache_memory_bytes is 209,715,200.*leaves free"):
        LLM(tiny, kv_cache_memory_bytes=200 << 20)
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 50 << 20)
    with pytest.raises(ValueError, match="The model needs"):
        LLM(tiny)


def test_many_prompts_share_the_work_on_their_parameters(llm, monkeypatch):
    encoded, encode = [], llm._engine.tokenizer.encode
    monkeypatch.setattr(llm._engine.tokenizer, "encode", lambda text, **kw: encoded.append(text) or encode(text, **kw))
    llm.generate([[5]] * 20, SamplingParams(max_tokens=1, bad_words=["x"]), use_tqdm=False)
    assert sorted(encoded) == [" x", "x"]
