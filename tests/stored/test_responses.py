"""Stored and background responses, through the official client."""

import contextlib
import socket
import threading
import time

import openai
import pytest

from outlast import LLM
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.stored.database import connect
from outlast.stored.errors import DamagedError
from outlast.stored.responses import records
from outlast.stored.tables import Limits, Tables
from tests.support import PROSE, wait_until
from tests.support.stored import SAMPLED, bytes_in, finished, text_of, until_text
from tests.support.vision import noise, saved
from tests.support.web import serving

pytestmark = pytest.mark.slow

SEEDED = SAMPLED | {"extra_body": {"ignore_eos": True, "seed": 7}}
SCHEMA = {"type": "array", "items": {"enum": ["dry", "wet"]}, "minItems": 12, "maxItems": 12}
ASKS = {
    "sampled": SEEDED,
    "penalties": SEEDED | {"extra_body": SEEDED["extra_body"] | {"frequency_penalty": 1.5, "stop": ["never said"]}},
    "schema": {"model": "m", "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}}
    | {"temperature": 1.0, "extra_body": {"seed": 7}},
}


def begin(client, **ask):
    seen = until_text(client.responses.create(**{"input": "Hello"} | ask, background=True, stream=True))
    return seen[0].response.id, seen


def rest_of(client, entry, seen):
    events = [*seen, *client.responses.retrieve(entry, stream=True, starting_after=seen[-1].sequence_number)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


@pytest.mark.parametrize("ask", ASKS.values(), ids=ASKS)
def test_a_stream_goes_on_over_two_restarts_as_if_undisturbed(serve, held_at, llm, ask):
    with held_at(8), serve() as client:
        entry, seen = begin(client, **ask)
        assert client.responses.retrieve(entry).output_text.startswith(text_of(seen))
    with held_at(20), serve() as client:
        seen += until_text(client.responses.retrieve(entry, stream=True, starting_after=seen[-1].sequence_number))
        wait_until(lambda: not llm.stats().running)
    generated = llm.stats().generated_tokens
    with serve() as client:
        events = rest_of(client, entry, seen)
        generated = llm.stats().generated_tokens - generated
        calm = client.responses.create(input="Hello", **ask)
        assert text_of(events) == calm.output_text == client.responses.retrieve(entry).output_text
        assert (events[-1].response.usage.output_tokens, events[-1].response.status) == (
            calm.usage.output_tokens,
            calm.status,
        )
        assert generated < calm.usage.output_tokens, "stored tokens were sampled again"
        assert list(client.responses.retrieve(entry, stream=True)) == events


def test_the_seed_that_the_server_picked_and_the_prompt_that_it_rendered_are_kept(serve, held_at, llm, monkeypatch):
    monkeypatch.setattr(llm._engine._seeds, "getrandbits", lambda bits: 7)
    with held_at(8), serve() as client:
        entry, seen = begin(client, **SAMPLED)
    monkeypatch.setattr(llm._engine._seeds, "getrandbits", lambda bits: 8)
    with serve(chat_template="It is another day. {{ messages[-1].content }}") as client:
        events = rest_of(client, entry, seen)
    with serve() as client:
        assert text_of(events) == client.responses.create(input="Hello", **SEEDED).output_text


def test_an_image_is_not_fetched_again(serve, held_at, tiny_qwen_vl):
    images = [saved(noise(60, 60)), saved(noise(60, 60))]
    with (
        LLM(tiny_qwen_vl, allow_private_media_urls=True) as seeing,
        serving(lambda request: (200, {}, images.pop()) if images else (404, {}, b"")) as site,
    ):
        ask = SEEDED | {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": f"{site}/a"}]}]}
        with serve(engine=seeing._engine) as client:
            calm = client.responses.create(**ask)
        with held_at(8), serve(engine=seeing._engine) as client:
            entry, seen = begin(client, **ask)
        with serve(engine=seeing._engine) as client:
            assert text_of(rest_of(client, entry, seen)) == calm.output_text


@pytest.mark.parametrize(
    ("change", "cause"),
    [("name", "`m` does not exist"), ("encode", "other tokens"), ("token_bytes", "no longer give the text")],
)
def test_under_another_model_it_fails_with_the_cause_and_keeps_its_text(serve, held_at, monkeypatch, change, cause):
    with held_at(8), serve() as client:
        entry, seen = begin(client, **SAMPLED)
    if change != "name":
        original = getattr(Tokenizer, change)
        monkeypatch.setattr(Tokenizer, change, lambda *args, **more: original(*args, **more) * 2)
    with serve(name="other" if change == "name" else "m") as client:
        events = rest_of(client, entry, seen)
    assert (events[-1].type, events[-1].response.output_text) == ("response.failed", text_of(events))
    assert cause in events[-1].response.error.message


def test_memory_covers_a_dropped_connection(serve, folder):
    with serve(on_disk=False) as client:
        entry, seen = begin(client, **SEEDED)
        calm = client.responses.create(input="Hello", **SEEDED)
        assert text_of(rest_of(client, entry, seen)) == calm.output_text
        with client.responses.stream(response_id=entry, starting_after=3) as helper:
            assert next(iter(helper)).sequence_number == 4
        with pytest.raises(openai.BadRequestError, match="background"):
            client.responses.retrieve(calm.id, stream=True)
    assert not folder.exists()


def test_a_background_response_counts_as_open_until_it_is_cancelled(serve, held_at, llm):
    with held_at(8), serve(max_num_queued_reqs=1) as client:
        entry, seen = begin(client, **SAMPLED)
        with pytest.raises(openai.InternalServerError, match="full"):
            client.responses.create(input="A", **SAMPLED)
        cancelled = client.responses.cancel(entry)
        events = rest_of(client, entry, seen)
        assert cancelled == client.responses.cancel(entry) == events[-1].response
        assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
        assert cancelled.output_text == text_of(events)
        wait_until(lambda: not llm._engine._runtime.journal.unfinished)
        assert client.responses.create(model="m", input="A", max_output_tokens=2).store
    with serve() as client:
        assert client.responses.retrieve(entry) == cancelled


def test_a_conversation_by_ids_equals_one_that_is_sent_whole(serve):
    with serve() as client:
        first = client.responses.create(input="One", instructions="Not carried on.", **SEEDED)
        *_, last = client.responses.create(input="Two", previous_response_id=first.id, stream=True, **SEEDED)
    with serve() as client:
        second = client.responses.retrieve(last.response.id)
        assert (second, second.previous_response_id) == (last.response, first.id)
        third = client.responses.create(input="Three", previous_response_id=second.id, background=True, **SEEDED)
        assert third.status == "queued"
        one, two, three = ({"role": "user", "content": text} for text in ("One", "Two", "Three"))
        whole = client.responses.create(input=[one, *first.output, two, *second.output, three], store=False, **SEEDED)
        referred = [one, {"type": "item_reference", "id": first.output[0].id}, two, {"id": second.output[0].id}, three]
        for each in (finished(client.responses.retrieve, third.id), client.responses.create(input=referred, **SEEDED)):
            assert (each.output_text, each.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
        texts = [item.content[0].text for item in client.responses.input_items.list(third.id, limit=2)]
        assert texts == ["Three", second.output_text, "Two", first.output_text, "One"]
        client.responses.delete(first.id)
        for gone in (whole.id, second.id):
            with pytest.raises(openai.NotFoundError) as caught:
                client.responses.create(input="Four", previous_response_id=gone, **SEEDED)
            assert caught.value.param == "previous_response_id"


def test_a_key_keeps_its_own_entries_when_the_keys_change_places(serve, held_at):
    with held_at(8), serve(api_key=["a", "b"]) as client:
        entry, seen = begin(client, **SAMPLED, extra_headers={"X-Request-Id": "1"})
        file = client.files.create(file=b"{}", purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    assert len(entry) > 40
    with serve(api_key=["b", "c", "a"]) as other:
        responses, files, batches = other.responses, other.files, other.batches
        for act, *given in [
            *((each, entry) for each in (responses.retrieve, responses.cancel, responses.delete)),
            (responses.input_items.list, entry),
            (lambda: responses.retrieve(entry, stream=True),),
            (lambda: responses.create(model="m", input="A", previous_response_id=entry),),
            (lambda: responses.create(model="m", input=[{"id": seen[-1].item_id}]),),
            *((each, file.id) for each in (files.retrieve, files.content, files.delete)),
            (lambda: batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"),),
            *((each, batch.id) for each in (batches.retrieve, batches.cancel)),
        ]:
            with pytest.raises(openai.NotFoundError):
                act(*given)
        assert list(files.list()) == list(batches.list()) == []
        assert rest_of(other.with_options(api_key="a"), entry, seen)[-1].type == "response.incomplete"


def test_deleted_and_expired_text_leaves_the_disk(serve, held_at, folder):
    with held_at(8), serve() as client:
        running, _ = begin(client, **SAMPLED, input="secret one")
        done = client.responses.create(model="m", input="secret two", max_output_tokens=2)
        client.responses.create(model="m", input="secret three", max_output_tokens=2, store=False)
        assert [b"secret " + each in bytes_in(folder) for each in (b"one", b"two", b"three")] == [True, True, False]
        assert {path.stat().st_mode & 0o077 for path in folder.rglob("*")} == {0}
        for entry in (running, done.id):
            client.responses.delete(entry)
        assert b"secret" not in bytes_in(folder)
    with serve(retention_days=0.05 / 86400) as client:
        brief = client.responses.create(model="m", input="secret four", max_output_tokens=2)
        time.sleep(0.05)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(brief.id)
    with serve():
        wait_until(lambda: b"secret" not in bytes_in(folder))


def test_cached_blocks_stay_with_their_key_and_leave_with_their_response(serve, tiny, folder):
    def blocks():
        return list((folder / "caches/blocks").glob("*/*"))

    ask = {"model": "m", "input": PROSE[:400], "max_output_tokens": 1}
    with LLM(tiny, state_dir=folder) as first, serve(engine=first._engine, api_key=["a", "b"]) as client:
        entries = [("a", client.responses.create(**ask).id)]
    assert blocks()
    with LLM(tiny, state_dir=folder) as second, serve(engine=second._engine, api_key=["b", "a"]) as client:
        for key in "ab":
            response = client.with_options(api_key=key).responses.create(**ask)
            assert bool(response.usage.input_tokens_details.cached_tokens) == (key == "a")
            entries.append((key, response.id))
        for key, entry in entries:
            client.with_options(api_key=key).responses.delete(entry)
    assert not blocks()


@pytest.mark.parametrize("on_disk", [True, False])
def test_at_the_limit_ordinary_responses_go_on(serve, on_disk):
    ask = {"model": "m", "input": "A", "max_output_tokens": 2, "metadata": {"padding": "x" * 10_000}}
    with serve(on_disk=on_disk, max_stored_bytes=30_000) as client:
        answers = [client.responses.create(**ask) for _ in range(3)]
        answers.append(list(client.responses.create(**ask, stream=True))[-1].response)
        assert [each.store for each in answers] == [True, True, not on_disk, not on_disk]
        kept, dropped = answers[:: 3 if on_disk else -3]
        assert client.responses.retrieve(kept.id) == kept
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(dropped.id)
        with pytest.raises(openai.InternalServerError, match="max-stored-bytes"):
            client.files.create(file=bytes(40_000), purpose="batch")
        assert client.responses.retrieve(kept.id) == kept, "what could never fit made room for itself"
        if on_disk:
            with pytest.raises(openai.InternalServerError, match="max-stored-bytes"):
                client.responses.create(**ask, background=True)
            wait_until(lambda: not client.state.open_requests.total())  # a request is released after its reply


@pytest.mark.parametrize(
    ("breaks", "mends"), [("query_only = 1", "query_only = 0"), ("max_page_count = 1", "max_page_count = 9999")]
)
def test_a_read_only_or_full_disk_pauses_a_response(serve, held_at, breaks, mends):
    with held_at(8), serve() as client:
        entry, seen = begin(client, **SEEDED)

    def set_up(database, pragma):
        database._thread.submit(database._db.executescript, f"PRAGMA {pragma}").result()

    with serve(on_start=lambda database: set_up(database, breaks)) as client:
        with pytest.raises(openai.APIError, match=r"state folder cannot be used.*starting_after"):
            seen += client.responses.retrieve(entry, stream=True, starting_after=seen[-1].sequence_number)
        calm = client.responses.create(input="Hello", **SEEDED)
        assert (calm.store, client.responses.retrieve(entry).status) == (False, "in_progress")
        set_up(client.database, mends)
        finished(client.responses.retrieve, entry)
        assert text_of(rest_of(client, entry, seen)) == calm.output_text


def test_bad_requests_are_refused_at_once(serve):
    with serve(on_disk=False) as client:
        for fields, name in [
            ({"store": False}, "store"),
            ({"temperature": -1}, "temperature"),
            ({"input": ""}, "input"),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                client.responses.create(**{"model": "m", "input": "A", "background": True} | fields)
            assert caught.value.param == name
        with pytest.raises(openai.BadRequestError, match="compact"):
            client.responses.compact(model="m", input="A")


def test_a_background_response_is_deleted_if_its_client_leaves_without_the_id(serve, held_at, folder, monkeypatch):
    def add_slowly(*arguments, add=records.add_running):
        add(*arguments)
        is_storing.set()
        may_commit.wait(60)

    is_storing, may_commit = threading.Event(), threading.Event()
    monkeypatch.setattr(records, "add_running", add_slowly)
    body = b'{"input": "my secret", "background": true, "ignore_eos": true}'
    with held_at(8), serve() as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaving:
            leaving.sendall(b"POST /v1/responses HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            assert is_storing.wait(60)
        wait_until(lambda: len(client.state.store.responses.background.tasks._running) == 2)  # with the deletion
        may_commit.set()
        wait_until(lambda: not client.state.open_requests.total())
        wait_until(lambda: b"my secret" not in bytes_in(folder))


def test_a_resumed_response_counts_as_open_too(serve, held_at):
    with held_at(8), serve() as client:
        entry, _ = begin(client, **SAMPLED)
    with held_at(8), serve() as client:
        wait_until(lambda: client.state.open_requests.total() == 1)
        client.responses.cancel(entry)
        wait_until(lambda: client.state.open_requests.total() == 0)


def test_the_next_server_finishes_a_deletion_and_skips_what_damage_keeps(serve, folder, monkeypatch):
    def erase_some(tables, entry, erase_some=Tables.erase_some):
        if entry == entries[0]:
            raise DamagedError(entry)
        return erase_some(tables, entry)

    with serve() as client:
        entries = [client.responses.create(**SEEDED, input=text).id for text in ("stuck", "secret")]
    with contextlib.closing(connect(folder / "requests/requests.sqlite")) as db:
        tables = Tables(db, Limits(max_bytes=1, retention_s=1e10))
        for entry in entries:
            tables.expire(entry)
            tables.close(entry)  # as a later turn does that was running meanwhile
    monkeypatch.setattr(Tables, "erase_some", erase_some)
    with serve():
        wait_until(lambda: b"secret" not in bytes_in(folder))


def test_a_request_can_keep_its_blocks_off_the_disk(serve, tiny, folder):
    with LLM(tiny, state_dir=folder) as model, serve(engine=model._engine) as client:
        private = {"store": False, "extra_body": {"skip_reading_prefix_cache": True}}
        client.responses.create(model="m", input=PROSE[:400], max_output_tokens=1, **private)
    assert not list((folder / "caches/blocks").glob("*/*"))
