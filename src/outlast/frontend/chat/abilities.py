"""Finds out what a chat template can write, by rendering small conversations and looking for their words."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from outlast.common.errors import InvalidInputError
from outlast.frontend.chat import harmony
from outlast.frontend.chat.messages import Message, reasoning_fields, text_of, text_part, thinking_part

Write: TypeAlias = Callable[[list[Message], dict[str, Any]], str]  # from messages and a template's variables
CallStyle: TypeAlias = Literal["hermes", "granite", "lfm2"]  # each is the name of the parser that reads it

INSTRUCTION_ROLES = ("system", "developer")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MARK = re.compile(r"mark\d+x")
_STYLE_HINTS: dict[str, CallStyle] = {"<|tool_call|>": "granite", "List of tools: ": "lfm2"}
_NAME = "probed_function"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A function.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template writes without refusing it or leaving a part out. The defaults leave a conversation as it is."""

    first_roles: tuple[str, ...] = INSTRUCTION_ROLES  # of an instruction that opens the conversation
    later_roles: tuple[str, ...] = INSTRUCTION_ROLES  # of one that comes later, and is written in its place
    second_system: bool = True
    system_in_any_turn: bool = True  # and not only while a user's message is the last
    repeated_user: bool = True
    repeated_assistant: bool = True
    assistant_first: bool = True
    no_user: bool = True
    empty_messages: bool = True
    named_roles: tuple[str, ...] = ("system", "developer", "user", "assistant")  # whose speaker's name it writes
    reasoning_as_part: bool = False  # and not as a field of the message
    efforts: tuple[str, ...] = EFFORTS  # the values of reasoning_effort that it does not refuse
    thinking_variable: str = "enable_thinking"  # which turns reasoning on and off
    image_roles: tuple[str, ...] = (*INSTRUCTION_ROLES, "assistant", "tool")  # beside the user's

    tools: bool = True
    tools_need_system: bool = False
    calls: bool = True
    call_style: CallStyle = "hermes"  # for the calls that it does not write, which go into the text
    results: bool = True
    object_arguments: bool = True
    broken_arguments: bool = True  # text that is no JSON
    any_call_id: bool = True
    unmatched_ids: bool = True  # calls with no id or the same one, and results with another
    unnamed_result: bool = True
    parallel_calls: bool = True
    text_before_calls: bool = True
    call_opening: str | None = None  # what precedes a call's name, if the template leaves out the text before it
    result_without_call: bool = True
    user_after_result: bool = True
    last_call: bool = True  # one that ends the conversation

    @property
    def keeps_text_before_calls(self) -> bool:
        """Whether that text can stay in its message, for the template or `preambles` to write."""
        return self.text_before_calls or self.call_opening is not None


def _knows_tools(template: str) -> bool:
    return re.search(r"\btools\b", template) is not None


def probe(write: Write, template: str, *, with_tools: bool, placeholder: str | None) -> Abilities:
    """`placeholder` is what an image becomes in the prompt, if the model takes images."""
    asked = _Probe(write, _TOOLS if with_tools else None)
    user, assistant, system, writes = asked.user, asked.assistant, asked.system, asked.writes
    if not writes(user(), assistant(), user()):  # it needs variables, or is not meant for whole conversations
        return Abilities(tools=(known := _knows_tools(template)), calls=known, results=known)
    found = _tool_abilities(asked, template)
    step = asked.step if found["calls"] else lambda **_: []
    lists_tools = _NAME in asked.text(user())
    roles = [role for role in INSTRUCTION_ROLES if role == "system" or role in template]  # some write any role's name

    def stays_in_place(role: str) -> bool:
        later = functools.partial(asked.message, role)
        chats = (
            (user(), assistant(), later(), user()),
            (user(), later(), *step(), later(), assistant(), user(), later()),
        )
        return all(writes(*chat, in_order=True) and writes(system(), *chat) for chat in chats)

    def takes_image(role: str) -> bool:
        call, result = asked.step() if found["calls"] else (assistant(), asked.message("tool"))
        chat = [asked.message(role if role in INSTRUCTION_ROLES else "system"), user(), call, result]
        next(each for each in chat if each["role"] == role)["content"].append({"type": "image"})
        return str(placeholder) in asked.text(*chat[: 4 if found["results"] else 3])

    def writes_name(role: str) -> bool:
        if role == "assistant":
            return writes(user(), *step(name=asked.mark()), assistant(name=asked.mark()), user())
        return writes(user(name=asked.mark()), user(name=asked.mark()))

    def is_switch(variable: str) -> bool:
        question = user()
        return asked.text(question, **{variable: True}) != asked.text(question, **{variable: False})

    only_system = writes(system()) and (not lists_tools or _NAME in asked.text(system()))
    return Abilities(
        first_roles=tuple(role for role in roles if writes(asked.message(role), user())),
        later_roles=tuple(filter(stays_in_place, roles)),
        second_system=writes(system(), system(), user()),
        system_in_any_turn=writes(system(), user(), *step(), assistant()),
        repeated_user=writes(user(), user(), assistant(), user(), user()),
        repeated_assistant=writes(user(), assistant(), assistant(), *step(), assistant(), user()),
        assistant_first=writes(assistant(), user()) and writes(*step(), assistant(), user()),
        no_user=only_system and writes(system(), assistant()),
        empty_messages=writes(user(content=[text_part("")]), assistant(content=[text_part("")]), user()),
        named_roles=tuple(filter(writes_name, ("user", "assistant"))),  # instructions may be merged, and lose theirs
        tools_need_system=not lists_tools and _NAME in asked.text(system(), user()),
        reasoning_as_part=_takes_thinking_part(asked),
        efforts=tuple(effort for effort in EFFORTS if asked.text(user(), reasoning_effort=effort)),
        thinking_variable=next(filter(is_switch, ("enable_thinking", "thinking")), Abilities.thinking_variable),
        image_roles=tuple(filter(takes_image, Abilities.image_roles)) if placeholder else (),
        **found,
    )


