"""What a start imports, and in which order. benchmarks/latency.py has the time that this saves."""

import gc
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.launch import free_port
from outlast.common.garbage import collector_paused

# Signals the server as it begins to import FastAPI, by when it must have started its worker.
SIGNALLED = """
import os, sys, psutil
from outlast.__main__ import main
from tests.support import wait_until

def on_event(event, details):
    if event == "import" and details[0] == "fastapi":
        print(wait_until(psutil.Process().children, 20)[0].pid, flush=True)
        os.kill(os.getpid(), int(sys.argv[1]))

sys.addaudithook(on_event)
main(sys.argv[2:])
"""
# Presses Ctrl-C as the installed command begins to import its own parts.
INTERRUPTED = """
import signal, sys
from importlib.metadata import entry_points

def on_event(event, details):
    if event == "import" and details[0] == "outlast.api.args":
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(on_event)
entry_points(group="console_scripts")["outlast"].load()()
"""
# Prints what has become of the collector, and what the first chat imports.
FIRST_CHAT = """
import gc, http.client, logging, os, signal, sys, threading
from outlast.cli.main import main

def chat():
    body = b'{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}'
    client, before = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2])), set(sys.modules)
    try:
        client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        assert client.getresponse().status == 200
        print(gc.isenabled(), *{name.partition(".")[0] for name in set(sys.modules) - before})
    finally:
        os.kill(os.getpid(), signal.SIGTERM)

def on_log(record):
    if "startup complete" in record.msg:
        threading.Thread(target=chat).start()

logging.getLogger("uvicorn.error").addFilter(on_log)
main(["serve", sys.argv[1], "--port", sys.argv[2]])
"""


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120)


@pytest.mark.slow
def test_no_large_library_but_numpy_is_imported_ahead_of_the_worker():
    loaded = python("import sys, outlast.cli.main, outlast.server.run, outlast.api.llm; print(*sys.modules)").stdout
    large = {"numpy", "fastapi", "gguf", "httpx", "llguidance", "pydantic", "rich", "torch", "transformers"}
    assert large.intersection(loaded.split()) == {"numpy"}


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_while_the_worker_loads_ends_both_processes(tiny, number, status):
    done = python(SIGNALLED, int(number), "serve", tiny, "--port=0")
    assert done.returncode == status
    assert not psutil.pid_exists(int(done.stdout))


def test_ctrl_c_during_the_first_imports_prints_no_traceback(capfd):
    assert (python(INTERRUPTED, "chat").returncode, capfd.readouterr().err) == (130, "")


@pytest.mark.slow
def test_the_start_leaves_nothing_for_the_first_chat_to_import(tiny):
    collects, *packages = python(FIRST_CHAT, tiny, free_port()).stdout.split()
    assert collects == "True"
    assert set(packages) - sys.stdlib_module_names <= {"jinja2"}  # for its module that words a template's error


def test_a_program_keeps_its_own_choice_about_the_collector():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_the_collector_comes_back_if_another_threads_pause_ends_as_this_one_begins(monkeypatch):
    other = collector_paused()
    other.__enter__()

    def switch_threads_after_the_answer():
        monkeypatch.undo()
        answer = gc.isenabled()
        other.__exit__(None, None, None)
        return answer

    monkeypatch.setattr(gc, "isenabled", switch_threads_after_the_answer)
    with collector_paused():
        pass
    is_back = gc.isenabled()
    gc.enable()
    assert is_back
