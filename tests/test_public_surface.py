"""Programs are written against the lines of public_surface.txt. Add to it deliberately, and take nothing from it."""

import enum
import inspect
import re
from pathlib import Path

import httpx
import pytest

import outlast
import outlast.models
from tests.support import jobs

pytestmark = pytest.mark.slow

PINNED = Path(__file__).with_name("public_surface.txt")


def members(owner):
    public = {name for name in dir(owner) if not name.startswith("_") and not hasattr(Exception, name)}
    if isinstance(owner, enum.EnumType):
        return set(owner.__members__)
    if inspect.isfunction(owner) or inspect.isfunction(owner.__init__):
        return public | {f"{name}=" for name in inspect.signature(owner).parameters}
    return set()


def surface(server):
    """What each class, command and route offers."""
    found = {}
    for module in (outlast, outlast.models):
        found[module.__name__] = set(module.__all__)
    for name in outlast.__all__:
        if (owner := getattr(outlast, name)).__module__.startswith("outlast"):
            found[name] = members(owner)
    for command in ("serve", "chat", "batch", "doctor"):
        found[f"outlast {command}"] = set(
            re.findall(r"(?m)(?:^  |, )(--[\w-]+)", jobs.run("--help", command=command)[1])
        )
    found |= {path: set(methods) for path, methods in httpx.get(f"{server.url}/openapi.json").json()["paths"].items()}
    return {name: offered for name, offered in found.items() if offered}


def test_names_flags_and_routes(server):
    lines = (line.split(": ") for line in PINNED.read_text().splitlines())
    assert surface(server) == {name: set(offered.split()) for name, offered in lines}
