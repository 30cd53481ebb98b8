"""How a model names its weights. These hold no values: each backend keeps its own loaded form of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Vector:
    """The checkpoint's 1-D tensors that `parts` names with their sizes, end to end."""

    parts: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, name: str, size: int) -> "Vector":
        return cls(((name, size),))

    @property
    def size(self) -> int:
        return sum(size for _, size in self.parts)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (size,) for name, size in self.parts}


@dataclass(frozen=True)
class Matrix:
    """The checkpoint's [outputs, inputs] tensors that `parts` names, stacked so that one product serves all."""

    parts: tuple[tuple[str, int], ...]
    inputs: int
    bias: Vector | None = None

    @classmethod
    def of(cls, modules: Mapping[str, int], inputs: int, bias: bool = False) -> "Matrix":
        """From module names, each with its number of outputs."""

        def parts(suffix: str) -> tuple[tuple[str, int], ...]:
            return tuple((f"{module}.{suffix}", outputs) for module, outputs in modules.items())

        return cls(parts("weight"), inputs, Vector(parts("bias")) if bias else None)

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (outputs, self.inputs) for name, outputs in self.parts}


Weight: TypeAlias = Vector | Matrix


class WeightReader(Protocol):
    def read(self, weight: Weight) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """The weight's rows in slices of bounded size, each with the index of its first row."""
