"""Finds the tightest form of a JSON schema that compiles."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from outlast.frontend.grammar.sandboxed.compile_grammar import cause_of, error_in
from outlast.frontend.grammar.sandboxed.validate_values import validator_for
from outlast.frontend.grammar.schemas.errors import Path, SchemaError
from outlast.frontend.grammar.schemas.normal_form import DEFINITIONS, NormalForm, Schema, closed
from outlast.frontend.grammar.schemas.relaxation import Level, Relaxation

_UNSATISFIABLE = "Unsatisfiable schema: "
_IN_DEFINITION = re.compile(r"\n +while processing \S*(#/\$defs/\d+)")


def run(schema: str, closes_objects: bool) -> dict[str, str]:
    """Returns the schema to compile as `enforced`, and as `validated` the whole schema if the first says less."""
    try:
        whole = NormalForm(json.loads(schema))
        relaxation = _tightest(closed(whole.schema) if closes_objects else whole.schema)
        if relaxation.is_exact:
            return {"enforced": json.dumps(relaxation.schema)}
        _check_validator(whole)
        return {"enforced": json.dumps(relaxation.schema), "validated": json.dumps(whole.schema)}
    except SchemaError as error:
        return {"error": str(error)}


def _tightest(schema: dict[str, Any]) -> Relaxation:
    compiles = functools.cache(lambda pattern: not _error_in({"type": "string", "pattern": pattern}))
    levels, impossible = list(Level), dict[str, SchemaError]()
    while True:
        relaxation = Relaxation(schema, levels[0], compiles, impossible)
        if not (error := _full_error_in(relaxation.schema)):
            return relaxation
        if not (cause := cause_of(error)).startswith(_UNSATISFIABLE):
            del levels[0]
        elif (found := _IN_DEFINITION.search(error)) and found[1] not in impossible:
            # llguidance leaves out an optional value that cannot exist, unless it is behind a reference.
            impossible[found[1]] = _located(relaxation.schema, cause)
        else:
            raise next(iter(impossible.values()), None) or _located(relaxation.schema, cause)
        if not levels:
            raise _located(relaxation.schema, cause)


def _full_error_in(schema: Schema) -> str:
    return error_in(f"start: %json {json.dumps(schema)}")


def _error_in(schema: Schema) -> str:
    return cause_of(_full_error_in(schema))


def _located(root: dict[str, Any], error: str) -> SchemaError:
    """Follows the properties that fail by themselves, since llguidance does not say where an error is."""
    definitions, path, schema = root.get("$defs", {}), Path(), root
    visited: set[int] = set()
    while True:
        parts = (each for each in _parts(schema, definitions, error) if id(each[1]) not in visited)
        errors = ((step, part, _error_in(part | {"$defs": definitions})) for step, part in parts)
        if not (failing := next((each for each in errors if each[2]), None)):
            return SchemaError(path, error.replace(_UNSATISFIABLE, "no value can meet the schema: "))
        step, schema, error = failing
        path += step
        visited.add(id(schema))


def _parts(schema: dict[str, Any], definitions: dict[str, Any], error: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    properties = schema.get("properties", {})
    names = schema.get("required", ()) if error.startswith(_UNSATISFIABLE) else properties
    parts = [((name,), properties.get(name)) for name in names]
    target = definitions.get(schema.get("$ref", "").removeprefix(DEFINITIONS))
    unnamed = [((), each) for each in (target, schema.get("items"), *schema.get("allOf", ()))]
    return ((step, part) for step, part in (*parts, *unnamed) if isinstance(part, dict))


def _check_validator(whole: NormalForm) -> None:
    """Refuses now what could not be validated later. In normal form, only a regular expression can be at fault."""
    for pattern, path in whole.patterns.items():
        try:
            validator_for({"pattern": pattern})
        except ValueError:
            raise SchemaError(path, f"the pattern {pattern!r} is not a valid regex") from None
