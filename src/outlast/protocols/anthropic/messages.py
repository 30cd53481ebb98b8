"""POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from outlast.common import checks
from outlast.common.errors import OutlastError
from outlast.frontend.outputs.types import CompletionOutput
from outlast.frontend.replies.transcript import Block, Change, Event
from outlast.protocols import intake
from outlast.protocols.anthropic.messages_input import MessagesBody, as_chat
from outlast.protocols.anthropic.messages_tools import MessagesTools
from outlast.protocols.errors import anthropic_error_body
from outlast.protocols.generation import Generation, Piece, ResponseBody, arguments_object, event, named_event
from outlast.protocols.service import Caller, Service

_SIGNATURE = "unsigned"  # nothing checks it, but the format ends each thinking block with one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _MessagesWriter:
    def __init__(self, generation: Generation, body: MessagesBody) -> None:
        self._generation, self._reply = generation, generation.reply()
        self._eager_tools = [tool.get("name") for tool in body.tools or () if tool.get("eager_input_streaming")]
        self._has_begun = False

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        content = [_content(block, block.text, _SIGNATURE) for block in self._reply.blocks]
        return self._message() | {"content": content} | self._ending(pieces[0].output)

    def events(self, piece: Piece) -> Iterable[bytes]:
        if not self._has_begun:
            self._has_begun = True
            yield named_event("message_start", message=self._message())
        for change in piece.events:
            yield from self._events_of(change)
        if piece.output.finished():
            yield named_event("message_delta", delta=self._ending(piece.output), usage=self._message()["usage"])

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]:
        return [b"event: error\n" + event(anthropic_error_body(error)) if error else named_event("message_stop")]

    def _events_of(self, event: Event) -> Iterable[bytes]:
        change, block, text = event
        # Clients raise on invalid JSON, so a call's arguments are held back until they are complete.
        is_held = block.kind == "call" and block.name not in self._eager_tools
        if change is Change.OPENED:
            yield named_event("content_block_start", index=block.index, content_block=_content(block, "", ""))
        elif change is Change.CLOSED:
            if is_held:
                yield _delta(block, *_DELTAS["call"], msgspec.json.encode(arguments_object(block.text)).decode())
            if block.kind == "reasoning":
                yield _delta(block, "signature_delta", "signature", _SIGNATURE)
            yield named_event("content_block_stop", index=block.index)
        elif not is_held:
            yield _delta(block, *_DELTAS[block.kind], text)

    def _message(self) -> dict[str, Any]:
        counts = self._generation
        return {
            "id": counts.id,
            "type": "message",
            "role": "assistant",
            "model": counts.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": counts.prompt_tokens - counts.cached_tokens,
                "cache_read_input_tokens": counts.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": counts.completion_tokens,
            },
        }

    def _ending(self, output: CompletionOutput) -> dict[str, Any]:
        counts = self._generation
        if output.finish_reason == "stop" and isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        if output.finish_reason == "stop":
            reason = "tool_use" if self._reply.calls else "end_turn"
        else:
            is_spent = output.finish_reason == "repetition" or counts.completion_tokens == counts.params.max_tokens
            reason = "max_tokens" if is_spent else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _delta(block: Block, kind: str, field: str, text: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})


def _content(block: Block, text: str, signature: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_object(text)}


async def create(service: Service, caller: Caller, body: MessagesBody) -> ResponseBody:
    checks.integer("max_tokens", body.max_tokens, 1)
    chat = await asyncio.to_thread(as_chat, body, tools := MessagesTools())
    generation = await intake.start_chat(service, caller, chat, "msg_", loaded_tools=tools.loaded)
    return await generation.respond(_MessagesWriter(generation, body), stream=body.stream)


async def count_tokens(service: Service, caller: Caller, body: MessagesBody) -> dict[str, int]:
    chat = intake.chat_of(service, await asyncio.to_thread(as_chat, body, MessagesTools()))
    return {"input_tokens": len(await service.engine.processor.tokenize(chat, caller.tenant, caller.on_fetched))}
