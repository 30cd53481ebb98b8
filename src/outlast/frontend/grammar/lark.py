"""Writes pieces of llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable
from typing import Any

from outlast.frontend.tokenization.tokenizer import Tokenizer

# Enough for indented JSON. With no bound, a model can write blank lines until max_tokens.
SOME_WHITESPACE = {"whitespace_pattern": r"[ \t\r\n]{1,24}"}
NO_WHITESPACE = {"whitespace_flexible": False}
ON_ONE_LINE = NO_WHITESPACE | {"item_separator": ", ", "key_separator": ": "}  # as chat templates write JSON


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern)}/"


def json_value(schema: dict[str, Any], layout: dict[str, Any]) -> str:
    """Returns a %json expression. It replaces the schema's x-guidance options, which could switch keywords off."""
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def text_without(*markers: str) -> str:
    """Returns the body of a terminal that matches any text without these markers."""
    return " & ".join(["/(?s:.*)/", *(f"~/(?s:.*){escaped(marker)}(?s:.*)/" for marker in markers)])


def escaped(text: str) -> str:
    """Returns the body of a regular expression that matches this text."""
    return re.sub(r"[\[\]|/\\.^$*+?(){}\x00-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class Builder:
    """Builds a Lark grammar. Its methods return expressions for use in the grammar's rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []

    def define(self, name: str, body: str, attribute: str = "") -> str:
        """Adds a rule, or a terminal if `name` is in capitals, and returns its unique name."""
        name = f"{name}_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def marker(self, text: str) -> str:
        token_id = self._tokenizer.marker_id(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"

    def text_through(self, marker: str) -> str:
        """Returns an expression for any text up to and including the first `marker`."""
        if self._tokenizer.marker_id(marker) is None:
            return self.define("through", f"/(?s:.*){escaped(marker)}/", "[lazy]")
        return f"{self.define('TEXT', text_without(marker))} {self.marker(marker)}"

    def start_at(self, body: str) -> str:
        return "\n".join([f"start: {body}", *self._lines])
