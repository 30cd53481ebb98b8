"""Turns a conversation as datasets store it into the messages and tools that a chat template takes."""

from collections.abc import Iterator, Mapping
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.messages import MAX_MESSAGES, Message
from outlast.jobs.columns.cells import nested

# The speakers of ShareGPT, LLaMA-Factory and ms-swift.
_SPEAKERS = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "bing", "bard"),
    "tool_call": ("tool_call", "function_call"),
    "tool": ("tool", "tool_response", "function_response", "observation", "observations"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}


def messages_of(name: str, stored: Any) -> list[Message]:
    """Converts a stored conversation to messages. A final assistant message is the label, and is dropped."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for turn in checks.listed(name, stored, MAX_MESSAGES):
        for message in _messages_in(name, turn):
            if message["role"] == "tool_call":
                unanswered += _add_calls(messages, message.get("content"))
            elif message["role"] == "tool" and unanswered:
                messages.append({"tool_call_id": unanswered.pop(0)} | message)
            else:
                messages.append(message)
                unanswered.clear()
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InvalidInputError(f"{name} holds nothing to answer. A last assistant message is the label.", name)
    return messages


def history_of(stored: Any) -> list[Any]:
    """Reads a `history` column, whose turns are [question, answer] pairs or messages."""
    turns = []
    for turn in checks.listed("history", nested("history", stored) or [], MAX_MESSAGES):
        if not (isinstance(turn, Mapping) or (isinstance(turn, list | tuple) and len(turn) == 2)):
            checks.refuse("history", "a list of [question, answer] pairs", turn)
        turns.append(turn if isinstance(turn, Mapping) else {"user": turn[0], "assistant": turn[1]})
    return turns


def tools_of(stored: Any) -> list[Any] | None:
    """Reads a `tools` column, wrapping LLaMA-Factory's bare functions in OpenAI's form, which templates expect."""
    tools = [nested("tools", tool) for tool in checks.listed("tools", nested("tools", stored) or [], MAX_MESSAGES)]
    return [{"type": "function", "function": tool} if _is_bare(tool) else tool for tool in tools] or None


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, Mapping) and "name" in tool and "type" not in tool


def _messages_in(name: str, turn: Any) -> Iterator[Message]:
    # Parquet gives every message the keys of all, and templates ask whether a key is there.
    given = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    if isinstance(role := given.get("role"), str):
        given["role"] = _ROLES.get(role, role)  # a template may have roles of its own
    elif "from" in given:
        given["role"] = _ROLES[checks.one_of("from", str(given.pop("from")).lower(), tuple(_ROLES))]
    else:
        pair = {_ROLES.get(speaker): text for speaker, text in given.items()}
        if "user" not in pair:
            checks.refuse(name, "a list of objects that each have role and content, or from and value", turn)
        yield from ({"role": role, "content": pair.get(role, "")} for role in ("user", "assistant"))
        return
    if "value" in given and "content" not in given:
        given["content"] = given.pop("value")
    if given["role"] == "user" and "content" not in given:
        checks.refuse(name, "a list of messages that each have content or value", turn)
    yield given


def _add_calls(messages: list[Message], stored: Any) -> list[str]:
    """Adds stored tool calls to the assistant's turn, and returns their ids."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    earlier = checks.listed("tool_calls", messages[-1].get("tool_calls", []))
    functions = nested("function_call", stored)
    calls = [
        {"id": f"c{len(messages):05}{at:03}", "type": "function", "function": function}  # Mistral's have 9 characters
        for at, function in enumerate(functions if isinstance(functions, list) else [functions], len(earlier))
    ]
    messages[-1]["tool_calls"] = earlier + calls
    return [call["id"] for call in calls]
