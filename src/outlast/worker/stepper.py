"""The order of a step's phases. Where the backend allows, the host's work hides behind the next forward pass."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from outlast.common.messages import Step
from outlast.worker.scheduler import Chunk, ChunkResult, Scheduler


class Phases(Protocol):
    def forward(self, chunks: list[Chunk]) -> None: ...

    def sample(self) -> None:
        """For the last forward pass."""

    def collect(self) -> list[ChunkResult]:
        """Waits for the last `sample`."""


class _Flight(NamedTuple):
    chunks: list[Chunk]
    planned_at: float


class Stepper:
    """Overlapped, the order is forward(n + 1), collect(n), sample(n + 1). So only the forward pass runs ahead of
    the tokens, and penalties and masks always see them.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        phases: Phases,
        *,
        overlaps: bool,
        note: Callable[[list[tuple[int, int, int]]], None],
        send: Callable[[Step], None],
    ) -> None:
        self._scheduler, self._phases, self._overlaps, self._note, self._send = scheduler, phases, overlaps, note, send
        self._flight: _Flight | None = None

    @property
    def is_idle(self) -> bool:
        return self._scheduler.is_idle and not self._flight

    def step(self) -> None:
        scheduler = self._scheduler
        overlaps = self._overlaps and not scheduler.has_suspects  # a death must point to one step
        if self._flight and overlaps:
            scheduler.look_past(self._flight.chunks)
        elif self._flight:
            self._land(self._flight, still_running=[])
        planned_at, chunks = time.monotonic(), scheduler.plan()
        self._note_work(self._flight.chunks + chunks if self._flight else chunks)
        if chunks:
            self._phases.forward(chunks)
        if self._flight:
            self._land(self._flight, still_running=chunks)
        if chunks:
            self._phases.sample()
        self._flight = _Flight(chunks, planned_at)
        if not (overlaps and chunks):
            self._land(self._flight, still_running=[])

    def _land(self, flight: _Flight, still_running: list[Chunk]) -> None:
        step = self._scheduler.commit(flight.chunks, self._phases.collect() if flight.chunks else [])
        step.duration_s, self._flight = time.monotonic() - flight.planned_at, None
        self._note_work(still_running)
        self._send(step)

    def _note_work(self, chunks: list[Chunk]) -> None:
        spans: dict[int, tuple[int, int, int]] = {}
        for sequence, start, end in chunks:
            spans[sequence.id] = sequence.id, spans[sequence.id][1] if sequence.id in spans else start, end
        self._note(list(spans.values()))
