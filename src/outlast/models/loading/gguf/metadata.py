"""Validated access to a GGUF file's metadata. It keeps track of what was read, so that the rest can be refused."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from outlast.common.errors import InvalidInputError
from outlast.models.loading.gguf.header import Header

_MAX_SIZE = 2**31 - 1


class Metadata:
    """The keys that begin with `prefix`, by the rest of their names. A getter without a default requires its key."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.path, self._prefix = header.path, prefix
        self._values = {key[len(prefix) :]: value for key, value in header.metadata.items() if key.startswith(prefix)}
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: object = None) -> Any:
        """The unvalidated value, with an array as a list."""
        self._unread.discard(key)
        if (value := self._values.get(key, default)) is None:
            raise InvalidInputError(f"{self.path} lacks {self._prefix}{key}: convert the model again.", "model")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def size(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_SIZE) -> int:
        """An integer. An array will do if it has the same one for every layer."""
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if not (isinstance(value, int) and low <= value <= high):
            self.refuse(key, f"an integer from {low} to {high}")
        return int(value)

    def sizes(self, key: str, count: int, default: int | None = None) -> list[int]:
        """The first `count` integers of an array, or that many copies of a single integer."""
        value = self.get(key, default)
        values = value[:count] if isinstance(value, list) else [value] * count
        if len(values) < count or not all(isinstance(each, int) and 0 <= each <= _MAX_SIZE for each in values):
            self.refuse(key, f"{count} integers")
        return list(map(int, values))

    def size_in_some_layers(self, key: str, layers: int) -> tuple[int | None, list[bool]]:
        """A size that is 0 in the layers of other kinds. Returns it, and whether each layer has it."""
        sizes = self.sizes(key, layers)
        if len(set(sizes) - {0}) > 1:
            self.refuse(key, "the same size in every layer that has one")
        return max(sizes) or None, list(map(bool, sizes))

    def number(self, key: str, default: float | None = None) -> float:
        """A float32 is given as the shortest decimal that rounds to it, which is what the model's config had."""
        value = self.get(key, default)
        if not (isinstance(value, int | float) and 0 <= value < 1e38):
            self.refuse(key, "a number that is not negative")
        return float(str(np.float32(value)))

    def colours(self, key: str) -> list[float]:
        values = self.get(key)
        if not (isinstance(values, list) and [type(each) for each in values] == 3 * [float]) or math.isnan(sum(values)):
            self.refuse(key, "3 numbers")
        return [float(str(np.float32(each))) for each in values]

    def choice(self, key: str, *choices: Any) -> Any:
        """One of `choices`, and by default the first."""
        if (value := self.get(key, choices[0])) not in choices:
            self.refuse(key, " or ".join(map(repr, choices)))
        return value

    def ignore(self, *keys: str) -> None:
        self._unread -= set(keys)

    def refuse_unread(self, neutral: Mapping[str, tuple[Any, ...]], among: str = "") -> None:
        """Any key might change the model's mathematics. `neutral` has the values at which some keys do not."""
        for key in sorted(self._unread):
            if key.startswith(among) and self.get(key) not in neutral.get(key, ()):
                raise InvalidInputError(
                    f"{self._stated(key)}, which Outlast does not implement: get another GGUF file of this model, "
                    "or its safetensors.",
                    "model",
                )

    def refuse(self, key: str, rule: str) -> NoReturn:
        raise InvalidInputError(f"{self._stated(key)}, where Outlast needs {rule}.", "model")

    def _stated(self, key: str) -> str:
        return f"{self.path} has {self._prefix}{key} = {reprlib.repr(self.get(key, ''))}"
