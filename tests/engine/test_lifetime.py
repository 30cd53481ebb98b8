import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from outlast import LLM, EngineDeadError, SamplingParams
from outlast.frontend.grammar import sandboxed
from tests.support import collect, run_all, wait_until

pytestmark = pytest.mark.slow

PREAMBLE = "import os, sys; sys.modules['torch'] = None\nfrom outlast import *\n"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(tiny, code):
    command = [sys.executable, "-c", PREAMBLE + code, tiny]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def checks_grammars():
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if sandboxed.__name__ in child.cmdline():
                return True
    return False


def holdings():
    process = psutil.Process()
    mapped = sum("outlast-" in region.path for region in process.memory_maps(grouped=False) if "memfd" in region.path)
    return process.num_fds(), len(process.children()), threading.active_count(), mapped


@pytest.mark.parametrize("way", ["shutdown", "with", "collection"])
@pytest.mark.linux
def test_everything_is_returned(tiny, llm, way):
    llm.generate("A", use_tqdm=False)  # what libraries set up once is not a leak
    gc.collect()
    wait_until(lambda: not checks_grammars())  # an earlier test's process would end in the middle of this one
    before, handlers = holdings(), list(map(signal.getsignal, signal.valid_signals()))
    own = LLM(tiny)
    own.generate("A", SamplingParams(structured_outputs={"regex": "a+"}), use_tqdm=False)
    assert checks_grammars()
    assert holdings() != before
    assert list(map(signal.getsignal, signal.valid_signals())) == handlers
    if way == "shutdown":
        own.shutdown()
    elif way == "with":
        with own:
            pass
    else:
        del own
    assert holdings() == before


def test_shutdown_fails_open_and_later_requests(faults, new_engine):
    faults.add("dawdle", times=10**6)
    engine = new_engine()

    async def main():
        stream = engine.generate("A", SamplingParams(max_tokens=None, ignore_eos=True), "open")
        await anext(stream)
        engine.shutdown()
        await collect(stream)

    with pytest.raises(EngineDeadError, match="shut down"):
        asyncio.run(main())
    assert isinstance(run_all(engine, [("A", SamplingParams())])[0], EngineDeadError)
    assert engine.is_stopped


def test_an_engine_outlives_the_thread_that_built_it(new_engine):
    built = []
    thread = threading.Thread(target=lambda: built.append(new_engine()))
    thread.start()
    thread.join()
    assert run_all(built[0], [("A", SamplingParams())])[0].finished
    assert not any(built[0].stats().restarts.values())


@pytest.mark.linux
def test_an_idle_engine_never_wakes(new_engine):
    engine = new_engine(disable_log_stats=True)
    run_all(engine, [("A", SamplingParams())])
    ours = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("outlast")]
    threads = [*ours, *(thread.id for thread in psutil.Process(engine.stats().worker_pid).threads())]

    def activity():
        time.sleep(1.5)
        return [(psutil.Process(thread).num_ctx_switches(), psutil.Process(thread).status()) for thread in threads]

    first = activity()
    assert activity() == first
    assert {status for _, status in first} == {psutil.STATUS_SLEEPING}


@pytest.mark.parametrize("at", ["load", "step"])
def test_no_worker_survives_a_killed_parent(tiny, faults, at):
    faults.add("hang", at=at)
    with script(tiny, "LLM(sys.argv[1]).generate('A')") as parent:
        wait_until(lambda: faults.fired)
        [worker] = psutil.Process(parent.pid).children()
        parent.kill()
    assert wait_until(lambda: is_gone(worker.pid), timeout_s=10)


def test_ctrl_c_leaves_the_engine_usable_and_exit_needs_no_shutdown(tiny, faults):
    faults.add("dawdle", times=10**6)
    code = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
llm = LLM(sys.argv[1])
try:
    llm.generate("A", SamplingParams(max_tokens=None, ignore_eos=True))
except KeyboardInterrupt:
    print(llm.generate("B")[0].finished, llm.stats().running, llm.stats().worker_pid)
"""
    with script(tiny, code) as parent:
        wait_until(lambda: faults.fired)
        parent.send_signal(signal.SIGINT)
        finished, running, pid = parent.stdout.read().split()
    assert (parent.returncode, finished, running) == (0, "True", "0")
    assert is_gone(int(pid))


@pytest.mark.linux
def test_a_forked_child_holds_nothing_and_harms_nothing(tiny):
    code = """
llm = LLM(sys.argv[1])
if os.fork() == 0:
    paths = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    try:
        llm.generate("A")
    except EngineDeadError as error:
        print("forked" in str(error), any("memfd" in path for path in paths))
    sys.exit()
os.wait()
print(llm.generate("A")[0].finished, sum(llm.stats().restarts.values()))
"""
    with script(tiny, code) as parent:
        assert parent.stdout.read().split() == ["True", "False", "True", "0"]


@pytest.mark.linux
def test_a_daemon_with_closed_streams_that_ignores_sigchld_and_forks_during_restarts(tiny):
    code = """
import signal, time
report = os.fdopen(os.dup(1), "w")
os.close(0), os.close(1), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
llm, sleepers = LLM(sys.argv[1]), []
for _ in range(3):
    os.kill(pid := llm.stats().worker_pid, signal.SIGKILL)
    while llm.stats().worker_pid == pid:
        pass
    for _ in range(4):
        sleepers.append(os.fork() or (report.close(), time.sleep(60), os._exit(0)))
    llm.generate("A")
print(llm.stats().restarts["killed"], all(os.path.exists(f"/proc/{pid}") for pid in sleepers), file=report, flush=True)
for pid in sleepers:
    os.kill(pid, signal.SIGKILL)
"""
    with script(tiny, code) as parent:
        assert parent.stdout.read().split() == ["3", "True"]


@pytest.mark.linux
def test_a_python_built_without_memory_files_runs_it(tiny):
    """conda's Python is built against a C library that had none."""
    code = "del os.memfd_create\nwith LLM(sys.argv[1]) as llm: print(len(llm.generate('A', use_tqdm=False)))"
    with script(tiny, code) as process:
        assert process.stdout.read() == "1\n"
