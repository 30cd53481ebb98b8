"""Reads the outputs of one request's prompts, parses them, and has a protocol's `Writer` write them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import msgspec
import pydantic_core

from outlast.common.errors import OutlastError
from outlast.engine.stream import Stream, next_outputs
from outlast.frontend.outputs.types import CompletionOutput, RequestOutput
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.replies.transcript import Event
from outlast.frontend.request import OutputParams

ResponseBody: TypeAlias = bytes | AsyncIterator[bytes]
"""One JSON document, or a stream of events."""

KEEP_ALIVE_S = 1.0
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"


def event(payload: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def named_event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def arguments_object(arguments: str) -> dict[str, Any]:
    """Parses a tool call's arguments. The result is an object even if they are truncated or are not JSON."""
    with contextlib.suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(arguments or "{}", allow_partial=True), dict):
            return value
    return {"INVALID_JSON": arguments}


@dataclass(frozen=True, slots=True)
class Piece:
    """One choice's output, or its latest delta when streaming. `index` counts the choices across all prompts."""

    index: int
    result: RequestOutput
    output: CompletionOutput
    events: list[Event]  # of a chat's reasoning, content and tool calls


class Writer(Protocol):
    """Formats a response in one protocol: `whole` without streaming, and the other two methods with it."""

    def whole(self, pieces: list[Piece]) -> dict[str, Any]: ...

    def events(self, piece: Piece) -> Iterable[bytes]: ...

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]: ...


class Generation:
    def __init__(
        self, request_id: str, model: str, streams: list[Stream], params: OutputParams, *, is_echo_only: bool = False
    ) -> None:
        self.id, self.model, self.created, self.params = request_id, model, int(time.time()), params
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.keeps_reasoning = True
        self.streams, self._is_echo_only = streams, is_echo_only
        self._replies: dict[int, Reply] = {}
        self._counted: set[int] = set()

    def reply(self, index: int = 0) -> Reply:
        """Returns a choice's text so far, parsed into reasoning, content and tool calls."""
        if index not in self._replies:
            self._replies[index] = Reply(self.params.reply or ReplyFormat(), keeps_reasoning=self.keeps_reasoning)
        return self._replies[index]

    async def respond(self, writer: Writer, *, stream: bool | None, keep_alive: bytes = KEEP_ALIVE) -> ResponseBody:
        """`keep_alive` is what a stream sends while it has nothing to say."""
        if stream:
            return self._events(writer, keep_alive)
        results = [await each.next() for each in self.streams]
        pieces = (piece for item in enumerate(results) for piece in self.pieces(*item))
        return await asyncio.to_thread(lambda: msgspec.json.encode(writer.whole(list(pieces))))

    def pieces(self, number: int, result: RequestOutput) -> Iterator[Piece]:
        """Adds a result of prompt `number` to the usage, and parses each of its outputs."""
        if number not in self._counted:
            self._counted.add(number)
            self.prompt_tokens += len(result.prompt_token_ids)
            self.cached_tokens += result.num_cached_tokens or 0
        for output in result.outputs:
            if self._is_echo_only:  # the engine had to sample one token to get through the prompt
                logprobs: list[Any] | None = None if output.logprobs is None else []
                output = CompletionOutput(output.index, "", [], None, logprobs, "length")
            self.completion_tokens += len(output.token_ids)
            index = number * self.params.n + output.index
            events = self.reply(index).read(output.text, output.finish_reason) if self.params.reply else []
            yield Piece(index, result, output, events)

    async def _events(self, writer: Writer, keep_alive: bytes) -> AsyncIterator[bytes]:
        waiting, failure = dict(enumerate(self.streams)), None
        try:
            while waiting:
                pieces = (piece for item in await _poll(waiting) for piece in self.pieces(*item))
                yield b"".join(part for piece in pieces for part in writer.events(piece)) or keep_alive
        except OutlastError as error:
            failure = error
        yield b"".join(writer.last_events(failure))


async def _poll(streams: dict[int, Stream]) -> list[tuple[int, RequestOutput]]:
    """Waits for new outputs, or returns none when a keep-alive is due. Removes finished streams from `streams`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(KEEP_ALIVE_S):
            outputs = await next_outputs(streams.values())
            ready = [(number, outputs[stream]) for number, stream in streams.items() if stream in outputs]
            for number, output in ready:
                if output.finished:
                    del streams[number]
            return ready
    return []
