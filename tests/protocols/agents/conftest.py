"""One server, whose model can be told what to say, and the official clients."""

import anthropic
import openai
import pytest

from tests.support.agents import DIALECTS, save_agent_model, serving_puppet

KEY = "secret"


@pytest.fixture(scope="module")
def stage(request, tmp_path_factory):
    """A test may name one of the dialects as its parameter, or give one of its own."""
    folder = tmp_path_factory.mktemp("agent")
    dialect = getattr(request, "param", None)
    save_agent_model(folder, *(dialect if isinstance(dialect, tuple) else DIALECTS.get(dialect, ())))
    flags = ["--served-model-name=m", f"--api-key={KEY}", "--trust-request-chat-template"]
    with serving_puppet(folder, *flags) as staged:
        yield staged


@pytest.fixture
def say(stage):
    yield stage[1].say
    stage[1].say()


@pytest.fixture
def client(stage):
    """With strict validation, a reply must have every field that the client's types require."""
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{stage[0].url}/v1", **options) as connected:
        yield connected


@pytest.fixture
def messages_client(stage):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=stage[0].url, **options) as connected:
        yield connected
