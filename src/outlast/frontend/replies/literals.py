"""Reads a value that is written as JSON or as a Python literal. Models and their templates mix the two."""

import codecs
import contextlib
import json
import re
from typing import Any

INVALID: Any = object()
PYTHON_WORDS = {"True": True, "False": False, "None": None}

# A string that is never closed runs to the end, so that no quote is tried twice.
STRING = re.compile(
    "|".join(rf"{quote}(?:[^\\]|\\.?)*?(?:{quote}|\Z)" for quote in ('"""', "'''", '"', "'")), re.DOTALL
)
_NOT_JSON = re.compile(rf"{STRING.pattern}|\b(?:True|False|None)\b|,\s*+(?=[\]}}])", re.DOTALL)
_KNOWN_ESCAPES = re.compile(r"""(?:[^\\]|\\[\n\\'"abfnrtvxuU0-3])*+""")
_BRACKET = re.compile(rf"{STRING.pattern}|[\[\]{{}}]", re.DOTALL)


def decoded(text: str, otherwise: Any = None) -> Any:
    """Parses JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
        return value
    return otherwise


def literal(text: str) -> Any:
    """Parses JSON or a Python literal, or returns INVALID. `ast` is no help: it warns, and knows no `true`."""
    if (value := decoded(text, INVALID)) is INVALID:
        with contextlib.suppress(ValueError):
            value = decoded(_NOT_JSON.sub(_as_json, text), INVALID)
    return value


def end_of_brackets(text: str, start: int) -> int:
    """Returns where the list or dict that opens at `start` ends, which is the end of the text if it never does."""
    depth = 0
    for match in _BRACKET.finditer(text, start):
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if not depth:
            return match.end()
    return len(text)


def _as_json(match: re.Match[str]) -> str:
    if (text := match[0]) in PYTHON_WORDS:
        return json.dumps(PYTHON_WORDS[text])
    if text[0] == ",":
        return ""
    if decoded(text) is not None:
        return text
    size = 3 if text[:3] == text[0] * 3 else 1
    quote, body = text[:size], text[size:-size]
    if quote + body + quote != text or not _KNOWN_ESCAPES.fullmatch(body) or (size == 1 and "\n" in body):
        raise ValueError("not a Python string")
    return json.dumps(codecs.decode(body.encode("latin-1", "backslashreplace"), "unicode_escape"))
