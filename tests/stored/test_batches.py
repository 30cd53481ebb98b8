"""The Files and Batches API, through the official client."""

import asyncio
import random
import tempfile

import httpx
import openai
import pytest

from outlast import LLM
from outlast.common.fair_queue import FairQueue
from outlast.stored.batches import records
from outlast.stored.batches.runner import Window
from tests.support import wait_until
from tests.support.stored import bytes_in, finished, lines_of, rows_in, start_batch

pytestmark = pytest.mark.slow

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SOME_ARE_LONG = [{"prompt": f"secret {at}", "max_tokens": 3 + at % 2 * 20, "ignore_eos": True} for at in range(10)]


def half_done(client):
    batch = start_batch(client, TEXT, lines_of(TEXT, SOME_ARE_LONG))
    wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 5)
    return batch


def test_files_stay_in_memory_without_a_state_folder(serve, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    content = random.Random(0).randbytes(3_000_000)
    with serve(on_disk=False, max_body_bytes=1000) as client:
        large = client.files.create(file=("é.jsonl", content), purpose="batch")
        brief = client.files.create(file=b"", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600})
        assert (large.filename, large.bytes, brief.expires_at - brief.created_at) == ("é.jsonl", len(content), 3600)
        assert [client.files.content(each.id).content for each in (large, brief)] == [content, b""]
        assert list(client.files.list(order="asc")) == [large, brief]
        assert list(client.files.list(purpose="batch_output")) == []
        assert [client.files.delete(each.id).id for each in client.files.list(limit=1)] == [brief.id, large.id]
        with pytest.raises(openai.BadRequestError, match="purpose"):
            client.files.create(file=b"", purpose="fine-tune")
        for kind, body in [("application/json", b"{}"), ("multipart/form-data; boundary=b", b"--b\r\nbroken")]:
            reply = httpx.post(f"{client.base_url}files", content=body, headers={"Content-Type": kind})
            assert (reply.status_code, "multipart/form-data" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("url", "body", "field"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}, "choices"),
        (TEXT, {"prompt": "Hi"}, "choices"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 9}, "usage"),
        ("/v1/embeddings", {"input": ["Hi", "there"]}, "data"),
    ],
)
def test_a_row_is_answered_as_its_route_answers_it(serve, llm, tiny, url, body, field):
    model = LLM(tiny, runner="pooling") if field == "data" else llm
    body = body | {"seed": 1, "cache_salt": url}
    with serve(engine=model._engine) as client:
        content = b"\r\n" + lines_of(url, [body, body | {"model": "other"}, body | {"stream": True}])
        batch = finished(client.batches.retrieve, start_batch(client, url, content, metadata={"a": "b"}).id)
        [row], errors = rows_in(client, batch.output_file_id), rows_in(client, batch.error_file_id)
        direct = httpx.post(str(client.base_url.join(url)), json=body | {"cache_salt": f"direct {url}"}).json()
        assert (row["custom_id"], row["response"]["body"][field]) == ("row 0", direct[field])
        assert [(each["custom_id"], each["response"]["status_code"]) for each in errors] == [
            ("row 1", 404),
            ("row 2", 400),
        ]
        assert (batch.status, batch.metadata, batch.usage.total_tokens) == (
            "completed",
            {"a": "b"},
            direct["usage"]["total_tokens"],
        )
        assert batch.request_counts.to_dict() == {"total": 3, "completed": 1, "failed": 2}
        assert list(client.batches.list()) == [batch]
    if model is not llm:
        model.shutdown()


def test_each_row_is_there_once_after_a_restart_and_deleting_the_files_deletes_the_text(serve, held_at, folder):
    with held_at(8), serve() as client:
        batch = half_done(client)
        assert [each.id for each in client.files.list()] == [batch.input_file_id]
        client.files.delete(batch.input_file_id)
    with serve() as client:
        batch = finished(client.batches.retrieve, batch.id)
        rows = rows_in(client, batch.output_file_id)
        assert ([row["custom_id"] for row in rows], batch.error_file_id) == ([f"row {at}" for at in range(10)], None)
        for row, body in zip(rows, SOME_ARE_LONG, strict=True):
            seed = int(row["response"]["request_id"], 16)
            calm = httpx.post(f"{client.base_url}completions", json=body | {"seed": seed}).json()
            assert row["response"]["body"]["choices"] == calm["choices"]
        assert b"custom_id" in bytes_in(folder)
        client.files.delete(batch.output_file_id)
        assert b"custom_id" not in bytes_in(folder)


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_keeps_its_answers_and_lists_the_rest(serve, held_at, llm, monkeypatch, status):
    monkeypatch.setattr(records, "WINDOW_S", 2 if status == "expired" else 1000)
    with held_at(8), serve() as client:
        batch = half_done(client)
        batch = (
            client.batches.cancel(batch.id) if status == "cancelled" else finished(client.batches.retrieve, batch.id)
        )
        answers, errors = rows_in(client, batch.output_file_id), rows_in(client, batch.error_file_id)
        assert [row["custom_id"] for row in answers + errors] == [f"row {at}" for at in (0, 2, 4, 6, 8, 1, 3, 5, 7, 9)]
        assert (batch.status, {row["error"]["code"] for row in errors}) == (status, {f"batch_{status}"})
        wait_until(lambda: not llm._engine._runtime.journal.unfinished)


