"""The worker's life: build, report ready, then step until the engine goes away."""

import errno
import gc
import mmap
import select
import signal
import socket
import time
import traceback
from typing import Any

import msgspec

from outlast import _native
from outlast.common.channel import Channel
from outlast.common.errors import InvalidInputError
from outlast.common.messages import Commands, Failed, Loading, Report, WorkerConfig
from outlast.common.progress import FAULT_SIGNALS, ProgressPage
from outlast.worker import startup

_CONFIG = msgspec.msgpack.Decoder(WorkerConfig)
_COMMANDS = msgspec.msgpack.Decoder(Commands)


class _Link:
    """The worker's end of the channel. The engine always reads, so sending may wait."""

    def __init__(self, fd: int, progress: ProgressPage) -> None:
        self._channel = Channel(socket.socket(fileno=fd))
        self._progress = progress
        self._percent_loaded = 0

    def on_loaded(self, share: float) -> None:
        self._progress.advance()
        if (percent := int(100 * share)) > self._percent_loaded:
            self._percent_loaded = percent
            self.send(Loading(percent))

    def receive(self, decoder: msgspec.msgpack.Decoder[Any], *, wait: bool) -> Any:
        while (message := self._channel.take(decoder)) is None:
            if not self._await(select.POLLIN, wait=wait):
                return None
            self._read()
        return message

    def send(self, report: Report) -> None:
        self._channel.send(report)
        while self._channel.has_unsent:
            self._await(select.POLLIN | select.POLLOUT, wait=True)
            self._read()
            self._channel.flush()

    def _read(self) -> None:
        if not self._channel.fill():
            raise SystemExit
        self._progress.advance()

    def _await(self, events: int, *, wait: bool) -> bool:
        poller = select.poll()
        poller.register(self._channel.socket, events)
        return bool(poller.poll(None if wait else 0))


def run(socket_fd: int, progress_fd: int, weights_fd: int, cache_fd: int) -> None:
    """Returns only after a failure, which it has reported."""
    progress = ProgressPage(mmap.mmap(progress_fd, 0))
    for number in FAULT_SIGNALS:
        _native.note_origin_of(number, progress.fault_origin)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FAULT_SIGNALS)
    link = _Link(socket_fd, progress)
    try:
        parts = startup.build(link.receive(_CONFIG, wait=True), progress, weights_fd, cache_fd, link.on_loaded)
        gc.freeze()
        link.send(parts.ready)
        _step_forever(parts, link, progress)
    except InvalidInputError as error:
        link.send(Failed(str(error), "input"))
    except Exception as error:
        traceback.print_exc()
        no_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        link.send(Failed(f"{type(error).__name__}: {error}", "memory" if no_memory else "other"))


def _step_forever(parts: startup.Parts, link: _Link, progress: ProgressPage) -> None:
    scheduler, runner, _ = parts
    while True:
        commands = link.receive(_COMMANDS, wait=scheduler.is_idle)
        while commands is not None:
            scheduler.obey(commands)
            progress.advance()
            commands = link.receive(_COMMANDS, wait=False)
        started = time.monotonic()
        chunks, results = scheduler.plan(), []
        if chunks:
            progress.note([(sequence.id, start, end) for sequence, start, end in chunks])
            runner.forward(chunks)
            runner.sample()
            results = runner.collect()
        step = scheduler.commit(chunks, results)
        step.duration_s = time.monotonic() - started
        progress.note([])
        link.send(step)
