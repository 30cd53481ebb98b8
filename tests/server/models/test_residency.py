"""The policy for loading and unloading, against a simulated clock, workers and clients."""

import heapq
import itertools
import math
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.common.ipc.footprint import Footprint
from outlast.server.models.footprints import cache_shares
from outlast.server.models.residency import Residency, Resident, State

BUDGET, LOAD_S, UNLOAD_S = 10, 3, 1


class World:
    """Carries out the policy's decisions, and checks each against its own record of the memory and the requests."""

    def __init__(self, sizes, max_wait_s=math.inf, broken=()):
        self.models = [Resident(*size) if isinstance(size, tuple) else Resident("cpu", size) for size in sizes]
        self.policy = Residency(self.models, {"cpu": BUDGET, "cuda": BUDGET})
        self.now, self.max_wait_s, self.broken = 0, max_wait_s, broken
        self.events, self.order, self.wakes = [], itertools.count(), set()
        self.in_memory, self.usable, self.running, self.open = set(), set(), set(), {}
        self.outcomes, self.unloads = [], []

    def at(self, time, action):
        heapq.heappush(self.events, (time, next(self.order), action))

    def ask(self, time, number, duration_s=1, gives_up_s=math.inf, keep_s=None):
        def arrive():
            hold = self.policy.request(self.models[number], time + self.max_wait_s)
            self.open[hold] = number, time, duration_s, keep_s
            if gives_up_s < math.inf:
                self.at(time + gives_up_s, partial(self.give_up, hold))

        self.at(time, arrive)

    def give_up(self, hold):
        if hold in self.open:
            self.end(hold, "gave up")

    def end(self, hold, outcome):
        number, arrival, *_ = self.open.pop(hold)
        self.outcomes.append((number, outcome, self.now - arrival))
        self.policy.release(hold, self.now)

    def begin(self, hold):
        assert hold.model in self.usable
        number, arrival, duration_s, keep_s = self.open.pop(hold)
        self.outcomes.append((number, "served", self.now - arrival))
        self.running.add(hold)
        if keep_s is not None:
            hold.model.keep_s = keep_s
        self.at(self.now + duration_s, lambda: (self.running.remove(hold), self.policy.release(hold, self.now)))

    def loaded(self, model):
        if self.models.index(model) in self.broken:
            self.in_memory.remove(model)
            for hold in self.policy.on_load_failed(model):
                self.end(hold, "failed")
            return
        self.usable.add(model)
        for hold in self.policy.on_loaded(model, self.now):
            self.begin(hold)

    def unloaded(self, model):
        self.in_memory.remove(model)
        self.policy.on_unloaded(model)

    def run(self):
        while self.events:
            self.now, _, action = heapq.heappop(self.events)
            action()
            self.carry_out(self.policy.decide(self.now))
        assert not self.open
        return self

    def carry_out(self, decisions):
        for hold in decisions.granted:
            self.begin(hold)
        for hold in decisions.expired:
            self.end(hold, "expired")
        for model in decisions.to_unload:
            assert all(hold.model is not model for hold in self.running)
            self.usable.remove(model)
            self.unloads.append((self.now, self.models.index(model)))
            self.at(self.now + UNLOAD_S, partial(self.unloaded, model))
        for model in decisions.to_load:
            assert model not in self.in_memory
            self.in_memory.add(model)
            assert sum(each.size_bytes for each in self.in_memory if each.device == model.device) <= BUDGET
            self.at(self.now + LOAD_S, partial(self.loaded, model))
        assert decisions.next_at > self.now
        if decisions.next_at < math.inf and decisions.next_at not in self.wakes:
            self.wakes.add(decisions.next_at)
            self.at(decisions.next_at, lambda: None)

    def waits(self, number):
        return [wait_s for each, _, wait_s in self.outcomes if each == number]


