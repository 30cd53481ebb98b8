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

import uvicorn

from outlast.api import settings
from outlast.api.args import EngineArgs
from outlast.api.options import account_for_unused
from outlast.common import allocator, checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.engine.core import Engine
from outlast.frontend.chat.template import read_chat_template
from outlast.frontend.replies import formats
from outlast.server.app import create_app
from outlast.server.draining import DrainingServer
from outlast.server.ops.adapters import parse_module
from outlast.server.options import ServerOptions
from outlast.server.state import ServerState

_BACKLOG = 4096
_UPGRADE_ADVICE = ("Unsupported upgrade request", "No supported WebSocket library")
_FLUSH_S = 2  # for the last events of streams that outlasted the grace period


def serve(
    engine_args: EngineArgs,
    options: ServerOptions,
    start_engine: Callable[[int, EngineArgs], contextlib.AbstractContextManager[Engine]] | None = None,
) -> None:
    options = checked(options)
    modules = list(map(parse_module, options.lora_modules or ()))
    engine_args = dataclasses.replace(engine_args, enable_lora=engine_args.enable_lora or bool(modules))
    _raise_descriptor_limit()
    # Bound before the model loads, so that a port in use is reported at once.
    bound = _bind_file(Path(options.uds)) if options.uds else _bind(options)
    start_engine = start_engine or (lambda address, args: Engine(settings.resolve(args)))
    with bound as listener, start_engine(_server_id(listener), engine_args) as engine:
        service = ServerState(engine, options, engine_args.served_model_name)
        for name, path in modules:
            service.add_adapter(name, path)
        server = DrainingServer(_uvicorn_config(service), service)
        try:
            listener.listen(_BACKLOG)
        except OSError as error:  # another server bound the same port while this one was loading
            raise InvalidInputError(f"Cannot listen on port {options.port}: {error.strerror}.", "port") from None
        _filter_logs(options)
        _log_startup(service, listener)
        gc.freeze()
        allocator.unmap_large_blocks()  # such as request bodies
        server.run(sockets=[listener])
    if server.was_interrupted:
        raise KeyboardInterrupt


def checked(options: ServerOptions) -> ServerOptions:
    """Validates the options. Returns a copy with the chat template loaded and VLLM_API_KEY applied."""
    account_for_unused(options)
    checks.integer("port", options.port, 0, 65535)
    checks.number("shutdown_timeout", options.shutdown_timeout, 0)
    checks.integer("max_waiting_requests", options.max_waiting_requests, 0)
    if options.max_num_queued_reqs is not None:
        checks.integer("max_num_queued_reqs", options.max_num_queued_reqs, 1)
    checks.one_of("uvicorn_log_level", options.uvicorn_log_level, tuple(uvicorn.config.LOG_LEVELS))
    checks.one_of("tool_call_parser", options.tool_call_parser, (None, *formats.BY_NAME))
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
    return dataclasses.replace(options, chat_template=read_chat_template(options.chat_template))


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


def _uvicorn_config(service: ServerState) -> uvicorn.Config:
    options = service.options
    config = uvicorn.Config(
        create_app(service),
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


def _log_startup(service: ServerState, listener: socket.socket) -> None:
    if service.options.uds:
        logger.info("Serving %s at the Unix socket %s.", service.names[0], service.options.uds)
        return
    host, port = listener.getsockname()[:2]
    scheme = "https" if service.options.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    reach = " (this machine only; use --host 0.0.0.0 to serve others)" if service.options.host is None else ""
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0, "max_tokens": 100}
    logger.info(
        "Serving %s at %s%s. Open it in a browser, or try:\n\n"
        "  curl %s/v1/chat/completions -H 'Content-Type: application/json' -d %s\n",
        *(service.names[0], url, reach, url.replace("0.0.0.0", "127.0.0.1"), shlex.quote(json.dumps(body))),
    )
