"""The response format that /api/chat and /api/generate share: one object, or a stream of them on a line each."""

import abc
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from outlast.common.errors import OutlastError
from outlast.frontend.outputs.types import RequestMetrics
from outlast.frontend.replies.transcript import Change
from outlast.protocols.errors import ollama_error_body
from outlast.protocols.generation import Generation, Piece, ResponseBody, arguments_object
from outlast.protocols.logprobs import LogprobWriter
from outlast.protocols.ollama.bodies import AnswerBody
from outlast.protocols.service import Service


@dataclass
class Stopwatch:
    """Times a request from its arrival, in nanoseconds."""

    started_at: int = field(default_factory=time.monotonic_ns)
    load_ns: int = 0

    def on_loaded(self) -> None:
        self.load_ns = time.monotonic_ns() - self.started_at

    def durations(self) -> dict[str, int]:
        return {"total_duration": time.monotonic_ns() - self.started_at, "load_duration": self.load_ns}


def head(model: str) -> dict[str, Any]:
    return {"model": model, "created_at": datetime.now(UTC)}


class AnswerWriter(abc.ABC):
    def __init__(self, service: Service, generation: Generation, body: AnswerBody, stopwatch: Stopwatch) -> None:
        self._generation, self._body, self._stopwatch = generation, body, stopwatch
        self._logprobs = LogprobWriter(service.engine.tokenizer, as_token_ids=False)
        self._calls = 0

    @abc.abstractmethod
    def content(self, text: str, others: dict[str, Any]) -> dict[str, Any]:
        """Puts a text where the route has it. `others` are the thinking and the tool calls, if there are any."""

    async def respond(self) -> ResponseBody:
        return await self._generation.respond(self, stream=self._body.stream is not False, keep_alive=b"")

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        [piece] = pieces
        return self._chunk(*self._read(piece)) | self._logprobs_in(piece) | self._ending(piece)

    def events(self, piece: Piece) -> Iterable[bytes]:
        """Some clients skip the text of the chunk that is `done`, so it has none."""
        (text, others), logprobs = self._read(piece), self._logprobs_in(piece)
        if text or others or logprobs:
            yield _line(self._chunk(text, others) | logprobs)
        if piece.output.finished():
            yield _line(self._chunk("", {}) | self._ending(piece))

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]:
        return [_line(ollama_error_body(error))] if error else []

    def _read(self, piece: Piece) -> tuple[str, dict[str, Any]]:
        if not self._generation.params.reply:
            return piece.output.text, {}
        events, calls = piece.events, []
        text, thinking = ("".join(e.text for e in events if e.block.kind == kind) for kind in ("text", "reasoning"))
        for change, block, _ in events:
            # A client would run a call that was cut short as if it were whole.
            if change is Change.CLOSED and block.kind == "call" and block in self._generation.reply().complete:
                function = {"index": self._calls, "name": block.name, "arguments": arguments_object(block.text)}
                calls.append({"id": block.call_id, "function": function})
                self._calls += 1
        return text, {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}

    def _chunk(self, text: str, others: dict[str, Any]) -> dict[str, Any]:
        return head(self._body.model or self._generation.model) | self.content(text, others) | {"done": False}

    def _logprobs_in(self, piece: Piece) -> dict[str, Any]:
        if not (output := piece.output).logprobs:
            return {}
        top = self._body.top_logprobs or 0
        return {"logprobs": self._logprobs.for_chat(output.token_ids, output.logprobs, top)["content"]}

    def _ending(self, piece: Piece) -> dict[str, Any]:
        times = piece.result.metrics or RequestMetrics(0)
        return {
            "done": True,
            "done_reason": "stop" if piece.output.finish_reason == "stop" else "length",
            **self._stopwatch.durations(),
            "prompt_eval_count": self._generation.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(times.first_scheduled_time, times.first_token_time),
            "eval_count": self._generation.completion_tokens,
            "eval_duration": _nanoseconds(times.first_token_time, times.last_token_time),
        }


def _nanoseconds(start_s: float | None, end_s: float | None) -> int:
    """At least 1, since clients divide by it."""
    return max(round(1e9 * (end_s - start_s)) if start_s and end_s else 0, 1)


def _line(payload: dict[str, Any]) -> bytes:
    return msgspec.json.encode(payload) + b"\n"
