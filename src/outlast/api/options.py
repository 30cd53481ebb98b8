"""Dataclass fields that are also command-line flags, so that each option is declared once."""

import argparse
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored

Options = TypeVar("Options")

_OPPOSITES = {"enable": "disable", "disable": "enable"}


def count(text: str) -> int:
    """Parses 4096, 4k (times 1000) or 4K (times 1024), and likewise m, g and t."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return int(text)
    base: int = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def pairs(text: str) -> Any:
    """Parses JSON, or the older form image=4,video=0."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    return {name.strip(): json_or_text(value) for name, value in (pair.split("=") for pair in text.split(","))}


def nonblank(text: str) -> str:
    """Refuses a blank value, so that an unset shell variable cannot turn a security option off."""
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty, as an unset variable would be. Give it a value, or leave it out.")
    return text.strip()


class Switch(argparse.BooleanOptionalAction):
    """--x and --no-x. As in vLLM, --enable-x and --disable-x are each other's opposites too."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def option(default: Any, parse: Callable[[str], Any], description: str, **flag: Any) -> Any:
    """Declares a dataclass field that is also a flag. `flag` holds further arguments for `add_argument`."""
    parsing = {"action": Switch} if parse is bool else {"type": parse}
    return dataclasses.field(default=default, kw_only=True, metadata={"flag": {"help": description, **parsing, **flag}})


def with_vllm_flags(
    ignored: str = "", refused: Mapping[str, str] = {}, refused_on_gpu: Mapping[str, str] = {}
) -> Callable[[type[Options]], type[Options]]:
    """Adds hidden fields to a class that is about to become a dataclass, one for each word of these tables.

    `x` is a switch, `x=` takes a value, `x=...` takes several, and `x=a|b` has the default a and also accepts b.
    The keys of the last two tables finish the sentence "Outlast has no".
    """
    groups: list[tuple[str, dict[str, Any]]] = [(ignored, {"ignored": True})]
    groups += [(words, {"missing": missing}) for missing, words in refused.items()]
    groups += [(words, {"missing": missing, "ignored": True}) for missing, words in refused_on_gpu.items()]

    def add_fields(options: type[Options]) -> type[Options]:
        for words, verdict in groups:
            for word in words.split():
                name, takes_value, values = word.partition("=")
                accepted = [] if values in ("", "...") else list(map(json_or_text, values.split("|")))
                flag = {"nargs": "+"} if values == "..." else {}
                field = option(None, json_or_text if takes_value else bool, argparse.SUPPRESS, **flag)
                metadata = {**field.metadata, **verdict, "accepted": accepted}
                default = next(iter(accepted), None)
                options.__annotations__[name] = Any
                setattr(options, name, dataclasses.field(default=default, kw_only=True, repr=False, metadata=metadata))
        return options

    return add_fields


def account_for_unused(options: Any, *, on_gpu: bool = False) -> None:
    """Refuses or logs each of `with_vllm_flags`'s fields that is set."""
    ignored = []
    for field in dataclasses.fields(options):
        name, value, marks = field.name, getattr(options, field.name), field.metadata
        if "accepted" not in marks or value in (None, field.default):
            continue
        if "ignored" in marks and not (on_gpu and "missing" in marks):
            ignored.append(name)
        elif value and value not in marks["accepted"]:
            given = f"{name}={value}" if marks["accepted"] else name
            raise InvalidInputError(f"{given} is not supported: Outlast has no {marks['missing']}.", name)
    for name in ignored:
        warn_ignored(name)


def add_flags(options: Any, parser: argparse.ArgumentParser) -> None:
    """Adds a flag per field. A field from `with_vllm_flags` is skipped if the parser already has its flag."""
    taken = parser._option_string_actions
    for field in dataclasses.fields(options):
        if (flag := f"--{field.name.replace('_', '-')}") in taken and "accepted" in field.metadata:
            continue
        action = parser.add_argument(flag, default=field.default, **field.metadata["flag"])
        verb, _, rest = field.name.partition("_")
        if isinstance(action, Switch) and verb in _OPPOSITES and not hasattr(options, f"{_OPPOSITES[verb]}_{rest}"):
            taken[flag.replace(verb, _OPPOSITES[verb], 1)] = action  # an alias that the help does not list


def values_of(options: Any, parsed: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(parsed, field.name) for field in dataclasses.fields(options) if field.name in parsed}
