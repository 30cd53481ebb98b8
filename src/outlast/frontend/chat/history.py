"""Rewrites a conversation into one that a chat template can write whole.

Each step changes only what the template would refuse or leave out. Nothing moves to an earlier turn, so the prompt of
a longer conversation starts with that of a shorter one, and hits the prefix cache.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from outlast.frontend.chat import calls
from outlast.frontend.chat.abilities import INSTRUCTION_ROLES, Abilities
from outlast.frontend.chat.messages import (
    Message,
    Part,
    reasoning_fields,
    text_of,
    text_part,
    thinking_part,
    without_reasoning,
)


def fit(messages: list[Message], tools: Sequence[Any] | None, can: Abilities) -> list[Message]:
    messages = _with_instructions_in_place(list(_with_names_written(messages, can)), can)
    messages = list(_with_images_from_users(messages, can))
    messages = calls.fit(messages, can)
    if tools and not can.tools:
        messages = _with_note(messages, calls.tools_note(tools))
    elif tools and can.tools_need_system and messages[0]["role"] not in INSTRUCTION_ROLES:
        messages.insert(0, _empty("system"))
    return [_with_writable_content(each, can) for each in _taking_turns(_with_system_written(messages, can), can)]


def _with_names_written(messages: list[Message], can: Abilities) -> Iterator[Message]:
    """Puts a speaker's name before the text. An assistant's is announced, or the model would begin its reply so too."""
    announced = None
    for message in messages:
        role, name = message["role"], message.get("name")
        if not name or role in can.named_roles or role not in Abilities.named_roles:
            yield message
            continue
        unnamed = {key: value for key, value in message.items() if key != "name"}
        if role != "assistant":
            first, *rest = message["content"]
            unnamed["content"] = [*_joined([[text_part(f"{name}:"), first]], " "), *rest]
        elif name != announced:
            announced = name
            yield {"role": "system", "content": [text_part(f"The assistant that speaks next is {name}.")]}
        yield unnamed


def _with_instructions_in_place(messages: list[Message], can: Abilities) -> list[Message]:
    """Merges the leading system and developer messages, and adds a later one to the message before it."""
    leading = list(itertools.takewhile(lambda each: each["role"] in INSTRUCTION_ROLES, messages))
    rest = messages[len(leading) :]
    if leading and (not can.second_system or any(each["role"] == "developer" for each in leading)):
        role = leading[0]["role"] if leading[0]["role"] in can.first_roles else "system"
        leading = [leading[0] | {"role": role, "content": [part for each in leading for part in each["content"]]}]
    runs = [[each] for each in leading]
    for message in rest:
        if message["role"] not in INSTRUCTION_ROLES or message["role"] in can.later_roles:
            runs.append([message])
        elif "system" in can.later_roles:
            runs.append([message | {"role": "system"}])
        else:
            parts = _joined(
                [[text_part("<system-reminder>")], message["content"], [text_part("</system-reminder>")]], "\n"
            )
            # As a user's message it would end a run of calls, whose reasoning templates then drop.
            if runs[-1][0]["role"] not in ("user", "tool"):
                runs.append([])
            runs[-1].append({"role": "user", "content": parts})
    return list(map(_merged, runs))


def _with_images_from_users(messages: list[Message], can: Abilities) -> Iterator[Message]:
    """Moves the images of other roles to the nearest place for a user's message, in their order."""
    for role, group in itertools.groupby(messages, lambda each: each["role"]):
        run = list(group)
        images = [part for each in run for part in each["content"] if part["type"] == "image"]
        if not images or role not in Abilities.image_roles or role in can.image_roles:
            yield from run
            continue
        shown = {"role": "user", "content": images}
        run = [each | {"content": [text_part(text_of(each))]} for each in run]
        yield from [shown, *run] if role == "assistant" else [*run, shown]


def _with_note(messages: list[Message], note: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": [text_part(note)]}, *messages]
    parts = [*first["content"], text_part(note)] if first["role"] != "user" else [text_part(note), *first["content"]]
    return [first | {"content": parts}, *rest]


def _with_system_written(messages: list[Message], can: Abilities) -> list[Message]:
    """Puts the system message at the start of a user's, if the template would not write it."""
    first, *rest = messages
    is_known = first["role"] in can.first_roles
    if first["role"] not in INSTRUCTION_ROLES or (
        is_known and (can.system_in_any_turn or messages[-1]["role"] == "user")
    ):
        return messages
    # Mistral Nemo's template has written it in the last user's message for as long as that was the last of all.
    users = [at for at, each in enumerate(rest) if each["role"] == "user" and (is_known or not at)]
    if not users:
        return [first | {"role": "user"}, *rest]
    rest[users[-1]] = _merged([first, rest[users[-1]]]) | {"role": "user"}
    return rest


def _taking_turns(messages: list[Message], can: Abilities) -> Iterator[Message]:
    """Merges neighbours of one role, and puts an empty message where the template expects the other side's."""
    start = sum(1 for _ in itertools.takewhile(lambda each: each["role"] in INSTRUCTION_ROLES, messages))
    yield from messages[:start]
    rest = messages[start:]
    lacks_user = not can.no_user and all(each["role"] != "user" for each in rest)
    if lacks_user or (rest and rest[0]["role"] != "user" and not can.assistant_first):
        yield _empty("user")
    runs: list[list[Message]] = []
    for message in rest:
        before = runs[-1][-1] if runs else None
        is_repeat = before and _is_refused_repeat(before, message, can)
        if is_repeat and ("tool_calls" not in message or can.keeps_text_before_calls):
            runs[-1].append(message)
            continue
        is_in_calls = before and (before["role"] == "tool" or "tool_calls" in before)
        if is_repeat or (is_in_calls and message["role"] == "user" and not can.user_after_result):
            runs.append([_empty("user" if is_repeat else "assistant")])
        runs.append([message])
    yield from map(_merged, runs)


def _is_refused_repeat(before: Message, message: Message, can: Abilities) -> bool:
    is_allowed = {"user": can.repeated_user, "assistant": can.repeated_assistant}.get(message["role"], True)
    return before["role"] == message["role"] and not is_allowed and "tool_calls" not in before


def _with_writable_content(message: Message, can: Abilities) -> Message:
    if not (can.empty_messages or "tool_calls" in message) and message["content"] == [text_part("")]:
        message = message | {"content": [text_part(" ")]}
    if can.reasoning_as_part and message["role"] == "assistant" and message.get("reasoning"):
        parts = [thinking_part(str(message["reasoning"])), *_joined([message["content"]], "\n")]
        return without_reasoning(message) | {"content": parts}
    return message


def _empty(role: str) -> Message:
    return {"role": role, "content": [text_part("")]}


def _merged(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    fields = {key: value for each in reversed(run) for key, value in each.items()}  # the first message's win
    reasoning = "\n\n".join(str(each["reasoning"]) for each in run if each.get("reasoning"))
    contents = (_joined([each["content"]], "\n") for each in run)
    return fields | {"content": _joined(contents, "\n\n")} | reasoning_fields(reasoning)


def _joined(contents: Iterable[list[Part]], separator: str) -> list[Part]:
    """Concatenates contents. Adjacent texts become one part, since some templates put nothing between parts."""
    joined: list[Part] = []
    for kind, run in itertools.groupby(itertools.chain(*contents), lambda part: part["type"]):
        parts = list(run)
        joined += [text_part(separator.join(filter(None, map(itemgetter("text"), parts))))] if kind == "text" else parts
    return joined
