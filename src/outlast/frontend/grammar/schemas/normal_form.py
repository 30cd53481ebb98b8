"""Brings a schema of any draft into one form, which both the grammar and the validator are made from.

The normal form is draft 2020-12 without annotations, in which every `$ref` names an entry of the root's `$defs`.
"""

import reprlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from outlast.frontend.grammar.schemas import patterns
from outlast.frontend.grammar.schemas.errors import Path, SchemaError
from outlast.frontend.grammar.schemas.references import References

Schema: TypeAlias = bool | dict[str, Any]

DEFINITIONS = "#/$defs/"
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = tuple(end + what for what in ("Length", "Items", "Properties", "Contains") for end in ("min", "max"))
_ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_types(value: Any) -> bool:
    return all(each in TYPES for each in (value if isinstance(value, list) and value else [value]))


_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one or several of {', '.join(TYPES)}", _is_types),
    "const": ("any value", lambda value: True),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of names", _is_names),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a positive number", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(COUNTS, ("a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)),
    **dict.fromkeys(("pattern", "format", *_REFERENCES), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_ONE_SCHEMA, ("a schema", lambda value: isinstance(value, bool | dict))),
    **dict.fromkeys(_SCHEMA_LISTS, ("a list of schemas", lambda value: isinstance(value, list) and bool(value))),
    **dict.fromkeys(_SCHEMAS_BY_NAME, ("an object of schemas", lambda value: isinstance(value, dict))),
}


class NormalForm:
    def __init__(self, document: Schema) -> None:
        self._references = References(document)
        self._names: dict[tuple[int, str | None], str] = {}
        self._undefined: deque[tuple[str, Any, Path, str | None]] = deque()
        self.patterns: dict[str, Path] = {}
        """Where each regular expression is first used."""
        root, definitions = self._schema(document, ()), {}
        while self._undefined:
            name, target, path, tag = self._undefined.popleft()
            definitions[name] = self._schema(target, path, tag)
        root = root if isinstance(root, dict) else {"allOf": [root]}
        self.schema = root | ({"$defs": definitions} if definitions else {})

    def _schema(self, given: Any, path: Path, tag: str | None = None) -> Schema:
        """`tag` is the property by which an enclosing union tells its members apart."""
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise SchemaError(path, f"a schema must be an object, true or false, got {reprlib.repr(given)}")
        schema: dict[str, Any] = {}
        for keyword, value in _upgraded(given).items():
            if keyword not in _SHAPES or (value is None and keyword != "const"):
                continue
            if not _SHAPES[keyword][1](value):
                raise SchemaError(path, f"{keyword} must be {_SHAPES[keyword][0]}, got {reprlib.repr(value)}")
            if keyword in _REFERENCES:
                schema["$ref"] = self._reference(given, keyword, path, tag)
            else:
                schema[keyword] = self._value(keyword, value, path, _discriminator(given) or tag)
        # Pydantic does not list a tag that has a default as required, yet cannot read the union without it.
        if tag and tag in schema.get("properties", ()) and tag not in schema.get("required", ()):
            schema["required"] = [*schema.get("required", ()), tag]
        return schema

    def _value(self, keyword: str, value: Any, path: Path, tag: str | None) -> Any:
        if keyword == "properties":
            return {name: self._schema(each, (*path, name)) for name, each in value.items()}
        if keyword in _SCHEMAS_BY_NAME:
            names = [self._pattern(name, path) for name in value] if keyword == "patternProperties" else value
            return {name: self._schema(each, path) for name, each in zip(names, value.values(), strict=True)}
        if keyword in _SCHEMA_LISTS:
            return [self._schema(each, path, tag if keyword in ("oneOf", "anyOf") else None) for each in value]
        if keyword in _ONE_SCHEMA:
            return self._schema(value, path)
        if keyword in ("required", "type") and isinstance(value, list):
            return list(dict.fromkeys(value))
        if keyword == "pattern":
            return self._pattern(value, path)
        return int(value) if keyword in COUNTS else value

    def _pattern(self, given: str, path: Path) -> str:
        self.patterns.setdefault(pattern := patterns.portable(given), path)
        return pattern

    def _reference(self, holder: dict[str, Any], keyword: str, path: Path, tag: str | None) -> str:
        if keyword != "$ref" and (self._references.has_dynamic_scope or "$ref" in holder):
            raise SchemaError(path, f"{keyword} is supported only where it has a single target")
        try:
            target = self._references.target(holder, holder[keyword])
        except LookupError:
            problem = f"{keyword} {holder[keyword]!r} is not within the schema, and nothing is fetched"
            raise SchemaError(path, problem) from None
        if (key := (id(target), tag)) not in self._names:
            self._names[key] = str(len(self._names))
            self._undefined.append((self._names[key], target, path, tag))
        return DEFINITIONS + self._names[key]


def _discriminator(schema: dict[str, Any]) -> str | None:
    name = given.get("propertyName") if isinstance(given := schema.get("discriminator"), dict) else None
    return name if isinstance(name, str) else None


def _upgraded(given: dict[str, Any]) -> dict[str, Any]:
    """Respells the keywords of older drafts. Their shapes tell the draft, which `$schema` often gets wrong."""
    schema = dict(given)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.pop(bound, None) if schema[exclusive] else None
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"] or None, schema.get("additionalItems")
    if isinstance(schema.get("required"), bool):  # draft 3 marks the property itself
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        marked = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        if marked and isinstance(required := schema.get("required", []), list):
            schema["required"] = required + marked
    for keyword in ("dependencies", "dependentRequired"):
        if isinstance(rules := schema.get(keyword), dict) and isinstance(
            own := schema.get("dependentSchemas", {}), dict
        ):
            schema["dependentSchemas"] = own | {
                name: {"allOf": [own[name], _dependency(rule)]} if name in own else _dependency(rule)
                for name, rule in rules.items()
            }
    return schema


def _dependency(rule: Any) -> Any:
    return {"required": [rule] if isinstance(rule, str) else rule} if isinstance(rule, str | list) else rule


def closed(schema: Any) -> Any:
    """Makes `additionalProperties` false by default in every object that lists its properties."""
    if isinstance(schema, bool):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties", "$defs"):
            result[keyword] = {name: closed(each) for name, each in value.items()}
        elif keyword in ("prefixItems", "anyOf", "oneOf"):
            result[keyword] = list(map(closed, value))
        elif keyword in ("items", "additionalProperties"):
            result[keyword] = closed(value)
    if "properties" in schema:
        result.setdefault("additionalProperties", False)
    return result
