"""A cache of recent values, bounded by their bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """For any thread. The latest value is kept whatever its size."""

    def __init__(self, budget_bytes: int) -> None:
        self._free_bytes = budget_bytes
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size_bytes: int) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size_bytes
                self._free_bytes -= size_bytes
            while self._free_bytes < 0 and len(self._entries) > 1:
                self._free_bytes += self._entries.popitem(last=False)[1][1]
