"""Runs the jobs of `sandboxed/` in processes with CPU and memory limits, so that a slow one harms no other request."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from outlast.common import environment
from outlast.common.errors import EngineGenerateError
from outlast.frontend.grammar import sandboxed

Job: TypeAlias = Literal["compile_grammar", "fit_schema", "validate_values", "validate_tags"]

_IDLE_S = 10  # after which a process gives its memory back. Starting one takes about 0.1 s.
_STUCK_S = 60
_AT_A_LIMIT = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)  # of time, stack or memory


class _Process:
    def __init__(self, variables: dict[str, str]) -> None:
        command, pipe = [sys.executable, "-P", "-m", sandboxed.__name__], subprocess.PIPE
        self.popen = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=variables, process_group=0
        )
        self._timer: threading.Timer | None = None

    def ask(self, line: bytes) -> bytes | None:
        """Returns the reply, or None if the process has died."""
        assert self.popen.stdin
        assert self.popen.stdout
        self.set_timer(_STUCK_S, self.popen.kill)
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(line)
            self.popen.stdin.flush()
        return reply if (reply := self.popen.stdout.readline()).endswith(b"\n") else None

    def set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(delay_s, action)
        self._timer.daemon = True
        self._timer.start()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        with contextlib.suppress(BrokenPipeError), self.popen:
            self.popen.kill()


class Sandbox:
    """Gives each concurrent job a process of its own, and keeps that for the next job. It is thread-safe."""

    def __init__(self) -> None:
        self._variables = environment.for_children()
        self._idle: list[_Process] = []  # shared without a lock: whoever removes a process owns it
        self._is_closed = False

    def run(self, job: Job, cpu_s: float, **arguments: Any) -> dict[str, str] | None:
        """Returns the job's result, or None if the job ran into a limit."""
        line = json.dumps([job, cpu_s, arguments]).encode() + b"\n"
        for is_retry in (False, True):  # something else may have killed the first process
            process, reply = self._take(fresh=is_retry), None
            try:
                reply = process.ask(line)
            finally:
                self._keep(process) if reply else process.close()
            if reply:
                result: dict[str, str] | None = json.loads(reply)
                return result
            if process.popen.returncode in _AT_A_LIMIT:
                return None
        raise EngineGenerateError(f"The process that checks grammars ended with status {process.popen.returncode}.")

    def close(self) -> None:
        self._is_closed = True
        for process in list(self._idle):
            self._retire(process)

    def _take(self, *, fresh: bool) -> _Process:
        with contextlib.suppress(IndexError):
            if not fresh:
                return self._idle.pop()
        try:
            return _Process(self._variables)
        except OSError as cause:
            raise EngineGenerateError.caused_by(cause, "The process that checks grammars could not start") from cause

    def _keep(self, process: _Process) -> None:
        process.set_timer(_IDLE_S, lambda: self._retire(process))
        self._idle.append(process)
        if self._is_closed:
            self._retire(process)

    def _retire(self, process: _Process) -> None:
        with contextlib.suppress(ValueError):  # a job has taken it
            self._idle.remove(process)
            process.close()
