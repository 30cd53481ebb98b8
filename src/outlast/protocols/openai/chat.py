"""POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.messages import role_and_text
from outlast.frontend.outputs.types import RequestOutput
from outlast.frontend.replies.transcript import Block, Change, Event
from outlast.protocols import intake
from outlast.protocols.custom_tools import custom_input
from outlast.protocols.generation import Generation, Piece, ResponseBody
from outlast.protocols.openai.choices import ChoicesWriter
from outlast.protocols.schemas import ChatBody
from outlast.protocols.service import Caller, Service

_NULL_MESSAGE_FIELDS = ("refusal", "annotations", "audio", "function_call", "reasoning")


class _ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    null_fields = (*ChoicesWriter.null_fields, "prompt_logprobs", "prompt_token_ids", "prompt_text")

    def __init__(self, service: Service, generation: Generation, body: ChatBody) -> None:
        super().__init__(service, generation, body)
        self._body, self._opened = body, 0
        self._calls_sent: Counter[int] = Counter()
        self._custom_tools = {tool["custom"]["name"] for tool in body.tools or () if tool.get("type") == "custom"}
        last_role, last_text = role_and_text(body.messages[-1])
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last_role if continues else service.options.response_role
        self._echo = last_text if body.echo and last_role == self._role else ""

    def choice(self, piece: Piece) -> dict[str, Any]:
        reply = self._generation.reply(piece.index)
        content = self._echo + reply.joined("text")
        message = {"role": self._role, "content": content or (None if reply.blocks else "")}
        message |= dict.fromkeys(_NULL_MESSAGE_FIELDS) | self._reasoning(reply.joined("reasoning"))
        calls = {"tool_calls": [self._call(block, block.text) for block in reply.calls]} if reply.calls else {}
        return self._common(piece) | {"message": message | calls}

    def chunks(self, piece: Piece) -> Iterable[dict[str, Any]]:
        for index in range(self._opened, piece.index + 1):  # OpenAI's client needs choices to open in order
            self._opened += 1
            opening = {"role": self._role, "content": self._echo}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        events = piece.events
        content, reasoning = ("".join(e.text for e in events if e.block.kind == kind) for kind in ("text", "reasoning"))
        delta = self._reasoning(reasoning) | self._call_deltas(piece.index, events)
        if content or not delta:
            delta["content"] = content
        yield self._common(piece) | {"delta": delta}

    def extras(self, result: RequestOutput) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if result.prompt_logprobs is not None:
            extras["prompt_logprobs"] = result.prompt_logprobs
        if self._body.return_token_ids:
            extras["prompt_token_ids"] = result.prompt_token_ids
        if self._body.return_prompt_text:
            extras["prompt_text"] = result.prompt
        return extras

    def _reasoning(self, text: str) -> dict[str, Any]:
        is_shown = text and self._body.include_reasoning is not False
        return {"reasoning": text, "reasoning_content": text} if is_shown else {}

    def _call(self, block: Block, arguments: str) -> dict[str, Any]:
        if block.name in self._custom_tools:
            custom = {"name": block.name, "input": custom_input(arguments)}
            return {"id": block.call_id, "type": "custom", "custom": custom}
        return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}

    def _call_deltas(self, choice: int, events: list[Event]) -> dict[str, Any]:
        deltas: dict[Block, dict[str, Any]] = {}
        for change, block, text in events:
            if block.kind == "call" and change is Change.OPENED:
                deltas[block] = {"index": self._calls_sent[choice]} | self._call(block, "")
                self._calls_sent[choice] += 1
            elif block.kind == "call" and block.name in self._custom_tools:
                if change is Change.CLOSED:  # the input is read from the whole of the arguments
                    whole = {"index": self._calls_sent[choice] - 1, "custom": {}}
                    deltas.setdefault(block, whole)["custom"]["input"] = custom_input(block.text)
            elif block.kind == "call" and text:
                more = {"index": self._calls_sent[choice] - 1, "function": {"arguments": ""}}
                deltas.setdefault(block, more)["function"]["arguments"] += text
        return {"tool_calls": list(deltas.values())} if deltas else {}

    def _common(self, piece: Piece) -> dict[str, Any]:
        output, reply = piece.output, self._generation.reply(piece.index)
        chose_calls = output.finish_reason == "stop" and reply.calls and reply.tool_use and not reply.tool_use.is_named
        choice: dict[str, Any] = {
            "index": piece.index,
            "logprobs": None,
            "finish_reason": "tool_calls" if chose_calls else output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if output.logprobs is not None:
            top = -1 if self._body.logprob_token_ids else self._body.top_logprobs or 0
            choice["logprobs"] = self.logprobs.for_chat(output.token_ids, output.logprobs, top)
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice


async def create(service: Service, caller: Caller, body: ChatBody) -> ResponseBody:
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    most = service.engine.settings.max_logprobs
    top = checks.integer("top_logprobs", body.top_logprobs or 0, *([-1] if most == -1 else [0, most]))
    generation = await intake.start_chat(service, caller, body, "chatcmpl-", logprobs=top if body.logprobs else None)
    return await generation.respond(_ChatWriter(service, generation, body), stream=body.stream)
