"""The routes that a row in OpenAI's batch format may call, for `outlast batch` and the server's batches alike."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic

from outlast.common.errors import InvalidInputError
from outlast.jobs.answer import MAX_ROWS_WITH_URLS
from outlast.protocols.errors import invalid_body
from outlast.protocols.openai import chat, completions, responses
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.pooling import pairs, texts
from outlast.protocols.pooling.bodies import EmbeddingBody, InputBody, RerankBody, ScoreBody
from outlast.protocols.schemas import ChatBody, CompletionBody, ModelBody, read_json
from outlast.protocols.service import Caller, Hold, Job

_ROUTES: dict[str, tuple[type[ModelBody], Job, Callable[..., Awaitable[Any]]]] = {
    "/v1/chat/completions": (ChatBody, "generate", chat.create),
    "/v1/completions": (CompletionBody, "generate", completions.create),
    "/v1/responses": (ResponsesBody, "generate", responses.create),
    "/v1/embeddings": (EmbeddingBody, "embed", texts.embed),
    "/classify": (InputBody, "classify", texts.classify),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreBody, "score", pairs.score)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankBody, "score", pairs.rerank)),
}
URLS = tuple(_ROUTES)


class Router:
    def __init__(self, hold: Hold) -> None:
        self._hold, self._fetching = hold, asyncio.Semaphore(MAX_ROWS_WITH_URLS)

    async def reply(self, url: str, body: dict[str, Any], seed: int, caller: Caller) -> dict[str, Any]:
        """Returns the route's reply, or raises its error. `seed` names it, and samples it unless it has its own."""
        if body.get("stream"):
            raise InvalidInputError("stream must be false in a batch.", "stream")
        content = json.dumps(body | {"seed": seed} if body.get("seed") in (None, -1) else body).encode()
        kind, job, create = _ROUTES[url]
        try:
            request = kind.model_validate(read_json(content), from_attributes=True)  # as FastAPI does
        except pydantic.ValidationError as error:
            raise invalid_body(error.errors()) from None
        caller.request_id = f"{seed:016x}"
        async with self._fetching if b'"image' in content and b"://" in content else contextlib.nullcontext():
            with caller.cleanup:
                service = await self._hold(request.model, job, caller)
                return dict(json.loads(await create(service, caller, request)))


def token_counts(usage: dict[str, Any]) -> tuple[int, int, int, int]:
    """Reads any route's usage: the prompt's tokens, those that were cached, the answer's, and those of reasoning."""
    read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return (
        usage[f"{read}_tokens"],
        (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens", 0),
        usage.get(f"{written}_tokens", 0),
        (usage.get(f"{written}_tokens_details") or {}).get("reasoning_tokens", 0),
    )
