"""Answers rows in OpenAI's batch format, with the same protocol code as the server."""

import json
from typing import Any

from outlast.common import checks
from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.logs import warn_once
from outlast.engine.core import Engine
from outlast.frontend.replies import formats
from outlast.frontend.structured import REQUEST_CONSTRAINT_FIELDS
from outlast.jobs.answer import Answer
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row, json_line
from outlast.jobs.routes import URLS, Router, token_counts
from outlast.protocols.errors import StatusError, error_body
from outlast.protocols.service import Caller, Job, Service


class RequestHandler:
    def __init__(self, engine: Engine, options: BatchOptions, names: str | list[str] | None) -> None:
        """`names` are the served model names. Without them, the job's model answers requests for any model."""
        for name in ("system_prompt", "prompt_column", "ignore_columns", "raw_prompts"):
            if getattr(options, name):
                raise InvalidInputError(f"{name} does not apply to OpenAI's batch format.", name)
        checks.one_of("tool_call_parser", options.tool_call_parser, (None, *formats.BY_NAME))
        self._service = Service(engine, options, names, reports_cache=True)
        self._defaults, self._takes_any_model = options.sampling() | options.pooling(), not names
        self._router = Router(self._hold)

    async def answer(self, row: Row, seed: int) -> Answer:
        checks.text("custom_id", row.columns.get("custom_id"))
        checks.one_of("method", str(row.columns.get("method", "POST")).upper(), ("POST",))
        url, request = checks.one_of("url", row.columns.get("url"), URLS), self._body(row)
        try:
            body = await self._router.reply(url, request, seed, Caller())
        except (InvalidInputError, EngineGenerateError, StatusError) as error:
            return _refusal(row, seed, error)
        usage = body["usage"]
        prompt_tokens, cached_tokens, completion_tokens, _ = token_counts(usage)
        usage.pop("prompt_tokens_details", None)  # cached tokens are not written: they would differ after a resume
        if "input_tokens_details" in usage:
            usage["input_tokens_details"]["cached_tokens"] = 0
        return Answer(_line(row, seed, 200, body, None), None, prompt_tokens, cached_tokens, completion_tokens)

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(_line(row, seed, 400, None, error_body(InvalidInputError(message))), message)

    async def _hold(self, name: str | None, job: Job, caller: Caller) -> Service:
        return self._service

    def _body(self, row: Row) -> dict[str, Any]:
        given = checks.mapping("body", row.columns.get("body"))
        own = {name: value for name, value in given.items() if value is not None}
        body = self._defaults | own
        if "structured_outputs" not in own and own.keys() & REQUEST_CONSTRAINT_FIELDS:
            body.pop("structured_outputs", None)
        if self._takes_any_model and body.pop("model", None) not in (None, *self._service.names):
            warn_once(f"Requests name another model. {self._service.names[0]} answers them.")
        return body


def _refusal(row: Row, seed: int, error: Exception) -> Answer:
    body = error_body(error)
    body["message"] = body["error"]["message"] = f"{row.place}: {body['message']}"
    return Answer(_line(row, seed, body["code"], None, body), body["message"])


def _line(row: Row, seed: int, status: int, body: object, error: object) -> bytes:
    fields = {
        "id": f"vllm-{seed:016x}",
        "custom_id": row.columns.get("custom_id"),
        "response": {"status_code": status, "request_id": f"vllm-batch-{seed:016x}", "body": body},
        "error": error,
    }
    return json_line(json.dumps(fields, ensure_ascii=False))
