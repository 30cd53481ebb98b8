"""Translates the messages and content blocks of Anthropic's Messages API into chat messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from outlast.common import checks
from outlast.frontend.chat.messages import MAX_MESSAGES, Message
from outlast.protocols.anthropic.messages_tools import MessagesTools

_BILLING_HEADER = "x-anthropic-billing-header:"
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OPAQUE = ("redacted_thinking", "fallback")  # encrypted, and a note of which model answered
_RECORDS = ("browser_state", "mcp_tool_listing")


def system_messages(system: object, tools: MessagesTools) -> list[Message]:
    """Leaves out Claude Code's billing header, which differs between requests and would defeat the prefix cache."""
    blocks = _blocks(system or ())
    if blocks and isinstance(text := blocks[0].get("text"), str) and text.startswith(_BILLING_HEADER):
        rest = text.partition("\n")[2]
        blocks[:1] = _blocks(rest or ())
    return list(_turn("system", blocks, tools)) if blocks else []


def chat_messages(given: list[dict[str, Any]], tools: MessagesTools) -> list[Message]:
    last_user = max((at for at, each in enumerate(given) if each.get("role") == "user"), default=0)
    shown = (each for at, each in enumerate(given) if at > last_user or each.get("clear_at") != "next_user_message")
    messages: list[Message] = []
    for role, run in itertools.groupby(shown, lambda each: each.get("role")):  # a run of one role is one turn
        checks.one_of("role", role, ("user", "assistant", "system"))
        blocks = [block for each in run for block in _blocks(each.get("content") or ())]
        if blocks or role != "system":  # which may carry only settings
            messages += _turn(str(role), blocks, tools)
    return messages


def _turn(role: str, blocks: list[dict[str, Any]], tools: MessagesTools) -> Iterator[Message]:
    """Each result becomes a message: ahead of a user's other blocks, and between an assistant's, for a hosted tool."""

    def role_of(block: dict[str, Any]) -> str:
        kind = str(block.get("type"))
        return "tool" if kind.endswith("tool_result") else "assistant" if kind in (*_CALLS, "thinking") else role

    blocks = [block for block in blocks if block.get("type") not in _OPAQUE]
    if not blocks:
        yield {"role": role, "content": []}
    ordered = sorted(blocks, key=lambda block: role_of(block) != "tool") if role == "user" else blocks
    for own, run in itertools.groupby(ordered, role_of):
        if own == "tool":
            yield from (_result(block, tools) for block in run)
        else:
            yield _message(own, list(run), tools)


def _message(role: str, blocks: list[dict[str, Any]], tools: MessagesTools) -> Message:
    parts, calls, thoughts = list[Any](), [], []
    for block in blocks:
        if block.get("type") in _CALLS:
            function = {"name": block.get("name"), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif block.get("type") == "thinking":
            thoughts.append(checks.text("thinking", block.get("thinking")))
        else:
            parts += _parts(block, tools)
    reasoning = {"reasoning": "\n".join(thoughts)} if thoughts else {}
    return {"role": role, "content": parts, "tool_calls": calls} | reasoning


def _result(block: dict[str, Any], tools: MessagesTools) -> Message:
    parts, content = list[Any](["Error:"] if block.get("is_error") else []), block.get("content") or ()
    if block["type"] in ("tool_result", "mcp_tool_result"):
        parts += [part for each in _blocks(content) for part in _parts(each, tools)]
    elif isinstance(content, dict) and content.get("type") == "web_fetch_result":
        parts += [
            *_texts(content, "url", "retrieved_at"),
            *_parts(checks.mapping("content", content.get("content")), tools),
        ]
    else:
        parts.append(_record(content))
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": parts}


def _parts(block: dict[str, Any], tools: MessagesTools) -> list[Any]:
    match kind := block.get("type"):
        case "text":
            return [block]
        case "image":
            return [_image(checks.mapping("source", block.get("source")))]
        case "document":
            body = _document(checks.mapping("source", block.get("source")))
            return [*_texts(block, "title", "context"), *(part for each in body for part in _parts(each, tools))]
        case "search_result":
            body = _blocks(block.get("content"))
            return [*_texts(block, "title", "source"), *(part for each in body for part in _parts(each, tools))]
        case "tool_reference":
            return [tools.load(checks.text("tool_name", block.get("tool_name")))]
        case "tool_addition" | "tool_removal":
            return [tools.change(block)]
        case "compaction":
            changes = _blocks(block.get("tool_changes") or ())
            return [*_texts(block, "content"), *map(tools.change, changes)]
    if kind not in _RECORDS:
        checks.refuse("content", "text, images, documents, calls and results, with no stored files", kind)
    return [_record(block)]


def _image(source: dict[str, Any]) -> dict[str, Any]:
    if checks.one_of("source", source.get("type"), ("base64", "url")) == "url":
        return {"type": "image_url", "image_url": source.get("url")}
    return {"type": "image_url", "image_url": f"data:;base64,{checks.text('source', source.get('data'))}"}


def _document(source: dict[str, Any]) -> list[dict[str, Any]]:
    if source.get("type") not in ("text", "content"):
        checks.refuse(
            "source", "a document's text or content, since Outlast reads no PDF or stored file", source.get("type")
        )
    return _blocks(source.get("data" if source["type"] == "text" else "content"))


def _record(value: object) -> str:
    """Writes a result that has a structure of its own as JSON."""

    def readable(each: object) -> object:
        if isinstance(each, dict):
            return {key: readable(item) for key, item in each.items() if not key.startswith(("encrypted_", "cache_"))}
        return list(map(readable, each)) if isinstance(each, list) else each

    return json.dumps(readable(value), ensure_ascii=False)


def _texts(block: dict[str, Any], *names: str) -> list[str]:
    return [checks.text(name, block[name]) for name in names if block.get(name)]


def _blocks(content: Any) -> list[dict[str, Any]]:
    given = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [checks.mapping("content", block) for block in checks.listed("content", given, MAX_MESSAGES)]
