"""Translates a request of Anthropic's Messages API into a chat request."""

import itertools
from typing import Any

from outlast.common import checks
from outlast.common.logs import warn_once
from outlast.frontend.chat.template import MAX_MESSAGES
from outlast.protocols.schemas import ChatBody, ListOf, Objects, TranslatedBody

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesBody(TranslatedBody):
    messages: Objects
    system: str | Objects | None = None
    stop_sequences: ListOf[str] | None = None
    tools: Objects | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None


def as_chat(body: MessagesBody) -> ChatBody:
    if not body.messages:
        checks.refuse("messages", "at least one message", body.messages)
    messages = [{"role": "system", "content": body.system}] if body.system else []
    given = checks.listed("messages", body.messages, MAX_MESSAGES)
    for role, run in itertools.groupby(given, lambda each: each.get("role")):  # a run of one role is one turn
        messages += _messages(role, [block for each in run for block in _blocks(each.get("content"))])
    config, choice = body.output_config or {}, body.tool_choice or {}
    form = checks.mapping("output_config.format", config.get("format") or body.output_format)
    return body.as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        stop=body.stop_sequences,
        thinking_token_budget=(body.thinking or {}).get("budget_tokens"),
        tools=list(map(_tool, body.tools or ())),
        tool_choice=_tool_choice(choice) if choice else None,
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
        chat_template_kwargs=_template_variables(body.thinking, config) | (body.chat_template_kwargs or {}),
    )


def _template_variables(thinking: dict[str, Any] | None, config: dict[str, Any]) -> dict[str, Any]:
    variables = {"reasoning_effort": config["effort"]} if config.get("effort") else {}
    if thinking and thinking.get("display") == "omitted":
        warn_once("thinking.display is ignored: the next turn needs the reasoning, and no signature carries it.")
    return variables | ({"enable_thinking": thinking.get("type") != "disabled"} if thinking else {})


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    function = {ours: given[theirs] for theirs, ours in names.items() if given.get(theirs) is not None}
    return {"type": "function" if given.get("type") in (None, "custom") else given["type"], "function": function}


def _tool_choice(choice: dict[str, Any]) -> str | dict[str, Any]:
    kind = checks.one_of("tool_choice", choice.get("type"), (*_CHOICES, "tool"))
    return _CHOICES.get(kind) or {"type": "function", "function": {"name": choice.get("name")}}


def _messages(role: object, blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Converts one turn into chat messages. Each tool result becomes its own message, ahead of the other blocks."""
    message: dict[str, Any] = {"role": checks.one_of("role", role, ("user", "assistant", "system"))}
    parts, results = [], []
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                prefix = ["Error:"] if block.get("is_error") else []
                output = [*prefix, *map(_part, _blocks(block.get("content") or ()))]
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": output})
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                call = {"id": block.get("id"), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                message["reasoning"] = checks.text("thinking", block.get("thinking"))
            case "redacted_thinking":
                pass  # it is encrypted
            case _:
                parts.append(_part(block))
    return results if results and not parts else [*results, message | {"content": parts}]


def _blocks(content: Any) -> list[dict[str, Any]]:
    given = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [checks.mapping("content", block) for block in checks.listed("content", given, MAX_MESSAGES)]


def _part(block: dict[str, Any]) -> Any:
    if checks.one_of("content", block.get("type"), ("text", "image")) == "text":
        return block
    source = checks.mapping("source", block.get("source"))
    if checks.one_of("source", source.get("type"), ("base64", "url")) == "url":
        return {"type": "image_url", "image_url": source.get("url")}
    return {"type": "image_url", "image_url": f"data:;base64,{checks.text('source', source.get('data'))}"}
