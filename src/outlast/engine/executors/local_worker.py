"""The usual `Executor`: one worker process, which is replaced whenever it dies or stalls."""

import errno
import select
import time

from outlast.common.ipc.messages import Add, Load, Loading, Ready, Step
from outlast.common.logs import logger
from outlast.engine.executors.base import Post
from outlast.engine.executors.supervisor import Cause, Death, Supervisor, Watchdog
from outlast.engine.executors.worker_group import WorkerGroup
from outlast.engine.executors.worker_process import PersistentMemory, WorkerProcess
from outlast.engine.journal import Journal, max_sent_sequences
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

_LOADING_LOG_S = 3.0
_STUCK_POLL_S = 0.5


def new_journal(settings: Settings) -> Journal:
    return Journal(max_sent=max_sent_sequences(settings.worker.max_sequences), budget_bytes=settings.journal_bytes)


class LocalWorker:
    def __init__(
        self, settings: Settings, collector: StatsCollector, post: Post, journal: Journal | None = None
    ) -> None:
        self.max_sequences = settings.worker.max_sequences
        self.journal = journal or new_journal(settings)
        self.supervisor = Supervisor(self.journal, settings.worker)
        self.grammars: Grammars | None = None
        self._collector = collector
        self._watchdog = Watchdog(settings.stall_timeout_s)
        draft_paths = settings.worker.draft.model.versions if settings.worker.draft else {}
        paths, ranks = settings.worker.model.versions | draft_paths, settings.worker.ranks
        keeps_gpu = settings.worker.backend == "cuda" and ranks == 1
        self._memory = PersistentMemory(self.max_sequences, paths, on_gpu=keeps_gpu)
        self._memories = [self._memory, *(PersistentMemory(0, (), on_gpu=False) for _ in range(1, ranks))]  # by rank
        self._worker: WorkerProcess | WorkerGroup | None = None
        self._stuck: WorkerProcess | WorkerGroup | None = None  # killed, and not yet gone
        self._logged_parts: set[str] = set()
        self._log_loading_at = time.monotonic() + _LOADING_LOG_S

    @property
    def cache_tokens(self) -> int:
        return self.supervisor.cache_tokens

    @property
    def weights_digest(self) -> bytes:
        """The half of the model's identity that is the same on every machine."""
        identity = self.supervisor.config.identity
        return identity[len(identity) // 2 :]

    @property
    def has_served(self) -> bool:
        return self.supervisor.has_served

    @property
    def error(self) -> Exception | None:
        return self.supervisor.error or self.supervisor.health_error

    def watch(self, poller: "select.poll") -> float | None:
        if not self._worker:
            return time.monotonic() + _STUCK_POLL_S if self._stuck else self.supervisor.start_at
        self._worker.register(poller)
        return time.monotonic() + self._watchdog.interval_s if self.supervisor.work_is_pending else None

    def receive(self) -> None:
        if self._worker:
            self._poll_worker(self._worker)
        elif self._stuck:
            self._stuck = None if self._stuck.has_ended else self._stuck
        elif (start_at := self.supervisor.start_at) is not None and start_at <= time.monotonic():
            self._start_worker()
        if self.supervisor.error:
            self.journal.fail_all(self.supervisor.error)

    def send(self) -> None:
        if (worker := self._worker) and (commands := self.supervisor.take_commands()):
            needs_vocabulary = any(isinstance(command, Add) and command.params.grammar for command in commands)
            if self.grammars and needs_vocabulary and not worker.has_vocabulary:
                worker.channel.send(self.grammars.vocabulary)
                worker.has_vocabulary = True
            worker.channel.send(commands)

    def recover(self, error: BaseException) -> None:
        """Replaces the worker, so that a bug in the engine process does not end the engine."""
        if self._worker:
            self._worker.kill()
        self._on_death(Death(Cause.CRASHED, repr(error)))

    def close(self) -> None:
        if self._worker:
            if self.supervisor.config.disk_cache and self.supervisor.ready_at is not None:
                self._worker.dismiss()
            self._worker.kill()
        self._collector.stats.worker_pid = None
        self._close_memories()

    def disown(self) -> None:
        if self._worker:
            self._worker.disown()
        self._close_memories()

    def _close_memories(self) -> None:
        for memory in self._memories:
            memory.close()

    def _start_worker(self) -> None:
        self.supervisor.on_start()
        self._watchdog.reset()
        try:
            if (config := self.supervisor.config).ranks > 1:
                self._worker = WorkerGroup(self._memories, config)
            else:
                self._worker = WorkerProcess(self._memory, config, self._memory.weight_files)
        except OSError as error:
            detail = f"its process could not be started: {error}"
            self._on_death(Death(Cause.CRASHED, detail, is_transient=error.errno == errno.EMFILE))
        else:
            self._collector.stats.worker_pid = self._worker.pid

    def _poll_worker(self, worker: WorkerProcess | WorkerGroup) -> None:
        connected = worker.exchange()
        for report in worker.reports():
            self._watchdog.reset()
            if isinstance(report, Ready):
                self._on_ready(report)
            elif isinstance(report, Loading):
                self._on_loading(report)
            else:
                self._on_step(report)
        if not connected:
            self._on_death(worker.reap())
        elif not self.supervisor.work_is_pending:
            self._watchdog.reset()
        elif self._watchdog.is_stalled(time.monotonic(), worker.heartbeat(starting=self.supervisor.ready_at is None)):
            self._on_death(worker.kill_stalled(self._watchdog.timeout_s))

    def _on_loading(self, loading: Loading) -> None:
        if (now := time.monotonic()) >= self._log_loading_at:
            logger.info("Loading the weights: %d%%.", loading.percent)
            self._log_loading_at = now + _LOADING_LOG_S

    def _on_ready(self, ready: Ready) -> None:
        for part in sorted(ready.verdict.failed.keys() - self._logged_parts):
            self._logged_parts.add(part)
            message = "The GPU runs without `%s`, on a slower plain path, since %s. `outlast doctor` has the details."
            logger.warning(message, part, ready.verdict.failed[part])
        if self.error:
            logger.info("A worker is running again.")
        elif not self.supervisor.has_served:
            logger.info("Ready: %s.", ready.description)
        self.supervisor.on_ready(ready, time.monotonic())
        if self.supervisor.config.backend == "native":  # its packed weights outlive the worker
            self._memory.close_weight_files()

    def _on_step(self, step: Step) -> None:
        self.supervisor.on_step(step)
        self._collector.on_load(step.load, step.duration_s)
        now = time.time()
        for update in step.updates:
            if request := self.journal.apply(update):
                self._collector.on_update(request, update, now - step.duration_s, now)

    def _on_death(self, death: Death) -> None:
        stats, now = self._collector.stats, time.monotonic()
        if self._worker and not self._worker.has_ended:
            self._stuck = self._worker
            self.supervisor.on_stuck(self._worker.pid)
            logger.error("%s", self.supervisor.health_error)
        pid, stats.worker_pid, self._worker = stats.worker_pid, None, None
        if self.supervisor.condemn(death, now):
            return
        self._collector.on_load(Load(), 0)
        self.supervisor.on_death(death, now)
        if death.cause is Cause.OUT_OF_MEMORY:
            self._memory.drop_cache()
        if self.supervisor.start_at is None:
            return
        stats.restarts[death.cause.value] += 1
        logger.warning(
            "Worker %s is gone (%s): %s. The next starts in %.2f s, with %d sequences to continue.",
            *(pid, death.cause.value, death.detail, self.supervisor.start_at - now, self.journal.unfinished),
        )
