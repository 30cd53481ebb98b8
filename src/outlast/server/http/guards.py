"""What stands before the routes: the API key, and limits on what may be open at once."""

import asyncio
import contextlib
import math
import secrets
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.common.allocator import release_free_memory
from outlast.protocols.errors import StatusError, anthropic_error_body
from outlast.protocols.service import Caller
from outlast.server import page
from outlast.server.http.bodies import Json, error_response, is_anthropic
from outlast.server.options import ServerOptions
from outlast.server.state import CALLER

OPEN_PATHS = frozenset({"/health", "/live", "/ping", "/ready", "/version", "/metrics", *page.PATHS})
TENANT = "outlast.tenant"  # in a scope: the number of its API key, from 1
_BODY_SILENCE_S = 30
_LARGE_BODY_BYTES = 4 << 20


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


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
    """Returns X-Request-Id. A request without one is given one, so that the id in its reply's body is the same."""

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
    """Denies by default, so a new route is guarded without being listed."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope.get("method") == "OPTIONS" or _route_path(scope) in OPEN_PATHS
        scope[TENANT] = 0 if is_open else self._key_number(Headers(scope=scope))
        app = self._app if is_open or scope[TENANT] else self._refusal(scope)
        await app(scope, receive, send)

    @staticmethod
    def _refusal(scope: Scope) -> Json:
        cause = "Unauthorized"
        body = anthropic_error_body(StatusError(401, cause)) if is_anthropic(scope) else {"error": cause}
        return Json(body, 401, {"WWW-Authenticate": "Bearer"})

    def _key_number(self, headers: Headers) -> int:
        """0 for none."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        pairs = ((number, key, each) for number, key in enumerate(self._keys, 1) for each in given)
        return max(number * secrets.compare_digest(each.encode("latin-1"), key) for number, key, each in pairs)


class _Allowance:
    """A limit that API keys share. One that has not had its even part gets it, so no key can shut the others out."""

    def __init__(self, limit: int, keys: int) -> None:
        self.limit, self._part = limit, math.ceil(limit / keys)
        self.held: Counter[int] = Counter()

    def has_room(self, tenant: int, more: int) -> bool:
        return self.held.total() + more <= self.limit or self.held[tenant] + more <= self._part


class Admission:
    """Bounds the open POST requests and their bodies, and cancels one whose client hangs up."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        max_sequences: int,
        check_open: Callable[[], None],
        on_full: Callable[[str], None],
    ) -> None:
        self._app, self._check_open, self._on_full = app, check_open, on_full
        keys = len(options.api_key or ()) or 1
        self._requests = _Allowance(options.max_num_queued_reqs or max_sequences + options.max_waiting_requests, keys)
        self._bytes = _Allowance(options.max_waiting_bytes, keys)
        self._max_body_bytes = min(options.max_body_bytes, options.max_waiting_bytes)
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or _route_path(scope) in OPEN_PATHS:
            return await self._app(scope, receive, send)
        body, fetched, tenant = bytearray(), 0, scope.get(TENANT, 0)

        def hold(size: int) -> None:
            nonlocal fetched
            if len(body) + fetched + size > self._bytes.limit:
                raise StatusError(
                    400, f"The request's images are larger than the limit of {self._bytes.limit:,} bytes."
                )
            self._check_room(tenant, size)
            self._bytes.held[tenant] += size
            fetched += size

        scope[CALLER] = caller = Caller(tenant, Headers(scope=scope).get("x-request-id"), hold)
        self._requests.held[tenant] += 1
        try:
            await self._read(tenant, scope, receive, body)
            await self._serve(scope, bytes(body), receive, send)
        except StatusError as refusal:
            await error_response(refusal, scope)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            caller.cleanup.close()
            self._requests.held[tenant] -= 1
            self._bytes.held[tenant] -= len(body) + fetched
            if len(body) + fetched > _LARGE_BODY_BYTES:  # once its last copy has gone too
                asyncio.get_running_loop().call_later(0.1, release_free_memory)

    async def _read(self, tenant: int, scope: Scope, receive: Receive, body: bytearray) -> None:
        self._check_open()
        if not self._requests.has_room(tenant, 0):
            self._on_full("max_num_queued_reqs")
            raise StatusError(
                503, f"The server is full: {self._requests.limit:,} requests are open. Try again shortly."
            )
        self._check_size(tenant, int(Headers(scope=scope).get("content-length", 0)), held=0)
        while True:
            try:
                async with asyncio.timeout(_BODY_SILENCE_S):
                    message = await receive()
            except TimeoutError:
                raise StatusError(408, f"No more of the body arrived for {_BODY_SILENCE_S} s.") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            part = message.get("body", b"")
            self._check_size(tenant, len(body) + len(part), held=len(body))
            body += part
            self._bytes.held[tenant] += len(part)
            if not message.get("more_body"):
                return

    def _check_size(self, tenant: int, size: int, *, held: int) -> None:
        if size > self._max_body_bytes:
            raise StatusError(400, f"The body is larger than the limit of {self._max_body_bytes:,} bytes.")
        self._check_room(tenant, size - held)

    def _check_room(self, tenant: int, more: int) -> None:
        if not self._bytes.has_room(tenant, more):
            self._on_full("max_waiting_bytes")
            raise StatusError(
                503, f"The server is full: open requests may hold {self._bytes.limit:,} bytes. Try again."
            )

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope).setdefault("content-type", "application/json")
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.get_running_loop().create_future()

        # A burst enters one request for each turn of the loop, so that probes and streams get theirs.
        async with self._turnstile:
            await asyncio.sleep(0)
        await _until_hang_up(self._app(scope, replay, send), receive)


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as cutoff:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                cutoff.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
