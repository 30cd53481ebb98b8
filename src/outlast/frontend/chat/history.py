"""Puts an agent's conversation into the form that a chat template expects. Each content is a list of parts."""

import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat import harmony

Message: TypeAlias = dict[str, Any]

_GEMMA_CALL = "<|tool_call>"
_LISTS_ARGUMENTS = re.compile(r"arguments\s*[|.]\s*items")
_TOOLS_NOTE = """You can call these tools:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "its name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back in <tool_response> tags.
"""


def knows_tools(template: str) -> bool:
    return re.search(r"\btools\b", template) is not None


def for_template(messages: list[Message], template: str) -> list[Message]:
    messages = [_normal(message, template) for message in _with_one_preamble(messages, template)]
    return harmony.with_calls_apart(messages) if harmony.is_template(template) else messages


def tools_for(template: str, tools: Sequence[Any] | None) -> Sequence[Any] | None:
    return list(map(harmony.printable_tool, tools)) if tools and harmony.is_template(template) else tools


def _with_one_preamble(messages: list[Message], template: str) -> list[Message]:
    """Merges leading system and developer messages, since templates refuse or drop a second one."""
    preamble = list(itertools.takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    if len(preamble) < 2 or not (
        harmony.is_template(template) or any(each["role"] == "developer" for each in preamble)
    ):
        return messages
    return [
        messages[0] | {"content": [part for each in preamble for part in each["content"]]},
        *messages[len(preamble) :],
    ]


def _normal(given: Message, template: str) -> Message:
    message = {key: value for key, value in given.items() if key != "tool_calls"}  # templates ask whether it is there
    if message["role"] == "developer" and "developer" not in template:
        message["role"] = "system"
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_with_parsed_arguments(call, template) for call in checks.listed("tool_calls", calls)]
    if calls and (harmony.is_template(template) or _GEMMA_CALL in template):
        # Next to calls, Harmony refuses text together with reasoning, and Gemma ends the turn after text.
        texts = [reasoning, *(part.get("text") for part in message["content"])]
        reasoning, message["content"] = "\n".join(map(str, filter(None, texts))), [_text("")]
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
        message |= {"thinking": reasoning} if harmony.is_template(template) else {}
    return message


def _with_parsed_arguments(call: Any, template: str) -> dict[str, Any]:
    """Parses a call's JSON arguments. Invalid JSON stays text, so that the conversation can go on."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        checks.refuse("tool_calls", "a list of calls that each have a function with a name", call)
    arguments = given = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping) and _LISTS_ARGUMENTS.search(template):
        arguments = {"INVALID_JSON": given}
    return {**call, "function": {**function, "arguments": arguments}}


def with_tools_as_text(messages: list[Message], tools: Sequence[Any] | None) -> list[Message]:
    """Writes tools, calls and results as text in the Hermes format, for a template without tool support.

    The note joins the first message, since some templates refuse a system message.
    """
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        parts = message["content"]
        if calls := message.get("tool_calls"):
            functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
            parts = [part for part in parts if part.get("text") != ""]
            parts += [_text(f"<tool_call>\n{_json(function)}\n</tool_call>") for function in functions]
        if message["role"] != "tool":
            plain.append(message | {"content": parts})
            continue
        if not before or before["role"] != "tool":
            plain.append({"role": "user", "content": []})
        plain[-1]["content"] += [_text("<tool_response>"), *parts, _text("</tool_response>")]
    if tools:
        note, parts = _text(_TOOLS_NOTE.format("\n".join(map(_json, tools)))), plain[0]["content"]
        plain[0]["content"] = [*parts, note] if plain[0]["role"] == "system" else [note, *parts]
    return plain


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"Tools and their calls must be JSON: {error}.", "tools") from None
