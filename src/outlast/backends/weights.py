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


class Absorbed(NamedTuple):
    """Marks latent attention's up projection. A head's outputs are `key_dim` for its key, then its value's."""

    heads: int
    key_dim: int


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
    absorbed: Absorbed | None = None  # only `Ops.latent_attention` can use such a matrix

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
    groups: int = 1  # the weight's columns are normalized in this many equal runs. Not for a head's norm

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
    """A quantized weight format. Loaders produce it, and each backend maps it to a kernel in one place.

    weight = level * scale + minimum. A value's level is table[value], or without a table, value - zero point.
    `scale` says what a group's scale can be:

    - "float": any float32. Only this kind and the next have a zero point for each group.
    - "short": a positive float16 whose last four bits are clear. A zero point is within 16 of the middle value.
    - "half": a float16, as is the minimum.
    - "exponent": a power of two.
    - "integer": an int8, times a factor for each super-block. With minimums, both are unsigned, with float16 factors.
    - "fp8": a positive E4M3 float, times a factor for each super-block.

    Only "half" and "integer" have minimums, and at 2 bits, "integer" scales and minimums are below 16. A table is E4M3,
    or has at most 16 levels that fit an int8.
    """

    bits: int  # 2 to 6, or 8
    group: int  # the inputs that share a scale: 16, a multiple of 32, or at least all of them
    permuted: bool = False  # a group's inputs are not adjacent, as with GPTQ's desc_act
    scale: Literal["float", "short", "half", "exponent", "integer", "fp8"] = "float"
    table: tuple[int, ...] = ()
    has_minimums: bool = False

    @property
    def zero(self) -> int:
        """The zero point of rows that bring none."""
        return 0 if self.table or self.has_minimums else 1 << self.bits - 1


SUPER_BLOCK = 256  # inputs
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled, so loaders halve the scales
MXFP4 = Quantized(4, 32, scale="exponent", table=_E2M1)
NVFP4 = Quantized(4, 16, scale="fp8", table=_E2M1)
E4M3_STEP = 2.0**-9
E4M3 = tuple(sign * (code if code < 8 else 8 + code % 8 << code // 8 - 1) for sign in (1, -1) for code in range(128))
"""The table of FP8 weights, in units of E4M3_STEP. Their format is Quantized(8, group, table=E4M3)."""


def e4m3_floats(codes: NDArray[np.uint8]) -> Floats:
    return (np.array(E4M3, np.float32) * np.float32(E4M3_STEP))[codes]


class Segment(NamedTuple):
    """Adjacent parts of a matrix that are stored in the same format."""

    matrix: Matrix
    first_output: int
    quantized: Quantized | None
    has_input_scales: bool = False


class IntegerRows(NamedTuple):
    """Some rows of a quantized matrix. `Quantized` says what they mean. All arrays but `values` are contiguous."""

    values: NDArray[np.uint8]  # [rows, inputs]
    zeros: NDArray[np.uint8] | None  # [rows, groups]
    scales: Floats  # [rows, groups]
    minimums: Floats | None = None  # [rows, groups]
    scale_factors: Floats | None = None  # [rows, super-blocks]
    minimum_factors: Floats | None = None  # [rows, super-blocks]

    def floats(self, quantized: Quantized, order: Indices | None = None) -> Floats:
        """Dequantizes the rows. `order` is that of a permuted segment."""
        places = np.arange(self.values.shape[1]) if order is None else np.argsort(order)
        groups, super_blocks = places // quantized.group, places // SUPER_BLOCK

        def spread(terms: Floats, factors: Floats | None) -> Floats:
            return terms[:, groups] if factors is None else terms[:, groups] * factors[:, super_blocks]

        levels = np.array(quantized.table or range(256), np.float32)[self.values]
        weights = levels - (quantized.zero if self.zeros is None else self.zeros[:, groups])
        weights *= spread(self.scales, self.scale_factors)
        return weights if self.minimums is None else weights + spread(self.minimums, self.minimum_factors)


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

    def stored_heads(self, matrix: Matrix) -> list[Matrix]:
        """Each head's keys, transposed, and then each head's values, if the checkpoint cuts an absorbed matrix so."""
        return []


class LoraWeights(NamedTuple):
    """One LoRA update: adds x @ down.T @ up.T to a matrix's outputs, from `first_output` on."""

    matrix: Matrix
    first_output: int
    down: Floats
    up: Floats
    is_lookup: bool = False  # the matrix is used as an embedding, so x is a one-hot token