def _tool_abilities(asked: "_Probe", template: str) -> dict[str, Any]:
    user, assistant, step, writes = asked.user, asked.assistant, asked.step, asked.writes
    question, result = user(), functools.partial(asked.message, "tool")
    # Phi-4-mini's template names tools, but as a field of a message.
    if not _knows_tools(template) or asked.text(question, tools=_TOOLS) in ("", asked.text(question, tools=None)):
        return {"tools": False, "calls": False, "results": False}
    asked.has_object_arguments = writes(user(), *step())
    if not writes(user(), *step(), *step(), assistant(), user()):
        style = next((style for hint, style in _STYLE_HINTS.items() if hint in template), "hermes")
        results = writes(user(), assistant(), result(), result(), assistant(), user())
        return {"calls": False, "call_style": style, "results": results}

    (call, answer), (other, other_answer) = step(), step()
    both = user(), call | {"tool_calls": call["tool_calls"] + other["tool_calls"]}, answer, other_answer
    is_parallel = writes(*both)
    stray = functools.partial(result, tool_call_id="00unknown")
    unmatched = [
        (user(), *step(call_id=None), *step(call_id=None)),
        (user(), call, result(), stray()),
        (*(both if is_parallel else (user(), other, other_answer)), *step(call_id=other_answer["tool_call_id"])),
    ]
    uncalled = [
        (stray(), user()),
        (user(), assistant(), stray(), assistant(), user()),
        (user(), result(), stray(), assistant(), stray(), user()),
    ]
    preamble = step(content=[text_part(asked.mark())])
    preamble += step(content=[text_part(asked.mark())], **reasoning_fields("A thought."))
    has_text = writes(user(), *preamble, assistant(), user(), in_order=True)
    return {
        "calls": True,
        "results": True,
        "object_arguments": asked.has_object_arguments,
        "broken_arguments": writes(user(), *step(arguments=f"{{{asked.mark()}")),
        "any_call_id": all(writes(user(), *step(call_id=each)) for each in ("0", "call_of_another_server")),
        "unmatched_ids": all(itertools.starmap(writes, unmatched)),
        "unnamed_result": writes(user(), call, result(tool_call_id=answer["tool_call_id"])),
        "parallel_calls": is_parallel,
        "text_before_calls": has_text,
        "call_opening": None if has_text else _call_opening(asked, template),
        "result_without_call": all(itertools.starmap(writes, uncalled)),
        "user_after_result": writes(user(), call, answer, user()) and writes(user(), call, user()),
        "last_call": writes(user(), call),
    }


def _takes_thinking_part(asked: "_Probe") -> bool:
    reply = asked.assistant(content=[thinking_part(thought := asked.mark()), text_part("A")])
    prompt = asked.text(asked.user(), reply, asked.user())
    return thought in prompt and not re.search("['\"]thinking['\"]", prompt)  # or it has printed the part as a dict


def _call_opening(asked: "_Probe", template: str) -> str | None:
    """Returns what is written between the place of a reply's text and its first call's name, if that is fixed."""
    question, reply = asked.user(), asked.assistant()
    start = asked.text(question, reply).partition(text_of(reply))[0]
    if harmony.is_template(template):  # where text has a header of its own
        start = asked.text(question)
    called = asked.text(question, *asked.step(), *asked.step())
    opening = called.removeprefix(start).partition(_NAME)[0]
    return opening if called.startswith(start) and called.removeprefix(start).count(opening + _NAME) == 2 else None


class _Probe:
    """Makes messages that each hold a word of their own, and renders them."""

    def __init__(self, write: Write, tools: Sequence[Any] | None) -> None:
        self._write, self._tools, self._numbers = write, tools, itertools.count()
        self.has_object_arguments = True
        self.system, self.user, self.assistant = (
            functools.partial(self.message, role) for role in ("system", "user", "assistant")
        )

    def mark(self) -> str:
        return f"mark{next(self._numbers)}x"

    def message(self, role: str, **fields: Any) -> Message:
        return {"role": role, "content": [text_part(self.mark())]} | fields

    def step(self, *, arguments: str | None = None, call_id: str | None = "", **fields: Any) -> list[Message]:
        """Returns a call and its result. By default their id has nine characters, as the strictest templates need."""
        call_id = f"{next(self._numbers):09}" if call_id == "" else call_id
        usual = {"key": self.mark()} if self.has_object_arguments else f'{{"key": "{self.mark()}"}}'
        call: dict[str, Any] = {"type": "function", "function": {"name": _NAME, "arguments": arguments or usual}}
        result = self.message("tool", name=_NAME)
        if call_id:
            call["id"] = result["tool_call_id"] = call_id
        return [{"role": "assistant", "content": [text_part("")], "tool_calls": [call]} | fields, result]

    def text(self, *messages: Message, **variables: Any) -> str:
        """Returns the prompt, which is empty if the template refuses."""
        try:
            return self._write(list(messages), {"tools": self._tools} | variables)
        except InvalidInputError:
            return ""

    def writes(self, *messages: Message, in_order: bool = False) -> bool:
        given, found = (list(dict.fromkeys(_MARK.findall(text))) for text in (repr(messages), self.text(*messages)))
        return found == given if in_order else set(found) == set(given)
