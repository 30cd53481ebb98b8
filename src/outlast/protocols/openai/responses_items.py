"""Translates the input items of the Responses API into chat messages."""

import json
from typing import Any

from outlast.common import checks
from outlast.frontend.chat.messages import CUSTOM_INPUT, MAX_MESSAGES, Message
from outlast.protocols.openai.responses_tools import SEARCH, ResponsesTools, function_name

NO_STATE = "stored state of this kind here. Send the whole conversation as input"
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "fingerprint")
_OUTCOMES = ("results", "result", "outputs", "output", "error")  # which a hosted tool's call holds itself
_NOTICES = ("current_time_reminder", "reasoning_deadline")
_RECORDS = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


class Conversation:
    def __init__(self, instructions: str | None, tools: ResponsesTools) -> None:
        self.messages: list[Message] = [{"role": "system", "content": [instructions]}] if instructions else []
        self._has_instructions, self._tools = bool(instructions), tools
        self._thoughts: list[str] = []  # of the open assistant message

    def read(self, items: list[dict[str, Any]]) -> list[Message]:
        for item in items:
            self._read(item)
        self._end_turn()
        return self.messages

    def _read(self, item: dict[str, Any]) -> None:
        match kind := checks.text("input", item.get("type") or ("message" if "role" in item else "item_reference")):
            case "message" if item.get("role") == "assistant":
                self._turn()["content"] += _parts(item.get("content"))
            case "message":
                role = checks.text("role", item.get("role"))
                joins = role == "system" and self._has_instructions and len(self.messages) == 1
                self._add("developer" if joins else role, _parts(item.get("content")))  # which merges with the first
            case "agent_message":
                sender = f"Message from {item.get('author')} to {item.get('recipient')}:"
                self._add("user", [sender, *map(_readable, _parts(item.get("content")))])
            case "reasoning":
                self._turn()
                parts = _parts(item.get("content") or item.get("summary"))
                self._thoughts += (
                    checks.text("reasoning", checks.mapping("reasoning", each).get("text")) for each in parts
                )
            case "function_call":
                self._call(item, function_name(item), item.get("arguments"))
            case "custom_tool_call":
                self._call(item, function_name(item), {CUSTOM_INPUT: checks.text("input", item.get("input"))})
            case "tool_search_call":
                self._call(item, SEARCH, item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._result(item, _parts(item.get("output")))
            case "tool_search_output":
                self._result(item, self._tools.found(item.get("tools")) or ["No tools were found."])
            case "additional_tools":
                self._tools.declare(item.get("tools"))
            case "item_reference":
                checks.unsupported("item_reference", NO_STATE)
            case _:
                self._read_built_in(kind, item)

    def _read_built_in(self, kind: str, item: dict[str, Any]) -> None:
        """Shows what OpenAI's own tools did earlier in the conversation, as calls and results in JSON."""
        fields = {key: each for key, each in item.items() if each is not None and key not in _BOOKKEEPING}
        if kind in _NOTICES + _RECORDS:
            self._add("system" if kind in _NOTICES else "user", [_json({kind: fields})])
        elif kind.startswith("video_") or not kind.endswith(("_call", "_call_output", "program", "program_output")):
            checks.refuse("input", "messages, reasoning, calls and their outputs, with no video or stored state", kind)
        elif kind.endswith("_output"):
            screenshot = (
                checks.mapping("output", fields.pop("output", None)) if kind == "computer_call_output" else None
            )
            images = _parts([screenshot | {"type": "input_image"}]) if screenshot else []
            self._result(item, [_json(fields), *images])
        else:
            outcome = {key: fields.pop(key) for key in _OUTCOMES if key in fields}
            self._call(item, kind.removesuffix("_call"), fields)
            drawn = outcome.pop("result", None) if kind == "image_generation_call" else None
            if "call_id" not in item:  # no output item follows
                images = [{"type": "input_image", "image_url": f"data:;base64,{drawn}"}] if drawn else []
                self._result(item, [_json(outcome), *images])

    def _call(self, item: dict[str, Any], name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn().setdefault("tool_calls", []).append(
            {"id": _call_id(item), "type": "function", "function": function}
        )

    def _result(self, item: dict[str, Any], parts: list[Any]) -> None:
        self._add("tool", parts, tool_call_id=_call_id(item))

    def _add(self, role: str, parts: list[Any], **fields: Any) -> None:
        self._end_turn()
        self.messages.append({"role": role, "content": parts, **fields})

    def _turn(self) -> Message:
        """Returns the open assistant message, or starts one. Its reasoning, text and calls arrive as separate items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._add("assistant", [])
        return self.messages[-1]

    def _end_turn(self) -> None:
        if self._thoughts:
            self.messages[-1]["reasoning"], self._thoughts = "\n".join(self._thoughts), []


def _call_id(item: dict[str, Any]) -> object:
    return item.get("call_id") or item.get("id")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _readable(part: Any) -> Any:
    """Only OpenAI's servers encrypt what one agent tells another, so for any other this field holds plain text."""
    is_encrypted = isinstance(part, dict) and part.get("type") == "encrypted_content"
    return checks.text("encrypted_content", part.get("encrypted_content")) if is_encrypted else part


def _parts(content: Any) -> list[Any]:
    parts = [content] if isinstance(content, str) else checks.listed("content", content or (), MAX_MESSAGES)
    if any(isinstance(part, dict) and part.get("file_id") for part in parts):
        checks.unsupported("file_id", "files in prompts by id. Send an image as image_url, and text as file_data")
    return parts
