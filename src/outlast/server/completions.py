"""POST /v1/completions."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.prompts import Prompt
from outlast.outputs.types import PositionLogprobs, RequestOutput
from outlast.server.choices import ChoicesWriter
from outlast.server.generation import MAX_SEQUENCES, Generation, Piece
from outlast.server.guards import BoundedJsonRoute
from outlast.server.logprobs import TextOffsets
from outlast.server.schemas import CompletionBody
from outlast.server.service import Service, ServiceOf

router = APIRouter(route_class=BoundedJsonRoute)


class _CompletionWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"
    null_choice_fields = (*ChoicesWriter.null_choice_fields, "prompt_logprobs", "prompt_token_ids")

    def __init__(self, service: Service, generation: Generation, body: CompletionBody) -> None:
        super().__init__(service, generation, body)
        self._body, self._tokenizer = body, service.engine.tokenizer
        self._offsets: dict[int, TextOffsets] = {}  # of the choices that have begun
        self._prompt_logprobs: dict[int, list[PositionLogprobs | None]] = {}  # a prompt's come once, for all choices

    def choice(self, piece: Piece) -> dict[str, Any]:
        index, result, output = piece.index, piece.result, piece.output
        body, begins = self._body, index not in self._offsets
        prompt_logprobs = self._prompt_logprobs.setdefault(index - output.index, result.prompt_logprobs or [])
        echoed_ids, echo = (result.prompt_token_ids, self._prompt_text(result)) if body.echo and begins else ([], "")
        if begins:
            self._offsets[index] = TextOffsets(self._tokenizer, skips_special=body.skip_special_tokens is not False)
        choice: dict[str, Any] = {
            "index": index,
            "text": echo + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if body.logprobs is not None:
            offsets = self._offsets[index]
            positions = [*prompt_logprobs[: len(echoed_ids)], *(output.logprobs or ())]
            choice["logprobs"] = self.logprobs.for_completion(echoed_ids + output.token_ids, positions)
            choice["logprobs"]["text_offset"] = offsets.of_echo(echoed_ids, echo) + offsets.of_output(output.token_ids)
        if begins and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs
        if body.return_token_ids:
            choice |= {"token_ids": output.token_ids, "prompt_token_ids": result.prompt_token_ids if begins else None}
        return choice

    def _prompt_text(self, result: RequestOutput) -> str:
        if result.prompt is None or self._body.truncate_prompt_tokens is not None:
            return self._tokenizer.decode(result.prompt_token_ids)
        return result.prompt


def _prompts(body: CompletionBody) -> list[Prompt]:
    given: Any = body.prompt
    if isinstance(given, str) or not given or isinstance(given[0], int):
        given = [given]
    prompts = list(map(Prompt.of, checks.listed("prompt", given, MAX_SEQUENCES)))
    for prompt in prompts:
        prompt.add_special_tokens = body.add_special_tokens is not False
    return prompts


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, http: Request, service: ServiceOf) -> Response:
    if body.max_tokens == 0 and not body.echo:
        raise InvalidInputError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    own: dict[str, Any] = {"logprobs": body.logprobs, "structured_outputs": await service.constraint(http, body)}
    if body.max_tokens == 0:
        own["max_tokens"] = 1
    if body.echo and body.prompt_logprobs is None:
        own["prompt_logprobs"] = body.logprobs

    def prepare() -> Generation:
        terms = service.terms(body, default_max_tokens=16, **own)
        generation = Generation(service, http, body, terms, "cmpl-")
        generation.check(_prompts(body))
        return generation

    generation = await asyncio.to_thread(prepare)
    return await generation.respond(_CompletionWriter(service, generation, body))
