"""Descriptions of a model's weights: names and shapes, with no values. Each backend loads them in its own form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices


@dataclass(frozen=True)
class Vector:
    """The concatenation of 1-D checkpoint tensors. `parts` has their names and sizes; an empty name means zeros."""

    parts: tuple[tuple[str, int], ...]
    plus: float = 0.0  # each value is read as (stored + plus) * times
    times: float = 1.0
    shape: tuple[int, ...] | None = None  # set for a tensor that is not 1-D, which is read with its axes reversed

    @classmethod
    def of(cls, name: str, size: int, plus: float = 0.0) -> "Vector":
        return cls(((name, size),), plus)

    @property
    def size(self) -> int:
        return sum(size for _, size in self.parts)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (size,) if self.shape is None else self.shape for name, size in self.parts if name}


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs] checkpoint tensors, stacked for one fused matmul. `parts` has their names and outputs.

    "name[3]" is slice 3 of a tensor with one more dimension.
    """

    parts: tuple[tuple[str, int], ...]
    inputs: int
    bias: Vector | None = None
    transposed: bool = False  # stored as [inputs, outputs]
    input_shape: tuple[int, ...] | None = None  # stored as [outputs, *input_shape], as a convolution is
    is_delicate: bool = False  # small and sensitive, like an MoE router, so `quantization` skips it

    @classmethod
    def of(
        cls,
        modules: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        *,
        transposed: bool = False,
        input_shape: tuple[int, ...] | None = None,
    ) -> "Matrix":
        """Builds a matrix from module names, each mapped to its number of outputs."""

        def parts(suffix: str) -> tuple[tuple[str, int], ...]:
            return tuple((f"{module}.{suffix}", outputs) for module, outputs in modules.items())

        return cls(parts("weight"), inputs, Vector(parts("bias")) if bias else None, transposed, input_shape)

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in an unquantized checkpoint."""
        row = (self.inputs,) if self.input_shape is None else self.input_shape
        return {name: (*row, outputs) if self.transposed else (outputs, *row) for name, outputs in self.parts}


Weight: TypeAlias = Vector | Matrix


@dataclass(frozen=True)
class Norm:
    weight: Vector
    eps: float
    bias: Vector | None = None
    centered: bool = False  # LayerNorm; otherwise RMSNorm

    @classmethod
    def rms(cls, module: str, size: int, eps: float, *, plus: float = 0.0) -> "Norm":
        return cls(Vector.of(f"{module}.weight", size, plus), eps)

    @classmethod
    def unweighted(cls, size: int, eps: float) -> "Norm":
        return cls(Vector.of("", size, plus=1), eps)

    @classmethod
    def layer(cls, module: str, size: int, eps: float) -> "Norm":
        return cls(Vector.of(f"{module}.weight", size), eps, Vector.of(f"{module}.bias", size), centered=True)


class Quantized(NamedTuple):
    """A quantized weight format. Loaders produce it, and each backend maps it to a kernel in one place."""

    bits: int  # 4 or 8
    group: int  # the inputs that share a scale: a multiple of 32, or at least all of them
    permuted: bool  # a group's inputs are not adjacent, as with GPTQ's desc_act
    scale: Literal["float", "exponent"] = "float"  # "exponent" means that every scale is a power of two
    table: tuple[int, ...] = ()  # what each value stands for. Without a table, each group has a zero point


# The table is doubled, so the scales are halved.
MXFP4 = Quantized(4, 32, False, "exponent", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


class Segment(NamedTuple):
    """Adjacent parts of a matrix that are stored in the same format."""

    matrix: Matrix
    first_output: int
    quantized: Quantized | None
    has_input_scales: bool = False


class IntegerRows(NamedTuple):
    """weight = (value - zero) * scale, or table[value] * scale."""

    values: NDArray[np.uint8]  # [rows, inputs]
    zeros: NDArray[np.uint8]  # [rows, groups]
    scales: Floats


class WeightReader(Protocol):
    """Reads a checkpoint's weights. Rows come in slices of bounded size, each with the index of its first row."""

    def identity(self) -> bytes:
        """Returns the model's identity. Valid only once all the weights have been read."""

    def segments(self, matrix: Matrix) -> list[Segment]:
        """Splits the matrix by storage format, without reading any file."""

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]: ...

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        """Like `read`, but in larger slices and in the checkpoint's dtype. bfloat16 comes as uint16 bits."""

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]: ...

    def input_order(self, matrix: Matrix) -> Indices:
        """Returns the input indices of a permuted segment, sorted by group."""

    def input_scales(self, matrix: Matrix) -> Floats:
        """Returns an extra factor for each input of a segment with `has_input_scales`."""
        return np.ones(matrix.inputs, np.float32)


class LoraWeights(NamedTuple):
    """One LoRA update: adds x @ down.T @ up.T to a matrix's outputs, from `first_output` on."""

    matrix: Matrix
    first_output: int
    down: Floats
    up: Floats
    is_lookup: bool = False  # the matrix is used as an embedding, so x is a one-hot token
