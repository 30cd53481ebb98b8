"""The one way from a chat request to a generation. Chat, Responses and Messages all take it."""

import asyncio
from dataclasses import dataclass

from fastapi import Request

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.chat import MAX_MESSAGES, Chat
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms
from outlast.replies.reply import Expectation
from outlast.replies.tools import ToolUse
from outlast.server.generation import Generation
from outlast.server.schemas import ChatBody
from outlast.server.service import Service


@dataclass(frozen=True)
class Conversation:
    generation: Generation
    expected: Expectation


def render(service: Service, body: ChatBody) -> tuple[Chat, Prompt]:
    return service.render_chat(body.messages, body, body.add_special_tokens)


async def begin(
    service: Service, http: Request, body: ChatBody, id_prefix: str, logprobs: int | None = None
) -> Conversation:
    """Raises whatever is wrong with the request, before any of the reply is sent."""
    answer, book = await service.constraint(http, body), service.engine.rule_book

    def prepare() -> tuple[Terms, Generation, Prompt, Expectation, str | None]:
        terms = service.terms(body, default_max_tokens=None, logprobs=logprobs)
        generation, use = Generation(service, http, body, terms, id_prefix), _tool_use(service, body)
        chat, prompt = render(service, body)
        expected = Expectation.of(chat, prompt, book, use, service.options.tool_call_parser)
        return terms, generation, prompt, expected, expected.grammar(book.tokenizer, answer.grammar if answer else None)

    terms, generation, prompt, expected, grammar = await asyncio.to_thread(prepare)
    terms.params.structured_outputs = (
        await service.checked(http, grammar, "tools") if grammar and expected.format else answer
    )
    terms.shown_token_ids, prompt.thinking = expected.marker_ids(book.tokenizer), expected.thinking
    terms.allows_any_text = answer is None
    await service.with_pictures(http, prompt, lambda ready: generation.check([ready]))
    return Conversation(generation, expected)


def _tool_use(service: Service, body: ChatBody) -> ToolUse | None:
    use = ToolUse.of(checks.listed("tools", body.tools or (), MAX_MESSAGES), body.tool_choice, body.parallel_tool_calls)
    if use and not (use.is_required or service.options.enable_auto_tool_choice):
        raise InvalidInputError("tool_choice is auto, and the server has --no-enable-auto-tool-choice.", "tool_choice")
    return use
