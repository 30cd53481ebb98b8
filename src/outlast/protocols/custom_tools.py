"""OpenAI's custom tools, which take free text. The model knows each as a function with one string parameter."""

import contextlib
from typing import Any

import pydantic_core

from outlast.common import checks
from outlast.common.logs import warn_once
from outlast.frontend.chat.messages import CUSTOM_INPUT


def function_fields(given_format: object) -> dict[str, Any]:
    """Returns the parameters that stand for a custom tool's format."""
    form = checks.mapping("format", given_format)
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    if checks.one_of("format", form.get("type", "text"), ("text", "grammar")) == "text":
        return {"parameters": parameters}
    grammar = checks.mapping("grammar", form.get("grammar", form))  # Chat Completions nests it
    definition = checks.text("definition", grammar.get("definition"))
    if checks.one_of("syntax", grammar.get("syntax"), ("lark", "regex")) == "regex":
        text["pattern"] = f"^(?:{definition})$"
        return {"parameters": parameters | {"additionalProperties": False}, "strict": True}
    # A call's format escapes its input, which this grammar does not expect. Failing a miss afterwards would end an
    # agent's turn, where the agent itself tells the model what was wrong.
    warn_once("A custom tool's Lark grammar is shown to the model, and is not enforced.")
    text["description"] += f" It must match this Lark grammar:\n{definition}"
    return {"parameters": parameters}


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Translates one of the tools of Chat Completions, if it is a custom one."""
    if tool.get("type") != "custom":
        return tool
    custom = checks.mapping("tools", tool.get("custom"))
    about = {key: custom[key] for key in ("name", "description") if custom.get(key) is not None}
    return {"type": "function", "function": about | function_fields(custom.get("format"))}


def custom_input(arguments: str) -> str:
    """Returns a custom tool's input. A model may have misnamed the one parameter, or have written the input bare."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        if isinstance(value, dict) and (CUSTOM_INPUT in value or len(value) == 1):
            value = value.get(CUSTOM_INPUT, *list(value.values())[:1])
        if isinstance(value, str):
            return value
    return arguments
