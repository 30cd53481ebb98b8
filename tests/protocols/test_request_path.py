"""The way of a chat request from its body to the worker's `Add`, as docs/architecture.md describes it."""

import inspect
import itertools
import threading
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import outlast
from outlast import LLM, SamplingParams
from outlast.common.ipc.messages import Add
from outlast.engine.request import Request
from outlast.engine.search import Branch
from outlast.frontend.request import PreparedRequest, Prompt
from outlast.protocols.schemas import ChatBody
from outlast.server.app import create_app
from outlast.server.models.model import Model
from outlast.server.options import ServerOptions
from outlast.server.state import ServerState

ROOT = Path(outlast.__file__).parent
CARRIERS = (ChatBody, Prompt, SamplingParams, PreparedRequest, Request, Branch)


def client_of(engine):
    return TestClient(create_app(ServerState([Model(engine, ServerOptions(), None)], ServerOptions())))


@pytest.fixture(scope="module")
def calls(tiny):
    """The file and the name of each function that is handed the request, in any of its forms, until `Add` is made."""
    found, is_tracing = [], threading.Event()

    def trace(frame, event, result):
        if not is_tracing.is_set() or not (path := Path(frame.f_code.co_filename)).is_relative_to(ROOT):
            return
        if event == "return" and isinstance(result, Add):
            is_tracing.clear()
        is_entered = event == "call" and frame.f_lineno == frame.f_code.co_firstlineno  # and no coroutine that goes on
        if is_entered and any(
            isinstance(frame.f_locals[name], CARRIERS) for name in inspect.getargs(frame.f_code).args
        ):
            found.append((path.relative_to(ROOT), frame.f_code.co_qualname))

    threading.setprofile(trace)
    try:
        with LLM(tiny) as llm, client_of(llm._engine) as client:
            is_tracing.set()
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
            assert client.post("/v1/chat/completions", json=body).status_code == 200
    finally:
        threading.setprofile(None)
    # The response's writer may be set up while the supervisor's thread is still on its way to `Add`.
    return [(path, name) for path, name in found if "Writer" not in name]


def test_it_passes_at_most_twelve_files(calls):
    assert 8 <= len({path for path, _ in calls}) <= 12


def test_it_never_returns_to_a_package(calls):
    packages = (path.parts[0] for path, _ in calls if path.parts[0] != "common")
    assert [name for name, _ in itertools.groupby(packages)] == ["server", "protocols", "frontend", "engine"]


def test_it_is_prepared_once(calls):
    names = [name for _, name in calls]
    assert [names.count(name) for name in ("Chat.render", "Processor._tokenize", "ParamsResolver.resolve")] == [1, 1, 1]
