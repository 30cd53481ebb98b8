"""Reads JSON bodies, and sends JSON, event streams and errors."""

from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from outlast.common.errors import InvalidInputError
from outlast.protocols.errors import StatusError, anthropic_error_body, error_body, invalid_body, ollama_error_body
from outlast.protocols.generation import ResponseBody
from outlast.protocols.schemas import read_json


class _BoundedJsonRequest(Request):
    async def json(self) -> Any:
        try:
            return read_json(await self.body())
        except InvalidInputError as error:
            raise HTTPException(400, str(error)) from None  # FastAPI would hide the message of any other error


class BoundedJsonRoute(APIRoute):
    """A route whose body is parsed by `read_json`, with its limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedJsonRequest(request.scope, request.receive))

        return handle_bounded


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class _EventStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # `Admission` already listens for a disconnect


def response_of(body: ResponseBody, stream_type: str = "text/event-stream") -> Response:
    if isinstance(body, bytes):
        return Response(body, media_type="application/json")
    return _EventStream(body, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=stream_type)


def path_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def is_anthropic(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"]


def is_ollama(scope: Scope) -> bool:
    return path_of(scope).startswith("/api/")


def error_response(error: Exception, scope: Scope) -> Json:
    headers = dict(getattr(error, "headers", None) or {})
    if isinstance(error, HTTPException):
        error = StatusError(error.status_code, error.detail)
    elif isinstance(error, RequestValidationError):
        error = invalid_body([each | {"loc": each["loc"][1:]} for each in error.errors()])
    body_of = ollama_error_body if is_ollama(scope) else anthropic_error_body if is_anthropic(scope) else error_body
    status = error_body(error)["code"]
    return Json(body_of(error), status, headers | ({"Retry-After": "1"} if status == 503 else {}))