def test_a_batch_that_outgrows_the_limit_fails_and_keeps_its_answers(serve):
    with serve(on_disk=False, max_stored_bytes=15_000) as client:
        batch = finished(client.batches.retrieve, start_batch(client, TEXT, lines_of(TEXT, SOME_ARE_LONG)).id)
        answers, errors = rows_in(client, batch.output_file_id), rows_in(client, batch.error_file_id)
    assert (batch.status, "max-stored-bytes" in batch.errors.data[0].message) == ("failed", True)
    assert answers
    assert sorted(row["custom_id"] for row in answers + errors) == [f"row {at}" for at in range(10)]


def test_a_wrong_file_fails_its_batch_and_names_the_lines(serve):
    good = lines_of(TEXT, [{}])
    with serve(on_disk=False) as client:
        batch = start_batch(client, TEXT, good + good + b"{\n[]\n" + lines_of(CHAT, [{}]).replace(b"row", b"other"))
        assert batch.status == "failed"
        assert [(each.line, each.param) for each in batch.errors.data] == [
            (2, "custom_id"),
            (3, None),
            (4, "line"),
            (5, "url"),
        ]
        assert start_batch(client, TEXT, b"\n").errors.data[0].code == "empty_file"
        assert start_batch(client, TEXT, good * 50_001).errors.data[0].code == "too_many_tasks"
        with pytest.raises(openai.BadRequestError, match="endpoint"):
            start_batch(client, "/v1/moderations", good)


def test_another_request_may_take_the_slot_of_a_row_whatever_its_priority(serve, llm, monkeypatch):
    submit, submitted, queue = llm._engine.submit, [], FairQueue()
    monkeypatch.setattr(llm._engine, "submit", lambda request: submitted.append(request) or submit(request))
    with serve(on_disk=False) as client:
        for _ in range(2):
            batch = start_batch(client, TEXT, lines_of(TEXT, [{"prompt": "A", "max_tokens": 1, "priority": -9}]))
            finished(client.batches.retrieve, batch.id)
        client.responses.create(model="m", input="B", max_output_tokens=1)
    for at, request in enumerate(submitted):
        queue.push(at, request.share, request.sequence.priority)
    assert next(queue.candidates()) == 2
    queue.grant(0)
    queue.grant(1)
    assert list(queue.victims(2)) == [1]


def test_few_rows_start_while_other_requests_are_open():
    async def rows_let_in(is_busy):
        window = Window(10, lambda: is_busy)
        entering = [asyncio.create_task(window.enter(1)) for _ in range(20)]
        await asyncio.sleep(0)
        return sum(task.done() for task in entering)

    assert [asyncio.run(rows_let_in(is_busy)) for is_busy in (False, True)] == [10, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_and_shells_save_it(serve, encoding):
    lines = lines_of(TEXT, [{"prompt": "A", "max_tokens": 1}] * 2).decode().replace("row", "é").splitlines()
    content = ("\r\n" * 50_000 + "\r\n\r\n".join(lines)).encode(encoding)
    with serve(on_disk=False) as client:
        batch = finished(client.batches.retrieve, start_batch(client, TEXT, content).id)
        assert [row["custom_id"] for row in rows_in(client, batch.output_file_id)] == ["é 0", "é 1"]
        assert client.files.content(batch.input_file_id).content == content


def test_rows_that_wait_for_their_model_hold_up_no_other_batch(serve):
    row = {"prompt": "A", "max_tokens": 1}
    with serve(on_disk=False) as client:
        client.state.failures, many = {"broken": "It did not load."}, client.state.max_sequences + 1
        waiting = start_batch(client, TEXT, lines_of(TEXT, [row | {"model": "broken"}] * many))
        assert finished(client.batches.retrieve, start_batch(client, TEXT, lines_of(TEXT, [row])).id).output_file_id
        client.state.models[0].names.append("broken")
        assert finished(client.batches.retrieve, waiting.id).request_counts.completed == many


def test_damage_hides_neither_a_batchs_answers_nor_other_files(serve, held_at, folder):
    with held_at(8), serve() as client:
        batch = half_done(client)
    path = folder / "requests/requests.sqlite"
    path.write_bytes(path.read_bytes().replace(b"secret", b"sacred").replace(b"rows.jsonl", b"rowz.jsonl"))
    with serve() as client:
        batch = finished(client.batches.retrieve, batch.id)
        assert (batch.status, "damaged" in batch.errors.data[0].message) == ("failed", True)
        assert len(rows_in(client, batch.output_file_id)) == 5
        assert [each.id for each in client.files.list()] == [batch.output_file_id]
        assert client.files.delete(batch.input_file_id).deleted
