"""Reads a conversation into one form: each content is a list of text and image parts, and each call is a function's."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import pydantic_core

from outlast.common import checks
from outlast.common.errors import InvalidInputError

Message: TypeAlias = dict[str, Any]
Part: TypeAlias = dict[str, Any]

MAX_MESSAGES = 10_000  # also for the parts and the calls of one message, and for tools and documents
CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = {"image_url": "image_url", "input_image": "image_url", "image": "image", "image_pil": "image_pil"}
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # each template reads one of them


def read_messages(given: object) -> list[Message]:
    if not (messages := checks.listed("messages", given, MAX_MESSAGES)):
        raise InvalidInputError("messages is empty.", "messages")
    return list(map(_message, messages))


def role_and_text(message: object) -> tuple[str, str]:
    read = _message(message)
    return read["role"], text_of(read)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def thinking_part(text: str) -> Part:
    return {"type": "thinking", "thinking": text}


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in message["content"] if part["type"] == "text")


def reasoning_fields(reasoning: object) -> dict[str, Any]:
    return dict.fromkeys(_REASONING_FIELDS, reasoning) if reasoning else {}


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in _REASONING_FIELDS}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out null fields, which a template would take for values."""
    return {key: value for key, value in fields.items() if value is not None}


def _message(given: object) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        checks.refuse("messages", "a list of objects that each have a role", given)
    if given.get("audio"):
        checks.unsupported("audio", "stored audio. Send its transcript as content")
    # Templates ask whether tool_calls is there, and not whether it is empty.
    message = {
        key: value for key, value in _given(given).items() if key not in ("tool_calls", "function_call", "refusal")
    }
    content = given.get("content")
    parts = checks.listed("content", [content] if isinstance(content, str) else () if content is None else content)
    parts += [given["refusal"]] if given.get("refusal") else []
    message["content"] = list(map(_part, checks.listed("content", parts or [""], MAX_MESSAGES)))
    calls = checks.listed("tool_calls", given.get("tool_calls") or (), MAX_MESSAGES)
    if calls := calls + ([{"function": given["function_call"]}] if given.get("function_call") else []):
        message["tool_calls"] = list(map(_call, calls))
    if message["role"] == "function":
        message["role"] = "tool"
    return message | reasoning_fields(next(filter(None, map(given.get, _REASONING_FIELDS)), None))


def _call(call: object) -> dict[str, Any]:
    """Parses a call's arguments. Those that are no JSON object stay text, so that the conversation can go on."""
    fields = _given(call) if isinstance(call, Mapping) else {}
    function = fields.get("function", call)
    if isinstance(custom := fields.pop("custom", None), Mapping):
        function = {"name": custom.get("name"), "arguments": {CUSTOM_INPUT: custom.get("input")}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        checks.refuse("tool_calls", "a list of calls that each have a function with a name", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            parsed = pydantic_core.from_json(checks.text("arguments", arguments))
            arguments = parsed if isinstance(parsed, dict) else arguments
    elif not isinstance(arguments, Mapping):
        arguments = pydantic_core.to_json(arguments, serialize_unknown=True).decode()
    # The name comes first, as a model writes it, for a template that prints the whole function.
    return fields | {"type": "function", "function": {"name": function["name"], **function, "arguments": arguments}}


def _part(given: object) -> Part:
    part = {"text": given} if isinstance(given, str) else given
    if not isinstance(part, Mapping):
        checks.refuse("content", "a string, or a list of text and image parts", part)
    kind = str(part.get("type") or next((name for name in _IMAGE_PARTS if name in part), "text"))
    if kind in _TEXT_PARTS:
        return text_part(checks.text("content", part.get(_TEXT_PARTS[kind])))
    if kind in ("file", "input_file"):
        return text_part(_file_text(checks.mapping(kind, part.get("file", part))))
    if kind not in _IMAGE_PARTS:
        checks.refuse("content", "text and image parts only, with no video or audio", kind)
    image = part.get(_IMAGE_PARTS[kind], part.get("url"))
    image = image.get("url") if isinstance(image, Mapping) else image
    if not (isinstance(image, str) or (image is not None and _IMAGE_PARTS[kind] != "image_url")):
        checks.refuse(kind, "an object with a url", part)
    return {"type": "image", "image": image}


def _file_text(file: dict[str, Any]) -> str:
    """Returns a text file's name and contents. Its data is base64, alone or in a data URL."""
    if not file.get("file_data"):
        checks.unsupported("file", "stored or fetched files. Send a text file as file_data")
    name, encoded = file.get("filename"), checks.text("file_data", file["file_data"]).rpartition(",")[2]
    with contextlib.suppress(ValueError):
        if not (text := base64.b64decode(encoded, validate=True).decode()).startswith("%PDF-"):
            return f"{checks.text('filename', name)}\n{text}" if name else text
    raise InvalidInputError("file_data must be UTF-8 text in base64. Outlast reads no PDF or other format.", "content")
