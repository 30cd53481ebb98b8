"""Splits a tool's schema by parameter, for the grammars of the formats that write each argument on its own."""

import json
import re
from dataclasses import dataclass
from typing import Any

from outlast.frontend.grammar import lark
from outlast.frontend.replies.argument_types import target_of
from outlast.frontend.replies.literals import PYTHON_WORDS

KEY = r"[\w.$@:-]+"  # a key that no format has to quote
ANY_KEY = r"/[A-Za-z0-9_.$@:-]+/"  # the same in a grammar

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_FLAT_OBJECT_KEYS = {*_ANNOTATIONS, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_VALUES_OF_TYPE: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


@dataclass(frozen=True)
class Parameter:
    """Beside its schema, some values that are known to be valid, which a format may write in its own way."""

    schema: dict[str, Any]
    is_required: bool
    takes_any_string: bool
    values: list[Any]
    takes_no_others: bool

    @property
    def strings(self) -> list[str]:
        return [value for value in self.values if isinstance(value, str)]

    @property
    def is_text(self) -> bool:
        """Whether it takes strings and at most null besides, with no rule for them other than a list."""
        has_only_text = self.takes_no_others and all(value is None or isinstance(value, str) for value in self.values)
        return has_only_text and (self.takes_any_string or bool(self.strings))

    def as_literal(self) -> str:
        """Returns the grammar of the value as JSON, or as one of Python's words."""
        words = [word for word, value in PYTHON_WORDS.items() if any(each is value for each in self.values)]
        return lark.one_of([lark.json_value(self.schema, lark.ON_ONE_LINE), *map(lark.literal, words)])


ANY_VALUE = Parameter({}, False, True, list(PYTHON_WORDS.values()), False)


def parameters_of(schema: dict[str, Any]) -> dict[str, Parameter] | None:
    """Returns None if the schema says more than what each argument is and whether it is required."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (
        schema.keys() <= _FLAT_OBJECT_KEYS
        and isinstance(properties, dict)
        and (properties or not schema.get("additionalProperties"))
        and all(re.fullmatch(KEY, key) and isinstance(each, dict) for key, each in properties.items())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    ):
        return None
    needed = set(required)
    return {key: _parameter(each, schema, is_required=key in needed) for key, each in properties.items()}


def _parameter(schema: dict[str, Any], root: dict[str, Any], *, is_required: bool) -> Parameter:
    branches = [_rules(schema, root)]
    for keyword in ("anyOf", "type"):
        if branches[0].keys() == {keyword} and isinstance(listed := branches[0][keyword], list) and listed:
            branches = [_rules(each if keyword == "anyOf" else {"type": each}, root) for each in listed]
            break
    others = [_values(each) for each in branches if each != {"type": "string"}]
    if "$ref" in json.dumps(schema):
        schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
    values = [value for each in others for value in each]
    return Parameter(schema, is_required, len(others) < len(branches), values, all(others))


def _rules(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Returns a schema without its annotations, following one reference."""
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
        schema = target_of(schema, root)
    return {key: schema[key] for key in schema.keys() - _ANNOTATIONS} if isinstance(schema, dict) else {}


def _values(rules: dict[str, Any]) -> list[Any]:
    """Returns every valid value, or none if there are too many or the schema is not that plain."""
    named = rules.get("type", ["string", "null"])
    if rules.keys() == {"type"}:
        return _VALUES_OF_TYPE.get(str(named), [])
    listed = [rules["const"]] if "const" in rules else rules.get("enum")
    if rules.keys() - {"type"} not in ({"enum"}, {"const"}) or not isinstance(listed, list):
        return []
    types = {"null" if value is None else "string" if isinstance(value, str) else "other" for value in listed}
    return listed if types <= set(map(str, named if isinstance(named, list) else [named])) else []
