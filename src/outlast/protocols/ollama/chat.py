"""POST /api/chat."""

import asyncio
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.protocols import intake
from outlast.protocols.generation import ResponseBody
from outlast.protocols.ollama.bodies import OllamaChatBody
from outlast.protocols.ollama.replies import AnswerWriter, Stopwatch
from outlast.protocols.ollama.translation import as_chat, logprobs_of, prompt_room
from outlast.protocols.schemas import ChatBody
from outlast.protocols.service import Caller, Service

NO_CONTENT = {"message": {"role": "assistant", "content": ""}}


class _ChatWriter(AnswerWriter):
    def content(self, text: str, others: dict[str, Any]) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text} | others}


async def create(service: Service, caller: Caller, body: OllamaChatBody, stopwatch: Stopwatch) -> ResponseBody:
    messages, logprobs = checks.listed("messages", body.messages, MAX_MESSAGES), logprobs_of(service, body)
    continues = messages[-1].role.lower() == "assistant" and not messages[-1].tool_calls
    if continues and not messages[-1].content:  # a placeholder for the answer, and no turn of its own
        messages, continues = messages[:-1], False
    chat = await asyncio.to_thread(as_chat, service, body, messages, tools=body.tools, continue_final_message=continues)
    try:
        generation = await intake.start_chat(service, caller, chat, "chat-", logprobs=logprobs)
    except InvalidInputError as error:
        may_be_too_long = error.parameter == "prompt" and body.truncate is not False
        if not (may_be_too_long and (shorter := await _latest_turns(service, caller, chat))):
            raise
        warn_once("A chat is longer than the context, so its oldest turns are left out, as Ollama's clients expect.")
        generation = await intake.start_chat(service, caller, shorter, "chat-", logprobs=logprobs)
    return await _ChatWriter(service, generation, body, stopwatch).respond()


async def _latest_turns(service: Service, caller: Caller, chat: ChatBody) -> ChatBody | None:
    """Keeps the system messages and as many of the last turns as fit, or at least one. None if that drops nothing."""
    messages, room = chat.messages, prompt_room(service)
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"]

    def from_turn(turn: int) -> ChatBody:
        instructions = [message for message in messages[: starts[turn]] if message["role"] == "system"]
        return chat.model_copy(update={"messages": instructions + messages[starts[turn] :]})

    async def fits(turn: int) -> bool:
        try:
            prompt = intake.chat_of(service, from_turn(turn))
            return len(await service.engine.processor.tokenize(prompt, caller.tenant, caller.on_fetched)) <= room
        except InvalidInputError as error:
            if error.parameter != "prompt":
                raise
            return False  # it is too long even to count

    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(middle) else (middle + 1, high)
    return from_turn(low) if low else None
