"""Input for gpt-oss's Harmony format: tools that its template accepts, preambles, and grammars for its headers."""

import json
from collections.abc import Mapping
from typing import Any

from outlast.frontend.grammar import lark
from outlast.frontend.thinking import CHANNEL, END, HARMONY, MESSAGE, START


def is_template(template: str) -> bool:
    return CHANNEL in template


def printable_tool(tool: Any) -> Any:
    """Makes a tool's description and enum defaults strings, since the template concatenates them unconverted."""
    if not (isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping)):
        return tool
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    if isinstance(schema := function.get("parameters"), Mapping) and isinstance(schema.get("properties"), Mapping):
        properties = {name: _with_default_as_text(each) for name, each in schema["properties"].items()}
        function["parameters"] = {**schema, "properties": properties}
    return {**tool, "function": function}


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return {**schema, "default": json.dumps(schema["default"], default=str)}


def preamble(text: str) -> str:
    """Returns the commentary message that precedes a call, from after its role to after the call's."""
    return f"{CHANNEL}commentary{MESSAGE}{text}{END}{START}assistant"


def final_header(rules: lark.Builder) -> str:
    """Returns the grammar of the optional header before an answer."""
    return f'({rules.marker(CHANNEL)} "final" {rules.marker(MESSAGE)})?'


def reasoning_before(rules: lark.Builder, answer: str) -> str:
    """Returns the grammar of the reasoning and headers that precede the grammar `answer`."""
    header, next_start = (
        " ".join(map(rules.marker, pieces)) for pieces in ((CHANNEL, HARMONY.label, MESSAGE), (START, "assistant"))
    )
    writes_headers = rules.marker(CHANNEL) in answer  # as a grammar for calls does
    return f"({header} {rules.text_through(END)} {next_start})? {'' if writes_headers else final_header(rules)}"
