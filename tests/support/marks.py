"""Marked words in requests, and the prompts that those requests become."""

import base64
import collections.abc
import itertools
import re
import types
import typing
from types import SimpleNamespace

import typing_extensions

from outlast import InvalidInputError
from outlast.protocols import intake
from outlast.protocols.anthropic import messages_input
from outlast.protocols.anthropic.messages_tools import MessagesTools
from outlast.protocols.openai import responses_input
from outlast.protocols.openai.responses_tools import ResponsesTools
from outlast.protocols.options import RouteOptions
from outlast.protocols.schemas import ChatBody
from tests.support import published

MARK = re.compile(r"Word\d+z")
_numbers = itertools.count()


def mark():
    return f"Word{next(_numbers)}z"


def marks_in(value):
    files = re.findall(r"text/plain;base64,([\w+/=]+)", text := str(value))
    return set(MARK.findall(text + "".join(base64.b64decode(each).decode() for each in files)))


def conversational_templates(tokenizer):
    """The published templates that transformers can render a conversation with. Most others are for speech."""
    chat = [{"role": role, "content": mark()} for role in ("user", "assistant", "user")]
    tool = {"name": "f", "description": "A.", "parameters": {"type": "object", "properties": {}}}

    def converses(template):
        try:
            text = tokenizer.render_chat(chat, template, tools=[{"type": "function", "function": tool}])
        except InvalidInputError:
            return False
        return marks_in(text) == marks_in(chat)

    return {name: template for name, template in published.chat_templates().items() if converses(template)}


def rendered(route, body, tokenizer, template, vision=None):
    """Takes a request's body as far as its prompt."""
    if route == "responses":
        chat = responses_input.as_chat(responses_input.ResponsesBody(**body), ResponsesTools())
    elif route == "messages":
        chat = messages_input.as_chat(messages_input.MessagesBody(**body), MessagesTools())
    else:
        chat = ChatBody(**body)
    service = SimpleNamespace(options=RouteOptions(chat_template=template))
    return intake.chat_of(service, chat).render(tokenizer, vision)


def samples(kind, is_shown, path=()):
    """Returns values of a client's type, which between them take every branch of its unions.

    A string is a marked word if `is_shown(path)`, where the path names the types and fields that lead to it.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        if kind.__name__ in path:
            return []
        fields = typing_extensions.get_type_hints(kind)
        options = {name: samples(each, is_shown, (*path, kind.__name__, name)) for name, each in fields.items()}
        usual = {name: each[0] for name, each in options.items() if each}
        varied = (usual | {name: other} for name, each in options.items() for other in each[1:])
        return [_remarked(each) for each in (usual, *varied)]
    if origin in (typing.Union, types.UnionType):
        return [value for each in arguments for value in samples(each, is_shown, path)]
    if origin in (typing.Literal, typing_extensions.Literal):
        return list(arguments if path[-1] == "role" else arguments[:1])
    if kind is object or origin in (dict, collections.abc.Mapping):
        return [{"key": each} for each in samples(str, is_shown, path)]
    if arguments and origin is not typing.IO:
        return [[each] for each in samples(arguments[0], is_shown, path)]
    if kind is str:
        return [mark() if is_shown(path) else "label"]
    return [kind(1)] if kind in (int, float, bool) else []


def _remarked(value):
    if isinstance(value, dict):
        return {key: _file() if key == "file_data" else _remarked(each) for key, each in value.items()}
    return list(map(_remarked, value)) if isinstance(value, list) else mark() if MARK.match(str(value)) else value


def _file():
    return f"data:text/plain;base64,{base64.b64encode(mark().encode()).decode()}"
