import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast import RequestOutputKind, SamplingParams
from tests.support import answer, collect, run_all, wait_until

PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def is_idle(engine):
    stats = engine.stats()
    return stats.running == stats.waiting == stats.kv_cache_usage == 0


def test_loops_one_after_another_and_side_by_side(engine):
    def one_loop(_):
        return answer(run_all(engine, [("The ferry", PARAMS)])[0])

    with ThreadPoolExecutor(4) as pool:
        results = [one_loop(0), one_loop(0), *pool.map(one_loop, range(8))]
    assert results == [results[0]] * 10


def test_a_stream_survives_the_loop_that_began_it(engine):
    stream = engine.generate("The ferry", PARAMS, "moves")
    first_loop = asyncio.new_event_loop()
    first_loop.run_until_complete(anext(stream))
    first_loop.close()
    assert answer(asyncio.run(collect(stream))[-1]) == answer(run_all(engine, [("The ferry", PARAMS)])[0])


def test_outputs_merge_while_the_loop_is_blocked(engine):
    async def main():
        params = SamplingParams(max_tokens=300, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        stream = engine.generate("The ferry", params, "blocked")
        first = await anext(stream)
        wait_until(lambda: is_idle(engine))
        return [first, *await collect(stream)]

    outputs = asyncio.run(main())
    assert len(outputs) <= 2
    assert sum(len(output.outputs[0].token_ids) for output in outputs) == 300


def test_two_requests_may_share_an_id(engine):
    async def main():
        return await asyncio.gather(*(collect(engine.generate(prompt, PARAMS, "same")) for prompt in ("A", "B")))

    expected = run_all(engine, [("A", PARAMS), ("B", PARAMS)])
    assert [answer(outputs[-1]) for outputs in asyncio.run(main())] == list(map(answer, expected))


@pytest.mark.parametrize("way", ["cancel", "close", "abort"])
@pytest.mark.slow
def test_every_way_of_leaving_frees_running_and_queued_requests(faults, new_engine, way):
    faults.add("dawdle", times=10**6)
    engine = new_engine(max_num_seqs=2)

    async def main():
        streams = [engine.generate("A", ENDLESS, str(at)) for at in range(2 if way == "close" else 100)]
        await anext(streams[0])
        if way == "close":
            await anext(streams[1])
            return await asyncio.gather(*(stream.aclose() for stream in streams))
        tasks = [asyncio.create_task(collect(stream)) for stream in streams]
        await asyncio.to_thread(wait_until, lambda: engine.stats().waiting == 98)
        if way == "abort":
            await engine.abort(map(str, range(100)))
            ends = {
                (outputs[-1].finished, outputs[-1].outputs[0].finish_reason) for outputs in await asyncio.gather(*tasks)
            }
            assert ends == {(True, "abort")}
        for task in tasks:
            task.cancel()
        return await asyncio.wait(tasks)

    asyncio.run(main())
    wait_until(lambda: is_idle(engine))
    assert engine.stats().generated_tokens < 2000


def test_threads_share_an_llm(llm):
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(answer(llm.generate("A", PARAMS, use_tqdm=False)[0])))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [results[0]] * 4
