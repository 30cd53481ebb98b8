"""Joins a Ray cluster, or starts one on this machine."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from outlast.common.errors import EngineDeadError, InvalidInputError

LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds every port to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code as this one
    "RAY_memory_monitor_refresh_ms": "0",  # the OOM killer takes a worker first, which costs less than a replica
}


@contextlib.contextmanager
def local_cluster(cpus: int) -> Iterator[str]:
    """Starts a cluster and yields its address. It has its own session, to outlive a SIGTERM to our process group."""
    command = [sys.executable, "-P", "-m", "outlast.cluster.local_node", str(cpus), tempfile.mkdtemp(prefix="ray-")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as node:
        assert node.stdout
        if not (address := node.stdout.readline().decode().strip()):
            raise EngineDeadError("Ray could not start on this machine. Its own error is above.")
        yield address


@contextlib.contextmanager
def connect(address: str | None, local_cpus: int) -> Iterator[None]:
    """Connects to a cluster, or starts one. Call this before importing Ray, which reads the environment once."""
    with contextlib.ExitStack() as stack:
        runtime_env = {}
        if address is None:
            os.environ.update(LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
            address = stack.enter_context(local_cluster(local_cpus))
            runtime_env = {"env_vars": {"HOME": str(Path.home())}}
        import ray

        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address=address, runtime_env=runtime_env, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InvalidInputError(f"The Ray cluster at {address} cannot be used: {error}", "ray_address") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has installed its own handler
        stack.callback(ray.shutdown)
        yield
