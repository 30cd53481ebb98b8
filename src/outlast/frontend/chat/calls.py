"""Rewrites a conversation's calls and results into those that a chat template can write, or else into text."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.abilities import Abilities, CallStyle
from outlast.frontend.chat.messages import Message, text_of, text_part, without_reasoning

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


def tools_note(tools: Sequence[Any]) -> str:
    """Describes tools in the Hermes format, for a template without tool support."""
    return _TOOLS_NOTE.format("\n".join(map(as_json, tools)))


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"Tools and their calls must be JSON: {error}.", "tools") from None


def fit(messages: list[Message], can: Abilities) -> list[Message]:
    fitted: list[Message] = []
    ids: set[str] = set()
    for message, results in _steps(messages):
        if message and "tool_calls" in message and can.calls and (can.last_call or message is not messages[-1]):
            fitted += _native_step(message, results, can, ids)
            continue
        if message:
            fitted.append(_with_calls_as_text(message, can.call_style) if "tool_calls" in message else message)
        fitted += results if can.results and can.result_without_call else _as_users(results)
    return fitted


def _steps(messages: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Groups each message with the results that follow it."""
    steps: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            steps[-1][1].append(message)
        else:
            steps.append((message, []))
    return steps


def _native_step(message: Message, results: list[Message], can: Abilities, ids: set[str]) -> Iterator[Message]:
    calls = [call | {"function": _with_writable_arguments(call["function"], can)} for call in message["tool_calls"]]
    kept = len(results) if can.unmatched_ids else len(calls)
    results, surplus = results[:kept], _as_users(results[kept:])
    owners = _owners(calls, results)
    if not (can.any_call_id and can.unmatched_ids):
        calls = [call | {"id": _unique_id(call.get("id"), can, ids)} for call in calls]
        results = [each | {"tool_call_id": calls[at]["id"]} for each, at in zip(results, owners, strict=True)]
    if not can.unnamed_result:
        results = [{"name": calls[at]["function"]["name"]} | each for each, at in zip(results, owners, strict=True)]
    if not can.keeps_text_before_calls and text_of(message):
        yield {key: value for key, value in without_reasoning(message).items() if key != "tool_calls"}
        message = message | {"content": [text_part("")]}
    if can.parallel_calls:
        yield from (message | {"tool_calls": calls}, *results, *surplus)
        return
    # One call to a message, each followed by its result. The results keep their order, and with it their images'.
    answers: dict[int, list[Message]] = {}
    for at, result in zip(owners, results, strict=True):
        answers.setdefault(at, []).append(result)
    for at in answers | dict.fromkeys(range(len(calls))):
        yield from (message | {"tool_calls": [calls[at]]}, *answers.get(at, ()))
        message = {"role": message["role"], "content": [text_part("")]}
    yield from surplus


def _owners(calls: list[dict[str, Any]], results: list[Message]) -> list[int]:
    """Returns the index of each result's call: the one with its id, or else a free one, or else the last result's."""
    by_id = {str(call.get("id")): at for at, call in reversed(list(enumerate(calls)))}
    found = [by_id.pop(str(result.get("tool_call_id")), None) for result in results]
    free = iter(sorted(set(range(len(calls))).difference(found)))
    owners: list[int] = []
    for at in found:
        owners.append(next(free, owners[-1] if owners else 0) if at is None else at)
    return owners


def _unique_id(given: object, can: Abilities, used: set[str]) -> str:
    """Keeps a call's id if it can. Mistral's templates take only nine letters and digits."""
    candidates = itertools.chain([given], (f"{number:09}" for number in itertools.count(len(used))))
    texts = (each for each in candidates if isinstance(each, str) and each not in used)
    used.add(found := next(each for each in texts if can.any_call_id or (len(each) == 9 and each.isalnum())))
    return found


def _with_writable_arguments(function: dict[str, Any], can: Abilities) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str) and not can.broken_arguments:
        arguments = {"INVALID_JSON": arguments}
    return function | {
        "arguments": arguments if can.object_arguments or isinstance(arguments, str) else as_json(arguments)
    }


def _with_calls_as_text(message: Message, style: CallStyle) -> Message:
    functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    if style == "granite":
        text = f"<|tool_call|>{as_json(functions)}"
    elif style == "lfm2":
        text = f"<|tool_call_start|>[{', '.join(_pythonic(**function) for function in functions)}]<|tool_call_end|>"
    else:
        text = "\n".join(f"<tool_call>\n{as_json(function)}\n</tool_call>" for function in functions)
    parts = [*(part for part in message["content"] if part.get("text") != ""), text_part(text)]
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": parts}


def _pythonic(name: str, arguments: str | dict[str, Any]) -> str:
    named = {"INVALID_JSON": arguments} if isinstance(arguments, str) else arguments
    values = (as_json(value) if isinstance(value, str) else repr(value) for value in named.values())
    return f"{name}({', '.join(map('{}={}'.format, named, values))})"


def _as_users(results: list[Message]) -> list[Message]:
    opening, closing = text_part("<tool_response>"), text_part("</tool_response>")
    parts = [part for result in results for part in (opening, *result["content"], closing)]
    return [{"role": "user", "content": parts}] if results else []