SIZES = st.lists(st.tuples(st.sampled_from(["cpu", "cpu", "cuda"]), st.integers(1, BUDGET)), min_size=5, max_size=5)
REQUESTS = st.tuples(
    st.integers(0, 60),
    st.integers(0, 4),
    st.integers(0, 20),
    st.just(math.inf) | st.integers(0, 9),
    st.none() | st.integers(0, 9),
)


@settings(max_examples=150)
@given(
    SIZES, st.lists(REQUESTS, max_size=30), st.sampled_from([2, 15, math.inf]), st.sets(st.integers(0, 4), max_size=2)
)
def test_every_request_ends_within_the_budget_and_no_held_model_leaves(sizes, requests, max_wait_s, broken):
    world = World(sizes, max_wait_s, broken)
    for request in requests:
        world.ask(*request)
    assert len(world.run().outcomes) == len(requests)
    for number, outcome, wait_s in world.outcomes:
        assert wait_s <= max_wait_s + LOAD_S
        assert outcome != "expired" or wait_s == max_wait_s
        assert outcome != ("served" if number in broken else "failed")


@pytest.mark.slow
@settings(max_examples=30)
@given(SIZES, st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), min_size=5, max_size=5))
def test_steady_traffic_starves_no_model(sizes, traffic):
    world = World(sizes)
    for number, (gap_s, duration_s) in enumerate(traffic):
        for time in range(number, 200, gap_s):
            world.ask(time, number, duration_s)
    one_turn_each = len(sizes) * (LOAD_S + 6 + UNLOAD_S)
    assert max(wait_s for *_, wait_s in world.run().outcomes) <= one_turn_each


def world_with(sizes, *requests, **options):
    world = World(sizes, **options)
    for request in requests:
        world.ask(*request)
    return world.run()


def test_the_longest_unused_model_leaves():
    assert world_with([4, 4, 4], (0, 0), (10, 1), (20, 0), (30, 2)).unloads == [(30, 1)]


def test_an_idle_model_leaves_before_a_busy_one():
    assert world_with([4, 4, 4], (0, 0, 99), (10, 1), (30, 2)).unloads == [(30, 1)]


def test_a_small_model_stays_and_serves_while_large_ones_swap():
    world = world_with([1, 8, 8], (0, 0), (10, 1, 20), (20, 2), (21, 0))
    assert (world.unloads, world.waits(0)) == ([(33, 1)], [LOAD_S, 0])


def test_a_small_model_loads_past_a_request_that_waits():
    assert world_with([1, 8, 8], (0, 1, 50), (10, 2), (11, 0)).waits(0) == [LOAD_S]


def test_nothing_is_unloaded_for_a_request_that_gives_up():
    world = world_with([4, 4, 9], (0, 0), (0, 1, 99), (10, 2, 1, 5), (12, 0))
    assert (world.unloads, world.waits(0)) == ([], [LOAD_S, 3])


def test_keep_alive_counts_from_the_last_request_and_ends_with_the_load():
    world = world_with([4], (0, 0, 1, math.inf, 5), (6, 0, 10), (50, 0))
    assert (world.unloads, world.models[0].state) == ([(21, 0)], State.LOADED)


@given(st.lists(st.tuples(*3 * [st.integers(0, 1000)]), min_size=1, max_size=5), st.integers(0, 5000))
def test_caches_shrink_only_as_far_as_lets_all_models_stay(parts, more):
    budget = more + max(map(sum, parts))  # each fits alone
    models = [Footprint("cpu", budget, fixed, least + rest, 0, least) for fixed, least, rest in parts]
    caches = [share * each.cache_bytes for share, each in zip(cache_shares(models, budget), models, strict=True)]
    for cache, each in zip(caches, models, strict=True):
        assert each.least_cache_bytes - 1e-6 <= cache <= each.cache_bytes
    if sum(each.fixed_bytes + each.least_cache_bytes for each in models) <= budget:
        total = sum(caches) + sum(each.fixed_bytes for each in models)
        assert math.isclose(total, min(budget, sum(each.total_bytes for each in models)))
