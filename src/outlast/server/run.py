"""Runs the server until a signal ends it."""

import contextlib
import dataclasses
import errno
import gc
import json
import logging
import os
import resource
import shlex
import socket
import ssl
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import uvicorn

from outlast.api import settings
from outlast.api.args import EngineArgs
from outlast.api.options import account_for_unused
from outlast.common import allocator, checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.common.state_folder import open_state_folder
from outlast.engine.core import Engine
from outlast.frontend.chat.template import read_chat_template
from outlast.frontend.replies import formats
from outlast.server.app import create_app
from outlast.server.draining import DrainingServer
from outlast.server.models import startup
from outlast.server.options import Listed, ServerOptions
from outlast.server.state import ServerState, open_database
from outlast.stored.database import Database

StartEngine: TypeAlias = Callable[[int, EngineArgs], contextlib.AbstractContextManager[Engine]]

_BACKLOG = 4096
_UPGRADE_ADVICE = ("Unsupported upgrade request", "No supported WebSocket library")
_FLUSH_S = 2  # for the last events of streams that outlasted the grace period
_QUESTION = "Why is the sky blue?"
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 100},
    ),
    "embed": ("/v1/embeddings", {"input": _QUESTION}),
    "score": ("/rerank", {"query": _QUESTION, "documents": ["Air scatters blue light.", "Grass is green."]}),
    "classify": ("/classify", {"input": _QUESTION}),
}


def serve(models: list[Listed], options: ServerOptions, start_engine: StartEngine | None = None) -> None:
    """`start_engine` is given the server's id, and is for a single model."""
    options, models = checked(options), list(map(checked_model, models))
    startup.check_names(models)
    _raise_descriptor_limit()
    folder = open_state_folder(state_dir) if (state_dir := models[0].args.state_dir) else None
    # Bound before the models load, so that a port in use is reported at once.
    bound = _bind_file(Path(options.uds)) if options.uds else _bind(options)
    with (
        bound as listener,
        contextlib.closing(open_database(folder, options)) as database,
        _started(models, options, database, start_engine, _server_id(listener)) as state,
    ):
        server = DrainingServer(_uvicorn_config(state), state)
        try:
            listener.listen(_BACKLOG)
        except OSError as error:  # another server bound the same port while this one was loading
            raise InvalidInputError(f"Cannot listen on port {options.port}: {error.strerror}.", "port") from None
        _filter_logs(options)
        _log_startup(state, listener)
        gc.freeze()
        allocator.unmap_large_blocks()  # such as request bodies
        server.run(sockets=[listener])
    if server.was_interrupted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _started(
    models: list[Listed], options: ServerOptions, database: Database, start_engine: StartEngine | None, server_id: int
) -> Iterator[ServerState]:
    if len(models) > 1:
        with startup.several_models(models, options, database) as state:
            yield state
        return
    [listed] = models
    if options.memory_budget_bytes:
        raise InvalidInputError(
            "memory_budget_bytes is for several models. --kv-cache-memory-bytes bounds one.", "memory_budget_bytes"
        )
    with start_engine(server_id, listed.args) if start_engine else Engine(settings.resolve(listed.args)) as engine:
        yield ServerState([startup.model_of(engine, listed)], options, database=database)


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
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else max(soft, 10240), hard))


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


def _uvicorn_config(state: ServerState) -> uvicorn.Config:
    options = state.options
    config = uvicorn.Config(
        create_app(state),
        backlog=_BACKLOG,
        http="h11",  # httptools drops the body of a request that offers an upgrade, as Java's client does
        h11_max_incomplete_event_size=options.h11_max_incomplete_event_size,
        ws="none",
        log_config=None,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        timeout_graceful_shutdown=_FLUSH_S,
        timeout_keep_alive=75,  # longer than clients' pools keep a connection, so that the client closes first
        ssl_keyfile=options.ssl_keyfile,
        ssl_certfile=options.ssl_certfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
        ssl_ciphers=options.ssl_ciphers or "DEFAULT",
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise InvalidInputError(f"The TLS key or certificate cannot be used: {error}.", "ssl_certfile") from None
    return config


def _filter_logs(options: ServerOptions) -> None:
    """Drops the access log of the excluded paths, and uvicorn's warnings about protocol upgrades that it declines."""
    paths = {path.strip() for path in options.disable_access_log_for_endpoints.split(",")}

    def is_wanted(record: logging.LogRecord) -> bool:
        return not (isinstance(record.args, tuple) and str(record.args[2]).partition("?")[0] in paths)

    logging.getLogger("uvicorn.access").addFilter(is_wanted)
    logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith(_UPGRADE_ADVICE))


def _log_startup(state: ServerState, listener: socket.socket) -> None:
    options, usable = state.options, [model for model in state.models if not state.error_of(model)] or state.models
    names = ", ".join(model.name for model in usable)
    if options.uds:
        logger.info("Serving %s at the Unix socket %s.", names, options.uds)
        return
    host, port = listener.getsockname()[:2]
    scheme = "https" if options.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    reach = " (this machine only; use --host 0.0.0.0 to serve others)" if options.host is None else ""
    chat = next((model for model in usable if "generate" in model.jobs), None)
    shown = chat or usable[0]
    path, body = _EXAMPLES[shown.jobs[0]]
    body = ({"model": shown.name} if state.loader else {}) | body
    logger.info(
        "Serving %s at %s%s. %s:\n\n  curl %s%s -H 'Content-Type: application/json' -d %s\n",
        *(names, url, reach, "Open it in a browser, or try" if chat else "Try"),
        *(url.replace("0.0.0.0", "127.0.0.1"), path, shlex.quote(json.dumps(body))),
    )
