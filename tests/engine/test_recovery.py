"""Real workers, real signals. What comes out must equal an undisturbed run."""

import asyncio
import itertools
import mmap
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from outlast import LLM, EngineDeadError, EngineGenerateError, SamplingParams
from outlast.engine.executors import worker_process
from tests.support import PROSE, answer, collect, run_all, wait_until
from tests.support.checkpoints import BLOCK_BYTES

pytestmark = pytest.mark.slow

COMMON = {"max_tokens": 60, "ignore_eos": True, "logprobs": 2}
LONG_PROMPT = list(range(100, 400))
POISON = 450
JOBS = [
    (LONG_PROMPT, SamplingParams(temperature=0, prompt_logprobs=1, **COMMON)),
    ([5, 6, 7], SamplingParams(seed=1, n=3, top_p=0.9, **COMMON)),
    ([8, 9], SamplingParams(seed=2, repetition_penalty=1.3, frequency_penalty=1, presence_penalty=1, **COMMON)),
]


@pytest.fixture
def expected(engine):
    return list(map(answer, run_all(engine, JOBS)))


def restarts(engine):
    return {cause: count for cause, count in engine.stats().restarts.items() if count}


def memory_file(pid, name):
    return next(path for path in Path(f"/proc/{pid}/fd").iterdir() if f"outlast-{name}" in os.readlink(path))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("SIGKILL", "killed"),
        ("SIGTERM", "killed"),
        ("SIGSTOP", "stopped"),
        ("segfault", "crashed"),
        ("raise", "crashed"),
        ("hang", "stalled"),
        ("no memory", "out_of_memory"),
    ],
)
def test_streams_continue_through_a_death_in_prefill_and_in_decode(expected, faults, new_engine, caplog, action, cause):
    engine = new_engine(max_num_batched_tokens=64, stall_timeout=2)
    faults.add(action, position=150)
    faults.add(action, position=330)
    assert list(map(answer, run_all(engine, JOBS))) == expected
    assert restarts(engine) == {cause: 2}
    assert caplog.text.count(f"is gone ({cause})") == 2


def test_kills_while_loading_restarting_and_replaying(expected, faults, new_engine):
    faults.add("SIGKILL", at="load")
    engine = new_engine()
    faults.add("SIGKILL", position=320, times=4)  # the last three hit the replay
    faults.add("SIGKILL", at="start", times=2)
    assert list(map(answer, run_all(engine, JOBS))) == expected
    assert restarts(engine) == {"killed": 7}


def test_a_kill_inside_a_character_and_inside_a_stop_string(faults, new_engine):
    engine = new_engine()
    halves = engine.tokenizer.encode("é", add_special_tokens=False)
    params = SamplingParams(seed=5, allowed_token_ids=halves, stop="éé", max_tokens=200)
    [undisturbed] = run_all(engine, [([5], params)])
    ids = undisturbed.outputs[0].token_ids
    assert ids[-4:] == halves * 2
    for position in range(len(ids) - 3, len(ids)):
        faults.add("SIGKILL", position=position)
    outputs = asyncio.run(collect(engine.generate([5], params, "split")))
    assert answer(outputs[-1]) == answer(undisturbed)
    assert all(undisturbed.outputs[0].text.startswith(output.outputs[0].text) for output in outputs)
    assert faults.fired == 3


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_restart_neither_reloads_nor_recomputes(tiny, tmp_path, faults, new_engine, prefix_caching):
    folder = shutil.copytree(tiny, tmp_path / "model")
    engine = new_engine(folder, enable_prefix_caching=prefix_caching)
    shutil.rmtree(folder)
    faults.add("SIGKILL", position=301)
    answer(run_all(engine, [(LONG_PROMPT, SamplingParams(**COMMON))])[0])
    assert restarts(engine) == {"killed": 1}
    assert engine.stats().computed_prompt_tokens == 300 + 300 % 16


@pytest.mark.linux
def test_a_block_damaged_between_workers_is_recomputed(faults, new_engine):
    engine = new_engine()
    job = [(LONG_PROMPT, SamplingParams(temperature=0, **COMMON))]
    [before] = run_all(engine, job)
    pid = engine.stats().worker_pid
    os.kill(pid, signal.SIGSTOP)
    with memory_file(pid, "cache").open("r+b") as file, mmap.mmap(file.fileno(), 0) as pool:
        pool[5 * BLOCK_BYTES + 100] ^= 0x40
    with memory_file(pid, "weights").open("r+b", buffering=0) as file, pytest.raises(PermissionError):
        file.write(b"weights are sealed")
    os.kill(pid, signal.SIGKILL)
    [after] = run_all(engine, job)
    assert answer(after) == answer(before)
    assert after.num_cached_tokens == 5 * 16


@pytest.mark.parametrize("action", ["segfault", "raise", "hang"])
def test_a_request_that_always_kills_the_worker_fails_alone(expected, faults, new_engine, action):
    engine = new_engine(stall_timeout=2)
    faults.add(action, token=POISON, position=10, times=100)
    failed, *others = run_all(engine, [([POISON], SamplingParams(**COMMON)), *JOBS])
    assert isinstance(failed, EngineGenerateError)
    assert "crashed the worker twice while running alone" in str(failed)
    assert list(map(answer, others)) == expected
    assert faults.fired <= 3


