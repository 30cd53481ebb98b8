"""Slow is not stuck, and stuck is noticed."""

import asyncio
import contextlib
import ctypes
import os
import signal
import time

import httpx
import pytest

from benchmarks.launch import launch
from outlast import SamplingParams
from outlast.engine.executors.supervisor import Watchdog
from tests.support import SMALL_REAL_MODEL, collect, run_all, wait_until


def test_time_in_which_the_watcher_did_not_run_does_not_count():
    watch = Watchdog(timeout_s=8)
    assert not any(watch.is_stalled(now, "same") for now in (0, 1, 1000, 1001))
    assert [watch.is_stalled(now, "same") for now in (1002, 1003, 1004, 1005)] == [False, False, False, True]
    assert not watch.is_stalled(1006, "moved")


@pytest.mark.slow
def test_one_step_that_is_far_longer_than_the_timeout(new_engine):
    engine = new_engine(
        SMALL_REAL_MODEL, stall_timeout=1, max_num_batched_tokens=8192, num_threads=1, instruction_set="portable"
    )
    [result] = run_all(engine, [([1000] * 200, SamplingParams(max_tokens=1))])
    assert result.metrics.first_token_time - result.metrics.first_scheduled_time > 1, "the step was meant to be slow"
    assert not any(engine.stats().restarts.values())


@pytest.mark.slow
@pytest.mark.parametrize("block", [time.sleep, ctypes.PyDLL(None).sleep], ids=["loop", "GIL"])
def test_a_caller_that_blocks(new_engine, block):
    engine = new_engine(stall_timeout=1)

    async def main():
        stream = engine.generate("A", SamplingParams(n=32, max_tokens=400, ignore_eos=True, logprobs=5), "long")
        await anext(stream)
        block(3)  # with the GIL held, the worker fills the socket and has to wait
        return await collect(stream)

    assert asyncio.run(main())[-1].finished
    assert not any(engine.stats().restarts.values())


@pytest.mark.slow
def test_the_whole_family_stopped_and_continued(tiny, faults, monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_ITERATION_TIMEOUT_S", "2")
    faults.add("dawdle", times=10**6)
    body = {"prompt": "A", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with launch(tiny) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as reply:
            lines = reply.iter_lines()
            next(lines)
            family = [server.worker(), server.process]
            for process in family:
                process.suspend()
            time.sleep(5)
            for process in reversed(family):
                process.resume()
            assert "data: [DONE]" in list(lines)
        assert server.metrics()["outlast:worker_restarts_total"] == 0

        server.worker().suspend()  # alone, and then the variable's timeout does apply
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "A"}, timeout=30).status_code == 200
        wait_until(lambda: server.metrics()["outlast:worker_stalls_total"] == 1)


@pytest.mark.slow
def test_clients_that_give_up_first_do_not_hide_a_frozen_worker(new_engine):
    engine = new_engine(stall_timeout=2)
    os.kill(engine.stats().worker_pid, signal.SIGSTOP)

    def try_briefly():
        with contextlib.suppress(TimeoutError):
            return asyncio.run(asyncio.wait_for(collect(engine.generate("A", SamplingParams(), "brief")), 0.5))

    assert wait_until(try_briefly, timeout_s=20)[-1].finished
