"""A request's tools and its tool_choice, both in OpenAI's chat format."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError

_NAME = re.compile(r'[^\s<>\[\]{}"\\]{1,256}')  # names that no format has to escape
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    is_strict: bool
    problem: str | None = None  # why its own schema cannot be used

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Tool":
        if given.get("type", "function") != "function":
            checks.refuse("tools", "functions, since the server runs no tools of its own", given.get("type"))
        name, function = _name_in("tools", given), given["function"]
        parameters = function.get("parameters") or _NO_PARAMETERS
        tool = cls(name, {"type": "object"}, bool(function.get("strict")))
        types = parameters.get("type", "object") if isinstance(parameters, dict) else None
        if types != "object" and not (isinstance(types, list) and "object" in types):
            return tool.unusable(f"they must be the JSON schema of an object, got {reprlib.repr(parameters)}")
        return replace(tool, schema=tool.schema | parameters | tool.schema)

    def unusable(self, cause: str) -> "Tool":
        problem = f"The parameters of the tool {self.name!r} cannot be enforced: {cause}."
        return replace(self, schema={"type": "object"}, problem=problem)


@dataclass(frozen=True)
class ToolUse:
    tools: dict[str, Tool]
    is_required: bool = False
    is_named: bool = False
    is_limited: bool = False  # to fewer tools than the prompt shows
    is_parallel: bool = True

    def __post_init__(self) -> None:
        problems = [tool.problem for tool in self.tools.values()]
        if problems and all(problems):  # while any tool is usable, the others do not block it
            raise InvalidInputError(str(problems[0]), "tools")

    @classmethod
    def of(cls, given: Sequence[Mapping[str, Any]] | None, choice: Any, parallel: bool | None) -> "ToolUse | None":
        """Validates the tools and tool_choice. Returns None if the reply is not to be parsed for calls."""
        tools = {tool.name: tool for tool in map(Tool.of, given or ())}
        if len(tools) < len(given or ()):
            raise InvalidInputError("Two tools have the same name.", "tools")
        if not isinstance(choice, Mapping):
            checks.one_of("tool_choice", "auto" if choice is None else choice, ("auto", "none", "required"))
            if choice == "required" and not tools:
                raise InvalidInputError("tool_choice is 'required', and there are no tools.", "tool_choice")
            if not tools or choice == "none":
                return None
            return cls(tools, choice == "required", is_parallel=parallel is not False)
        if choice.get("type") != "allowed_tools":
            return cls(_chosen(tools, [choice]), is_required=True, is_named=True, is_parallel=False)
        allowed = checks.mapping("tool_choice", choice.get("allowed_tools"))
        mode = checks.one_of("tool_choice", allowed.get("mode"), ("auto", "required"))
        chosen = _chosen(tools, checks.listed("tool_choice", allowed.get("tools")))
        return cls(chosen, mode == "required", is_limited=True, is_parallel=parallel is not False) if chosen else None

    @property
    def is_enforced(self) -> bool:
        return self.is_required or self.is_limited or any(tool.is_strict for tool in self.tools.values())

    def enforced_schemas(self) -> dict[str, dict[str, Any] | None]:
        """Returns each tool's schema, or None where its arguments are unconstrained."""
        return {name: tool.schema if self.is_required or tool.is_strict else None for name, tool in self.tools.items()}

    def enforced_problems(self) -> dict[str, str]:
        """Returns why each of the tools whose arguments should be constrained cannot be."""
        enforced = (tool for tool in self.tools.values() if self.is_required or tool.is_strict)
        return {tool.name: tool.problem for tool in enforced if tool.problem}


def _name_in(field: str, given: Any) -> str:
    function = (
        given.get("custom" if given.get("type") == "custom" else "function") if isinstance(given, Mapping) else None
    )
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        checks.refuse(field, "a function with a name that has no spaces, quotes or brackets", given)
    return name


def _chosen(tools: dict[str, Tool], choices: list[Any]) -> dict[str, Tool]:
    names = [_name_in("tool_choice", choice) for choice in choices]
    if unknown := set(names) - tools.keys():
        raise InvalidInputError(f"tool_choice names {min(unknown)!r}, which is not among the tools.", "tool_choice")
    return {name: tools[name] for name in names}
