"""Turns every failure into an error body that the protocol's clients read."""

import reprlib
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from outlast.common.errors import EngineDeadError, InvalidInputError, OutlastError

_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error", 503: "overloaded_error"}


class StatusError(OutlastError):
    """An error that carries its own HTTP status code."""

    def __init__(
        self, status: int, message: str, parameter: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.headers = status, parameter, headers


def error_body(error: Exception) -> dict[str, Any]:
    status, message, parameter = 500, str(error) or repr(error), getattr(error, "parameter", None)
    if isinstance(error, InvalidInputError):
        status = 400
    elif isinstance(error, EngineDeadError):
        status = 503
    elif isinstance(error, StatusError):
        status = error.status
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    printable = message.encode(errors="backslashreplace").decode()
    fields = {"message": printable, "type": kind, "param": parameter, "code": status}
    return {"error": fields, "object": "error", **fields}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    fields = error_body(error)["error"]
    return {"type": "error", "error": fields | {"type": _ANTHROPIC_TYPES.get(fields["code"], "invalid_request_error")}}


def ollama_error_body(error: Exception) -> dict[str, Any]:
    fields = error_body(error)["error"]
    is_unknown_model = (fields["code"], fields["param"]) == (404, "model")  # which clients tell by these words
    return {"error": "model not found: " * is_unknown_model + fields["message"]}


def invalid_body(errors: Sequence[Mapping[str, Any]]) -> InvalidInputError:
    """Reduces pydantic's errors to one. A union fails once per member, and the member that got furthest is reported."""
    alike = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
    first = max(alike, key=lambda each: [part for part in each["loc"] if isinstance(part, int)])
    path = [str(part) for at, part in enumerate(first["loc"]) if at == 0 or len(alike) == 1 or isinstance(part, int)]
    if not path:
        return InvalidInputError("The body must be a JSON object, sent with Content-Type: application/json.")
    got = "" if first["type"] == "missing" else f", got {reprlib.repr(first['input'])}"
    return InvalidInputError(f"{'.'.join(path)}: {first['msg']}{got}.", path[0])
