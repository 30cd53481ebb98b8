"""Reads entries of a model's config.json."""

from collections.abc import Mapping
from typing import Any

from outlast.common import checks


def config_size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    """A null entry counts as missing."""
    value = config.get(name)
    return checks.integer(f"{name} in config.json", default if value is None else value, 1, 2**31 - 1)
