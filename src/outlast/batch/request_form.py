"""Answers rows in OpenAI's batch format. The server's own routes do that, called in this process."""

import json
from typing import Any

import httpx

from outlast.batch.answer import Answer
from outlast.batch.options import BatchOptions
from outlast.batch.row import MAX_ROW_CHARACTERS, Row, json_line
from outlast.common import checks
from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.common.logs import warn_once
from outlast.common.structured import REQUEST_CONSTRAINT_FIELDS
from outlast.engine.core import Engine
from outlast.replies import formats
from outlast.server.app import create_app
from outlast.server.errors import error_body
from outlast.server.options import ServerOptions
from outlast.server.service import Service

_ROUTES = ("/v1/chat/completions", "/v1/completions")


class RequestForm:
    def __init__(self, engine: Engine, options: BatchOptions, names: str | list[str] | None) -> None:
        """With `names`, a request must ask for one of them. Otherwise the job's model stands in for any."""
        for name in ("system_prompt", "prompt_column", "ignore_columns", "raw_prompts"):
            if getattr(options, name):
                raise InvalidInputError(f"{name} does not apply to OpenAI's batch format.", name)
        checks.one_of("tool_call_parser", options.tool_call_parser, (None, *formats.BY_NAME))
        self._service = Service(
            engine,
            ServerOptions(
                **options.for_routes(),
                enable_prompt_tokens_details=True,
                chat_template=options.chat_template,
                max_waiting_requests=1 << 20,  # the job has its own bound
                max_waiting_bytes=2 << 30,
                max_body_bytes=6 * MAX_ROW_CHARACTERS,
            ),
            names,
        )
        self._routes = httpx.ASGITransport(create_app(self._service))
        self._sampling, self._takes_any_model = options.sampling(), not names

    async def answer(self, row: Row, seed: int) -> Answer:
        checks.text("custom_id", row.columns.get("custom_id"))
        checks.one_of("method", str(row.columns.get("method", "POST")).upper(), ("POST",))
        route = checks.one_of("url", row.columns.get("url"), _ROUTES)
        headers = {"Content-Type": "application/json", "X-Request-Id": f"{seed:016x}"}
        content = json.dumps(self._body(row, seed))
        request = httpx.Request("POST", f"http://localhost{route}", headers=headers, content=content)
        reply = await self._routes.handle_async_request(request)
        body = json.loads(await reply.aread())
        if reply.is_success:
            usage = body["usage"]
            cached = usage.pop("prompt_tokens_details")["cached_tokens"]  # which a resumed run would not repeat
            line = _line(row, seed, reply.status_code, body, None)
            return Answer(line, None, usage["prompt_tokens"], cached, usage["completion_tokens"])
        if body["code"] == 503:
            raise EngineDeadError(body["message"])
        body["message"] = body["error"]["message"] = f"{row.place}: {body['message']}"
        return Answer(_line(row, seed, reply.status_code, None, body), body["message"])

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(_line(row, seed, 400, None, error_body(InvalidInputError(message))), message)

    def _body(self, row: Row, seed: int) -> dict[str, Any]:
        given = checks.mapping("body", row.columns.get("body"))
        own = {name: value for name, value in given.items() if value is not None}
        body = {"seed": seed} | self._sampling | own
        if "structured_outputs" not in own and own.keys() & REQUEST_CONSTRAINT_FIELDS:
            body.pop("structured_outputs", None)
        if body.get("stream"):
            raise InvalidInputError("stream must be false in a batch.", "stream")
        if body["seed"] == -1:
            body["seed"] = seed
        if self._takes_any_model and body.pop("model", None) not in (None, *self._service.names):
            warn_once(f"Requests name another model. {self._service.names[0]} answers them.")
        return body


def _line(row: Row, seed: int, status: int, body: object, error: object) -> bytes:
    fields = {
        "id": f"vllm-{seed:016x}",
        "custom_id": row.columns.get("custom_id"),
        "response": {"status_code": status, "request_id": f"vllm-batch-{seed:016x}", "body": body},
        "error": error,
    }
    return json_line(json.dumps(fields, ensure_ascii=False))
