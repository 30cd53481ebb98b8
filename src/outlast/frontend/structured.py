"""`StructuredOutputsParams`, and the other request fields that can specify structured output."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored

MAX_GRAMMAR_LENGTH = 1_000_000
_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_ANY_OBJECT = {"json_object": True}
_GUIDED = ("json", "regex", "choice", "grammar")
CONSTRAINT_FIELDS = ("response_format", "structured_outputs", *(f"guided_{kind}" for kind in _GUIDED))
# Adds llama.cpp's fields, which datasets do not get because their own columns often have these names.
REQUEST_CONSTRAINT_FIELDS = (*CONSTRAINT_FIELDS, "json_schema", "grammar")


@dataclass
class StructuredOutputsParams:
    """A constraint on the answer. Exactly one of the first five fields and `structural_tag` must be set."""

    json: Any = None  # a JSON schema: a dict, its text or a Pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None  # as JSON text, or a dict
    disable_fallback: bool = False  # there is one backend, so nothing to fall back to
    backend: str | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self | None:
        given = {name: value for name, value in fields.items() if value is not None}
        return cls(**given) if given.keys() & set(_KINDS) else None

    @classmethod
    def of(cls, name: str, given: object) -> Self:
        return checks.record(name, given, cls)

    def __post_init__(self) -> None:
        if self.backend:
            warn_ignored("The backend of structured outputs")
        self.json_object = self.json_object or None
        if len(given := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            checks.refuse("a constraint", f"exactly one of {', '.join(_KINDS)}", given)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name), MAX_GRAMMAR_LENGTH)
        if self.choice is not None:
            self.choice = [checks.text("choice", each) for each in checks.listed("choice", self.choice, 100_000)]
            if not self.choice:
                checks.refuse("choice", "at least one string", self.choice)
        if self.json is not None:
            self.json = _copy_schema(self.json)
        if self.structural_tag is not None:
            self.structural_tag = json.dumps(_copy_object("structural_tag", self.structural_tag), ensure_ascii=False)

    def fields_set(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


def _copy_schema(given: Any) -> dict[str, Any]:
    is_model = isinstance(given, type) and hasattr(given, "model_json_schema")
    return _copy_object("json", given.model_json_schema() if is_model else given)


def _copy_object(name: str, given: Any) -> dict[str, Any]:
    what = "schema" if name == "json" else name
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
        copied = json.loads(checks.text(name, text, MAX_GRAMMAR_LENGTH))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"The {what} cannot be read: {error}", name) from None
    if not isinstance(copied, dict):
        checks.refuse(name, f"a JSON {what}, which is an object", given)
    return copied


def constraint_in(fields: Mapping[str, Any]) -> tuple[str, StructuredOutputsParams] | None:
    """Finds the single constraint among a request's fields. Returns the field's name and the constraint."""
    given = {name: fields[name] for name in REQUEST_CONSTRAINT_FIELDS if fields.get(name) is not None}
    found = [(name, spec) for name, value in given.items() if (spec := _constraint_fields(name, value)) is not None]
    if "json_schema" in given:  # json_schema refines json_object, so the two do not conflict
        found = [each for each in found if each != ("response_format", _ANY_OBJECT)]
    if not found:
        return None
    (name, spec), *others = found
    if others:
        raise InvalidInputError(f"{name} and {others[0][0]} each constrain the answer. Give one.", name)
    constraint = checks.record(name, spec, StructuredOutputsParams)
    constraint.whitespace_pattern = constraint.whitespace_pattern or fields.get("guided_whitespace_pattern")
    return name, constraint


def _constraint_fields(name: str, value: Any) -> Any:
    match name:
        case "structured_outputs":
            return value
        case "response_format":
            return _response_format(checks.mapping(name, value))
        case "json_schema":
            return _ANY_OBJECT if value == {} else {"json": value}
        case "grammar" if value == "":
            return None
    return {name.removeprefix("guided_"): value}


def _response_format(form: dict[str, Any]) -> dict[str, Any] | None:
    if (kind := form.get("type")) == "text":
        return None
    if kind == "structural_tag":
        return {kind: form}
    schema = checks.mapping("response_format", form.get("json_schema")).get("schema", form.get("schema"))
    if kind == "json_object" and schema in (None, {}):
        return _ANY_OBJECT
    if kind not in ("json_object", "json_schema") or schema is None:
        kinds = "text, json_object, structural_tag, or json_schema with a json_schema.schema"
        checks.refuse("response_format", f"of type {kinds}", form)
    return {"json": schema}
