"""A chat model and a real embedder on one port, with Ollama's ways to embed, load and unload."""

from datetime import UTC, datetime

import httpx
import numpy as np
import ollama
import pytest
from langchain_ollama import OllamaEmbeddings

from benchmarks.launch import launch
from tests.support import PROSE, wait_until

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Penguins live in Antarctica.", "", "Größe 😀"]


@pytest.fixture(scope="module")
def stack(tiny):
    with launch(tiny, EMBEDDER) as running:
        yield running


@pytest.fixture
def client(stack):
    with ollama.Client(stack.url) as connected:
        yield connected


def openai_embed(stack, texts, **fields):
    reply = (
        httpx.post(f"{stack.url}/v1/embeddings", json={"input": texts} | fields, timeout=60).raise_for_status().json()
    )
    return [each["embedding"] for each in reply["data"]], reply["usage"]["prompt_tokens"]


def test_vectors_are_those_of_openais_route(stack, client):
    vectors, tokens = openai_embed(stack, TEXTS)
    got = client.embed(f"{EMBEDDER}:latest", TEXTS)
    assert (got.embeddings, got.prompt_eval_count, got.total_duration > got.load_duration) == (vectors, tokens, True)
    assert (
        OllamaEmbeddings(model=EMBEDDER, base_url=stack.url, validate_model_on_init=True).embed_documents(TEXTS)
        == vectors
    )
    assert client.embed(EMBEDDER, TEXTS[0], dimensions=9999).embeddings == vectors[:1]
    [short] = client.embed(EMBEDDER, TEXTS[0], dimensions=8).embeddings
    np.testing.assert_allclose(short, vectors[0][:8] / np.linalg.norm(vectors[0][:8]), atol=1e-6)
    raw = client.embeddings(EMBEDDER, TEXTS[0]).embedding
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), vectors[0], atol=1e-6)
    assert (client.embed(EMBEDDER, []).embeddings, client.embeddings(EMBEDDER).embedding) == ([], [])


def test_a_long_text_is_cut_unless_that_is_forbidden(stack, client):
    assert client.embed(EMBEDDER, PROSE * 3).embeddings == openai_embed(stack, PROSE * 3, truncate_prompt_tokens=-1)[0]
    with pytest.raises(ollama.ResponseError, match=r"input\[1\]"):
        client.embed(EMBEDDER, ["Short", PROSE * 3], truncate=False)


def test_each_model_does_its_own_job(stack, client, tiny):
    assert client.show(EMBEDDER).capabilities == ["embedding"]
    assert client.show(EMBEDDER).modelinfo["bert.embedding_length"] == 384
    with pytest.raises(ollama.ResponseError, match=f"cannot make embeddings. Use `{EMBEDDER}`"):
        client.embed(tiny, "Hi")
    with pytest.raises(ollama.ResponseError, match=f"cannot generate text. Use `{tiny}`"):
        client.generate(EMBEDDER, "Hi")
    before = stack.metrics()
    client.embed(EMBEDDER, TEXTS)
    for name in ("vllm:request_success_total", "vllm:e2e_request_latency_seconds_count"):
        assert stack.metrics()[name] == before[name] + len(TEXTS)


def test_keep_alive(client, tiny):
    def seconds_left():
        return {each.name: (each.expires_at - datetime.now(UTC)).total_seconds() for each in client.ps().models}

    name, expected = f"{EMBEDDER}:latest", client.embed(EMBEDDER, "Hi", keep_alive="10m").embeddings
    assert 500 < seconds_left()[name] <= 600 < 10**9 < seconds_left()[f"{tiny}:latest"]
    client.embed(EMBEDDER, "Hi", keep_alive=0.2)
    wait_until(lambda: name not in seconds_left())
    assert client.generate(EMBEDDER).done_reason == "load"
    assert seconds_left()[name] > 10**9
    assert client.chat(EMBEDDER, keep_alive=0).done_reason == "unload"
    assert (name in seconds_left(), len(client.list().models)) == (False, 2)
    again = client.embed(EMBEDDER, "Hi", keep_alive=0)
    assert (again.embeddings, again.load_duration > 10**7) == (expected, True)
    wait_until(lambda: name not in seconds_left())
