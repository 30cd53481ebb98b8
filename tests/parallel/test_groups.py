"""Groups of real processes on gloo: their answers, their sockets, and every way for a rank to end."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.launch import launch
from outlast import LLM, InvalidInputError, SamplingParams
from tests.cuda.worker import ONE_LAYER
from tests.models import test_vision_families as vision
from tests.support import collect, quantizers, run_all, wait_until
from tests.support.checkpoints import reference_model, save_model
from tests.support.divergence import CHUNKED, PROMPT, SCORED, divergence_of, largest_error
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.slow

PAIR = {"backend": "torch", "tensor_parallel_size": 2}
LONG = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
JOBS = [({"prompt_token_ids": PROMPT[at : at + 9 * at]}, LONG) for at in (1, 2, 3)]


def ranks_of(parent=None):
    """The living ranks among the children of this process, in order."""
    found = []
    for child in (parent or psutil.Process()).children():
        with contextlib.suppress(psutil.Error, OSError):
            if "outlast.worker" in child.cmdline() and any(
                map(_is_meeting_file, Path(f"/proc/{child.pid}/fd").iterdir())
            ):
                found.append(child)
    return sorted(found, key=lambda child: child.pid)


def _is_meeting_file(fd):
    with contextlib.suppress(OSError):  # it was closed meanwhile
        return re.match(r"/memfd:\S*ranks", os.readlink(fd))


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def struck_midway(engine, strike):
    async def main():
        streams = [engine.generate(*job, str(at)) for at, job in enumerate(JOBS)]
        for stream in streams:
            await anext(stream)
        await asyncio.to_thread(strike)
        return [(await collect(stream))[-1] for stream in streams]

    return tokens(asyncio.run(main()))


def restarts(engine):
    return {cause: count for cause, count in engine.stats().restarts.items() if count}


def test_a_pair_is_right_stays_on_loopback_and_outlives_a_kill(new_engine, reference):
    engine = new_engine(**PAIR, **CHUNKED)
    assert largest_error(run_all(engine, [({"prompt_token_ids": PROMPT[:110]}, SCORED)])[0], reference) < 1e-3
    expected, first = tokens(run_all(engine, JOBS)), ranks_of()
    sockets = [each for rank in first for each in rank.net_connections("inet")]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}

    assert struck_midway(engine, first[1].kill) == expected
    assert wait_until(lambda: restarts(engine)) == {"killed": 1}
    assert not any(rank.is_running() for rank in first)
    second = wait_until(ranks_of)
    engine.shutdown()
    assert [rank.is_running() for rank in second] == [False, False]


@pytest.mark.exhaustive
def test_any_rank_killed_or_frozen_at_any_time(new_engine):
    engine = new_engine(stall_timeout=3, **PAIR)
    expected = tokens(run_all(engine, JOBS))

    def strike(rank, number, again_after_s=None):
        old = ranks_of()
        old[rank].send_signal(number)
        if again_after_s is not None:  # while the other rank waits for it at the start
            new = wait_until(lambda: len(found := [each for each in ranks_of() if each not in old]) == 2 and found)
            wait_until(lambda: sum(new[rank].cpu_times()[:2]) > again_after_s)
            new[rank].send_signal(number)

    for rank, number, again in [
        (0, signal.SIGKILL, 1),
        (1, signal.SIGSEGV, None),
        (0, signal.SIGSTOP, None),
        (1, signal.SIGSTOP, 0.5),
    ]:
        assert struck_midway(engine, lambda: strike(rank, number, again)) == expected  # noqa: B023
        assert len(ranks_of()) == 2
    idle = ranks_of()
    idle[1].terminate()
    wait_until(lambda: not idle[0].is_running())
    assert tokens(run_all(engine, JOBS)) == expected
    assert restarts(engine) == {"killed": 4, "stopped": 3}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("poison", "cause"), [("segfault", "crashed"), ("hang", "stalled")])
def test_a_request_that_ends_a_follower_fails_alone(new_engine, monkeypatch, poison, cause):
    monkeypatch.setenv("OUTLAST_TEST_POISON", poison)
    monkeypatch.syspath_prepend(Path(__file__).with_name("injection"))
    engine = new_engine(stall_timeout=3, **PAIR)
    expected = tokens(run_all(engine, JOBS))
    *innocent, guilty = run_all(engine, [*JOBS, ({"prompt_token_ids": PROMPT[:190]}, LONG)])
    assert tokens(innocent) == expected
    assert isinstance(guilty, Exception)
    assert restarts(engine).keys() == {cause}


@pytest.mark.exhaustive
def test_no_rank_outlives_a_killed_server(tiny):
    with launch(tiny, "--backend=torch", "-tp", 2) as server:
        ranks = ranks_of(server.process)
    assert len(ranks) == 2
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))


@pytest.mark.exhaustive
def test_a_rank_that_has_no_room_fails_the_start_with_its_reason(tiny):
    with pytest.raises(InvalidInputError, match="at least one block"):
        LLM(tiny, kv_cache_memory_bytes=100, **PAIR)
    assert not ranks_of()


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma4"])
def test_images(tmp_path, model_type):
    folder = save_vision_model(tmp_path, model_type)
    assert vision.divergence(folder, model_type, measure=largest_error, **PAIR) < 1e-3


@pytest.mark.exhaustive
def test_a_draft_model_runs_on_rank_0(tiny, reference):
    with LLM(tiny, draft_model=tiny, **PAIR, **CHUNKED) as llm:
        [result] = llm.generate([PROMPT[:50]], SCORED, use_tqdm=False)
    assert largest_error(result, reference) < 1e-3


@pytest.mark.exhaustive
def test_each_replica_can_be_a_group(tiny, llm):
    body = {"prompt": "The river", "max_tokens": 8, "temperature": 0}
    [expected] = llm.generate(body["prompt"], SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    with launch(tiny, "--backend=torch", "-tp", 2, "--replicas", 1) as server:
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json()
        assert len(ranks_of(server.replicas()[0])) == 2
    assert reply["choices"][0]["text"] == expected.outputs[0].text


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["floats", "int4", "GPTQ", "GPTQ in act-order"])
def test_the_gpus_path_in_tritons_interpreter(tmp_path, monkeypatch, form):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = save_model(tmp_path, **ONE_LAYER | (quantizers.SHAPE | {"head_dim": 64} if "GPTQ" in form else {}))
    reference = quantizers.as_gptq(folder, desc_act=form != "GPTQ") if "GPTQ" in form else reference_model(folder)
    params, small = SCORED.clone(), {"max_num_seqs": 2, "max_model_len": 32, "max_num_batched_tokens": 16}
    params.max_tokens, quantization = 3, "int4" if form == "int4" else None
    with LLM(
        folder, device="cuda", dtype="float32", quantization=quantization, max_logprobs=-1, **PAIR, **small
    ) as llm:
        [result] = llm.generate([PROMPT[:20]], params, use_tqdm=False)
        assert not llm._engine.executor.supervisor.config.verdict.failed
    assert divergence_of(result, reference) < (0.04 if quantization else 1e-8)  # with int4, one rank has 0.032
