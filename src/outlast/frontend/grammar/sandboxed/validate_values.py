"""Validates JSON texts against schemas in normal form."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import jsonschema_rs

from outlast.frontend.grammar.schemas.errors import at

# Only the sandbox's time limit ends a slow match. At a limit of its own, the validator would take it for no match.
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**62)
_HOST = r"[a-zA-Z0-9-]+(?:\.[a-zA-Z0-9-]+)*"
# The validator's own checks also limit each part's length, and would fail answers that the grammar had led to.
_FORMATS: dict[str, Callable[[str], bool]] = {
    "hostname": lambda text: bool(re.fullmatch(rf"{_HOST}\.?", text)),
    "email": lambda text: bool(re.fullmatch(rf"[^\s@]+@(?:{_HOST}|\[[0-9.]+\])", text)),
}


def run(schema: str, texts: list[str]) -> dict[str, str]:
    validator = validator_for(json.loads(schema))
    return {"miss": miss} if (miss := next(filter(None, (miss_in(validator, text) for text in texts)), None)) else {}


def validator_for(schema: dict[str, Any]) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(
        schema, pattern_options=_PATTERNS, formats=_FORMATS, validate_formats=True, offline=True
    )


def miss_in(validator: jsonschema_rs.Draft202012Validator, text: str) -> str | None:
    try:
        validator.validate(json.loads(text, parse_float=Decimal))
    except jsonschema_rs.ValidationError as miss:
        message = miss.message if len(miss.message) <= 400 else f"{miss.message[:200]} ... {miss.message[-200:]}"
        return f"{at(miss.instance_path)}{message} ({miss.kind.name})"
    except ValueError as error:
        return f"it cannot be read as JSON: {error}"
    return None
