"""Translates a request of OpenAI's Responses API into a chat request."""

from typing import Any

from outlast.common import checks
from outlast.frontend.chat.template import MAX_MESSAGES
from outlast.protocols.schemas import ChatBody, Objects, TranslatedBody

NO_STATE = "stored responses. Send the whole conversation as input"
_STATEFUL = ("previous_response_id", "conversation", "prompt", "store", "background")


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
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    store: bool | None = None
    background: bool | None = None


def as_chat(body: ResponsesBody) -> ChatBody:
    for name in _STATEFUL:
        if getattr(body, name):
            checks.unsupported(name, NO_STATE)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        checks.unsupported("top_logprobs" if body.top_logprobs else "include", "logprobs in the Responses API")
    checks.one_of("truncation", body.truncation or "disabled", ("disabled",))
    form, effort = checks.mapping("text.format", (body.text or {}).get("format")), (body.reasoning or {}).get("effort")
    most = body.max_output_tokens
    return body.as_chat(
        messages=_messages(body),
        max_tokens=None if most is None else checks.integer("max_output_tokens", most, 1),
        tools=list(map(_nested, body.tools or ())),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
        reasoning_effort=effort and checks.text("reasoning.effort", effort),
    )


def _nested(tool: Any) -> dict[str, Any]:
    fields = checks.mapping("tools", tool)
    return {
        "type": fields.pop("type", None),
        "function": {key: each for key, each in fields.items() if each is not None},
    }


def _tool_choice(choice: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _nested(choice)
    tools = list(map(_nested, checks.listed("tool_choice", choice.get("tools"))))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    if not body.input:
        checks.refuse("input", "a text or a list of items", body.input)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages: list[dict[str, Any]] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []
    for item in checks.listed("input", items, MAX_MESSAGES):
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                role, parts = checks.text("role", item.get("role")), _parts(item.get("content"))
                if role == "assistant":
                    _turn(messages)["content"] += parts
                else:  # many templates take one system message, and a developer message is merged into the first
                    joins = role == "system" and body.instructions and len(messages) == 1
                    messages.append({"role": "developer" if joins else role, "content": parts})
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                _turn(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case "reasoning":
                parts = _parts(item.get("content") or item.get("summary"))
                texts = (checks.text("reasoning", checks.mapping("reasoning", part).get("text")) for part in parts)
                _turn(messages)["reasoning"] = "\n".join(texts)
            case "item_reference":
                checks.unsupported("item_reference", NO_STATE)
            case other:
                checks.refuse("input", "messages, reasoning, function calls and their outputs", other)
    return messages


def _parts(content: Any) -> list[Any]:
    parts = [content] if isinstance(content, str) else checks.listed("content", content or (), MAX_MESSAGES)
    if any(isinstance(part, dict) and part.get("file_id") for part in parts):
        checks.unsupported("file_id", "stored files. Send an image as image_url")
    return parts


def _turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the open assistant message, or starts one. Its reasoning, text and calls arrive as separate items."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]
