"""The engine's two threads. One prepares requests; the other owns the journal and what computes its sequences.

Callers only leave notes in an inbox. No lock is shared with them, so neither Ctrl-C nor a finalizer that
runs at an awkward moment can leave one held.
"""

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
from outlast.common.messages import Load
from outlast.engine.compute import StartCompute
from outlast.engine.request import Job, Request
from outlast.engine.settings import Settings
from outlast.engine.stats import Tally
from outlast.engine.stream import wake_readers
from outlast.inputs.grammars import Grammars

_NOTES_PER_TURN = 2048  # so that a flood of arrivals does not keep tokens waiting


class Runtime:
    def __init__(self, settings: Settings, tally: Tally, start_compute: StartCompute) -> None:
        self.tally = tally
        self.closed: EngineDeadError | None = None
        self._inbox: deque[Callable[[], None]] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._rung = False
        self.compute = start_compute(settings, tally, self._post)
        self.journal = self.compute.journal
        self._to_prepare: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._started = threading.Event()
        self._threads = [threading.Thread(target=self._supervise, name="outlast-supervisor", daemon=True)]
        self._threads[0].start()

    # For any thread.

    def begin(self, prepare: Callable[[Request], Job], grammars: Grammars) -> None:
        """Waits for the first worker, and raises its error if it fails."""
        self.compute.grammars = grammars
        self._started.wait()
        if error := self.error:
            raise error
        preparer = threading.Thread(target=self._prepare, args=[prepare], name="outlast-preparer", daemon=True)
        self._threads.append(preparer)
        preparer.start()

    @property
    def error(self) -> Exception | None:
        return self.closed or self.compute.error

    def submit(self, request: Request) -> None:
        self.tally.on_arrival(request)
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
            self.compute.disown()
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
            except BaseException as error:
                logger.exception("The supervisor hit an unexpected error.")
                self.compute.recover(error)
                self._report()
        self.compute.close()
        self._to_prepare.put(None)
        while self._inbox:
            self._inbox.popleft()()
        self.journal.fail_all(self.closed)
        self.tally.on_load(Load(), 0)
        self._report()
        self._close_descriptors()

    def _turn(self) -> None:
        self._sleep()
        for _ in range(min(len(self._inbox), _NOTES_PER_TURN)):
            self._inbox.popleft()()
        self.compute.receive()
        while request := self.journal.next_to_prepare():
            self._to_prepare.put(request)
        self.compute.send()
        self._report()

    def _sleep(self) -> None:
        """Until a note, a report or the next look. With nothing pending there is no next look."""
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        now = time.monotonic()
        deadlines = [now if self._inbox else None, self.compute.watch(poller), self.tally.log_at]
        waits_ms = [1000 * max(deadline - now, 0) for deadline in deadlines if deadline is not None]
        events = poller.poll(min(waits_ms, default=None))
        if self._bell.fileno() in dict(events):
            self._bell.recv(4096)
            self._rung = False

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
        if self.compute.has_served or self.error:
            self._started.set()

    def _close_descriptors(self) -> None:
        self._bell.close()
        self._ringer.close()
