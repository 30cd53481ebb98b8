"""Pooling requests through kills, crashes and aborts of a real worker."""

import asyncio

import pytest

from outlast import LLM, EngineGenerateError, PoolingParams
from outlast.frontend.request import Prompt
from tests.support import PROSE, collect, wait_until
from tests.support.checkpoints import IM_START

pytestmark = pytest.mark.slow

MANY = [PROSE[at : at + 1 + at * 7 % 300] for at in range(500)]


def data(outputs):
    return [output and output.outputs for output in outputs]


@pytest.mark.parametrize("is_encoder", [True, False])
def test_a_kill_changes_no_bit(tiny, tiny_embedder, faults, is_encoder):
    args = {} if is_encoder else {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}}
    texts = [*MANY[:200], f"{PROSE[:400]}<|im_start|>", *MANY[200:]]
    with LLM(tiny_embedder if is_encoder else tiny, max_num_batched_tokens=100, **args) as llm:
        expected = llm.encode(texts, use_tqdm=False)
        faults.add("SIGKILL", token=IM_START)
        assert data(llm.encode(texts[::-1], use_tqdm=False)) == data(expected)[::-1]
        assert llm.stats().restarts["killed"] == faults.fired == 1


def test_a_text_that_crashes_the_worker_fails_alone(embedder, tiny_embedder, faults):
    expected = data(embedder.encode(MANY[:40], use_tqdm=False))
    faults.add("segfault", token=IM_START, times=99)
    with LLM(tiny_embedder) as llm, pytest.raises(EngineGenerateError, match="crashed the worker twice") as caught:
        llm.encode([*MANY[:20], "<|im_start|>", *MANY[20:40]], use_tqdm=False)
    assert data(caught.value.outputs) == [*expected[:20], None, *expected[20:]]


def test_a_small_call_passes_a_large_one_which_is_then_cancelled(tiny_embedder, new_engine, faults):
    faults.add("dawdle", times=10**6)
    engine = new_engine(tiny_embedder, max_num_batched_tokens=1)
    core, share = engine._engine, engine._engine.processor.new_share()
    requests = core.processor.prepare_pooling("embed", [Prompt(text, share=share) for text in MANY], PoolingParams())

    async def main():
        large = asyncio.create_task(core.pool(requests))
        await asyncio.to_thread(wait_until, lambda: faults.fired)
        assert len(await collect(engine.encode("A"))) == 1
        large.cancel()
        await asyncio.wait([large])
        aborted = asyncio.create_task(collect(engine.encode("A", None, "doomed")))
        await asyncio.sleep(0)
        await engine.abort("doomed")
        assert await aborted == []

    asyncio.run(main())
    wait_until(lambda: not (engine.stats().running or engine.stats().waiting))
    assert faults.fired < len(MANY) // 4
