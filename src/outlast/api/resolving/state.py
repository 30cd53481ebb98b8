"""Reads the options for the state folder and its caches."""

import dataclasses
import os

from outlast.api.args import EngineArgs
from outlast.api.resolving.placement import BackendName
from outlast.common import checks
from outlast.common.disk_cache import DEFAULT_LIMIT_BYTES, DiskCache, open_disk_cache
from outlast.common.logs import warn_once
from outlast.common.state_folder import StateFolder, open_state_folder


def open_state(args: EngineArgs) -> tuple[StateFolder | None, DiskCache | None]:
    limit = DEFAULT_LIMIT_BYTES if args.disk_cache_bytes is None else args.disk_cache_bytes
    limit = checks.integer("disk_cache_bytes", limit, 0, 1 << 60)
    if args.state_dir is None:
        if args.disk_cache_bytes:
            warn_once("disk_cache_bytes is ignored: without state_dir, nothing is cached on disk.")
        return None, None
    if not (isinstance(args.state_dir, str | os.PathLike) and os.fspath(args.state_dir).strip()):
        checks.refuse("state_dir", "the path of a folder", args.state_dir)
    folder = open_state_folder(args.state_dir)
    return folder, open_disk_cache(folder, limit)


def without_state(args: EngineArgs) -> EngineArgs:
    """For a process that must leave the state folder to the server, since only one can have it."""
    return dataclasses.replace(args, state_dir=None, disk_cache_bytes=None)


def for_worker(cache: DiskCache | None, backend: BackendName, *, is_local: bool) -> DiskCache | None:
    """Returns the cache if the model's worker can use it. Only the native backend's bits are the same in every run."""
    if not (cache and cache.limit_bytes):
        return None
    if is_local and backend == "native":
        return cache
    where = "on replicas" if not is_local else "on a GPU" if backend == "cuda" else "on the torch backend"
    warn_once(f"A model {where} keeps neither its prefix cache nor its packed weights in state_dir.")
    return None
