"""Jobs whose model embeds or scores."""

import pytest

from outlast import LLM, run_batch
from tests.support import PROSE, jobs

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def embed():
    with LLM(EMBEDDER) as llm:
        yield lambda texts, **more: [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False, **more)]


def test_a_killed_job_has_each_vector_once(embed, tmp_path):
    texts = [PROSE[at : at + 200] for at in range(700)]
    source = jobs.write_rows(tmp_path / "in.jsonl", [{"id": at, "Text": text} for at, text in enumerate(texts)])
    words = source, "-o", (output := tmp_path / "out"), "--model", EMBEDDER
    job = jobs.start(*words)
    jobs.wait_for_lines(job, output, 1)
    job.kill()
    job.communicate()
    assert jobs.count_lines(output) < len(texts)
    assert jobs.run(*words)[0] == 0
    rows = jobs.read_rows(output)
    assert [row["id"] for row in rows] == list(range(len(texts)))
    assert [row["embedding"] for row in rows[::10]] == embed(texts[::10])
    with pytest.raises(ValueError, match="--dimensions was unset and is now 8"):
        run_batch(source, output, EMBEDDER, dimensions=8)


def test_an_overlong_row_fails_alone_unless_it_may_be_cut(embed, tmp_path):
    long = " ".join(PROSE.split())
    (source := tmp_path / "in.txt").write_text(f"One\n{long}\nThree\n")
    summary = run_batch(source, tmp_path / "whole", EMBEDDER)
    assert (summary.rows, summary.failed_rows) == (3, 1)
    assert summary.first_error.startswith("Line 2: This model's maximum context length is 256 tokens")
    run_batch(source, tmp_path / "cut", EMBEDDER, truncate_prompt_tokens=-1)
    row = jobs.read_rows(tmp_path / "cut")[1]
    assert (row["text"], row["prompt_tokens"]) == (long, 256)
    assert [row["embedding"]] == embed(long, truncate_prompt_tokens=-1)


def test_pairs_in_a_table_and_in_openais_format(tmp_path):
    query, documents = "Where do penguins live?", ["Rooks nest in elms.", "Penguins live in Antarctica."]
    (source := tmp_path / "in.csv").write_text("query;passage\n" + "".join(f"{query};{each}\n" for each in documents))
    run_batch(source, tmp_path / "table", RERANKER)
    scores = [row["score"] for row in jobs.read_rows(tmp_path / "table")]
    assert scores[1] > 0 > scores[0]
    request = {"custom_id": "a", "url": "/v1/rerank", "body": {"query": query, "documents": documents}}
    run_batch(jobs.write_rows(tmp_path / "in.jsonl", [request]), tmp_path / "requests", RERANKER)
    [row] = jobs.read_rows(tmp_path / "requests")
    assert [each["relevance_score"] for each in row["response"]["body"]["results"]] == scores[::-1]


def test_a_reranker_does_not_score_half_of_a_pair(tmp_path):
    source = jobs.write_rows(tmp_path / "in.jsonl", [{"query": "Where do penguins live?", "answer": "In Antarctica."}])
    with pytest.raises(ValueError, match="A reranker needs the columns"):
        run_batch(source, tmp_path / "out", RERANKER)
    run_batch(source, tmp_path / "out", RERANKER, prompt_column="answer")
    assert jobs.read_rows(tmp_path / "out")[0].keys() == {"query", "answer", "score", "prompt_tokens"}


def test_options_of_the_other_kind_of_model_are_refused(tiny, tmp_path):
    source = jobs.write_rows(tmp_path / "in.jsonl", [{"prompt": "A"}])
    with pytest.raises(ValueError, match="temperature applies to a model that generates"):
        run_batch(source, tmp_path / "out", EMBEDDER, temperature=0)
    with pytest.raises(ValueError, match="chat_template applies to a reranker"):
        run_batch(source, tmp_path / "out", EMBEDDER, chat_template="{{ messages }}")
    with pytest.raises(ValueError, match="dimensions applies to a model that embeds"):
        run_batch(source, tmp_path / "out", tiny, dimensions=8)
