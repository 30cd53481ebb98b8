"""The engine's two threads: the preparer tokenizes requests, and the supervisor owns the journal and the executor.
A pool beside them waits for the validation of finished answers.

Callers only append callbacks to an inbox. They share no lock with the threads, so neither Ctrl-C nor a finalizer
that runs at an awkward moment can leave a lock held.
"""

import functools
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from outlast.common.errors import EngineDeadError, EngineGenerateError, InvalidInputError
from outlast.common.ipc.messages import Load
from outlast.common.logs import logger
from outlast.engine.executors.base import StartExecutor
from outlast.engine.request import Request
from outlast.engine.stats import StatsCollector
from outlast.engine.stream import wake_readers
from outlast.frontend.outputs.validation import Validator
from outlast.frontend.processor import Processor
from outlast.frontend.request import PreparedRequest
from outlast.frontend.settings import Settings

_CALLBACKS_PER_ITERATION = 2048  # so that a flood of arrivals does not delay tokens
_VALIDATION_THREADS = 4


class Runtime:
    def __init__(self, settings: Settings, collector: StatsCollector, start_executor: StartExecutor) -> None:
        self.collector = collector
        self.closed: EngineDeadError | None = None
        self._inbox: deque[Callable[[], None]] = deque()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._is_wakeup_pending = False
        self.executor = start_executor(settings, collector, self.post)
        self.journal = self.executor.journal
        self._to_prepare: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._validator: Validator | None = None
        self._validating = ThreadPoolExecutor(_VALIDATION_THREADS, "outlast-validation")
        self._started = threading.Event()
        self._threads = [threading.Thread(target=self._supervise, name="outlast-supervisor", daemon=True)]
        self._threads[0].start()

    # These methods may be called from any thread.

    def begin(self, processor: Processor) -> None:
        """Waits for the first worker, and raises its error if it fails."""
        self.executor.grammars, self._validator = processor.grammars, processor.validator
        self._started.wait()
        if error := self.error:
            raise error
        preparer = threading.Thread(target=self._prepare, args=[processor], name="outlast-preparer", daemon=True)
        self._threads.append(preparer)
        preparer.start()

    @property
    def error(self) -> Exception | None:
        return self.closed or self.executor.error

    def abort(self, request: Request) -> None:
        self.post(functools.partial(self.journal.abort, request))

    def shutdown(self) -> None:
        self.closed = self.closed or EngineDeadError("The engine has been shut down.")
        self.post(lambda: None)
        if threading.current_thread() not in self._threads:  # the garbage collector can run a finalizer on any thread
            for thread in self._threads:
                thread.join(timeout=10)

    def disown(self) -> None:
        """Closes the engine in a forked child, which has none of its threads and must not hold its descriptors."""
        if not self.closed:
            self.closed = EngineDeadError("An engine cannot be used in a forked child. Create one in this process.")
            self.executor.disown()
            self._close_descriptors()

    def post(self, callback: Callable[[], None]) -> None:
        """Schedules a call on the supervisor's thread."""
        self._inbox.append(callback)
        if not self._is_wakeup_pending:
            try:
                self._is_wakeup_pending = True
                self._wakeup_writer.send(b"!")
            except OSError:
                pass  # the socket is closed, or already full of wake-ups
            except BaseException:  # Ctrl-C, perhaps before the byte was sent
                self._is_wakeup_pending = False
                raise

    # The preparer's thread.

    def _prepare(self, processor: Processor) -> None:
        while request := self._to_prepare.get():
            if request.done:
                continue
            try:
                self.post(functools.partial(self.journal.open, request, _prepared(request, processor)))
            except InvalidInputError as error:
                self.post(functools.partial(self.journal.fail, request, error))
            except BaseException as cause:  # a panic in a Rust library is no Exception
                failure = EngineGenerateError.caused_by(cause, "The request could not be prepared")
                self.post(functools.partial(self.journal.fail, request, failure))

    # The validation threads.

    def _validate(self, request: Request) -> None:
        if request.done:
            return
        try:
            assert self._validator
            assert request.search
            validation = request.search.request.output.validation
            assert validation
            self._validator.validate(validation, [choice.token_ids for choice in request.search.choices])
            self.post(functools.partial(self.journal.accept, request))
        except EngineGenerateError as error:
            self.post(functools.partial(self.journal.fail, request, error))
        except BaseException as cause:
            failure = EngineGenerateError.caused_by(cause, "The answer could not be validated")
            self.post(functools.partial(self.journal.fail, request, failure))

    # The supervisor's thread.

    def _supervise(self) -> None:
        while not self.closed:
            try:
                self._run_once()
            except BaseException as error:
                logger.exception("The supervisor hit an unexpected error.")
                self.executor.recover(error)
                self._publish()
        self.executor.close()
        self._to_prepare.put(None)
        self._validating.shutdown(wait=False, cancel_futures=True)
        if self.executor.grammars:
            self.executor.grammars.sandbox.close()
        while self._inbox:
            self._inbox.popleft()()
        self.journal.fail_all(self.closed)
        self.collector.on_load(Load(), 0)
        self._publish()
        self._close_descriptors()

    def _run_once(self) -> None:
        self._wait()
        for _ in range(min(len(self._inbox), _CALLBACKS_PER_ITERATION)):
            self._inbox.popleft()()
        self.executor.receive()
        for request in self.journal.admit():
            self._to_prepare.put(request)
        self.executor.send()
        for request in self.journal.take_unvalidated():
            self._validating.submit(self._validate, request)
        self._publish()

    def _wait(self) -> None:
        """Blocks until a callback, a worker's report or a deadline. An idle engine has no deadline."""
        poller = select.poll()
        poller.register(self._wakeup_reader, select.POLLIN)
        now = time.monotonic()
        deadlines = [now if self._inbox else None, self.executor.watch(poller), self.collector.log_at]
        waits_ms = [1000 * max(deadline - now, 0) for deadline in deadlines if deadline is not None]
        events = poller.poll(min(waits_ms, default=None))
        if self._wakeup_reader.fileno() in dict(events):
            self._wakeup_reader.recv(4096)
            self._is_wakeup_pending = False

    def _publish(self) -> None:
        changed, now = self.journal.take_changed(), time.time()
        self.collector.stats.waiting = max(self.journal.unfinished - self.collector.stats.running, 0)
        try:
            for request in changed:
                if request.done:
                    self.collector.on_done(request, now)
        finally:
            wake_readers(changed)
        self.collector.log_if_due(time.monotonic())
        if self.executor.has_served or self.error:
            self._started.set()

    def _close_descriptors(self) -> None:
        self._wakeup_reader.close()
        self._wakeup_writer.close()


def _prepared(request: Request, processor: Processor) -> PreparedRequest:
    if isinstance(request.input, PreparedRequest):
        return processor.load_pixels(request.input)
    assert request.params
    return processor.prepare(request.input, request.params)
