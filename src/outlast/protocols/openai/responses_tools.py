"""Shows each kind of tool in the Responses API to the model as a plain function, and translates its calls back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from outlast.common import checks
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.protocols import custom_tools
from outlast.protocols.toolbox import HOSTED, Toolbox

SEARCH = "tool_search"
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic_tool")
_NOT_FOR_THE_MODEL = ("type", "defer_loading", "allowed_callers", "async", "execution", "format")
_MAX_NAMESPACE = 128  # characters, which each of its tools repeats


class Origin(NamedTuple):
    """The tool that a function stands for."""

    kind: str
    name: str
    namespace: str | None = None


def function_name(fields: dict[str, Any]) -> str:
    """Returns the name under which the model knows the tool of a call or of a tool_choice."""
    name, namespace = checks.text("name", fields.get("name")), fields.get("namespace")
    return f"{checks.text('namespace', namespace, _MAX_NAMESPACE)}__{name}" if namespace else name


class ResponsesTools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[str, Origin] = {}
        self._members: dict[str, list[str]] = {}  # the functions of each namespace
        self._can_search = False

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin("function", name)

    def declare(self, given: object) -> None:
        """Takes tools. They are deferred only if the client runs a search that could load them."""
        tools = _objects(given)
        self._can_search |= any(tool.get("type") == SEARCH and not _is_hosted(tool) for tool in tools)
        for function, is_deferred in self._functions(tools):
            self.add(function, is_deferred=is_deferred and self._can_search)

    def found(self, given: object) -> list[str]:
        """Loads the tools that a search has found, and returns their definitions."""
        definitions = []
        for function, _ in self._functions(_objects(given)):
            self.add(function, is_deferred=True)
            definitions.append(self.load(function["name"]))
        return definitions

    def choice(self, given: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
        """Translates tool_choice."""
        if given == "required":
            self.require_any()
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            if _is_hosted(given):
                checks.unsupported("tool_choice", f"{HOSTED}, such as {given['type']!s:.40}")
            return self._chosen(self._name_of(given))
        allowed = [tool for tool in _objects(given.get("tools")) if not _is_hosted(tool)]
        if given.get("mode") == "required" and not allowed:
            checks.unsupported("tool_choice", f"{HOSTED}, and it allows no others")
        namespaces = {str(tool.get("name")) for tool in allowed if tool.get("type") == "namespace"}
        names = [self._name_of(tool) for tool in allowed if tool.get("type") != "namespace"]
        names += [name for each in sorted(namespaces) for name in self._members.get(each, [each])]
        chosen = {"mode": given.get("mode"), "tools": list(map(self._chosen, names))}
        return {"type": "allowed_tools", "allowed_tools": chosen}

    def _name_of(self, choice: dict[str, Any]) -> str:
        kind = checks.one_of("tool_choice", choice.get("type"), ("function", "custom", SEARCH))
        return SEARCH if kind == SEARCH else function_name(choice)

    def _chosen(self, name: str) -> dict[str, Any]:
        self.require(name)
        return {"type": "function", "function": {"name": name}}

    def _functions(self, tools: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], bool]]:
        """Yields each function, and whether it is to be deferred."""
        for tool in tools:
            if _is_hosted(tool):
                self.leave_out_hosted()
            elif tool.get("type") != "namespace":
                yield self._function(tool, None), bool(tool.get("defer_loading"))
            else:
                namespace = checks.text("namespace", tool.get("name"), _MAX_NAMESPACE)
                for at, member in enumerate(_objects(tool.get("tools"))):
                    function = self._function(member, namespace)
                    self._members.setdefault(namespace, []).append(function["name"])
                    if tool.get("description") and not at:  # once is enough
                        about = f"About the {namespace} tools: {tool['description']}"
                        function["description"] = _paragraphs(function.get("description"), about)
                    yield function, bool(member.get("defer_loading"))

    def _function(self, tool: dict[str, Any], namespace: str | None) -> dict[str, Any]:
        kind = checks.one_of(
            "tools", tool.get("type"), ("function", "custom", "namespace", SEARCH)[: 2 if namespace else 4]
        )
        origin = Origin(kind, SEARCH if kind == SEARCH else checks.text("tools", tool.get("name")), namespace)
        function = {key: each for key, each in tool.items() if each is not None and key not in _NOT_FOR_THE_MODEL}
        function["name"] = function_name(origin._asdict())
        self._origins[function["name"]] = origin
        return function | custom_tools.function_fields(tool.get("format")) if kind == "custom" else function


def _objects(given: object) -> list[dict[str, Any]]:
    return [checks.mapping("tools", each) for each in checks.listed("tools", given or (), MAX_MESSAGES)]


def _is_hosted(tool: dict[str, Any]) -> bool:
    kind = str(tool.get("type"))
    return kind.startswith(_HOSTED) or tool.get("execution") == "server"


def _paragraphs(*texts: object) -> str:
    return "\n\n".join(str(text) for text in texts if text)
