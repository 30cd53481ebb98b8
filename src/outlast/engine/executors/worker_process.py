"""Starts, watches and reaps workers, and holds the memory that outlives them."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec
import psutil

from outlast.common import environment
from outlast.common.ipc.channel import Channel
from outlast.common.ipc.messages import Failed, Loading, Ready, Report, Step
from outlast.common.ipc.progress import FAULT_SIGNALS, FaultOrigin, ProgressPage
from outlast.common.ipc.shelf import Shelf
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.machine import memory_file, oom_kill_count
from outlast.engine.executors.supervisor import Cause, Death

_REPORTS = msgspec.msgpack.Decoder(Report)
_MEMORY_FILES = ("progress", "weights", "cache", "draft-weights", "draft-cache")
_SPARE_DESCRIPTORS = 12
_OOM_SAMPLE_S = 5.0  # longer than a large process takes from the kill to its end
_LAST_WRITES_S = 5.0
_EXIT_S, _EXIT_POLL_S = 20.0, 0.001  # a process that is inside a driver may never end

# A child forked during a worker's spawn would keep its pipe and socket open, and so hide its exec and its exit.
_spawning = threading.Lock()
os.register_at_fork(before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release)


@contextlib.contextmanager
def _faults_blocked() -> Iterator[None]:
    """Blocks fault signals. The worker inherits the mask, and unblocks them once it can tell who sent them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, FAULT_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def inheritable(fd: int, mode: str = "r+b") -> IO[bytes]:
    """Takes over the descriptor, and moves it clear of the standard streams, which a daemon may have closed."""
    try:
        return open(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3), mode, buffering=0)
    finally:
        os.close(fd)


class PersistentMemory:
    """The shared memory and open files that every worker inherits. The engine never reads the weights or the cache."""

    def __init__(self, max_sequences: int, weight_paths: Iterable[str], *, on_gpu: bool) -> None:
        self._files = {name: inheritable(memory_file(name)) for name in _MEMORY_FILES}
        self.progress = ProgressPage.create(self._files["progress"].fileno(), 2 * max_sequences)  # two steps overlap
        self._shelf_ends = [list(map(inheritable, Shelf.create())) for _ in range(3 * on_gpu)]
        # Fixed now, so that every worker runs the same code whatever the caller changes later.
        self.environment = environment.for_children()
        # Held open, so that a later worker reads the same files although they have been replaced or deleted.
        self._weight_files: dict[str, IO[bytes]] = {}
        for path in weight_paths:
            with contextlib.suppress(OSError):  # the worker then opens the path itself, and reports the error
                self._weight_files[path] = inheritable(os.open(path, os.O_RDONLY), "rb")
        self._spares: list[int] = []
        self.keep_spares()

    @property
    def descriptors(self) -> list[int]:
        return [file.fileno() for file in self._files.values()]

    @property
    def shelves(self) -> tuple[Shelf, ...]:
        """These hold a GPU's memory: the weights, the KV blocks and the recurrent states."""
        return tuple(Shelf(inlet.fileno(), outlet.fileno()) for inlet, outlet in self._shelf_ends)

    @property
    def weight_files(self) -> dict[str, int]:
        return {path: file.fileno() for path, file in self._weight_files.items()}

    def close_weight_files(self) -> None:
        while self._weight_files:
            self._weight_files.popitem()[1].close()

    def drop_cache(self) -> None:
        self._files["cache"].truncate(0)
        self._files["draft-cache"].truncate(0)
        for shelf in self.shelves[1:]:
            shelf.clear()

    def keep_spares(self) -> None:
        """Holds descriptors in reserve, so that a flood of connections cannot prevent a restart."""
        with contextlib.suppress(OSError):
            while len(self._spares) < _SPARE_DESCRIPTORS:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))

    def free_spares(self) -> None:
        while self._spares:
            os.close(self._spares.pop())

    @contextlib.contextmanager
    def using_spares(self) -> Iterator[None]:
        self.free_spares()
        try:
            yield
        finally:
            self.keep_spares()

    def close(self) -> None:
        self.free_spares()
        self.close_weight_files()
        self.progress.close()
        for file in itertools.chain(self._files.values(), *self._shelf_ends):
            file.close()


