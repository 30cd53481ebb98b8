"""The engine's two threads. One prepares requests; the other owns the journal, the supervisor and the worker.

Callers only leave notes in an inbox. No lock is shared with them, so neither Ctrl-C nor a finalizer that
runs at an awkward moment can leave one held.
"""

import errno
import functools
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from outlast.common.errors import EngineDeadError, EngineGenerateError, InvalidInputError
from outlast.common.logs import logger
from outlast.common.messages import Add, Commands, Load, Loading, Ready, Step, WorkerConfig
from outlast.engine.journal import Journal
from outlast.engine.request import Job, Request
from outlast.engine.stats import Tally
from outlast.engine.stream import wake_readers
from outlast.engine.supervisor import Cause, Death, StallWatch, Supervisor
from outlast.engine.worker_process import Estate, WorkerProcess
from outlast.inputs.grammars import Grammars

_LOOKAHEAD = 64  # sequences that wait in the worker, beyond twice its batch
_LOADING_LOG_S = 3.0
_NOTES_PER_TURN = 2048  # so that a flood of arrivals does not keep tokens waiting


class Runtime:
    def __init__(self, config: WorkerConfig, tally: Tally, *, stall_timeout_s: float, journal_bytes: int) -> None:
        self.journal = Journal(max_sent=2 * config.max_sequences + _LOOKAHEAD, budget_bytes=journal_bytes)
        self.supervisor = Supervisor(self.journal, config)
        self.tally = tally
        self.closed: EngineDeadError | None = None
        self._watch = StallWatch(stall_timeout_s)
        self._estate = Estate(config.max_sequences)
        self._worker: WorkerProcess | None = None
        self._grammars: Grammars | None = None
        self._inbox: deque[Callable[[], None]] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._rung = False
        self._log_loading_at = time.monotonic() + _LOADING_LOG_S
        self._to_prepare: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._started = threading.Event()
        self._threads = [threading.Thread(target=self._supervise, name="outlast-supervisor", daemon=True)]
        self._threads[0].start()

    # For any thread.

    def begin(self, prepare: Callable[[Request], Job], grammars: Grammars) -> None:
        """Waits for the first worker, and raises its error if it fails."""
        self._grammars = grammars
        self._started.wait()
        if error := self.error:
            raise error
        preparer = threading.Thread(target=self._prepare, args=[prepare], name="outlast-preparer", daemon=True)
        self._threads.append(preparer)
        preparer.start()

    @property
    def error(self) -> Exception | None:
        return self.closed or self.supervisor.error or self.supervisor.ailment

    def submit(self, request: Request) -> None:
        self._post(functools.partial(self.journal.submit, request))
        if self.closed:  # checked afterwards, or a request could slip in behind the last turn
            raise EngineDeadError(str(self.closed))

    def abort(self, request: Request) -> None:
        self._post(functools.partial(self.journal.abort, request))

    def abort_named(self, request_id: str) -> None:
        self._post(functools.partial(self.journal.abort_named, request_id))

    def shutdown(self) -> None:
        self.closed = self.closed or EngineDeadError("The engine has been shut down.")
        self._post(lambda: None)
        if threading.current_thread() not in self._threads:  # the collector can run a finalizer anywhere
            for thread in self._threads:
                thread.join(timeout=10)

    def disown(self) -> None:
        """In a forked child, which has none of our threads and must keep nothing of ours alive."""
        if not self.closed:
            self.closed = EngineDeadError("An engine cannot be used in a forked child. Create one in this process.")
            if self._worker:
                self._worker.channel.socket.close()
            self._close_descriptors()

    def _post(self, note: Callable[[], None]) -> None:
        self._inbox.append(note)
        if not self._rung:
            try:
                self._rung = True
                self._ringer.send(b"!")
            except OSError:
                pass  # closed, or ringing already
            except BaseException:  # Ctrl-C, perhaps before the bell rang
                self._rung = False
                raise

    # The preparer's thread.

    def _prepare(self, prepare: Callable[[Request], Job]) -> None:
        while request := self._to_prepare.get():
            if request.done:
                continue
            try:
                self._post(functools.partial(self.journal.open, request, prepare(request)))
            except InvalidInputError as error:
                self._post(functools.partial(self.journal.fail, request, error))
            except BaseException as cause:  # a panic in a Rust library is no Exception
                failure = EngineGenerateError.caused_by(cause, "The request could not be prepared")
                self._post(functools.partial(self.journal.fail, request, failure))

    # The supervisor's thread.

    def _supervise(self) -> None:
        while not self.closed:
            try:
                self._turn()
            except BaseException as error:  # a fault of ours costs a worker, not the engine
                logger.exception("The supervisor hit an unexpected error.")
                if self._worker:
                    self._worker.kill()
                self._bury(Death(Cause.CRASHED, repr(error)))
                self._report()
        if self._worker:
            self._worker.kill()
        self._to_prepare.put(None)
        while self._inbox:
            self._inbox.popleft()()
        self.journal.fail_all(self.closed)
        self.tally.on_load(Load(), 0)
        self.tally.stats.worker_pid = None
        self._report()
        self._close_descriptors()

    def _turn(self) -> None:
        self._sleep()
        for _ in range(min(len(self._inbox), _NOTES_PER_TURN)):
            self._inbox.popleft()()
        if self._worker:
            self._tend(self._worker)
        elif (start_at := self.supervisor.start_at) is not None and start_at <= time.monotonic():
            self._start_worker()
        if self.supervisor.error:
            self.journal.fail_all(self.supervisor.error)
        while request := self.journal.next_to_prepare():
            self._to_prepare.put(request)
        if self._worker and (commands := self.supervisor.take_commands()):
            self._send(self._worker, commands)
        self._report()

    def _send(self, worker: WorkerProcess, commands: Commands) -> None:
        needs_vocabulary = any(isinstance(command, Add) and command.rules.grammar for command in commands)
        if self._grammars and needs_vocabulary and not worker.has_vocabulary:
            worker.channel.send(self._grammars.vocabulary)
            worker.has_vocabulary = True
        worker.channel.send(commands)

    def _sleep(self) -> None:
        """Until a note, a report or the next look. With nothing pending there is no next look."""
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        now = time.monotonic()
        deadlines = [now if self._inbox else None, self.supervisor.start_at, self.tally.log_at]
        if self._worker:
            channel = self._worker.channel
            poller.register(channel.socket, select.POLLIN | select.POLLOUT * channel.has_unsent)
            if self.supervisor.work_is_pending:
                deadlines.append(now + self._watch.interval_s)
        waits_ms = [1000 * max(deadline - now, 0) for deadline in deadlines if deadline is not None]
        events = poller.poll(min(waits_ms, default=None))
        if self._bell.fileno() in dict(events):
            self._bell.recv(4096)
            self._rung = False

    def _start_worker(self) -> None:
        self.supervisor.on_start()
        self._watch.reset()
        try:
            self._worker = WorkerProcess(self._estate, self.supervisor.config)
        except OSError as error:
            detail = f"its process could not be started: {error}"
            self._bury(Death(Cause.CRASHED, detail, passing=error.errno == errno.EMFILE))
        else:
            self.tally.stats.worker_pid = self._worker.pid

    def _tend(self, worker: WorkerProcess) -> None:
        self._estate.keep_spares()
        worker.channel.flush()
        connected = worker.channel.fill()
        for report in worker.reports():
            self._watch.reset()
            if isinstance(report, Ready):
                self._on_ready(report)
            elif isinstance(report, Loading):
                self._on_loading(report)
            else:
                self._on_step(report)
        if not connected:
            self._bury(worker.reap())
        elif not self.supervisor.work_is_pending:
            self._watch.reset()
        elif self._watch.is_stalled(time.monotonic(), worker.sign_of_life(starting=self.supervisor.ready_at is None)):
            self._bury(worker.kill_stalled(self._watch.timeout_s))

    def _on_loading(self, loading: Loading) -> None:
        if (now := time.monotonic()) >= self._log_loading_at:
            logger.info("Loading the weights: %d%%.", loading.percent)
            self._log_loading_at = now + _LOADING_LOG_S

    def _on_ready(self, ready: Ready) -> None:
        if self.supervisor.error:
            logger.info("A worker is running again.")
        elif not self.supervisor.has_served:
            logger.info("Ready: %s.", ready.description)
        self.supervisor.on_ready(ready, time.monotonic())

    def _on_step(self, step: Step) -> None:
        self.supervisor.on_step(step)
        self.tally.on_load(step.load, step.duration_s)
        now = time.time()
        for update in step.updates:
            if request := self.journal.apply(update):
                self.tally.on_update(request, update, now - step.duration_s, now)

    def _bury(self, death: Death) -> None:
        stats, now = self.tally.stats, time.monotonic()
        pid, stats.worker_pid, self._worker = stats.worker_pid, None, None
        self.tally.on_load(Load(), 0)
        self.supervisor.on_death(death, now)
        if death.cause is Cause.OUT_OF_MEMORY:
            self._estate.drop_cache()
        if self.supervisor.start_at is None:
            return
        stats.restarts[death.cause.value] += 1
        logger.warning(
            "Worker %s is gone (%s): %s. The next starts in %.2f s, with %d sequences to continue.",
            *(pid, death.cause.value, death.detail, self.supervisor.start_at - now, self.journal.unfinished),
        )

    def _report(self) -> None:
        changed, now = self.journal.take_changed(), time.time()
        self.tally.stats.waiting = max(self.journal.unfinished - self.tally.stats.running, 0)
        try:
            for request in changed:
                if request.done:
                    self.tally.on_done(request, now)
        finally:
            wake_readers(changed)
        self.tally.log_if_due(time.monotonic())
        if self.supervisor.has_served or self.error:
            self._started.set()

    def _close_descriptors(self) -> None:
        self._bell.close()
        self._ringer.close()
        self._estate.close()
