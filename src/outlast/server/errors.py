"""Turns every failure into an error body that the route's clients read."""

import reprlib
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.server.sending import Json

_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error", 503: "overloaded_error"}


class HttpError(HTTPException):
    def __init__(
        self, status: int, message: str, parameter: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.parameter = parameter


def error_body(error: Exception) -> dict[str, Any]:
    status, message, parameter = 500, str(error) or repr(error), getattr(error, "parameter", None)
    if isinstance(error, InvalidInputError):
        status = 400
    elif isinstance(error, EngineDeadError):
        status = 503
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, (message, parameter) = 400, _explain(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    printable = message.encode(errors="backslashreplace").decode()
    fields = {"message": printable, "type": kind, "param": parameter, "code": status}
    return {"error": fields, "object": "error", **fields}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    fields = error_body(error)["error"]
    return {"type": "error", "error": fields | {"type": _ANTHROPIC_TYPES.get(fields["code"], "invalid_request_error")}}


def is_anthropic(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"]


def error_response(error: Exception, scope: Scope) -> Json:
    body = anthropic_error_body(error) if is_anthropic(scope) else error_body(error)
    status = body["error"]["code"]
    return Json(
        body, status, {**(getattr(error, "headers", None) or {}), **({"Retry-After": "1"} if status == 503 else {})}
    )


def _explain(error: RequestValidationError) -> tuple[str, str | None]:
    # A union reports a failure for each of its forms. The one that got furthest is the one that was meant.
    errors = error.errors()
    alike = [each for each in errors if each["loc"][:2] == errors[0]["loc"][:2]]
    first = max(alike, key=lambda each: [part for part in each["loc"] if isinstance(part, int)])
    path = [
        str(part) for at, part in enumerate(first["loc"][1:]) if at == 0 or len(alike) == 1 or isinstance(part, int)
    ]
    if not path:
        return "The body must be a JSON object, sent with Content-Type: application/json.", None
    got = "" if first["type"] == "missing" else f", got {reprlib.repr(first['input'])}"
    return f"{'.'.join(path)}: {first['msg']}{got}.", path[0]
