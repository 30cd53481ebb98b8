"""Answers rows in OpenAI's batch format, with the same protocol code as the server."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic

from outlast.common import checks
from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.logs import warn_once
from outlast.engine.core import Engine
from outlast.frontend.replies import formats
from outlast.frontend.structured import REQUEST_CONSTRAINT_FIELDS
from outlast.jobs.answer import MAX_ROWS_WITH_URLS, Answer
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row, json_line
from outlast.protocols.errors import StatusError, error_body, invalid_body
from outlast.protocols.openai import chat, completions
from outlast.protocols.pooling import pairs, texts
from outlast.protocols.pooling.bodies import EmbeddingBody, InputBody, RerankBody, ScoreBody
from outlast.protocols.schemas import ChatBody, CompletionBody, read_json
from outlast.protocols.service import Caller, Service

_ROUTES: dict[str, tuple[type[pydantic.BaseModel], Callable[..., Awaitable[Any]]]] = {
    "/v1/chat/completions": (ChatBody, chat.create),
    "/v1/completions": (CompletionBody, completions.create),
    "/v1/embeddings": (EmbeddingBody, texts.embed),
    "/classify": (InputBody, texts.classify),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreBody, pairs.score)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankBody, pairs.rerank)),
}


class RequestHandler:
    def __init__(self, engine: Engine, options: BatchOptions, names: str | list[str] | None) -> None:
        """`names` are the served model names. Without them, the job's model answers requests for any model."""
        for name in ("system_prompt", "prompt_column", "ignore_columns", "raw_prompts"):
            if getattr(options, name):
                raise InvalidInputError(f"{name} does not apply to OpenAI's batch format.", name)
        checks.one_of("tool_call_parser", options.tool_call_parser, (None, *formats.BY_NAME))
        self._service = Service(engine, options, names, reports_cache=True)
        self._defaults, self._takes_any_model = options.sampling() | options.pooling(), not names
        self._fetching = asyncio.Semaphore(MAX_ROWS_WITH_URLS)

    async def answer(self, row: Row, seed: int) -> Answer:
        checks.text("custom_id", row.columns.get("custom_id"))
        checks.one_of("method", str(row.columns.get("method", "POST")).upper(), ("POST",))
        kind, create = _ROUTES[checks.one_of("url", row.columns.get("url"), tuple(_ROUTES))]
        content, caller = json.dumps(self._body(row, seed)).encode(), Caller(request_id=f"{seed:016x}")
        try:
            request = kind.model_validate(read_json(content), from_attributes=True)  # as FastAPI does
            async with self._fetching if b'"image' in content and b"://" in content else contextlib.nullcontext():
                with caller.cleanup:
                    body = json.loads(await create(self._service, caller, request))
        except pydantic.ValidationError as error:
            return _refusal(row, seed, invalid_body(error.errors()))
        except (InvalidInputError, EngineGenerateError, StatusError) as error:
            return _refusal(row, seed, error)
        usage = body["usage"]
        details = usage.pop("prompt_tokens_details", {})  # not written: it would differ after a resume
        line = _line(row, seed, 200, body, None)
        return Answer(
            line, None, usage["prompt_tokens"], details.get("cached_tokens", 0), usage.get("completion_tokens", 0)
        )

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(_line(row, seed, 400, None, error_body(InvalidInputError(message))), message)

    def _body(self, row: Row, seed: int) -> dict[str, Any]:
        given = checks.mapping("body", row.columns.get("body"))
        own = {name: value for name, value in given.items() if value is not None}
        body = {"seed": seed} | self._defaults | own
        if "structured_outputs" not in own and own.keys() & REQUEST_CONSTRAINT_FIELDS:
            body.pop("structured_outputs", None)
        if body.get("stream"):
            raise InvalidInputError("stream must be false in a batch.", "stream")
        if body["seed"] == -1:
            body["seed"] = seed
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
