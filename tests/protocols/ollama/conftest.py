"""One server, whose model can be told what to say, and Ollama's client."""

import httpx
import ollama
import pytest

from tests.support.agents import MARKERS, save_agent_model, serving_puppet

HEADERS = {"Authorization": "Bearer secret"}
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    save_agent_model(folder, MARKERS + FIM)
    with serving_puppet(folder, "--served-model-name", "m", "m:big", "--api-key=secret", "--root-path=/llm") as staged:
        yield staged


@pytest.fixture
def say(stage):
    yield stage[1].say
    stage[1].say()


@pytest.fixture
def client(stage):
    with ollama.Client(stage[0].url, headers=HEADERS) as connected:
        yield connected


@pytest.fixture
def http(stage):
    with httpx.Client(base_url=stage[0].url, headers=HEADERS, timeout=60) as connected:
        yield connected
