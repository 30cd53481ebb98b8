"""Gives an argument that a model wrote as bare text the type that its tool's schema asks for."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from outlast.frontend.replies.literals import INVALID, literal

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ALL_TYPES = frozenset(_TYPE_NAMES.values())
_MAX_DEPTH = 32  # of references and combinations


@dataclass(frozen=True)
class Types:
    """The JSON types that a schema allows, and the strings that it lists as choices."""

    names: frozenset[str] = _ALL_TYPES
    choices: frozenset[str] = frozenset()

    @property
    def is_text(self) -> bool:
        return self.names - {"null"} == {"string"}

    def __and__(self, other: "Types") -> "Types":
        return Types(self.names & other.names, self.choices | other.choices)

    def value_of(self, text: str) -> Any:
        """Where a string is allowed, the text is one unless it is just how a template writes another allowed value."""
        if text in self.choices or (value := literal(text)) is INVALID:
            return text
        if "string" not in self.names:
            return value
        is_exact = isinstance(value, list | dict) or text in (json.dumps(value), str(value))
        return value if is_exact and _TYPE_NAMES[type(value)] in self.names - {"string"} else text


_NOTHING = Types(frozenset())


class ArgumentTypes:
    """The types of one tool's arguments. What the schema leaves open, or says in an unknown way, may be anything."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root, self._known = schema, dict[int, Types]()
        self.declared: dict[str, list[Any]] = {}  # a key has a schema in each alternative that lists it
        waiting, seen = list[Any]([schema]), set[int]()
        while waiting:
            if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                for key, each in _member(part, "properties", dict).items():
                    self.declared.setdefault(key, []).append(each)
                waiting += [each for key in ("allOf", "anyOf", "oneOf") for each in _member(part, key, list)]
                waiting += [target_of(part, schema), part.get("then"), part.get("else")]

    def of(self, key: str) -> Types:
        found = self._any_of(self.declared.get(key, [self._root.get("additionalProperties")]), 0)
        return found if found.names else Types()

    def _any_of(self, schemas: list[Any], depth: int) -> Types:
        found = [self._of(each, depth + 1) for each in schemas]
        names = frozenset(name for each in found for name in each.names)
        return Types(names, frozenset(choice for each in found for choice in each.choices))

    def _of(self, schema: Any, depth: int) -> Types:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return Types()
        if id(schema) not in self._known:
            self._known[id(schema)] = _NOTHING  # which is what a reference back to it adds
            found = _own_types(schema)
            for each in (target_of(schema, self._root), *_member(schema, "allOf", list)):
                found &= self._of(each, depth + 1)
            for alternatives in filter(None, (_member(schema, key, list) for key in ("anyOf", "oneOf"))):
                found &= self._any_of(alternatives, depth)
            is_nullable = schema.get("nullable") is True  # as OpenAPI says it
            self._known[id(schema)] = Types(found.names | {"null"}, found.choices) if is_nullable else found
        return self._known[id(schema)]


def target_of(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """Returns what a schema's $ref points to within `root`, or None."""
    first, *steps = _member(schema, "$ref", str).split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        members = {str(at): each for at, each in enumerate(target)} if isinstance(target, list) else target
        target = members.get(key) if isinstance(members, dict) else None
    return target


def _own_types(schema: dict[str, Any]) -> Types:
    named = _member(schema, "type", list) or [schema.get("type")]
    names = _ALL_TYPES & {str(name).lower() for name in named if name} or _ALL_TYPES
    names |= {"integer"} if "number" in names else set()
    if not (values := [schema["const"]] if "const" in schema else _member(schema, "enum", list)):
        return Types(names)
    listed = {_TYPE_NAMES.get(type(value)) for value in values}
    return Types(names & listed or names, frozenset(value for value in values if isinstance(value, str)))


def _member(schema: dict[str, Any], key: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(key), kind) else kind()
