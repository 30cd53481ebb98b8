"""The order of a step's phases. Where the backend allows, the host's work hides behind the next forward pass."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from outlast.common.ipc.messages import Step
from outlast.worker.plan import Chunk, ChunkResult, StepPlan, TaskResult
from outlast.worker.scheduling.scheduler import Scheduler


class ModelRunner(Protocol):
    def prepare(self, plan: StepPlan) -> list[TaskResult]: ...

    def forward(self, plan: StepPlan) -> None: ...

    def sample(self) -> None:
        """For the last forward pass."""

    def collect(self) -> list[ChunkResult]:
        """Waits for the last `sample`."""


class _Flight(NamedTuple):
    plan: StepPlan
    planned_at: float


class Stepper:
    """Overlapped, the order is forward(n + 1), collect(n), sample(n + 1). So only the forward pass runs ahead of
    the tokens, and penalties and masks always see them.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        *,
        overlaps: bool,
        note: Callable[[list[tuple[int, int, int]]], None],
        send: Callable[[Step], None],
    ) -> None:
        self._scheduler, self._runner, self._overlaps, self._note, self._send = scheduler, runner, overlaps, note, send
        self._flight: _Flight | None = None

    @property
    def is_idle(self) -> bool:
        return self._scheduler.is_idle and not self._flight

    def step(self) -> None:
        scheduler = self._scheduler
        overlaps = self._overlaps and not scheduler.has_suspects  # a death must point to one step
        if self._flight and overlaps:
            scheduler.look_past(self._flight.plan)
        elif self._flight:
            self._land(self._flight)
        planned_at, plan = time.monotonic(), scheduler.plan()
        scheduler.commit_tasks(plan, self._runner.prepare(plan))
        self._note_work(self._flight.plan.chunks + plan.chunks if self._flight else plan.chunks)
        if plan.chunks:
            self._runner.forward(plan)
        if self._flight:
            self._land(self._flight, still_running=plan.chunks)
        if plan.chunks:
            self._runner.sample()
        self._flight = _Flight(plan, planned_at)
        if not (overlaps and plan.chunks):
            self._land(self._flight)

    def _land(self, flight: _Flight, still_running: tuple[Chunk, ...] = ()) -> None:
        step = self._scheduler.commit(flight.plan, self._runner.collect() if flight.plan.chunks else [])
        step.duration_s, self._flight = time.monotonic() - flight.planned_at, None
        self._note_work(still_running)
        self._send(step)

    def _note_work(self, chunks: tuple[Chunk, ...]) -> None:
        starts = {chunk.sequence_id: chunk.start for chunk in reversed(chunks)}
        ends = {chunk.sequence_id: chunk.end for chunk in chunks}
        self._note([(sequence_id, starts[sequence_id], end) for sequence_id, end in ends.items()])
