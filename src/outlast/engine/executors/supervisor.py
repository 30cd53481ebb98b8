"""The policy for restarts, stalls and worker deaths. It does no I/O, and takes the time as an argument."""

import enum
from dataclasses import dataclass, field

from msgspec.structs import replace

from outlast.common.cache_geometry import CacheGeometry
from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.common.gpu_verdict import Part
from outlast.common.ipc.messages import Commands, Ready, Step
from outlast.common.ipc.progress import Span
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.engine.journal import Journal

_FAILURES_UNTIL_DOWN = 3
_MAX_SHRINKS = 3  # each halves the token budget of a step and the KV cache
_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 5.0
_STABLE_AFTER_S = 10.0
_UNHEALTHY_AFTER_S = 60.0  # of interrupted starts, before the health check fails


class Cause(enum.Enum):
    KILLED = "killed"  # by another process
    STOPPED = "stopped"  # by another process, until the stall timeout
    CRASHED = "crashed"
    STALLED = "stalled"
    OUT_OF_MEMORY = "out_of_memory"


@dataclass(frozen=True)
class Death:
    cause: Cause
    detail: str
    running_spans: list[Span] = field(default_factory=list)
    input_at_fault: bool = False
    is_transient: bool = False  # out of file descriptors, until other clients disconnect
    on_trial: Part | None = None  # what a GPU's self-check was running


class Watchdog:
    """A watchdog that adds up the time in which work was pending and the worker made no progress."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.interval_s = min(timeout_s / 8, 1.0)
        self._heartbeat: object = None
        self._checked_at = self._stalled_s = 0.0

    def reset(self) -> None:
        self._heartbeat = None

    def is_stalled(self, now: float, heartbeat: object) -> bool:
        """Whether the heartbeat has stood still for the timeout. Time in which the watchdog did not run is left out."""
        gap_s, self._checked_at = min(now - self._checked_at, 2 * self.interval_s), now
        self._stalled_s = self._stalled_s + gap_s if heartbeat == self._heartbeat else 0.0
        self._heartbeat = heartbeat
        return self._stalled_s >= self.timeout_s


class Supervisor:
    def __init__(self, journal: Journal, config: WorkerConfig) -> None:
        self.config = config  # for the next worker
        self.start_at: float | None = 0.0  # None while a worker lives, and once the first start has failed
        self.ready_at: float | None = None
        self.error: Exception | None = None  # set while requests cannot be served
        self.health_error: Exception | None = None  # fails the health check, while requests keep waiting
        self.cache_tokens = 0  # the longest sequence that the KV cache holds
        self._windows: tuple[int, ...] = ()
        self._journal = journal
        self._awaits_report = False
        self._lost_at = 0.0
        self._backoff_s = 0.0
        self._failures = 0
        self._shrinks = 0

    @property
    def has_served(self) -> bool:
        return self.config.cache_blocks is not None

    @property
    def work_is_pending(self) -> bool:
        """Whether the worker owes a report. Aborts count, so clients that give up first cannot hide a frozen worker."""
        return self.ready_at is None or self._journal.worker_has_work or self._awaits_report

    def take_commands(self) -> Commands:
        commands = [] if self.ready_at is None else self._journal.take_commands()
        self._awaits_report |= bool(commands)
        return commands

    def on_start(self) -> None:
        self.start_at = None

    def on_ready(self, ready: Ready, now: float) -> None:
        self._windows, self.config = ready.windows, replace(self.config, identity=ready.identity, verdict=ready.verdict)
        self.config = replace(self.config, cpu_layers=ready.cpu_layers)
        self._resize(self.config.max_step_tokens, ready.cache_blocks)
        self.ready_at, self._awaits_report = now, False
        self.error = self.health_error = None

    def on_step(self, step: Step) -> None:
        self._awaits_report = False
        if step.updates:
            self._failures = 0
        if any(update.token_ids or update.pooled for update in step.updates):
            self._backoff_s = 0.0

    def condemn(self, death: Death, now: float) -> bool:
        """If a part of the GPU's path killed the worker during its self-check, starts again without that part."""
        verdict = self.config.verdict
        if not death.on_trial or death.on_trial in verdict.failed or death.cause not in (Cause.CRASHED, Cause.STALLED):
            return False
        failed = verdict.failed | {death.on_trial: f"it ended a worker ({death.detail.splitlines()[0]})"}
        self.config, self.start_at = replace(self.config, verdict=replace(verdict, failed=failed)), now
        return True

    def on_stuck(self, pid: int) -> None:
        """No other worker can start while the last one may still hold the GPU, or write to the cache."""
        message = f"Worker {pid} was killed and has not ended, so it is probably stuck in the GPU's driver."
        self.health_error = EngineDeadError(message)

    def on_death(self, death: Death, now: float) -> None:
        ready_at, self.ready_at = self.ready_at, None
        if ready_at is not None:
            self._lost_at = now
            if now - ready_at > _STABLE_AFTER_S:
                self._backoff_s, self._failures = 0.0, 0
        self.start_at = now + self._backoff_s
        self._backoff_s = min(max(2 * self._backoff_s, _SHORTEST_BACKOFF_S), _LONGEST_BACKOFF_S)
        self._journal.worker_lost()

        from_outside = death.cause in (Cause.KILLED, Cause.STOPPED)
        if not self.has_served:
            self._failures += 1
            if not from_outside or self._failures >= _FAILURES_UNTIL_DOWN:
                self.start_at = None
                self._go_down(death)
        elif from_outside or death.is_transient:
            if now - self._lost_at > _UNHEALTHY_AFTER_S:
                message = f"No worker has started for {now - self._lost_at:.0f} s: {death.detail}"
                self.health_error = EngineDeadError(message)
        elif ready_at is not None and death.cause is Cause.OUT_OF_MEMORY and self._shrinks < _MAX_SHRINKS:
            self._shrink()
        elif ready_at is not None and death.running_spans:
            self._journal.blame(death.running_spans, death.detail)
        else:  # no request can be at fault, so the machine is
            self._failures += 1
            if self._failures >= _FAILURES_UNTIL_DOWN:
                self._go_down(death)

    def _go_down(self, death: Death) -> None:
        if death.input_at_fault and not self.has_served:
            self.error = InvalidInputError(death.detail)
        else:
            self.error = EngineDeadError(f"The worker cannot run: {death.detail}")
        self._journal.fail_all(self.error)

    def _shrink(self) -> None:
        self._shrinks += 1
        self.config = config = replace(self.config, state_share=self.config.state_share / 2)
        step_tokens, blocks = max(config.max_step_tokens // 2, config.min_step_tokens), config.cache_blocks or 0
        promised = CacheGeometry(self._windows, step_tokens).blocks_needed(max(self._journal.tokens_promised, 1))
        self._resize(step_tokens, min(blocks, max(blocks // 2, promised)))

    def _resize(self, step_tokens: int, blocks: int) -> None:
        self.cache_tokens = CacheGeometry(self._windows, step_tokens).tokens_held(blocks)
        self.config = replace(self.config, max_step_tokens=step_tokens, cache_blocks=blocks)