class WorkerProcess:
    """A worker process. Create it on a long-lived thread: the kernel kills the worker when that thread ends."""

    def __init__(self, memory: PersistentMemory, config: WorkerConfig, weight_files: dict[str, int]) -> None:
        self._memory = memory
        self._failure: Failed | None = None
        self.has_vocabulary = False
        memory.progress.reset()
        with _spawning, _faults_blocked(), memory.using_spares(), contextlib.ExitStack() as on_failure:
            self._oom_kills = deque([oom_kill_count()], maxlen=2)  # recent samples
            self._sampled_at = time.monotonic()
            ours, theirs = socket.socketpair()
            on_failure.enter_context(ours)
            with inheritable(theirs.detach()) as inherited:
                descriptors = [inherited.fileno(), *memory.descriptors]
                # multiprocessing would rerun the caller's script. A new process group keeps Ctrl-C from the worker.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "outlast.worker", *map(str, [os.getpid(), *descriptors])],
                    pass_fds=[
                        *descriptors,
                        *weight_files.values(),
                        *itertools.chain(*memory.shelves),
                        *config.group_fds,
                    ],
                    env=memory.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    process_group=0,
                )
            on_failure.pop_all()
        self.pid = self._process.pid
        self.channel = Channel(ours)
        self.channel.send(msgspec.structs.replace(config, weight_files=weight_files, shelves=memory.shelves))

    def register(self, poller: "select.poll") -> None:
        poller.register(self.channel.socket, select.POLLIN | select.POLLOUT * self.channel.has_unsent)

    def exchange(self) -> bool:
        """Sends and receives what it can. Returns False once the worker is gone."""
        self._memory.keep_spares()
        self.channel.flush()
        return self.channel.fill()

    def reports(self) -> Iterator[Step | Loading | Ready]:
        while (report := self.channel.take(_REPORTS)) is not None:
            if isinstance(report, Failed):
                self._failure = report
            else:
                yield report

    def heartbeat(self, *, starting: bool) -> tuple[int, float]:
        """Returns a value that changes while the worker progresses: its counter, and its CPU time while it starts."""
        if time.monotonic() - self._sampled_at > _OOM_SAMPLE_S:  # so that an old kill of another process is forgotten
            self._oom_kills.append(max(oom_kill_count(), self._oom_kills[-1]))  # it reads 0 without a free descriptor
            self._sampled_at = time.monotonic()
        cpu_s = 0.0
        if starting and not self._memory.progress.may_spin:
            with contextlib.suppress(psutil.Error, OSError):
                cpu_s = sum(psutil.Process(self.pid).cpu_times()[:2])
        return self._memory.progress.counter[0], cpu_s

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def is_stopped(self) -> bool:
        with self._memory.using_spares(), contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def disown(self) -> None:
        self.channel.socket.close()

    def send_kill(self) -> None:
        self._process.kill()

    def dismiss(self) -> None:
        """Gives the worker a little time to finish writing its caches, and to end by itself."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)
            self._await_end(_LAST_WRITES_S)

    def kill(self) -> None:
        """Waits for the process to end, but not for ever."""
        self.send_kill()
        self._await_end(_EXIT_S)
        self.channel.socket.close()

    def _await_end(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.has_ended and time.monotonic() < deadline:  # `Popen.wait` would oversleep by up to 50 ms
            time.sleep(_EXIT_POLL_S)

    def reap(self) -> Death:
        """Reaps a worker whose socket has closed, and works out why it died."""
        self.kill()
        return dataclasses.replace(self._death(self._process.returncode), on_trial=self._memory.progress.on_trial)

    def _death(self, status: int | None) -> Death:
        running_spans = self._memory.progress.spans()
        if failure := self._failure:
            cause = Cause.OUT_OF_MEMORY if failure.kind == "memory" else Cause.CRASHED
            return Death(cause, failure.message, running_spans, input_at_fault=failure.kind == "input")
        origin = self._memory.progress.fault_origin[0]
        if status is None:
            return Death(
                Cause.CRASHED if origin == FaultOrigin.INSIDE else Cause.KILLED, "it is exiting", running_spans
            )
        if status == 0 and origin != FaultOrigin.INSIDE:  # a host that ignores SIGCHLD never learns the status
            return Death(Cause.KILLED, "it exited without reporting an error")
        if status >= 0:
            return Death(Cause.CRASHED, f"it exited with status {status}", running_spans)
        with self._memory.using_spares():
            if -status == signal.SIGKILL and oom_kill_count() > self._oom_kills[0]:
                return Death(Cause.OUT_OF_MEMORY, "the kernel killed it for lack of memory", running_spans)
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        if -status in FAULT_SIGNALS and origin != FaultOrigin.OUTSIDE:
            return Death(Cause.CRASHED, f"it died of {name}", running_spans)
        return Death(Cause.KILLED, f"it was sent {name}")

    def kill_stalled(self, timeout_s: float) -> Death:
        stopped = self.is_stopped
        self.kill()
        if stopped:
            return Death(Cause.STOPPED, f"another process kept it stopped for {timeout_s:g} s")
        page = self._memory.progress
        return Death(Cause.STALLED, f"it made no progress for {timeout_s:g} s", page.spans(), on_trial=page.on_trial)
