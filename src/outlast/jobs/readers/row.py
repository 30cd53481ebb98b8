"""One row of a dataset, from any format."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from outlast.common.errors import InvalidInputError

MAX_ROW_CHARACTERS = 64_000_000
TOO_LONG = f"The row has more than the limit of {MAX_ROW_CHARACTERS:,} characters."
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them bare, and some readers split lines there


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """Normalizes a column's name: "Max Tokens" becomes max_tokens."""
    return "_".join(name.casefold().replace("-", " ").split())


def either(names: Iterable[str]) -> str:
    *others, last = list(map(repr, names)) or ["''"]
    return f"{', '.join(others)} or {last}" if others else last


def find_column(columns: Iterable[str], name: str) -> str | None:
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) > 1 and name not in alike:
        raise InvalidInputError(f"Both {alike[0]!r} and {alike[1]!r} could be the column {name!r}: rename one.")
    return name if name in alike else next(iter(alike), None)


def to_json(fields: dict[str, Any]) -> str:
    """Encodes columns as JSON, with bytes as base64, and dates and decimals as strings."""
    return msgspec.json.encode(fields, enc_hook=str).decode()


@dataclass(slots=True)
class Row:
    place: str  # such as "Line 7"
    columns: dict[str, Any]
    size: int  # roughly, in bytes
    problem: str | None = None  # why it could not be read
    text: str | None = None  # the original text, if the row came from JSON

    def get(self, name: str) -> Any:
        """Returns a column's value, or None if it is missing, empty, or the NaN that pandas writes for empty."""
        value = self.columns.get(find_column(self.columns, name) or name)
        return None if value == "" or value != value else value

    def line_with(self, added: dict[str, Any]) -> bytes:
        """Returns the row plus `added` as a JSON line. Original JSON is kept verbatim, so 1.10 and 1e400 survive."""
        own = (self.text or to_json(self.columns)).removesuffix("}") + ", " if self.columns else "{"
        return json_line(own + json.dumps(added, ensure_ascii=False)[1:])


def json_line(text: str) -> bytes:
    escaped = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return escaped.encode(errors="backslashreplace") + b"\n"  # which is JSON's own spelling of a lone surrogate
