"""Servers on a thread of the test's own process, which share an engine, so that a restart takes no time."""

import contextlib
import socket
import threading

import openai
import pytest
import uvicorn

from outlast.common.state_folder import open_state_folder
from outlast.engine.search import Samples
from outlast.server.app import create_app
from outlast.server.database import open_database
from outlast.server.models.model import Model
from outlast.server.options import ServerOptions
from outlast.server.state import ServerState
from tests.support import wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def serve(llm, folder):
    """Yields the official client, with strict validation. Its `state` is the server's."""

    @contextlib.contextmanager
    def serving(*, on_disk=True, engine=llm._engine, name="m", on_start=lambda database: None, **given):
        options = ServerOptions(**given)
        database = open_database(open_state_folder(folder) if on_disk else None, options)
        on_start(database)
        state = ServerState([Model(engine, options, name)], options, database=database)
        server = uvicorn.Server(uvicorn.Config(create_app(state), log_config=None, timeout_graceful_shutdown=1))
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(database):
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            url, key = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", (options.api_key or ["-"])[0]
            try:
                wait_until(lambda: server.started)
                with openai.OpenAI(
                    base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
                ) as client:
                    client.state, client.database = state, database
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return serving


@pytest.fixture
def held_at(monkeypatch):
    """Within it, an answer gets no further than so many tokens, which a tiny model would pass too quickly to catch."""

    @contextlib.contextmanager
    def holding(tokens):
        take = Samples.take

        def take_some(search, branch, update):
            if len(update.token_ids) > (room := tokens - len(search._choice_of[branch].token_ids)):
                update.token_ids, update.finished = update.token_ids[:room], False
            return take(search, branch, update)

        with monkeypatch.context() as patch:
            patch.setattr(Samples, "take", take_some)
            yield

    return holding
