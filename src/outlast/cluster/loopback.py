"""A patch to Ray Serve, whose replicas open a port on every interface even if the cluster is on loopback."""

import importlib
import inspect
import re

import ray

from outlast.common.errors import EngineDeadError

_INTERNALS, _LISTEN = "ray.serve._private.replica", "add_port_to_grpc_server"


def keep_serve_on_loopback() -> None:
    """Patches Serve before it opens the port. Raises if Ray's code no longer matches the patch."""
    try:
        internals = importlib.import_module(_INTERNALS)
        listen, source = getattr(internals, _LISTEN), inspect.getsource(internals)
    except (ImportError, AttributeError, OSError):
        source = ""
    if not re.search(rf'(?<![.\w]){_LISTEN}\(\s*[\w.]+,\s*"\[::\]:0"\s*\)', source):
        raise EngineDeadError(
            f"With Ray {ray.__version__}, a replica could listen on every interface, and this cluster is on loopback. "
            "Install the version of Ray that Outlast's `ray` extra asks for."
        )
    setattr(internals, _LISTEN, lambda server, address: listen(server, address.replace("[::]", "127.0.0.1")))
