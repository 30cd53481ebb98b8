"""How a fault in a schema, or in an answer, is located."""

from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = tuple[str, ...]
"""The names of the properties that lead to a value."""


def at(path: Iterable[str | int]) -> str:
    """Returns words such as "at rows[0].name, ", or none for the whole value."""
    written = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"at {written.removeprefix('.')[:200]}, " if written else ""


class SchemaError(Exception):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(at(path) + problem[:300])
