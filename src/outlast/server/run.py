"""Starts the server: checks its options, binds its socket and starts its engine."""

import contextlib
import dataclasses
import errno
import gc
import os
import resource
import socket
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import uvicorn

from outlast.api.args import EngineArgs
from outlast.api.options import account_for_unused
from outlast.api.resolving import settings
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.garbage import collector_paused
from outlast.common.state_folder import open_state_folder
from outlast.engine.core import Engine
from outlast.frontend.chat.template import read_chat_template
from outlast.frontend.replies import formats
from outlast.server.database import open_database
from outlast.server.options import Listed, ServerOptions
from outlast.stored.database import Database

StartEngine: TypeAlias = Callable[[int, EngineArgs], contextlib.AbstractContextManager[Engine]]


def serve(models: list[Listed], options: ServerOptions, start_engine: StartEngine | None = None) -> None:
    """`start_engine` is given the server's id, and is for a single model."""
    options, models = checked(options), list(map(checked_model, models))
    if len(models) == 1 and options.memory_budget_bytes:
        raise InvalidInputError(
            "memory_budget_bytes is for several models. --kv-cache-memory-bytes bounds one.", "memory_budget_bytes"
        )
    _raise_descriptor_limit()
    folder = open_state_folder(state_dir) if (state_dir := models[0].args.state_dir) else None
    with (
        # Bound before the models load, so that a port in use is reported at once.
        _bind_file(Path(options.uds)) if options.uds else _bind(options) as listener,
        contextlib.closing(open_database(folder, options)) as database,
        _only_engine(models, start_engine or _local_engine, _server_id(listener)) as engine,
    ):
        _import_listen()(listener, models, options, database, engine)


def _only_engine(
    models: list[Listed], start_engine: StartEngine, server_id: int
) -> contextlib.AbstractContextManager[Engine | None]:
    return start_engine(server_id, models[0].args) if len(models) == 1 else contextlib.nullcontext()


def _local_engine(server_id: int, args: EngineArgs) -> Engine:
    with collector_paused():
        return Engine(settings.resolve(args), meanwhile=_import_listen)


def _import_listen() -> Callable[[socket.socket, list[Listed], ServerOptions, Database, Engine | None], None]:
    """FastAPI and the routes take 0.3 s to import, so the worker is started first."""
    with collector_paused():
        from outlast.server.listening import listen

        gc.freeze()  # or its next run would go through all that has been imported
    return listen


def checked_model(listed: Listed) -> Listed:
    """Validates a model's options. Returns a copy with the chat template loaded."""
    args, options = listed
    account_for_unused(options)
    checks.one_of("tool_call_parser", options.tool_call_parser, (None, *formats.BY_NAME))
    return Listed(args, dataclasses.replace(options, chat_template=read_chat_template(options.chat_template)))


def checked(options: ServerOptions) -> ServerOptions:
    """Validates the server's own options. Returns a copy with VLLM_API_KEY applied."""
    account_for_unused(options)
    checks.integer("port", options.port, 0, 65535)
    checks.number("shutdown_timeout", options.shutdown_timeout, 0)
    checks.integer("max_waiting_requests", options.max_waiting_requests, 0)
    if options.max_num_queued_reqs is not None:
        checks.integer("max_num_queued_reqs", options.max_num_queued_reqs, 1)
    checks.one_of("uvicorn_log_level", options.uvicorn_log_level, tuple(uvicorn.config.LOG_LEVELS))
    checks.number("max_load_wait", options.max_load_wait, 0, low_allowed=False)
    checks.number("retention_days", options.retention_days, 0, 36500, low_allowed=False)
    if options.max_stored_bytes is not None:
        checks.integer("max_stored_bytes", options.max_stored_bytes, 1, 1 << 60)
    if options.memory_budget_bytes is not None:
        checks.integer("memory_budget_bytes", options.memory_budget_bytes, 1, 1 << 60)
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        for each in checks.listed(name, getattr(options, name) or []):  # a string would match any part of itself
            checks.text(name, each)
    for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
        if getattr(options, name) and not options.ssl_certfile:
            raise InvalidInputError(f"{name} needs ssl_certfile, or the server would speak plain HTTP.", name)
    if options.api_key is None and (key := os.environ.get("VLLM_API_KEY")) is not None:
        if not key.strip():
            raise InvalidInputError("VLLM_API_KEY is empty. Give it a key, or unset it to serve anyone.", "api_key")
        options = dataclasses.replace(options, api_key=[key.strip()])  # a secret's file often ends with a newline
    return options


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard  # macOS may refuse more, and starts at 256
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _bind(options: ServerOptions) -> socket.socket:
    host = "127.0.0.1" if options.host is None else options.host
    # With the protocol named, asyncio turns off Nagle's algorithm on each connection.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, options.port))
    except OSError as error:
        listener.close()
        raise InvalidInputError(f"Cannot listen on {host}:{options.port}: {error.strerror}.", "port") from None
    return listener


@contextlib.contextmanager
def _bind_file(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as probe:
        try:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # left by a killed server
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            raise InvalidInputError(f"Cannot listen on {path}: {error.strerror or error}.", "uds") from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _server_id(listener: socket.socket) -> int:
    """A number that is unique to this server on its machine: the port, or a hash of the Unix socket's path."""
    name = listener.getsockname()
    return zlib.crc32(os.fsencode(os.path.abspath(name))) if isinstance(name, str) else int(name[1])
