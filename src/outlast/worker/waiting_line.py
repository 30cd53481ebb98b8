"""The order in which sequences are admitted."""

from collections import deque
from collections.abc import Callable, Iterable

from outlast.common.fair_queue import FairQueue
from outlast.worker.sequence import Sequence


class WaitingLine:
    def __init__(self, needs_supplies: Callable[[Sequence], bool]) -> None:
        self._needs_supplies = needs_supplies
        self._interrupted: deque[Sequence] = deque()  # preempted or replayed; these go first
        self._fresh: FairQueue[Sequence] = FairQueue()
        self._fresh_and_ready: FairQueue[Sequence] = FairQueue()

    def __bool__(self) -> bool:
        return bool(self._interrupted or self._fresh)

    @property
    def has_suspects(self) -> bool:
        return any(sequence.is_suspect for sequence in self._interrupted)

    def add_fresh(self, sequence: Sequence) -> None:
        self._fresh.push(sequence, sequence.rules.priority)
        if not self._needs_supplies(sequence):
            self._fresh_and_ready.push(sequence, sequence.rules.priority)

    def add_replayed(self, sequences: Iterable[Sequence]) -> None:
        self._interrupted.extend(sequences)

    def add_preempted(self, sequence: Sequence) -> None:
        self._interrupted.appendleft(sequence)

    def first(self) -> Sequence:
        return self._interrupted[0] if self._interrupted else self._fresh.peek()

    def first_ready(self) -> Sequence | None:
        """One that may pass while the first waits for its supplies. It takes none of them, so nobody starves."""
        ready = (each for each in self._interrupted if not (each.is_suspect or self._needs_supplies(each)))
        return next(ready, self._fresh_and_ready.peek() if self._fresh_and_ready else None)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._interrupted:
            self._interrupted.remove(sequence)
        for queue in (self._fresh, self._fresh_and_ready):
            if queue and queue.peek() is sequence:
                queue.pop()
            else:
                queue.discard(sequence)
