"""The worker's main loop: load the model, report ready, then step until the engine disconnects."""

import gc
import mmap
import os
import select
import signal
import socket
import traceback
from typing import Any

import msgspec

from outlast import _native
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.channel import Channel
from outlast.common.ipc.messages import Commands, Failed, Loading, Report, Step, Vocabulary
from outlast.common.ipc.progress import FAULT_SIGNALS, ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.machine import is_out_of_memory
from outlast.worker import startup
from outlast.worker.disk.caches import DiskCaches
from outlast.worker.stepper import Stepper

_CONFIG = msgspec.msgpack.Decoder(WorkerConfig)
_COMMANDS = msgspec.msgpack.Decoder(Commands | Vocabulary)


class _Disconnected(BaseException):
    """The engine has no more to say."""


class _Link:
    """The worker's end of the channel. The engine always reads, so sending may block."""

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
            raise _Disconnected
        self._progress.advance()

    def _await(self, events: int, *, wait: bool) -> bool:
        poller = select.poll()
        poller.register(self._channel.socket, events)
        return bool(poller.poll(None if wait else 0))


def run(socket_fd: int, progress_fd: int, weights_fd: int, cache_fd: int, *draft_fds: int) -> None:
    """Runs the worker. Returns only after a failure, which it has reported to the engine."""
    progress = ProgressPage(mmap.mmap(progress_fd, 0))
    for number in FAULT_SIGNALS:
        _native.record_signal_origin(number, progress.fault_origin)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FAULT_SIGNALS)
    link, disk = _Link(socket_fd, progress), None
    try:
        config = link.receive(_CONFIG, wait=True)
        disk = DiskCaches(config.disk_cache) if config.disk_cache else None
        parts = startup.build(config, progress, weights_fd, cache_fd, link.on_loaded, draft_fds, disk)
        gc.freeze()
        link.send(parts.ready)
        if disk:
            disk.start_writing()
        _step_forever(parts, link, progress)
    except _Disconnected:
        if disk:
            disk.finish_writing()
        os._exit(0)
    except InvalidInputError as error:
        link.send(Failed(str(error), "input"))
    except Exception as error:
        if not progress.on_trial:  # the engine then says it in one line
            traceback.print_exc()
        link.send(Failed(f"{type(error).__name__}: {error}", "memory" if is_out_of_memory(error) else "other"))


def _step_forever(parts: startup.Parts, link: _Link, progress: ProgressPage) -> None:
    scheduler, runner, speculator, _ = parts

    def send(step: Step) -> None:
        step.load.kernel_seconds = runner.backend.take_kernel_seconds()
        link.send(step)

    overlaps = runner.backend.traits.overlaps
    stepper = Stepper(
        scheduler, runner, overlaps=overlaps, set_spans=progress.set_spans, send=send, speculator=speculator
    )
    runner.backend.take_kernel_seconds()  # discards the probe's kernel times
    while True:
        commands = link.receive(_COMMANDS, wait=stepper.is_idle)
        while commands is not None:
            if isinstance(commands, Vocabulary):
                runner.grammars.set_vocabulary(commands)
            else:
                scheduler.apply_commands(commands)
            progress.advance()
            commands = link.receive(_COMMANDS, wait=False)
        stepper.step()
