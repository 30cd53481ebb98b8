"""The journal and the supervisor, in the corners that random runs do not judge."""

import pytest

from outlast import SamplingParams
from outlast.common.messages import Ready, Update
from outlast.common.progress import Span
from outlast.common.rules import Rules
from outlast.common.worker_config import ModelSource, WorkerConfig
from outlast.engine.journal import Journal
from outlast.engine.request import Job, Request
from outlast.engine.samples import Samples
from outlast.engine.supervisor import Cause, Death, Supervisor
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms
from outlast.outputs.choice import Wording
from outlast.outputs.text import StopStrings
from outlast.outputs.types import RequestMetrics
from tests.simulator.fakes import Letters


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
    params = SamplingParams(**fields)
    request = Request("", Prompt(token_ids=[1]), Terms(params), priority, 0, RequestMetrics(0))
    journal.submit(request)
    if journal.next_to_prepare():
        rules = Rules(prompt_length=1, max_length=1 + (params.max_tokens or 4095), priority=priority)
        wording = Wording(params, rules, Letters(), StopStrings([]))
        journal.open(request, Job([1], wording, Samples(wording)))
    return request


def test_an_urgent_request_passes_the_unsent_choices_of_a_large_one(journal):
    submit(journal, priority=10, n=100, max_tokens=1)
    first, *_ = journal.take_commands()
    submit(journal, priority=-10)
    journal.apply(Update(first.sequence_id, [5], finished=True))
    assert [add.rules.priority for add in journal.take_commands()] == [-10]


def test_long_lists_count_against_the_budget_in_both_processes(journal):
    heavy = {"n": 8, "allowed_token_ids": list(range(3000))}
    assert (submit(journal, **heavy).job is None, submit(journal, **heavy).job is None) == (False, True)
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


@pytest.mark.parametrize("death", [Death(Cause.KILLED, "kill"), Death(Cause.CRASHED, "descriptors", passing=True)])
def test_starts_that_keep_being_cut_short_fail_health_and_no_request(journal, supervisor, death):
    request = submit(journal)
    for now in range(100, 200, 5):
        supervisor.on_death(death, now)
        assert (supervisor.ailment is not None) == (now > 160)
    assert supervisor.start_at == 195 + 5
    supervisor.on_ready(Ready(256, ""), now=201)
    assert (supervisor.ailment, request.done) == (None, False)
