"""POST /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.chat import role_and_text
from outlast.outputs.types import RequestOutput
from outlast.replies.reply import Reply
from outlast.replies.transcript import Block, Change, Event
from outlast.server import conversation
from outlast.server.choices import ChoicesWriter
from outlast.server.conversation import Conversation
from outlast.server.generation import Piece
from outlast.server.guards import BoundedJsonRoute
from outlast.server.schemas import ChatBody
from outlast.server.service import Service, ServiceOf

router = APIRouter(route_class=BoundedJsonRoute)

_NULL_MESSAGE_FIELDS = ("refusal", "annotations", "audio", "function_call", "reasoning")


class _ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    null_fields = (*ChoicesWriter.null_fields, "prompt_logprobs", "prompt_token_ids", "prompt_text")

    def __init__(self, service: Service, begun: Conversation, body: ChatBody) -> None:
        super().__init__(service, begun.generation, body)
        self._body, self._expected = body, begun.expected
        self._replies: list[Reply] = []
        self._calls_sent: Counter[int] = Counter()
        last_role, last_text = role_and_text(body.messages[-1])
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last_role if continues else service.options.response_role
        self._echo = last_text if body.echo and last_role == self._role else ""

    def choice(self, piece: Piece) -> dict[str, Any]:
        reply = Reply.whole(self._expected, piece.output.text)
        content = self._echo + reply.joined("text")
        message = {"role": self._role, "content": content or (None if reply.blocks else "")}
        message |= dict.fromkeys(_NULL_MESSAGE_FIELDS) | self._reasoning(reply.joined("reasoning"))
        calls = {"tool_calls": [_call(block, block.text) for block in reply.calls]} if reply.calls else {}
        return self._common(piece, reply) | {"message": message | calls}

    def chunks(self, piece: Piece) -> Iterable[dict[str, Any]]:
        for index in range(len(self._replies), piece.index + 1):  # OpenAI's client needs choices to open in order
            self._replies.append(Reply(self._expected))
            opening = {"role": self._role, "content": self._echo}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        reply = self._replies[piece.index]
        events = reply.feed(piece.output.text, last=piece.output.finished())
        content, reasoning = ("".join(e.text for e in events if e.block.kind == kind) for kind in ("text", "reasoning"))
        delta = self._reasoning(reasoning) | self._call_deltas(piece.index, events)
        if content or not delta:
            delta["content"] = content
        yield self._common(piece, reply) | {"delta": delta}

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

    def _call_deltas(self, choice: int, events: list[Event]) -> dict[str, Any]:
        deltas: dict[Block, dict[str, Any]] = {}
        for change, block, text in events:
            if block.kind == "call" and change is Change.OPENED:
                deltas[block] = {"index": self._calls_sent[choice]} | _call(block, "")
                self._calls_sent[choice] += 1
            elif block.kind == "call" and text:
                more = {"index": self._calls_sent[choice] - 1, "function": {"arguments": ""}}
                deltas.setdefault(block, more)["function"]["arguments"] += text
        return {"tool_calls": list(deltas.values())} if deltas else {}

    def _common(self, piece: Piece, reply: Reply) -> dict[str, Any]:
        output, call_format = piece.output, self._expected.format
        chose_calls = output.finish_reason == "stop" and call_format and not call_format.use.is_named and reply.calls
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


def _call(block: Block, arguments: str) -> dict[str, Any]:
    return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, http: Request, service: ServiceOf) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    most = service.engine.settings.max_logprobs
    top = checks.integer("top_logprobs", body.top_logprobs or 0, *([-1] if most == -1 else [0, most]))
    begun = await conversation.begin(service, http, body, "chatcmpl-", top if body.logprobs else None)
    return await begun.generation.respond(_ChatWriter(service, begun, body))
