"""Reads a model's config.json, as written by old or new versions of transformers."""

import json
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self

from outlast.backends.protocol import Activation
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.models.loading.tensor_files import refuse_lfs_pointer

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class Config(ChainMap[str, Any]):
    """Config entries layered over their defaults. The validating getters treat a null entry as missing."""

    def __init__(self, *maps: MutableMapping[str, Any]) -> None:
        super().__init__(*maps)
        self.read: set[str] = set()  # the names that were looked up, here or in a child or a section

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def new_child(self, m: MutableMapping[str, Any] | None = None, **entries: Any) -> Self:
        child = super().new_child(m, **entries)
        child.read = self.read
        return child

    def section(self, name: str) -> "Config":
        """The entries of a nested object, such as rope_scaling."""
        section = Config(dict(self.get(name) or {}))
        section.read = self.read
        return section

    def size(self, name: str, default: int | None = None) -> int:
        return checks.integer(f"{name} in config.json", self._given(name, default), 1, 2**31 - 1)

    def number(self, name: str, default: float | None = None) -> float:
        return checks.number(f"{name} in config.json", self._given(name, default), 0)

    def activation(self, name: str, default: str | None = None) -> Activation:
        return _ACTIVATIONS[checks.one_of(f"{name} in config.json", self._given(name, default), tuple(_ACTIVATIONS))]

    def _given(self, name: str, default: object) -> Any:
        return default if self.get(name) is None else self[name]


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}.", "model") from None
    refuse_lfs_pointer(path, data)
    try:
        content = json.loads(data)
    except ValueError as error:
        raise InvalidInputError(f"{path} cannot be read as JSON ({error}): download it again.", "model") from None
    if not isinstance(content, dict):
        raise InvalidInputError(f"{path} must hold a JSON object.", "model")
    return content


def overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides, also to a vision model's text_config. RoPE settings are converted to their older keys."""
    config = _with_legacy_rope_keys(_with_legacy_rope_keys(saved) | dict(overrides))
    for_text = {name: value for name, value in overrides.items() if name != "model_type"}
    for name, shared in (("text_config", for_text), ("vision_config", {})):
        if isinstance(section := saved.get(name), Mapping):
            config[name] = overridden(section, shared | checks.mapping(name, overrides.get(name)))
    return config


def _with_legacy_rope_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(given)
    if not isinstance(config.get("rope_parameters"), Mapping):
        return config
    rope = dict(config.pop("rope_parameters"))
    if "full_attention" in rope:
        local = dict(rope.get("sliding_attention") or {})
        if local_theta := local.pop("rope_theta", None):
            config["rope_local_base_freq"] = local_theta
        if any(value not in ("default", None, 1) for value in local.values()):
            config["rope_parameters.sliding_attention"] = local  # no family reads it, so it is refused by this name
        rope = dict(rope["full_attention"])
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            config[name] = rope.pop(name)
    return config | {"rope_scaling": rope or None}
