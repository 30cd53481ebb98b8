"""Middleware for the root path, request ids and API keys."""

import secrets
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.protocols.errors import StatusError, anthropic_error_body
from outlast.server import page
from outlast.server.http.bodies import Json, is_anthropic, path_of
from outlast.server.state import TENANT

OPEN_PATHS = frozenset({"/health", "/live", "/ping", "/ready", "/version", "/metrics", *page.PATHS})


def is_open_path(scope: Scope) -> bool:
    return path_of(scope) in OPEN_PATHS


class RootPath:
    """Serves paths with or without the prefix, since proxies differ in whether they strip it."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            has_prefix = scope["path"].startswith(f"{self._prefix}/")
            scope.update(root_path=self._prefix, path=scope["path"] if has_prefix else self._prefix + scope["path"])
        await self._app(scope, receive, send)


class RequestIds:
    """Echoes X-Request-Id. A missing id is added to the request itself, so that the response's body has it too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = MutableHeaders(scope=scope).setdefault("x-request-id", uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        await self._app(scope, receive, send_with_id)


class RequireKey:
    """Requires an API key on all but `OPEN_PATHS`, so a new route is guarded without being listed."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope.get("method") == "OPTIONS" or is_open_path(scope)
        scope[TENANT] = 0 if is_open else self._key_number(Headers(scope=scope))
        app = self._app
        if not (is_open or scope[TENANT]):
            cause = "Unauthorized"
            body = anthropic_error_body(StatusError(401, cause)) if is_anthropic(scope) else {"error": cause}
            app = Json(body, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _key_number(self, headers: Headers) -> int:
        """Returns the number of the request's API key, from 1, or 0 if it has no valid key."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        pairs = ((number, key, each) for number, key in enumerate(self._keys, 1) for each in given)
        return max(number * secrets.compare_digest(each.encode("latin-1"), key) for number, key, each in pairs)
