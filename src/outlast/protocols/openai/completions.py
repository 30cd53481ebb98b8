"""POST /v1/completions."""

from typing import Any

from outlast.api.prompts import prompt_of
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.outputs.types import PositionLogprobs, RequestOutput
from outlast.frontend.request import Prompt
from outlast.protocols import intake
from outlast.protocols.generation import Generation, Piece, ResponseBody
from outlast.protocols.logprobs import TextOffsets
from outlast.protocols.openai.choices import ChoicesWriter
from outlast.protocols.schemas import CompletionBody
from outlast.protocols.service import Caller, Service


class _CompletionWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"
    null_choice_fields = (*ChoicesWriter.null_choice_fields, "prompt_logprobs", "prompt_token_ids")

    def __init__(self, service: Service, generation: Generation, body: CompletionBody) -> None:
        super().__init__(service, generation, body)
        self._body, self._tokenizer = body, service.engine.tokenizer
        self._offsets: dict[int, TextOffsets] = {}  # of the choices that have begun
        self._prompt_logprobs: dict[int, list[PositionLogprobs | None]] = {}  # a stream gets them once per prompt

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


def _prompts(service: Service, body: CompletionBody) -> list[Prompt]:
    given: Any = body.prompt
    if isinstance(given, str) or not given or isinstance(given[0], int):
        given = [given]
    listed, adds_special = checks.listed("prompt", given, intake.MAX_SEQUENCES), body.add_special_tokens is not False
    if body.suffix:
        return service.engine.processor.infill.prompts(listed, body.suffix, add_special_tokens=adds_special)
    return [prompt_of(each, add_special_tokens=adds_special) for each in listed]


def _infill_fields(service: Service, body: CompletionBody) -> dict[str, Any]:
    if body.echo:
        raise InvalidInputError("suffix cannot be used with echo, since the answer goes inside the prompt.", "suffix")
    if body.truncate_prompt_tokens is not None:
        raise InvalidInputError("suffix cannot be used with truncate_prompt_tokens. Send less of the file.", "suffix")
    end_ids = service.engine.processor.infill.end_ids
    return {} if body.ignore_eos else {"stop_token_ids": [*(body.stop_token_ids or ()), *end_ids]}


async def create(service: Service, caller: Caller, body: CompletionBody) -> ResponseBody:
    if body.max_tokens == 0 and not body.echo:
        raise InvalidInputError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    own: dict[str, Any] = {"logprobs": body.logprobs}
    if body.max_tokens == 0:
        own["max_tokens"] = 1
    if body.echo and body.prompt_logprobs is None:
        own["prompt_logprobs"] = body.logprobs
    if body.suffix:  # an empty one asks for a plain completion, and some clients always send it
        own |= _infill_fields(service, body)
    generation = await intake.start(service, caller, body, "cmpl-", lambda: _prompts(service, body), **own)
    return await generation.respond(_CompletionWriter(service, generation, body), stream=body.stream)
