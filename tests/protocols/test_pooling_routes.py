"""The routes for embeddings, scores and classes, on real models behind one port, against sentence-transformers."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest

from benchmarks.launch import launch
from tests.support import PROSE, SMALL_REAL_MODEL, wait_until

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where do penguins live?"
TEXTS = ["A bridge spans the river.", "Penguins live in Antarctica.", "Größe 😀 [SEP] <b>", PROSE[:700]]


@pytest.fixture(scope="module")
def stack():
    with launch(SMALL_REAL_MODEL, EMBEDDER, RERANKER) as running:
        yield running


@pytest.fixture(scope="module")
def client(stack):
    return openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0)


def post(stack, path, status=200, **body):
    reply = httpx.post(stack.url + path, json=body, timeout=120)
    assert reply.status_code == status, reply.text
    return reply.json()


def vectors(client, given, **more):
    return np.array([item.embedding for item in client.embeddings.create(model=EMBEDDER, input=given, **more).data])


def test_embeddings_in_each_form(stack, client):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(EMBEDDER)
    ids = reference.tokenizer(TEXTS)["input_ids"]
    found = vectors(client, TEXTS)  # which the client asks for in base64
    assert (found * reference.encode(TEXTS)).sum(1).min() > 0.9999
    assert (vectors(client, TEXTS, encoding_format="float") == found).all()
    assert (vectors(client, ids) == found).all()
    assert (vectors(client, ids[1]) == found[1]).all()
    assert (vectors(client, TEXTS[1]) == found[1]).all()
    shorter = reference.encode(TEXTS, truncate_dim=64)
    assert np.allclose(
        vectors(client, TEXTS, dimensions=64), shorter / np.linalg.norm(shorter, axis=1)[:, None], atol=2e-3
    )

    reply = post(
        stack, "/v1/embeddings", input=TEXTS, encoding_format="base64", embed_dtype="float16", endianness="big"
    )
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (EMBEDDER, sum(map(len, ids)))
    assert np.allclose(np.frombuffer(base64.b64decode(reply["data"][2]["embedding"]), ">f2"), found[2], atol=1e-3)

    cut = vectors(client, PROSE, extra_body={"truncate_prompt_tokens": -1})
    assert cut[0] @ reference.encode(PROSE) > 0.9999


def test_scores_and_ranks(stack, client):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS])
    scores = [item["score"] for item in post(stack, "/score", text_1=QUERY, text_2=TEXTS)["data"]]
    assert scores == pytest.approx(expected, abs=0.02)
    assert [item["score"] for item in post(stack, "/v1/score", queries=[QUERY] * 4, documents=TEXTS)["data"]] == scores

    reply = post(stack, "/v1/rerank", query=QUERY, documents=TEXTS, top_n=3)
    order = list(np.argsort(scores)[::-1][:3])
    assert (reply["model"], order[0]) == (RERANKER, 1)
    found = [(each["index"], each["document"]["text"], each["relevance_score"]) for each in reply["results"]]
    assert found == [(at, TEXTS[at], scores[at]) for at in order]
    objects = [{"id": at, "text": text} for at, text in enumerate(TEXTS)]
    bare = post(stack, "/v2/rerank", query=QUERY, documents=objects, return_documents=False)
    assert bare["results"][0] == {"index": 1, "relevance_score": scores[1]}
    cut = post(stack, "/rerank", query=QUERY, documents=["A bridge spans the river."], max_tokens_per_doc=2)
    assert (
        cut["results"][0]["relevance_score"]
        == post(stack, "/score", text_1=QUERY, text_2="A bridge")["data"][0]["score"]
    )

    cosines = [item["score"] for item in post(stack, "/score", model=EMBEDDER, text_1=QUERY, text_2=TEXTS)["data"]]
    assert cosines == pytest.approx(vectors(client, TEXTS) @ vectors(client, QUERY)[0], abs=1e-6)


@pytest.mark.exhaustive
def test_classes():
    from transformers import pipeline

    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["A fine film.", "Dull and long."]
    with launch(name) as server:
        found = post(server, "/classify", input=texts)["data"]
    expected = [(each["label"], pytest.approx(each["score"], abs=1e-3), 2) for each in pipeline(model=name)(texts)]
    assert [(each["label"], max(each["probs"]), each["num_classes"]) for each in found] == expected


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        ("/v1/embeddings", {"input": ["A", "B", PROSE]}, "input", "input[2] has"),
        ("/v1/embeddings", {"input": []}, "input", "not empty"),
        ("/v1/embeddings", {}, "input", "a text"),
        ("/v1/embeddings", {"input": [[1], []]}, "input", "input[1] is empty"),
        ("/v1/embeddings", {"input": [[10**9]]}, "input", "vocabulary"),
        ("/v1/embeddings", {"input": ["A"] * 4097}, "input", "4,096"),
        ("/v1/embeddings", {"input": "A", "dimensions": 385}, "dimensions", "384"),
        ("/v1/embeddings", {"input": "A", "encoding_format": "bytes"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "A"}]}, "messages", "chat form"),
        ("/v1/embeddings", {"input": "A", "model": SMALL_REAL_MODEL}, "model", EMBEDDER),
        ("/v1/completions", {"prompt": "A", "model": EMBEDDER}, "model", SMALL_REAL_MODEL),
        ("/score", {"text_1": ["A", "B"], "text_2": ["A", "B", "C"]}, "text_1", "as many as text_2"),
        ("/rerank", {"query": "A", "documents": ["B", PROSE]}, "documents", "documents[1] has"),
        ("/rerank", {"query": "A", "documents": [{}]}, "documents", "a string"),
        ("/rerank", {"query": "A", "documents": ["B"], "top_n": -1}, "top_n", "at least 0"),
        ("/rerank", {"query": "A", "documents": ["B"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/pooling", {"input": "A"}, "/pooling", "each token"),
    ],
)
def test_a_bad_request_names_its_cause(stack, path, body, field, cause):
    error = post(stack, path, 400, **body)["error"]
    assert (error["param"], cause in error["message"]) == (field, True), error


def test_vectors_survive_a_kill(stack, client):
    texts = [PROSE[at : at + 300] for at in range(200)]
    expected, before = vectors(client, texts), stack.metrics()["vllm:request_success_total"]
    with ThreadPoolExecutor() as pool:
        found = pool.submit(vectors, client, texts)
        wait_until(lambda: stack.metrics()["vllm:request_success_total"] > before)
        for worker in stack.process.children():
            worker.kill()
        assert not found.done()
        assert (found.result() == expected).all()


def test_the_example_answers_from_a_folder(stack, tmp_path):
    (tmp_path / "birds.txt").write_text("Rooks nest in elms.\n\nThe keeper's parrot is called Fennimore.")
    (tmp_path / "other.md").write_text(PROSE[:3000])
    example = Path(__file__).parents[2] / "examples" / "ask_a_folder.py"
    words = [sys.executable, example, tmp_path, "What is the parrot called?", "--url", stack.url]
    said = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "Fennimore" in said
    assert f"Sources: {tmp_path / 'birds.txt'}" in said