def test_llm_keeps_the_other_results_when_one_prompt_fails(tiny, faults):
    faults.add("segfault", token=POISON, times=100)
    with LLM(tiny) as llm, pytest.raises(EngineGenerateError, match="SIGSEGV") as caught:
        llm.generate([[5], [POISON], [6]], use_tqdm=False)
    assert [output and output.prompt_token_ids for output in caught.value.outputs] == [[5], None, [6]]


def test_a_fault_signal_from_outside_blames_nobody(faults, new_engine):
    engine = new_engine()
    faults.add("hang", position=5, times=4)

    async def main():
        task = asyncio.create_task(collect(engine.generate([5], SamplingParams(**COMMON), "alone")))
        for count, number in enumerate([signal.SIGSEGV, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS], 1):
            await asyncio.to_thread(wait_until, lambda count=count: faults.fired == count)
            os.kill(engine.stats().worker_pid, number)
        return await task

    assert len(asyncio.run(main())[-1].outputs[0].token_ids) == 60
    assert restarts(engine) == {"killed": 4}


@pytest.mark.linux
def test_after_an_oom_kill_steps_and_pool_are_smaller(faults, new_engine, monkeypatch):
    engine = new_engine(max_num_batched_tokens=128, kv_cache_memory_bytes=64 * BLOCK_BYTES)
    assert Path(f"/proc/{engine.stats().worker_pid}/oom_score_adj").read_text() == "1000\n"
    monkeypatch.setattr(worker_process, "oom_kill_count", itertools.count(10**9).__next__)
    faults.add("SIGKILL", position=310)
    answer(run_all(engine, JOBS[:1])[0])
    assert restarts(engine) == {"out_of_memory": 1}
    assert engine._engine.executor.supervisor.config.max_step_tokens == 64
    assert "KV cache holds 512" in str(run_all(engine, [([5] * 600, SamplingParams())])[0])


def test_nan_fails_its_request_and_leaves_nothing_in_the_cache(expected, faults, new_engine):
    engine = new_engine()
    faults.add("nan", position=310)
    failed, *others = run_all(engine, JOBS)
    assert isinstance(failed, EngineGenerateError)
    assert "NaN" in str(failed)
    assert list(map(answer, others)) == expected[1:]
    [again] = run_all(engine, [(LONG_PROMPT, SamplingParams(temperature=0, **COMMON))])
    assert (again.num_cached_tokens, again.outputs) == (0, expected[0][1])
    assert restarts(engine) == {}


def test_waiters_get_the_workers_error_until_one_can_start_again(expected, faults, new_engine):
    engine = new_engine()
    faults.add("SIGKILL", position=20)
    faults.add("no memory", at="start", times=1000)
    for failed in run_all(engine, JOBS) + run_all(engine, JOBS):
        assert isinstance(failed, EngineDeadError)
        assert "planted shortage" in str(failed)
    with pytest.raises(EngineDeadError, match="planted shortage"):
        asyncio.run(engine.check_health())
    faults.clear()
    wait_until(lambda: not engine.errored)
    assert list(map(answer, run_all(engine, JOBS))) == expected


@pytest.mark.parametrize(("action", "message"), [("raise", "planted failure"), ("segfault", "SIGSEGV")])
def test_a_failed_first_start_raises_without_a_retry(faults, new_engine, action, message):
    faults.add(action, at="load", times=100)
    with pytest.raises(EngineDeadError, match=message):
        new_engine()
    assert faults.fired == 1


def test_a_restart_needs_no_free_descriptor(expected, faults, new_engine):
    engine = new_engine()
    faults.add("SIGKILL", position=20)

    async def main():
        limits, hoard = resource.getrlimit(resource.RLIMIT_NOFILE), []
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
        try:
            with pytest.raises(OSError, match="Too many open files"):
                hoard.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(512))
            return await collect(engine.generate(*JOBS[2], "starved"))
        finally:
            for descriptor in hoard:
                os.close(descriptor)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert answer(asyncio.run(main())[-1]) == expected[2]
    assert restarts(engine) == {"killed": 1}


@pytest.mark.parametrize("stage", ["encode", "token_bytes"])
def test_an_exception_in_the_engines_own_process_fails_one_request(new_engine, monkeypatch, stage):
    engine = new_engine()
    original = getattr(engine._engine.tokenizer, stage)

    def faulty(value, **options):
        if value in ("cursed", POISON):
            raise GeneratorExit("planted, and like a Rust panic no Exception")
        return original(value, **options)

    monkeypatch.setattr(engine._engine.tokenizer, stage, faulty)
    jobs = [
        ("cursed", SamplingParams(allowed_token_ids=[POISON])),
        (PROSE[:50], SamplingParams(logit_bias={POISON: -100})),
    ]
    failed, fine = run_all(engine, jobs)
    assert isinstance(failed, EngineGenerateError)
    assert isinstance(failed.__cause__, GeneratorExit)
    assert fine.finished


def test_a_fault_signal_to_a_worker_that_is_still_importing_blames_nobody(new_engine):
    engine = new_engine()
    pid = None
    for _ in range(5):
        pid = wait_until(lambda last=pid: (current := engine.stats().worker_pid) != last and current)
        os.kill(pid, signal.SIGABRT)
    assert run_all(engine, JOBS[2:])[0].finished
    assert restarts(engine) == {"killed": 5}
