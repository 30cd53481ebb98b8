"""Rewrites a schema in normal form into the keywords that llguidance has.

Where that loses a rule, the result allows more than the schema does, and its answers must be validated.
"""

import enum
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from outlast.frontend.grammar.schemas import formats, patterns
from outlast.frontend.grammar.schemas.normal_form import BOUNDS, DEFINITIONS, TYPES, Schema

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_COPIED = (
    *("type", "const", "enum", "required", "multipleOf", *BOUNDS),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_VALIDATED = (
    *("oneOf", "not", "if", "dependentSchemas", "propertyNames", "contains"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_MAX_CONDITIONS = 4  # for one object, since each doubles its grammar
_LARGE_COUNT, _LARGE_NUMBER = 256, 2**53


class Level(enum.IntEnum):
    """How much is left to the validator. Each level is for the schemas that do not compile at the one before."""

    TIGHT = 0
    NO_CONDITIONS = 1  # such as `if` and `not`, nor counts of properties
    NO_LARGE_BOUNDS = 2  # nor several patterns for an object's keys
    NO_INTERSECTIONS = 3  # which llguidance cannot take of recursive schemas


class Relaxation:
    def __init__(
        self, root: dict[str, Any], level: Level, compiles: Callable[[str], bool], impossible: Collection[str]
    ) -> None:
        """`compiles` tells whether llguidance takes a pattern. No value meets the `impossible` references."""
        self._definitions: dict[str, Schema] = root.get("$defs", {})
        self._level, self._compiles, self._impossible = level, compiles, impossible
        self.is_exact = True
        self.schema = self._object(root)
        if self._definitions:
            self.schema["$defs"] = {name: self._relaxed(each) for name, each in self._definitions.items()}

    def _relaxed(self, schema: Schema) -> Schema:
        return schema if isinstance(schema, bool) else self._object(schema)

    def _object(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("propertyNames") in (True, {}, {"type": "string"}):  # zod writes the last for every record
            given = _without(given, "propertyNames")
        if self._level >= Level.NO_INTERSECTIONS:
            given = self._one_part(given)
        self.is_exact &= not _needs_validator(given)
        own = {keyword: given[keyword] for keyword in _COPIED if keyword in given and self._holds(keyword, given)}
        own |= self._array(given) | self._members(given)
        all_patterns = self._patterns(given)
        own |= {"pattern": all_patterns[0]} if all_patterns else {}
        own |= {"format": given["format"]} if given.get("format") in formats.BUILT_IN else {}

        # An answer's keys come in the order in which llguidance meets them.
        leading = itertools.takewhile(lambda keyword: keyword not in ("properties", "additionalProperties"), given)
        earlier = list(leading) if "properties" in given else []
        combined = {keyword: self._combinator(keyword, given[keyword]) for keyword in given if keyword in _COMBINATORS}
        before = [part for keyword, part in combined.items() if keyword in earlier]
        after = [part for keyword, part in combined.items() if keyword not in earlier]
        after += [{"pattern": pattern} for pattern in all_patterns[1:]]
        if self._level is Level.TIGHT:
            after += map(self._object, itertools.islice(_conditions(given), _MAX_CONDITIONS))
        parts = [*before, own, *after]
        merged = {keyword: value for part in parts for keyword, value in part.items()}
        if len(merged) == sum(map(len, parts)):
            return merged
        return {"allOf": parts} if before else own | {"allOf": after}

    def _combinator(self, keyword: str, value: Any) -> dict[str, Any]:
        if keyword == "$ref":
            return {"allOf": [False]} if value in self._impossible else {keyword: value}
        return {"allOf" if keyword == "allOf" else "anyOf": list(map(self._relaxed, value))}

    def _one_part(self, given: dict[str, Any]) -> dict[str, Any]:
        """Keeps a schema's own properties, or else one of the schemas that it combines."""
        if not (keyword := next((each for each in _COMBINATORS if each in given), None)):
            return given
        self.is_exact = False
        if "properties" in given:
            return _without(given, *_COMBINATORS)
        return {keyword: given[keyword][:1] if keyword == "allOf" else given[keyword]}

    def _holds(self, keyword: str, given: dict[str, Any]) -> bool:
        if keyword in ("minProperties", "maxProperties"):
            holds = self._level < Level.NO_CONDITIONS
        elif keyword in ("maxLength", "maxItems", "minLength", "minItems"):
            holds = self._level < Level.NO_LARGE_BOUNDS or given[keyword] <= _LARGE_COUNT
        elif keyword in BOUNDS:
            holds = self._level < Level.NO_LARGE_BOUNDS or abs(given[keyword]) <= _LARGE_NUMBER
        else:
            holds = self._level < Level.NO_LARGE_BOUNDS or keyword != "multipleOf"
        self.is_exact &= holds
        return holds

    def _patterns(self, given: dict[str, Any]) -> list[str]:
        """Returns the patterns that a string must match, from its `pattern` and its `format`."""
        found = self._regular(given["pattern"]) if "pattern" in given else []
        name = given.get("format", "")
        return [*found, of_format] if (of_format := formats.PATTERNS.get(name, formats.VALIDATED.get(name))) else found

    def _regular(self, pattern: str) -> list[str]:
        if self._compiles(pattern):
            return [pattern]
        self.is_exact = False
        return list(filter(self._compiles, patterns.regular(pattern)))

    def _array(self, given: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        if "prefixItems" in given:
            own["prefixItems"] = list(map(self._relaxed, given["prefixItems"]))
        if "items" in given:
            own["items"] = self._relaxed(given["items"])
        if "contains" in given and (least := given.get("minContains", 1)) <= _LARGE_COUNT:
            own["minItems"] = max(least, given.get("minItems", 0))
        if given.get("uniqueItems") and "prefixItems" not in given:
            choices = self._resolved(given.get("items", True)).get("enum")
            own |= {"maxItems": min(len(choices), given.get("maxItems", len(choices)))} if choices else {}
        return own

    def _members(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords that say which properties an object may have."""
        named = {name: self._relaxed(each) for name, each in given.get("properties", {}).items()}
        by_pattern = {key: self._relaxed(each) for key, each in given.get("patternProperties", {}).items()}
        stands_alone = given.keys().isdisjoint((*_COMBINATORS, "if", "dependentSchemas"))
        unevaluated = given.get("unevaluatedProperties", True) if stands_alone else True
        others = self._relaxed(given.get("additionalProperties", unevaluated))

        has_too_many = self._level >= Level.NO_LARGE_BOUNDS and len(by_pattern) > 1
        intersects = self._level >= Level.NO_INTERSECTIONS and named and by_pattern
        if has_too_many or intersects or not all(map(self._compiles, by_pattern)):
            self.is_exact, value = False, {"anyOf": list(by_pattern.values())}
            keys = self._regular("|".join(f"(?:{patterns.regular(key)[0]})" for key in by_pattern))
            if others is False and keys and not named:
                by_pattern = {keys[0]: value}
            else:
                by_pattern, others = {}, others is True or {"anyOf": [value, others]}
        elif "propertyNames" in given and not by_pattern and others is not False:
            names = self._resolved(given["propertyNames"])
            if listed := [names["const"]] if "const" in names else names.get("enum"):
                named, others = {name: named.get(name, others) for name in listed if isinstance(name, str)}, False
            elif (keys := self._patterns(names) or self._regular(_of_length(names))) and not named:
                by_pattern, others = {keys[0]: others}, False

        own: dict[str, Any] = {"properties": named} if named or "properties" in given else {}
        own |= {"patternProperties": by_pattern} if by_pattern else {}
        return own | ({} if others is True else {"additionalProperties": others})

    def _resolved(self, schema: Schema) -> dict[str, Any]:
        """Returns a schema's keywords, with those of the schema that it refers to."""
        if isinstance(schema, bool):
            return {}
        target = self._definitions[schema["$ref"].removeprefix(DEFINITIONS)] if "$ref" in schema else True
        return schema | target if isinstance(target, dict) else schema


def _without(schema: dict[str, Any], *keywords: str) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _of_length(schema: dict[str, Any]) -> str:
    return rf"^[\s\S]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$"


def _needs_validator(schema: dict[str, Any]) -> bool:
    constants = [schema.get("const"), *schema.get("enum", ())]
    return (
        not schema.keys().isdisjoint(_VALIDATED)
        or schema.get("uniqueItems", False)
        or schema.get("format") in formats.VALIDATED
        or schema.get("minProperties", 0) > 1  # a grammar counts a repeated key twice
        or any(isinstance(each, int) and abs(each) > _LARGE_NUMBER for each in constants)  # and rounds these
    )


def _conditions(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields what follows from the conditional keywords, so that fewer answers miss them."""
    if "not" in schema and (opposite := _opposite(schema["not"])) is not True:
        yield {"allOf": [opposite]}
    members = schema.get("oneOf", ())
    if 1 < len(members) <= 2 * _MAX_CONDITIONS and all(map(_only_requires, members)):
        yield {
            "anyOf": [
                {"allOf": [member, *(_opposite(other) for other in members if other is not member)]}
                for member in members
            ]
        }
    for name, dependent in schema.get("dependentSchemas", {}).items():
        yield {"anyOf": [{"properties": {name: False}}, dependent]}
    if "if" in schema:
        holds = {"allOf": [schema["if"], schema.get("then", True)]}
        fails = {"allOf": [_opposite(schema["if"], schema), schema.get("else", True)]}
        if fails != {"allOf": [True, True]}:
            yield {"anyOf": [holds, fails]}


def _only_requires(schema: Schema) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"required"}


def _opposite(schema: Schema, known: Schema = True) -> Schema:
    """Returns a schema that allows at least the values that meet `known` and that `schema` refuses."""
    if isinstance(schema, bool):
        return not schema
    facts = known if isinstance(known, dict) else {}
    ways: list[Schema] = []  # to break a keyword
    for keyword, value in schema.items():
        if keyword == "required":
            ways += [{"type": "object", "properties": {name: False}} for name in value]
        elif keyword == "properties":
            ways += [
                {"type": "object", "properties": {name: _opposite(each, facts.get(keyword, {}).get(name, True))}}
                | {"required": [name]}
                for name, each in value.items()
            ]
        elif keyword == "type" and "integer" not in (types := [value] if isinstance(value, str) else value):
            others = [name for name in TYPES if name not in types and name != "integer"]
            ways += [{"type": others}] if others else []
        elif keyword in ("const", "enum") and (choices := _choices(facts)):
            refused = value if keyword == "enum" else [value]
            # In Python, True equals 1.
            ways.append(
                {"enum": [each for each in choices if (each, type(each)) not in [(it, type(it)) for it in refused]]}
            )
        elif keyword == "anyOf":
            ways.append({"allOf": [_opposite(each, known) for each in value]})
        else:
            return True
    return {"anyOf": ways} if ways else False


def _choices(schema: dict[str, Any]) -> list[Any] | None:
    return schema.get("enum", [True, False] if schema.get("type") == "boolean" else None)
