"""Runs the phases of each step. If the backend allows, host work overlaps the next forward pass (async scheduling)."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from outlast.common.ipc.messages import Step
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.plan import Chunk, StepPlan
from outlast.worker.scheduling.encoder_scheduler import EncoderScheduler
from outlast.worker.scheduling.scheduler import Scheduler
from outlast.worker.speculation.speculator import Speculator


class _PendingStep(NamedTuple):
    plan: StepPlan
    planned_at: float


class Stepper:
    """Drives the scheduler and the runner. With overlap, the order is forward(n + 1), collect(n), sample(n + 1):
    only the forward pass runs ahead, so penalties and grammar masks always see every sampled token.
    """

    def __init__(
        self,
        scheduler: Scheduler | EncoderScheduler,
        runner: ModelRunner[Any],
        *,
        overlaps: bool,
        set_spans: Callable[[list[tuple[int, int, int]]], None],
        send: Callable[[Step], None],
        speculator: Speculator | None = None,
    ) -> None:
        """Steps do not overlap if there is a `speculator`, since drafts follow from the last step's tokens."""
        self._scheduler, self._runner, self._overlaps = scheduler, runner, overlaps and not speculator
        self._set_spans, self._send, self._speculator = set_spans, send, speculator
        self._pending: _PendingStep | None = None

    @property
    def is_idle(self) -> bool:
        return self._scheduler.is_idle and not self._pending

    def step(self) -> None:
        scheduler = self._scheduler
        overlaps = self._overlaps and not scheduler.has_suspects  # a crash must be traceable to one step
        if self._pending and overlaps:
            scheduler.schedule_ahead(self._pending.plan)
        elif self._pending:
            self._finish(self._pending)
        planned_at, plan = time.monotonic(), scheduler.plan(self._drafts())
        scheduler.commit_tasks(plan, self._runner.prepare(plan))
        self._note_work(self._pending.plan.chunks + plan.chunks if self._pending else plan.chunks)
        if plan.chunks:
            self._runner.forward(plan)
        if self._pending:
            self._finish(self._pending, still_running=plan.chunks)
        if plan.chunks:
            self._runner.sample()
        self._pending = _PendingStep(plan, planned_at)
        if not (overlaps and plan.chunks):
            self._finish(self._pending)

    def _drafts(self) -> dict[int, list[int]]:
        if not self._speculator:
            return {}
        decoding = self._scheduler.decoding()
        # A crash in a draft model or in a grammar is traced to a request too.
        if traced := [each for each, room in decoding if room and (self._speculator.runs_model or each.params.grammar)]:
            self._set_spans([(each.id, each.computed, each.computed + 1) for each in traced])
        return self._speculator.propose(decoding, is_decode_only=len(decoding) == len(self._scheduler.running))

    def _finish(self, pending: _PendingStep, still_running: tuple[Chunk, ...] = ()) -> None:
        results = self._runner.collect() if pending.plan.chunks else []
        if self._speculator:
            self._speculator.observe(pending.plan, results)
        step = self._scheduler.commit(pending.plan, results)
        step.duration_s, self._pending = time.monotonic() - pending.planned_at, None
        self._note_work(still_running)
        self._send(step)

    def _note_work(self, chunks: tuple[Chunk, ...]) -> None:
        starts = {chunk.sequence_id: chunk.start for chunk in reversed(chunks)}
        ends = {chunk.sequence_id: chunk.end for chunk in chunks}
        self._set_spans([(sequence_id, starts[sequence_id], end) for sequence_id, end in ends.items()])
