"""A queue that divides a limited number of slots evenly among API keys, and then among each key's calls."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from sortedcontainers import SortedDict, SortedList

Item = TypeVar("Item", bound=Hashable)

MAX_OVERTAKES = 16


class Share(NamedTuple):
    """Who a request runs for. The engine is divided evenly among tenants, and a tenant's part among its calls."""

    tenant: int = 0  # the API key's number. Each key has its own prefix cache
    call: int = 0  # one HTTP request or Python call, with all of its prompts and choices


class _Lane(NamedTuple):
    """The items of one call and priority, which are served in FIFO order."""

    priority: int
    tenant: int
    call: int


class _Head(NamedTuple):
    """A lane's first waiting item."""

    priority: int
    slots: int  # held by its lane
    ticket: int
    lane: _Lane


class FairQueue(Generic[Item]):
    """A priority queue in which each item either waits or holds a slot.

    The order is: lowest priority value, key with the fewest slots, call with the fewest slots, earliest arrival.
    To prevent starvation, the oldest item is overtaken at most MAX_OVERTAKES times. While its call holds a slot,
    only more urgent items count toward that limit.
    """

    def __init__(self) -> None:
        self.holders: dict[Item, None] = {}  # in the order in which they got their slots
        self._tickets: dict[Item, tuple[_Lane, int]] = {}
        self._waiting: SortedDict[int, Item] = SortedDict()
        self._by_lane: SortedList[tuple[_Lane, int]] = SortedList()  # the waiting items
        self._heads: defaultdict[int, SortedList[_Head]] = defaultdict(SortedList)  # by tenant
        self._head_of: dict[_Lane, _Head] = {}
        self._lane_slots: Counter[_Lane] = Counter()
        self._tenant_slots: Counter[int] = Counter()
        self._counter = itertools.count()
        self._overtakes = 0

    def push(self, item: Item, share: Share, priority: int) -> None:
        self._tickets[item] = _Lane(priority, *share), next(self._counter)
        self._wait(item)

    def candidates(self, slots: float = math.inf) -> Iterator[Item]:
        """Yields each call's first waiting item, in serving order. With no slot free, only items that can preempt.

        Any change to the queue invalidates the iterator.
        """
        if not self._waiting:
            return
        lines: list[Iterator[_Head]] = list(map(iter, self._heads.values()))
        if len(self.holders) >= slots:
            lines = [itertools.takewhile(self._has_victim, line) for line in lines]
        elif self._overtakes >= MAX_OVERTAKES:
            yield self._waiting.peekitem(0)[1]
        for head in heapq.merge(*lines, key=lambda head: (head.priority, self._tenant_slots[head.lane.tenant], head)):
            yield self._waiting[head.ticket]

    def call_of(self, item: Item) -> Iterator[Item]:
        """The waiting items of the item's call and priority, in order."""
        return (self._waiting[ticket] for _, ticket in self._waiting_in(self._tickets[item][0]))

    def victims(self, item: Item) -> Iterator[Item]:
        """Yields the holders that a waiting item may preempt, best victim first.

        A victim's call or key must be left with as many slots as the item's, or with one slot if it is less urgent.
        The oldest holder is never preempted, which guarantees progress.
        """
        mine, lanes, tenants = self._tickets[item][0], self._lane_slots.copy(), self._tenant_slots.copy()

        def has_spare(lane: _Lane) -> bool:
            if lane.priority > mine.priority and lanes[lane] > 1:
                return True
            if lane.tenant != mine.tenant:
                return lane.priority >= mine.priority and tenants[lane.tenant] > tenants[mine.tenant] + 1
            return lane.priority == mine.priority and lanes[lane] > lanes[mine] + 1

        spared = set(itertools.islice(self.holders, 1))
        while with_spare := set(filter(has_spare, lanes)):
            others = [
                each for each in reversed(self.holders) if self._tickets[each][0] in with_spare and each not in spared
            ]
            if not others:
                return
            victim = max(others, key=lambda each: _excess(self._tickets[each][0], lanes, tenants))
            yield victim
            spared.add(victim)
            lane = self._tickets[victim][0]
            lanes[lane] -= 1
            tenants[lane.tenant] -= 1

    def weakest_holder(self) -> Item:
        """The holder to preempt when one must go: least urgent, then best served, then newest. Never the oldest."""
        others = reversed(list(self.holders)[1:])
        return max(others, key=lambda each: _excess(self._tickets[each][0], self._lane_slots, self._tenant_slots))

    def slots_of(self, item: Item) -> int:
        """The number of slots that the item's call holds."""
        return self._lane_slots[self._tickets[item][0]]

    def grant(self, item: Item) -> None:
        oldest = self._tickets[self._waiting.peekitem(0)[1]][0]
        self._overtakes += not self._lane_slots[oldest] or self._tickets[item][0].priority < oldest.priority
        self._stop_waiting(item)
        self.holders[item] = None
        self._count(item, 1)

    def revoke(self, item: Item) -> None:
        """Returns a holder to the queue, at its original arrival position."""
        self._release(item)
        self._wait(item)

    def discard(self, item: Item) -> None:
        if item in self.holders:
            self._release(item)
        elif item in self._tickets:
            self._stop_waiting(item)
            self._update_head(self._tickets[item][0])
        self._tickets.pop(item, None)

    def _has_victim(self, head: _Head) -> bool:
        return next(self.victims(self._waiting[head.ticket]), None) is not None

    def _wait(self, item: Item) -> None:
        lane, ticket = key = self._tickets[item]
        self._waiting[ticket] = item
        self._by_lane.add(key)
        self._update_head(lane)

    def _stop_waiting(self, item: Item) -> None:
        _, ticket = key = self._tickets[item]
        if ticket == self._waiting.peekitem(0)[0]:
            self._overtakes = 0
        del self._waiting[ticket]
        self._by_lane.remove(key)

    def _release(self, item: Item) -> None:
        del self.holders[item]
        self._count(item, -1)

    def _count(self, item: Item, change: int) -> None:
        lane = self._tickets[item][0]
        self._tenant_slots[lane.tenant] += change
        self._lane_slots[lane] += change
        if not self._lane_slots[lane]:
            del self._lane_slots[lane]
        self._update_head(lane)

    def _waiting_in(self, lane: _Lane) -> Iterator[tuple[_Lane, int]]:
        return self._by_lane.irange((lane, 0), (lane, 1 << 63))

    def _update_head(self, lane: _Lane) -> None:
        if head := self._head_of.pop(lane, None):
            self._heads[lane.tenant].remove(head)
        if first := next(self._waiting_in(lane), None):
            head = self._head_of[lane] = _Head(lane.priority, self._lane_slots[lane], first[1], lane)
            self._heads[lane.tenant].add(head)


def _excess(lane: _Lane, lanes: Counter[_Lane], tenants: Counter[int]) -> tuple[int, int, int]:
    return lane.priority, tenants[lane.tenant], lanes[lane]
