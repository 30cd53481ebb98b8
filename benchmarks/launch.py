"""Starts a real Outlast server on loopback, for the benchmarks and the tests."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import httpx
import psutil

from outlast.frontend.grammar import sandboxed

SILENCE_S = 300  # longer than any workload's prefill, so a server that is silent for this long has hung


@dataclass
class Server:
    url: str
    process: psutil.Popen

    def worker(self) -> psutil.Process | None:
        for child in self.process.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if sandboxed.__name__ not in child.cmdline():
                    return child
        return None

    def replicas(self) -> list[psutil.Process]:
        return replicas_under(self.process)

    def metrics(self) -> dict[str, float]:
        """Returns each metric's value, summed over its labels."""
        totals: dict[str, float] = {}
        for line in httpx.get(f"{self.url}/metrics").text.splitlines():
            if not line.startswith("#"):
                name = line.partition("{")[0]
                totals[name] = totals.get(name, 0) + float(line.rpartition(" ")[2])
        return totals


def replicas_under(command: psutil.Process) -> list[psutil.Process]:
    """Finds the command's replica processes, which are the parents of its workers."""
    found = []
    for process in command.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "outlast.worker" in process.cmdline():
                found.append(process.parent())
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve_command(port: int, *arguments: object, command: tuple[str, ...] = ("serve",)) -> list[str]:
    return [sys.executable, "-m", "outlast", *command, *map(str, arguments), "--host=127.0.0.1", f"--port={port}"]


@contextlib.contextmanager
def launch(
    *arguments: object,
    command: tuple[str, ...] = ("serve",),
    under: tuple[str, ...] = (),
    log: IO[bytes] | int | None = subprocess.DEVNULL,
    **popen: Any,
) -> Iterator[Server]:
    port = free_port()
    words = serve_command(port, *arguments, command=command)
    process = psutil.Popen([*under, *words], stderr=log, **popen)
    try:
        while not _listens(port):
            if process.poll() is not None:
                raise RuntimeError(f"{' '.join(words)} exited with status {process.returncode}")
            time.sleep(0.005)
        yield Server(f"http://127.0.0.1:{port}", process)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
