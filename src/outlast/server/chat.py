"""POST /v1/chat/completions."""

import asyncio
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.chat import role_and_text
from outlast.inputs.prompts import Prompt
from outlast.outputs.types import CompletionOutput, RequestOutput
from outlast.server.generation import Generation
from outlast.server.guards import BoundedJsonRoute
from outlast.server.logprobs import LogprobWriter
from outlast.server.schemas import ChatBody
from outlast.server.service import Service, ServiceOf

router = APIRouter(route_class=BoundedJsonRoute)


class _ChatDialect:
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        self._body = body
        self._writer = LogprobWriter(service.engine.tokenizer, service.tokens_as_ids(body))
        self._begun: set[int] = set()
        last_role, last_text = role_and_text(body.messages[-1])
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last_role if continues else service.options.response_role
        self._echo = last_text if body.echo and last_role == self._role else ""

    def whole(self, index: int, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        return self._choice(index, output) | {"message": {"role": self._role, "content": self._echo + output.text}}

    def chunks(self, index: int, result: RequestOutput, output: CompletionOutput) -> Iterable[dict[str, Any]]:
        text = output.text
        if index not in self._begun:
            self._begun.add(index)
            text = self._echo + text
            yield {
                "index": index,
                "delta": {"role": self._role, "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
        yield self._choice(index, output) | {"delta": {"content": text}}

    def extras(self, result: RequestOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if result.prompt_logprobs is not None:
            extras["prompt_logprobs"] = result.prompt_logprobs
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = result.prompt_token_ids
        return extras

    def _choice(self, index: int, output: CompletionOutput) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "index": index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if output.logprobs is not None:
            choice["logprobs"] = self._writer.for_chat(output.token_ids, output.logprobs, self._body.top_logprobs or 0)
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, http: Request, service: ServiceOf) -> Response:
    if body.tool_choice != "none" and (body.tools or body.tool_choice not in (None, "auto")):
        checks.unsupported("tools" if body.tools else "tool_choice", "tool calling")
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if not body.messages:
        raise InvalidInputError("messages is empty.", "messages")
    if body.max_completion_tokens is not None:
        body.max_tokens = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
    most = service.engine.settings.max_logprobs
    top = checks.integer("top_logprobs", body.top_logprobs or 0, *([-1] if most == -1 else [0, most]))

    def render() -> tuple[Generation, Prompt]:
        terms = service.terms(body, default_max_tokens=None, logprobs=top if body.logprobs else None)
        generation = Generation(service, http, body, terms, _ChatDialect(service, body))
        return generation, service.render_chat(body.messages, body, body.add_special_tokens)

    generation, prompt = await asyncio.to_thread(render)
    await service.with_pictures(http, prompt, lambda ready: generation.check([ready]))
    return await generation.respond()
