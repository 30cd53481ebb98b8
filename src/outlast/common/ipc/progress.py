"""A shared memory page that holds the worker's heartbeat counter and the tokens that it is computing.

The supervisor reads the page directly, even after the worker has died.
"""

import enum
import mmap
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

from outlast.common.gpu_verdict import PARTS, Part

_COUNTER, _FAULT_ORIGIN, _MAY_SPIN, _ON_TRIAL, _SPAN_COUNT, _SPANS = range(6)

FAULT_SIGNALS = frozenset(signal.Signals[f"SIG{name}"] for name in ("SEGV", "BUS", "ILL", "FPE", "ABRT", "TRAP", "SYS"))


class FaultOrigin(enum.IntEnum):
    OUTSIDE = 1
    INSIDE = 2


class Span(NamedTuple):
    """Token positions [start, end) of a sequence."""

    sequence_id: int
    start: int
    end: int


class ProgressPage:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._cells = memoryview(memory).cast("Q")

    @classmethod
    def create(cls, fd: int, max_spans: int) -> "ProgressPage":
        os.ftruncate(fd, 8 * (_SPANS + 3 * max_spans))
        return cls(mmap.mmap(fd, 0))

    def close(self) -> None:
        self._cells.release()
        self._memory.close()

    def reset(self) -> None:
        for cell in (_FAULT_ORIGIN, _MAY_SPIN, _ON_TRIAL, _SPAN_COUNT):
            self._cells[cell] = 0

    @property
    def counter(self) -> memoryview:
        """The heartbeat cell, which native code increments too."""
        return self._cells[_COUNTER : _COUNTER + 1]

    @property
    def fault_origin(self) -> memoryview:
        """The cell in which a native signal handler stores a `FaultOrigin`."""
        return self._cells[_FAULT_ORIGIN : _FAULT_ORIGIN + 1]

    @property
    def may_spin(self) -> bool:
        """Whether the worker may be waiting for a GPU. That burns CPU time, which then is no sign of progress."""
        return bool(self._cells[_MAY_SPIN])

    @may_spin.setter
    def may_spin(self, value: bool) -> None:
        self._cells[_MAY_SPIN] = value

    @property
    def on_trial(self) -> Part | None:
        """The part that a GPU's self-check is running. If the worker dies now, the next one goes without that part."""
        return (None, *PARTS)[self._cells[_ON_TRIAL]]

    @on_trial.setter
    def on_trial(self, part: Part | None) -> None:
        self._cells[_ON_TRIAL] = (None, *PARTS).index(part)
        self.advance()

    def advance(self) -> None:
        self._cells[_COUNTER] += 1

    def set_spans(self, spans: Sequence[tuple[int, int, int]]) -> None:
        """Records the spans being computed. If the worker dies during this call, no request is blamed."""
        cells = self._cells
        cells[_SPAN_COUNT] = 0
        for at, span in zip(range(_SPANS, len(cells), 3), spans, strict=False):
            cells[at], cells[at + 1], cells[at + 2] = span
        cells[_SPAN_COUNT] = len(spans)
        self.advance()

    def spans(self) -> list[Span]:
        cells = self._cells[_SPANS : _SPANS + 3 * self._cells[_SPAN_COUNT]].tolist()
        return [Span(*cells[at : at + 3]) for at in range(0, len(cells) - 2, 3)]
