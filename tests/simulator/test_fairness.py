"""Whatever else runs, a small request is answered within a fixed number of steps, and the rest keeps advancing."""

import itertools

import pytest
from msgspec.structs import replace

from outlast.common.fair_queue import MAX_OVERTAKES, FairQueue, Share
from outlast.common.ipc.messages import Add
from outlast.engine.budget import Budget
from outlast.engine.executors.supervisor import Supervisor
from outlast.engine.journal import Journal, max_sent_sequences
from outlast.worker.scheduling.admission import Admission
from outlast.worker.scheduling.scheduler import Scheduler
from tests.simulator.clients import Client
from tests.simulator.fakes import VOCAB_SIZE
from tests.simulator.world import World

SLOTS, STEP_TOKENS, BLOCKS = 4, 16, 60
BOUND = 6  # steps from a request's arrival to its token, two of which its grammar may take
SEEDS = range(6)


class CalmWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        sizes = {"max_sequences": SLOTS, "max_step_tokens": STEP_TOKENS, "cache_blocks": BLOCKS}
        self.windows, self.whole_tiles, self.storm, self.state_slots = (0,), False, False, 20 * (seed % 2)
        self.journal = Journal(max_sent=max_sent_sequences(SLOTS), budget_bytes=250_000)
        self.supervisor = Supervisor(self.journal, replace(self.supervisor.config, **sizes))
        self.fault_rate, self.storm_ticks, self.calls, self.shares = 0, 0, itertools.count(), {}
        self.engine_acts()

    def call(self, prompts=1, tokens=3, tenant=0, max_tokens=200, **fields):
        share, abort = Share(tenant, next(self.calls)), self.journal.abort
        texts = (self.rng.choices(range(1, VOCAB_SIZE), k=tokens) for _ in range(prompts))
        fields |= {"max_tokens": max_tokens, "ignore_eos": True}
        return [self.submit(Client(self.rng, abort, text, share, **fields)) for text in texts]

    def step(self):
        """The engine keeps up with the worker. Returns the calls that were computed for."""
        self.deliver(100)
        self.engine_acts()
        while self.preparing:
            self.engine_acts()
        self.shares |= {
            add.sequence_id: add.share for each in self.worker.inbox for add in each if isinstance(add, Add)
        }
        worked = self.worker.step()
        self.deliver(100)
        return [self.shares[chunk.sequence_id] for chunk, _ in self.worker.computed] if worked else []

    def steps_until_done(self, client, most):
        return next((steps for steps in range(1, most) if (self.step(), client.request.done)[1]), most)


HEAVY = {
    "the whole budget": lambda world: world.call(n=3, logprobs=20),
    "the whole budget, and one more waiting": lambda world: [world.call(n=3, logprobs=20) for _ in range(2)],
    "many choices": lambda world: world.call(n=100, max_tokens=100),
    "many prompts": lambda world: world.call(prompts=200),
    "a long prompt": lambda world: world.call(tokens=800),
    "long prompts that do not fit together": lambda world: [world.call(tokens=size) for size in (800, 300, 800)],
    "a long prompt that another has passed": lambda world: [
        (world.call(tokens=size), world.step()) for size in (300, 800, 130)
    ],
    "choices that fill the KV cache": lambda world: world.call(prompts=8, tokens=310),
    "two calls": lambda world: [world.call(n=100, max_tokens=100) for _ in range(2)],
    "another key's many calls": lambda world: [world.call(tenant=1) for _ in range(200)],
    "a less urgent call": lambda world: world.call(prompts=200, priority=1),
}


def check_bound(heavy, seed):
    world = CalmWorld(seed)
    HEAVY[heavy](world)
    for _ in range(5):
        before = [world.step() for _ in range(world.rng.randint(4, 14))]
        assert any(before), "the heavy work stands still"
        [small] = world.call(tokens=world.rng.randint(1, 8), max_tokens=1)
        assert world.steps_until_done(small, 30) <= BOUND, "a small request was held up"
        small.read()
        small.verify(had_outage=False, smallest_pool=16 * BLOCKS)


@pytest.mark.parametrize("heavy", HEAVY)
@pytest.mark.slow
def test_a_small_request_is_answered_within_the_bound(heavy):
    for seed in SEEDS:
        check_bound(heavy, seed)


@pytest.mark.parametrize(
    ("heavy", "owner", "name", "planted"),
    [
        ("the whole budget", Budget, "admit", lambda self, size, share, is_first, admit=Budget.admit: (
            None if self._main_used else admit(self, size, share, is_first=True)
        )),
        ("many choices", FairQueue, "victims", lambda self, item: iter(())),
        ("a long prompt", Scheduler, "_turn_order", lambda self, sequence: sequence.id),
        ("long prompts that do not fit together", Admission, "_may_pass", lambda *_: False),
    ],
)  # fmt: skip
def test_a_planted_bug_breaks_the_bound(monkeypatch, heavy, owner, name, planted):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match="held up"):
        check_bound(heavy, 2)


@pytest.mark.parametrize("heavy", [{"tokens": 400}, {"n": 3, "logprobs": 20}, {"tokens": 100, "priority": 1}])
def test_a_stream_of_small_requests_starves_nobody(heavy):
    world = CalmWorld(2)
    for step in range(2000):
        if step == 20:
            [large] = world.call(max_tokens=30, **heavy)
        if world.journal.unfinished < 8:
            world.call(tokens=14, max_tokens=2, tenant=step % 2)
        world.step()
        if step > 20 and large.request.done:
            break
    assert step < 20 * MAX_OVERTAKES


def test_slots_are_divided_among_keys_and_then_among_calls():
    world = CalmWorld(2)
    calls = [world.call(n=10, max_tokens=50)]
    for _ in range(5):
        world.step()
    calls += [world.call(n=10, max_tokens=50, tenant=tenant) for tenant in (0, 1)]
    last = [world.step() for _ in range(20)][-1]
    assert [last.count(client.share) for [client] in calls] == [1, 1, 2]
    assert world.run()["preemption"]  # and every displaced sequence ends with the right tokens


def test_an_urgent_call_takes_all_but_one_slot():
    world = CalmWorld(2)
    world.call(n=10, max_tokens=50)
    for _ in range(10):
        world.step()
    [urgent] = world.call(n=10, max_tokens=50, priority=-1)
    assert [world.step() for _ in range(20)][-1].count(urgent.share) == SLOTS - 1


@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_a_prefix_that_arrives_together_is_computed_once(prompt_logprobs):
    world = CalmWorld(2)
    stem, abort = world.rng.choices(range(1, VOCAB_SIZE), k=16 * 15 + 1), world.journal.abort
    for call, tail in enumerate([[], [1] * 40, [2] * 3, [3] * 7]):
        world.submit(
            Client(world.rng, abort, stem + tail, Share(0, call), max_tokens=1, prompt_logprobs=prompt_logprobs)
        )
    computed = 0
    while world.journal.unfinished:
        computed += sum(len(chunk.token_ids) for chunk, _ in world.worker.computed) if world.step() else 0
    assert computed == 16 * 15 + 4 + 40 + 3 + 7
    world.run()
