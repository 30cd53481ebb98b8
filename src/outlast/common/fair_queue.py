"""A priority queue in which nobody starves."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

MAX_OVERTAKES = 16


class FairQueue(Generic[Item]):
    """Lower priorities go first, then earlier arrivals. The oldest is overtaken at most MAX_OVERTAKES times."""

    def __init__(self) -> None:
        self._tickets: dict[Item, int] = {}
        self._by_age: OrderedDict[int, Item] = OrderedDict()
        self._by_priority: list[tuple[int, int]] = []  # a heap, which may hold tickets that have left
        self._counter = itertools.count()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def push(self, item: Item, priority: int) -> None:
        ticket = self._tickets[item] = next(self._counter)
        self._by_age[ticket] = item
        heapq.heappush(self._by_priority, (priority, ticket))

    def peek(self) -> Item:
        if self._overtakes >= MAX_OVERTAKES:
            return self._oldest()
        while self._by_priority[0][1] not in self._by_age:
            heapq.heappop(self._by_priority)
        return self._by_age[self._by_priority[0][1]]

    def pop(self) -> Item:
        item = self.peek()
        self._overtakes += 1
        self.discard(item)
        return item

    def discard(self, item: Item) -> None:
        if item not in self._tickets:
            return
        if item == self._oldest():
            self._overtakes = 0
        del self._by_age[self._tickets.pop(item)]
        if len(self._by_priority) > 2 * len(self._by_age):
            self._by_priority = [entry for entry in self._by_priority if entry[1] in self._by_age]
            heapq.heapify(self._by_priority)

    def _oldest(self) -> Item:
        return next(iter(self._by_age.values()))
