"""Sorts an agent's tools into those that the prompt lists and those that the conversation loads later."""

import json
from typing import Any

from outlast.common import checks
from outlast.common.logs import warn_once

HOSTED = "tools that run on the server"


class Toolbox:
    """Holds functions in the chat format.

    A deferred tool is defined in the message that loads it. Adding it to the list would change the start of the prompt,
    and lose the prefix cache.
    """

    def __init__(self) -> None:
        self.listed: list[dict[str, Any]] = []
        self._deferred: dict[str, dict[str, Any]] = {}
        self._loaded: dict[str, dict[str, Any]] = {}
        self._has_hosted = False

    @property
    def loaded(self) -> list[dict[str, Any]]:
        """The tools that the model may call beside the listed ones."""
        names = [tool["function"]["name"] for tool in self.listed]
        return [self._loaded[name] for name in sorted(self._loaded.keys() - names)]

    def add(self, function: dict[str, Any], *, is_deferred: bool = False) -> None:
        name, tool = checks.text("tools", function.get("name")), {"type": "function", "function": function}
        if is_deferred:
            self._deferred[name] = tool
        else:
            self.listed.append(tool)

    def leave_out_hosted(self) -> None:
        warn_once(f"Hosted tools, such as web_search, are left out of the prompt: Outlast has no {HOSTED}.")
        self._has_hosted = True

    def load(self, name: str) -> str:
        """Returns the text that tells the model of a tool. It holds the definition only the first time."""
        if name in self._loaded or name not in self._deferred:
            return f"You can call {name}."
        self._loaded[name] = tool = self._deferred[name]
        return f"You can now call {json.dumps(tool['function'], ensure_ascii=False)}"

    def require(self, name: str) -> None:
        """Lists a tool that tool_choice names, if nothing has loaded it."""
        if name in self._deferred and name not in self._loaded:
            self.listed.append(self._deferred.pop(name))

    def require_any(self) -> None:
        if self._has_hosted and not (self.listed or self._loaded):
            checks.unsupported("tool_choice", f"{HOSTED}, and the request has no others")
