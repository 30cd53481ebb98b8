"""Answers HTTP on a bound socket until a signal ends the server."""

import contextlib
import gc
import json
import logging
import shlex
import socket
import ssl
from typing import Any

import uvicorn

from outlast.common import machine
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.engine.core import Engine
from outlast.server import page
from outlast.server.app import create_app
from outlast.server.draining import DrainingServer
from outlast.server.models import startup
from outlast.server.options import Listed, ServerOptions
from outlast.server.state import ServerState
from outlast.stored.database import Database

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


def listen(
    listener: socket.socket, models: list[Listed], options: ServerOptions, database: Database, engine: Engine | None
) -> None:
    """`engine` is that of a single model. Several models are started here."""
    with _state(models, options, database, engine) as state:
        server = DrainingServer(_uvicorn_config(state), state)
        try:
            listener.listen(_BACKLOG)
        except OSError as error:  # another server bound the same port while this one was loading
            raise InvalidInputError(f"Cannot listen on port {options.port}: {error.strerror}.", "port") from None
        _filter_logs(options)
        _log_startup(state, listener)
        gc.freeze()
        machine.unmap_large_blocks()  # such as request bodies
        server.run(sockets=[listener])
    if server.was_interrupted:
        raise KeyboardInterrupt


def _state(
    models: list[Listed], options: ServerOptions, database: Database, engine: Engine | None
) -> contextlib.AbstractContextManager[ServerState]:
    if engine:
        return contextlib.nullcontext(ServerState([startup.model_of(engine, models[0])], options, database=database))
    startup.check_names(models)
    return startup.several_models(models, options, database)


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
    """Drops the access log of excluded paths and of the page's routine, and warnings about declined upgrades."""
    paths = {path.strip() for path in options.disable_access_log_for_endpoints.split(",")}
    roots = "", (options.root_path or "").rstrip("/")
    routine = {root + target for root in roots for target in ("/metrics?from=page", *page.PATHS) if target != "/"}

    def is_wanted(record: logging.LogRecord) -> bool:
        match record.args:
            case (_, _, str(target), _, status):
                return not (target.partition("?")[0] in paths or (target in routine and status in (200, 304)))
        return True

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
