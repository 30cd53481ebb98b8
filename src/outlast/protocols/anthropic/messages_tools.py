"""Translates the tools and the tool_choice of Anthropic's Messages API."""

import json
from typing import Any

from outlast.common import checks
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.protocols.toolbox import HOSTED, Toolbox

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_FIELDS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
_HOSTED_SEARCH = "tool_search_tool_"
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "advisor_", "mcp_toolset", _HOSTED_SEARCH)


class MessagesTools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self._hosted_names: set[str] = set()

    def declare(self, given: list[dict[str, Any]]) -> None:
        """Takes the request's tools. They are deferred only if the client has a tool that could load them."""
        tools = checks.listed("tools", given, MAX_MESSAGES)
        searches_here = any(str(tool.get("type")).startswith(_HOSTED_SEARCH) for tool in tools)
        defers = not (searches_here or all(tool.get("defer_loading") or _is_hosted(tool) for tool in tools))
        for tool in tools:
            self._declare(tool, is_deferred=defers and bool(tool.get("defer_loading")))

    def change(self, block: dict[str, Any]) -> str:
        """Returns the text for a block that adds or removes a tool in the middle of a conversation."""
        tool = checks.mapping("tool", block.get("tool"))
        if checks.one_of("tool", tool.get("type"), ("tool_reference", "tool_definition")) == "tool_definition":
            self._declare(tool := checks.mapping("definition", tool.get("definition")), is_deferred=True)
        if _is_hosted(tool):
            return ""
        name = checks.text("tool", tool.get("name"))
        return f"You can no longer call {name}." if block.get("type") == "tool_removal" else self.load(name)

    def choice(self, given: dict[str, Any]) -> str | dict[str, Any]:
        """Translates tool_choice."""
        kind = checks.one_of("tool_choice", given.get("type"), (*_CHOICES, "tool"))
        if kind == "any":
            self.require_any()
        if kind != "tool":
            return _CHOICES[kind]
        if (name := checks.text("tool_choice", given.get("name"))) in self._hosted_names:
            checks.unsupported("tool_choice", f"{HOSTED}, such as {name:.40}")
        self.require(name)
        return {"type": "function", "function": {"name": name}}

    def _declare(self, tool: dict[str, Any], *, is_deferred: bool) -> None:
        if _is_hosted(tool):
            self._hosted_names.add(str(tool.get("name")))
            self.leave_out_hosted()
            return
        if tool.get("type") not in (None, "custom"):
            checks.refuse(
                "tools", "tools with an input_schema, since only Claude knows the built-in ones", tool["type"]
            )
        function = {ours: tool[theirs] for theirs, ours in _FIELDS.items() if tool.get(theirs) is not None}
        if examples := tool.get("input_examples"):
            about = f"{function.get('description', '')}\n\nExamples: {json.dumps(examples, ensure_ascii=False)}"
            function["description"] = about.lstrip()
        self.add(function, is_deferred=is_deferred)


def _is_hosted(tool: dict[str, Any]) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)
