"""Lists and objects that are stored as text, as in a table's cell."""

import ast
import json
import re
from typing import Any

from outlast.common.errors import InvalidInputError

_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
# NumPy prints an array with no commas, and a nested array as array([...], dtype=object).
_NUMPY = re.compile(rf"""(?P<end>{_STRING}|[]}})\d])(?P<gap>\s+(?=['"[{{\d]|array))?|array(?=\()|,\s*dtype=\w+""")


def nested(name: str, value: Any) -> Any:
    """Parses a list or object from JSON, or from the Python notation that pandas writes. Other values pass through."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        problem = f"{name} is not valid JSON: {error}."
    try:
        return ast.literal_eval(
            _NUMPY.sub(lambda match: (match["end"] or "") + "," * bool(match["gap"]), value.strip())
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InvalidInputError(problem, name) from None
