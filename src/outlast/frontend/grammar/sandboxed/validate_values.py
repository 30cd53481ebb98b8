"""Validates JSON texts against schemas in normal form."""

import json
from decimal import Decimal
from typing import Any

import jsonschema_rs

from outlast.frontend.grammar.schemas.errors import at


def run(schema: str, texts: list[str]) -> dict[str, str]:
    validator = validator_for(json.loads(schema))
    return {"error": miss} if (miss := next(filter(None, (miss_in(validator, text) for text in texts)), None)) else {}


def validator_for(schema: dict[str, Any]) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True)


def miss_in(validator: jsonschema_rs.Draft202012Validator, text: str) -> str | None:
    try:
        validator.validate(json.loads(text, parse_float=Decimal))
    except jsonschema_rs.ValidationError as miss:
        message = miss.message if len(miss.message) <= 400 else f"{miss.message[:200]} ... {miss.message[-200:]}"
        return f"{at(miss.instance_path)}{message} ({miss.kind.name})"
    except ValueError as error:
        return f"it cannot be read as JSON: {error}"
    return None
