"""Translates a request of OpenAI's Responses API into a chat request."""

from typing import Any

from outlast.common import checks
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.protocols.openai.responses_items import NO_STATE, Conversation
from outlast.protocols.openai.responses_tools import ResponsesTools
from outlast.protocols.schemas import ChatBody, Objects, TranslatedBody


class ResponsesBody(TranslatedBody):
    input: str | Objects | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    truncation: str | None = None
    include: list[str] | None = None
    include_reasoning: bool | None = None
    top_logprobs: int | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    store: bool | None = None
    background: bool | None = None

    def items(self) -> list[dict[str, Any]]:
        given = [{"role": "user", "content": self.input}] if self.input and isinstance(self.input, str) else self.input
        return checks.listed("input", given or (), MAX_MESSAGES)


def as_chat(body: ResponsesBody, tools: ResponsesTools) -> ChatBody:
    """Also fills `tools`."""
    for name in ("conversation", "prompt"):
        if getattr(body, name):
            checks.unsupported(name, NO_STATE)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        checks.unsupported("top_logprobs" if body.top_logprobs else "include", "logprobs in the Responses API")
    checks.one_of("truncation", body.truncation or "disabled", ("disabled",))
    form, effort = checks.mapping("text.format", (body.text or {}).get("format")), (body.reasoning or {}).get("effort")
    if not body.input:
        checks.refuse("input", "a text or a list of items", body.input)
    tools.declare(body.tools)
    messages = Conversation(body.instructions, tools).read(body.items())
    most, tool_choice = body.max_output_tokens, tools.choice(body.tool_choice)
    return body.as_chat(
        messages=messages,
        max_tokens=None if most is None else checks.integer("max_output_tokens", most, 1),
        tools=tools.listed,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
        reasoning_effort=effort and checks.text("reasoning.effort", effort),
    )
