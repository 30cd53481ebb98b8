"""POST /v1/responses: runs a request, and writes its response and its events. outlast.stored keeps them."""

import asyncio
from collections.abc import Iterable
from typing import Any, TypeAlias

from outlast.common import checks
from outlast.common.errors import OutlastError
from outlast.frontend.replies.transcript import Block, Change, Event
from outlast.protocols import intake
from outlast.protocols.checkpoint import Checkpoint
from outlast.protocols.custom_tools import custom_input
from outlast.protocols.errors import error_body
from outlast.protocols.generation import Generation, Piece, ResponseBody, arguments_object, named_event
from outlast.protocols.openai.responses_input import ResponsesBody, as_chat
from outlast.protocols.openai.responses_items import NO_STATE
from outlast.protocols.openai.responses_tools import SEARCH, ResponsesTools
from outlast.protocols.service import Caller, Service

Json: TypeAlias = dict[str, Any]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "top_p",
    "top_logprobs",
    "presence_penalty",
    "frequency_penalty",
)
_NULL_FIELDS = (
    "max_tool_calls",
    "prompt",
    "prompt_cache_options",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
    "metrics",
    "kv_transfer_params",
    "ec_transfer_params",
    "input_messages",
    "output_messages",
)


def framed(event: Json) -> bytes:
    return named_event(event["type"], **event)


def error_of(error: Exception) -> Json:
    """The `error` of a failed response."""
    fields = error_body(error)["error"]
    return {"code": "invalid_prompt" if fields["code"] == 400 else "server_error", "message": fields["message"]}


class ResponsesWriter:
    def __init__(self, service: Service, generation: Generation, body: ResponsesBody, tools: ResponsesTools) -> None:
        self._tokenizer, self.generation, self._body = service.engine.tokenizer, generation, body
        generation.keeps_reasoning = body.include_reasoning is not False
        self._reply, self._tools = generation.reply(), tools
        self._token_ids: list[int] = []
        self._status = "queued"
        self.sequence_number = 0  # of the next event

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        self._read(pieces[0])
        return self._response()

    def events(self, piece: Piece) -> Iterable[bytes]:
        return map(framed, self.progress(piece))

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]:
        return map(framed, self.ending(error))

    def queued(self) -> list[Json]:
        """The first events of a background response."""
        return [self._event(kind, response=self._response() | {"usage": None}) for kind in ("created", "queued")]

    def progress(self, piece: Piece) -> Iterable[Json]:
        yield from self._opening()
        self._read(piece)
        for change in piece.events:
            yield from self._events_of(change)

    def ending(self, error: OutlastError | None) -> Iterable[Json]:
        yield from self._opening()
        response = self._response()
        if error:
            response |= {"status": "failed", "error": error_of(error)}
        yield self._event(response["status"], response=response)

    def _opening(self) -> Iterable[Json]:
        if self._status == "queued":
            self._status = "in_progress"
            for kind in ("in_progress",) if self._body.background else ("created", "in_progress"):
                # The first piece has been parsed, but its events are yet to come.
                yield self._event(kind, response=self._response() | {"output": [], "usage": None})

    def _read(self, piece: Piece) -> None:
        output = piece.output
        self._token_ids += output.token_ids
        if output.finished():
            self._status = "completed" if output.finish_reason == "stop" else "incomplete"

    def _events_of(self, event: Event) -> Iterable[Json]:
        change, block, text = event
        kind, is_call = _TEXT_EVENTS[block.kind], block.kind == "call"
        place: dict[str, Any] = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        logprobs: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        # Other calls than a function's are read from the whole of their arguments.
        is_held = is_call and self._tools.origin(block.name).kind != "function"
        if change is Change.OPENED:
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_new=True))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, ""))
        elif change is Change.GREW:
            if not is_held:
                yield self._event(f"{kind}.delta", **place, **logprobs, delta=text)
        else:
            item = self._item(block)
            if item["type"] == "custom_tool_call":
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            elif item["type"] == "function_call":
                yield self._event(f"{kind}.done", **place, name=item["name"], arguments=block.text)
            elif not is_call:
                yield self._event(f"{kind}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        self.sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self.sequence_number - 1, **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.generation.id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block, *, is_new: bool = False) -> dict[str, Any]:
        status = "in_progress" if is_new else "completed" if block in self._reply.complete else "incomplete"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._call(block.name, "" if is_new else block.text)
        own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        return {**item, **own, "content": [] if is_new else [_part(block, block.text)]}

    def _call(self, function: str, arguments: str) -> dict[str, Any]:
        kind, name, namespace = self._tools.origin(function)
        if kind == SEARCH:
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments_object(arguments)}
        names = {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", "input": custom_input(arguments)} | names
        return {"type": "function_call", "arguments": arguments} | names

    def _response(self) -> dict[str, Any]:
        body, counts = self._body, self.generation
        return {name: getattr(body, name) for name in _ECHOED} | {
            **dict.fromkeys(_NULL_FIELDS),
            "id": counts.id,
            "object": "response",
            "created_at": counts.created,
            "model": counts.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self._reply.blocks)),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": bool(body.store),
            "background": bool(body.background),
            "service_tier": "auto",
            "truncation": "disabled",
            "usage": {
                "input_tokens": counts.prompt_tokens,
                "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": counts.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            },
        }

    def _reasoning_tokens(self) -> int:
        if not self._reply.has_reasoned:
            return 0
        tail, closer = b"", self._tokenizer.thinking_tags.close.encode()
        for count, token_id in enumerate(self._token_ids, 1):
            if closer in (tail := tail[-len(closer) :] + self._tokenizer.token_bytes(token_id)):
                return count
        return len(self._token_ids)


def _part(block: Block, text: str) -> dict[str, Any]:
    return {"type": _TEXT_EVENTS[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})


async def start(
    service: Service, caller: Caller, body: ResponsesBody, checkpoint: Checkpoint | None = None
) -> ResponsesWriter:
    """The body's input must hold the whole conversation."""
    chat = await asyncio.to_thread(as_chat, body, tools := ResponsesTools())
    generation = await intake.start_chat(
        service, caller, chat, "resp_", loaded_tools=tools.loaded, checkpoint=checkpoint
    )
    return ResponsesWriter(service, generation, body, tools)


async def create(service: Service, caller: Caller, body: ResponsesBody) -> ResponseBody:
    """Answers a request where nothing is stored, as in a batch."""
    for name in ("previous_response_id", "store", "background"):
        if getattr(body, name):
            checks.unsupported(name, NO_STATE)
    writer = await start(service, caller, body)
    return await writer.generation.respond(writer, stream=body.stream)
