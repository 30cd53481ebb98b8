"""Translates a request of Anthropic's Messages API into a chat request."""

from typing import Any

from outlast.common import checks
from outlast.common.logs import warn_ignored, warn_once
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.protocols.anthropic import blocks
from outlast.protocols.anthropic.messages_tools import MessagesTools
from outlast.protocols.schemas import ChatBody, ListOf, Objects, TranslatedBody


class MessagesBody(TranslatedBody):
    messages: Objects
    system: str | Objects | None = None
    stop_sequences: ListOf[str] | None = None
    tools: Objects | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None


def as_chat(body: MessagesBody, tools: MessagesTools) -> ChatBody:
    """Also fills `tools`."""
    if body.context_management:
        warn_ignored("The request field context_management")
    tools.declare(body.tools or [])
    given = checks.listed("messages", body.messages, MAX_MESSAGES)
    system = blocks.system_messages(body.system, tools)
    if not (messages := system + blocks.chat_messages(given, tools)) or not given:
        checks.refuse("messages", "at least one message", body.messages)
    config, choice = dict(body.output_config or {}), body.tool_choice or {}
    for message in given:  # a system message may change the effort
        config |= checks.mapping("output_config", message.get("output_config"))
    tool_choice = tools.choice(choice) if choice else None
    form = checks.mapping("output_config.format", config.get("format") or body.output_format)
    return body.as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        stop=body.stop_sequences,
        thinking_token_budget=(body.thinking or {}).get("budget_tokens"),
        tools=tools.listed,
        tool_choice=tool_choice,
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
        chat_template_kwargs=_template_variables(body.thinking, config) | (body.chat_template_kwargs or {}),
    )


def _template_variables(thinking: dict[str, Any] | None, config: dict[str, Any]) -> dict[str, Any]:
    variables = {"reasoning_effort": config["effort"]} if config.get("effort") else {}
    if thinking and thinking.get("display") == "omitted":
        warn_once("thinking.display is ignored: the next turn needs the reasoning, and no signature carries it.")
    return variables | ({"enable_thinking": thinking.get("type") != "disabled"} if thinking else {})
