"""The journal and the supervisor, in the corners that random runs do not judge."""

import random

import pytest

from outlast.common.fair_queue import Share
from outlast.common.ipc.messages import Ready, Update
from outlast.common.ipc.progress import Span
from outlast.common.ipc.worker_config import ModelSource, WorkerConfig
from outlast.engine.executors.supervisor import Cause, Death, Supervisor
from outlast.engine.journal import Journal
from tests.simulator.clients import Client


@pytest.fixture
def journal():
    return Journal(max_sent=8, budget_bytes=1_000_000)


@pytest.fixture
def supervisor(journal):
    sizes = {"max_model_len": 4096, "max_sequences": 4, "max_step_tokens": 256, "memory_bytes": 0, "cache_bytes": None}
    kinds = {"backend": "native", "dtype": "auto", "quantization": None, "instruction_set": None, "threads": 1}
    started = Supervisor(journal, WorkerConfig(model=ModelSource({}, {}), **sizes, **kinds))
    started.on_ready(Ready(256, ""), now=0)
    return started


def submit(journal, priority=0, **fields):
    client = Client(random.Random(0), journal.abort, [1], Share(), priority, **fields)
    journal.submit(client.request)
    for request in journal.admit():
        journal.open(request, client.prepare())
    return client.request


def test_an_urgent_request_passes_the_unsent_choices_of_a_large_one(journal):
    submit(journal, priority=10, n=100, max_tokens=1)
    first, *_ = journal.take_commands()
    submit(journal, priority=-10)
    journal.apply(Update(first.sequence_id, [5], finished=True))
    assert [add.params.priority for add in journal.take_commands()] == [-10]


def test_long_lists_count_against_the_budget_in_both_processes(journal):
    heavy = {"n": 8, "allowed_token_ids": list(range(3000))}
    assert (submit(journal, **heavy).search is None, submit(journal, **heavy).search is None) == (False, True)
    assert len(journal.take_commands()) == 2


def test_a_cleared_suspect_is_replayed_with_the_others(journal):
    submit(journal)
    [add] = journal.take_commands()
    journal.blame([Span(add.sequence_id, 0, 1)], "crash")
    journal.worker_lost()
    assert journal.take_commands()[0].alone_until == 1
    journal.apply(Update(add.sequence_id, [5]))
    journal.worker_lost()
    assert journal.take_commands()[0].alone_until == 0


@pytest.mark.parametrize(("max_tokens", "cache_tokens"), [(3000, 3008), (None, 2048)])
def test_a_smaller_pool_still_holds_what_was_asked_for(journal, supervisor, max_tokens, cache_tokens):
    submit(journal, max_tokens=max_tokens)
    supervisor.on_death(Death(Cause.OUT_OF_MEMORY, ""), now=1)
    assert supervisor.cache_tokens == cache_tokens


@pytest.mark.parametrize("death", [Death(Cause.KILLED, "kill"), Death(Cause.CRASHED, "descriptors", is_transient=True)])
def test_starts_that_keep_being_cut_short_fail_health_and_no_request(journal, supervisor, death):
    request = submit(journal)
    for now in range(100, 200, 5):
        supervisor.on_death(death, now)
        assert (supervisor.health_error is not None) == (now > 160)
    assert supervisor.start_at == 195 + 5
    supervisor.on_ready(Ready(256, ""), now=201)
    assert (supervisor.health_error, request.done) == (None, False)
