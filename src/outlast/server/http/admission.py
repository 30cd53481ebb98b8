"""Admission control: backpressure on open requests, and aborting those whose client has left."""

import asyncio
import contextlib
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.common.machine import release_free_memory
from outlast.protocols.errors import StatusError
from outlast.protocols.service import Caller
from outlast.server.http.bodies import error_response, is_ollama, path_of
from outlast.server.http.guards import is_open_path
from outlast.server.state import CALLER, TENANT, ServerState

_BODY_TIMEOUT_S = 30
_LARGE_BODY_BYTES = 4 << 20
_CANCEL = re.compile(r"/v1/(responses|batches)/[^/]+/cancel")


class _Quota:
    """A limit that API keys share. Each key may always use its equal part, so that no key can starve the others."""

    def __init__(self, limit: int, keys: int, held: Counter[int]) -> None:
        self.limit, self._part, self.held = limit, math.ceil(limit / keys), held

    def has_room(self, tenant: int, more: int) -> bool:
        return self.held.total() + more <= self.limit or self.held[tenant] + more <= self._part


class Admission:
    """Limits the number and the bytes of open POST requests, and cancels a request whose client disconnects."""

    def __init__(self, app: ASGIApp, server: ServerState, on_full: Callable[[str], None]) -> None:
        self._app, self._server, self._on_full = app, server, on_full
        options = server.options
        keys = len(options.api_key or ()) or 1
        max_requests = options.max_num_queued_reqs or server.max_sequences + options.max_waiting_requests
        self._requests = _Quota(max_requests, keys, server.open_requests)
        self._bytes = _Quota(options.max_waiting_bytes, keys, Counter())
        self._entry_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or is_open_path(scope):
            return await self._app(scope, receive, send)
        if _CANCEL.fullmatch(path_of(scope)):  # which reads no body, and is what a full server needs
            return await self._app(scope, receive, send)
        body, fetched, tenant = bytearray(), 0, scope.get(TENANT, 0)

        def on_fetched(size: int) -> None:
            nonlocal fetched
            if len(body) + fetched + size > self._bytes.limit:
                message = f"The request's images are larger than the limit of {self._bytes.limit:,} bytes."
                raise StatusError(400, message)
            self._check_room(tenant, size)
            self._bytes.held[tenant] += size
            fetched += size

        def release() -> None:
            self._requests.held[tenant] -= 1
            self._bytes.held[tenant] -= len(body) + fetched
            if len(body) + fetched > _LARGE_BODY_BYTES:  # delayed until the last copy of the body is freed
                asyncio.get_running_loop().call_later(0.1, release_free_memory)

        scope[CALLER] = caller = Caller(tenant, Headers(scope=scope).get("x-request-id"), on_fetched)
        self._requests.held[tenant] += 1
        caller.cleanup.callback(release)  # a background response takes this over, and counts until it ends
        try:
            await self._read(tenant, scope, receive, body)
            await self._serve(scope, bytes(body), receive, send)
        except StatusError as refusal:
            await error_response(refusal, scope)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            caller.cleanup.close()

    async def _read(self, tenant: int, scope: Scope, receive: Receive, body: bytearray) -> None:
        self._server.check_open()
        if not self._requests.has_room(tenant, 0):
            self._reject("max_num_queued_reqs", f"{self._requests.limit:,} requests are open. Try again shortly.")
        limit = self._bytes.limit if path_of(scope) == "/v1/files" else self._server.options.body_limit
        self._check_size(tenant, int(Headers(scope=scope).get("content-length", 0)), limit, held=0)
        while True:
            try:
                async with asyncio.timeout(_BODY_TIMEOUT_S):
                    message = await receive()
            except TimeoutError:
                raise StatusError(408, f"No more of the body arrived for {_BODY_TIMEOUT_S} s.") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            part = message.get("body", b"")
            self._check_size(tenant, len(body) + len(part), limit, held=len(body))
            body += part
            self._bytes.held[tenant] += len(part)
            if not message.get("more_body"):
                return

    def _check_size(self, tenant: int, size: int, limit: int, *, held: int) -> None:
        if size > limit:
            raise StatusError(400, f"The body is larger than the limit of {limit:,} bytes.")
        self._check_room(tenant, size - held)

    def _check_room(self, tenant: int, more: int) -> None:
        if not self._bytes.has_room(tenant, more):
            self._reject("max_waiting_bytes", f"open requests may hold {self._bytes.limit:,} bytes. Try again.")

    def _reject(self, option: str, detail: str) -> None:
        self._on_full(option)
        raise StatusError(503, f"The server is full: {detail}")

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        if "content-type" not in headers or is_ollama(scope):  # Ollama's examples leave curl to call its JSON a form
            headers["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.get_running_loop().create_future()

        # Admits one request per event loop iteration, so that a burst cannot starve probes and streams.
        async with self._entry_lock:
            await asyncio.sleep(0)
        await _until_disconnect(self._app(scope, replay, send), receive)


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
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
