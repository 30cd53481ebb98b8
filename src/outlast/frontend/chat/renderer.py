"""Has a chat template write a conversation, in the form that it can write."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import cachetools

from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.frontend.chat import abilities, harmony, history, preambles
from outlast.frontend.chat.calls import as_json
from outlast.frontend.chat.messages import Message
from outlast.frontend.images.image_processor import ImageProcessor
from outlast.frontend.tokenization.tokenizer import Tokenizer

_KEPT_PROBES = 32
_PLAIN_TYPES = ("string", "number", "integer", "boolean")


class Renderer:
    def __init__(
        self, tokenizer: Tokenizer, template: str, form: str, vision: ImageProcessor | None, *, with_tools: bool
    ) -> None:
        """`form` is that of a message's content: "string", "openai" for a list of parts, or "auto"."""
        self._tokenizer, self._template, self._vision = tokenizer, template, vision
        self._form = "string" if form == "auto" and not (vision and "image" in template) else form
        self.abilities = self._probe(with_tools)

    def render(self, messages: list[Message], options: dict[str, Any]) -> str:
        tools, options = options["tools"], _with_known_effort(options, self.abilities.efforts)
        if "enable_thinking" in options:
            options = {self.abilities.thinking_variable: options["enable_thinking"]} | options
        if tools and harmony.is_template(self._template):
            options = options | {"tools": list(map(harmony.printable_tool, tools))}
        try:
            return self._render(messages, options, self.abilities)
        except InvalidInputError:
            if not (tools and self.abilities.tools):
                raise
        # A template that walks through schemas may know only the simplest.
        return self._render(messages, options | {"tools": list(map(_plain_tool, tools))}, self.abilities)

    def _render(self, messages: list[Message], options: dict[str, Any], can: abilities.Abilities) -> str:
        fitted = history.fit(messages, options["tools"], can)
        write = functools.partial(self._write, **(options if can.tools else options | {"tools": None}))
        if can.call_opening is None:
            return write(fitted)
        prompt = preambles.render(write, fitted, can.call_opening, self._preamble)
        return prompt or self._render(messages, options, dataclasses.replace(can, call_opening=None))

    def _preamble(self, text: str) -> str:
        if harmony.is_template(self._template):
            return harmony.preamble(text)
        return text if str(self.abilities.call_opening).startswith(("<", "[")) else f"{text}\n"

    def _write(self, messages: list[Message], /, **options: Any) -> str:
        placeholder = self._vision.placeholder_text if self._vision and self._form == "string" else ""
        messages = [
            each | {"content": "\n".join(part.get("text", placeholder) for part in each["content"])}
            if self._takes_string(each)
            else each
            for each in messages
        ]
        return self._tokenizer.render_chat(messages, self._template, **options)

    def _takes_string(self, message: Message) -> bool:
        kinds = [part["type"] for part in message["content"]]
        if self._form == "auto" and "is string" in self._template:
            # The template takes strings and lists, but some mishandle a list in a system or empty message.
            return set(kinds) == {"text"} and (len(kinds) == 1 or message["role"] != "user")
        return self._form == "string" and "thinking" not in kinds

    def _probe_key(self, with_tools: bool) -> tuple[object, ...]:
        return weakref.ref(self._tokenizer), self._template, self._form, bool(self._vision), with_tools

    @cachetools.cached(cachetools.LRUCache(_KEPT_PROBES), _probe_key, threading.Lock())
    def _probe(self, with_tools: bool) -> abilities.Abilities:
        def write(messages: list[Message], variables: dict[str, Any]) -> str:
            return self._write(messages, **variables, add_generation_prompt=True)

        placeholder = self._vision.placeholder if self._vision else None
        return abilities.probe(write, self._template, with_tools=with_tools, placeholder=placeholder)


def _with_known_effort(options: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """Agents send a reasoning effort unasked. One that the template refuses becomes the next higher that it takes."""
    if (effort := options.get("reasoning_effort")) in known or effort not in abilities.EFFORTS:
        return options
    higher = [each for each in abilities.EFFORTS[abilities.EFFORTS.index(effort) :] if each in known]
    if effort == "none" or not known:  # for which enable_thinking speaks
        warn_once(f"The chat template refuses the reasoning effort {effort}, so its own default applies.")
        return {name: value for name, value in options.items() if name != "reasoning_effort"}
    nearest = higher[0] if higher else known[-1]
    warn_once(f"The chat template refuses the reasoning effort {effort}, so it gets {nearest}.")
    return options | {"reasoning_effort": nearest}


def _plain_tool(tool: Any) -> Any:
    """Leaves each parameter at most a simple type, and moves the rest of its schema into its description."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        return tool
    schema = dict(given) if isinstance(given := function.get("parameters"), Mapping) else {}
    properties, required = schema.pop("properties", None), schema.pop("required", None) or []
    plain = {name: _plain(each) for name, each in properties.items()} if isinstance(properties, Mapping) else {}
    parameters = {"type": schema.pop("type", "object"), "properties": plain, "required": required}
    description = _described(function.get("description"), schema)
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _plain(schema: Any) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    kind = {"type": rest.pop("type")} if rest.get("type") in _PLAIN_TYPES else {}
    return kind | {"description": _described(rest.pop("description", None), rest)}


def _described(description: object, schema: dict[str, Any]) -> str:
    return f"{description or ''} Schema: {as_json(schema)}".lstrip() if schema else str(description or "")
