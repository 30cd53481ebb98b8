"""Dataclass fields that are also command-line flags, so that each option is declared once."""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from outlast.common import checks
from outlast.common.logs import warn_ignored


def count(text: str) -> int:
    """4096, 4k (thousands) or 4K (times 1024); likewise m, g and t."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return int(text)
    base: int = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def counts(text: str) -> Any:
    """JSON, or the older image=4,video=0."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    return {name.strip(): int(value) for name, _, value in (pair.partition("=") for pair in text.split(","))}


def option(default: Any, parse: Callable[[str], Any], description: str, **flag: Any) -> Any:
    """`flag` holds further arguments of argparse's `add_argument`."""
    parsing = {"action": argparse.BooleanOptionalAction} if parse is bool else {"type": parse}
    return dataclasses.field(default=default, kw_only=True, metadata={"flag": {"help": description, **parsing, **flag}})


def ignored(default: Any = None, parse: Callable[[str], Any] = str, **flag: Any) -> Any:
    """One of vLLM's options that has no meaning here. Setting it earns one line in the log."""
    return _hidden(default, parse, flag, ignored=True)


def refused(missing: str, default: Any = None, parse: Callable[[str], Any] = str, **flag: Any) -> Any:
    """One of vLLM's options that asks for `missing`, which Outlast does not have."""
    return _hidden(default, parse, flag, refused=missing)


def _hidden(default: Any, parse: Callable[[str], Any], flag: dict[str, Any], **marks: Any) -> Any:
    metadata = option(default, parse, argparse.SUPPRESS, **flag).metadata
    return dataclasses.field(default=default, kw_only=True, metadata={**metadata, **marks})


def account_for_unused(options: Any) -> None:
    changed = [
        field for field in dataclasses.fields(options) if getattr(options, field.name) not in (None, field.default)
    ]
    for field in changed:
        if "refused" in field.metadata and getattr(options, field.name):
            checks.unsupported(field.name, field.metadata["refused"])
    for field in changed:
        if "ignored" in field.metadata:
            warn_ignored(field.name)


def add_flags(options: Any, parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(options):
        parser.add_argument(f"--{field.name.replace('_', '-')}", default=field.default, **field.metadata["flag"])


def values_of(options: Any, parsed: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(parsed, field.name) for field in dataclasses.fields(options) if field.name in parsed}
