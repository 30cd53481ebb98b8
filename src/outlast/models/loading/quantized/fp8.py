"""FP8: E4M3 floats, with a scale for the tensor, for each output, or for each block of outputs and inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from outlast.backends.weights import E4M3, E4M3_STEP, IntegerRows, Quantized
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.sizes import ceil_div
from outlast.models.loading.quantized.module import (
    ALL_INPUTS,
    SCALAR_SHAPES,
    Method,
    QuantizedModule,
    RowsOf,
    Settings,
    StoredModule,
    refuse,
)
from outlast.models.loading.quantized.nvfp4 import Nvfp4Module
from outlast.models.loading.tensor_files import FLOAT_TYPES

_EXPONENT_TYPES = ("F8_E8M0", "U8")  # ue8m0 scales
_EXPONENT_BIAS = 127
_NAN = 0x7F  # of either sign


class Block(NamedTuple):
    """The weights that share a scale."""

    outputs: int
    inputs: int

    @classmethod
    def of(cls, name: str, sizes: Any) -> "Block":
        """Checks a block size from the config, where it is called `name`."""
        if not (isinstance(sizes, list | tuple) and len(sizes) == 2):
            raise InvalidInputError(f"{name} in config.json must be two integers, and is {sizes!r}.", "model")
        block = cls(*(checks.integer(f"{name} in config.json", size, 1, ALL_INPUTS) for size in sizes))
        if block.inputs % 64:
            refuse(f"FP8 in blocks of {block.inputs} inputs" + " (MXFP8)" * (block == (1, 32)))
        return block


def fp8_format(block: Block | None = None) -> Quantized:
    return Quantized(8, block.inputs if block else ALL_INPUTS, table=E4M3)


class Fp8(Method):
    """The plain layout, as transformers, AutoFP8, FBGEMM, DeepSeek and Qwen write it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (values := str(settings.get("fmt") or "e4m3").lower()) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
            refuse(f"FP8 in the {values} format")
        if (scales := settings.get("scale_fmt") or "float") not in ("float", "ue8m0"):
            refuse(f"FP8 with {scales} scales")
        sizes = settings.get("weight_block_size")
        self._blocks = [Block.of("weight_block_size", sizes)] if sizes else []

    def stated(self) -> Quantized:
        return fp8_format(*self._blocks)

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        return fp8_or_nvfp4(stored, self._blocks)


def fp8_or_nvfp4(stored: StoredModule, blocks: Sequence[Block]) -> QuantizedModule | None:
    """A module of a plain or a ModelOpt checkpoint. ModelOpt also puts NVFP4 experts into plain FP8 checkpoints."""
    if not (weight := stored.find("weight")) or weight.dtype in FLOAT_TYPES:
        return None
    if weight.dtype == "U8" and stored.find("weight_scale_2"):
        return Nvfp4Module(stored, "weight", "weight_scale_2", divides=False)
    return Fp8Module(stored, blocks)


class Fp8Module(QuantizedModule):
    """`blocks` are those that the config states. The shape of the scales says which of them this module has, if any."""

    def __init__(self, stored: StoredModule, blocks: Sequence[Block]) -> None:
        super().__init__(stored)
        if (dtype := stored.need("weight").dtype) == "U8":
            stored.need("weight_scale_2")  # NVFP4 is the one packed format that belongs here
        if dtype != "F8_E4M3":
            refuse(f"{dtype} values (in {stored.name})")
        self._values = stored.take("weight", ("F8_E4M3",), self._as_stored(self.outputs, self.inputs))
        # The weights are multiplied by either: "inv" is the inverse of the scale that quantized them.
        self._suffix = "weight_scale_inv" if stored.find("weight_scale_inv") else "weight_scale"
        candidates = (*blocks, Block(1, self.inputs), Block(self.outputs, self.inputs))
        candidates = tuple(
            Block(min(outputs, self.outputs), min(inputs, self.inputs)) for outputs, inputs in candidates
        )
        shapes = [shape for block in candidates for shape in self._scale_shapes(block)]
        self._scales = stored.take(self._suffix, FLOAT_TYPES + _EXPONENT_TYPES, *shapes)
        self._block, *others = {block for block in candidates if self._scales.shape in self._scale_shapes(block)}
        if others:
            refuse(f"several block sizes that all fit {stored.name}")
        self.quantized = fp8_format(self._block)

    def _as_stored(self, rows: int, columns: int) -> tuple[int, int]:
        return (columns, rows) if self.stored.transposed else (rows, columns)

    def _scale_shapes(self, block: Block) -> list[tuple[int, ...]]:
        rows, groups = ceil_div(self.outputs, block.outputs), ceil_div(self.inputs, block.inputs)
        shapes: list[tuple[int, ...]] = [
            self._as_stored(rows, groups),
            (rows, 1, groups, 1),
        ]  # the second is ModelOpt's
        if groups == 1:
            shapes += [(rows,)] if rows > 1 else SCALAR_SHAPES
        return shapes

    def _open(self) -> RowsOf:
        reader = self.stored.reader
        if self._scales.dtype in FLOAT_TYPES:
            scales = reader.floats(self._scales)
        else:
            with np.errstate(over="ignore"):  # the exponent 255 is NaN
                scales = np.ldexp(np.float32(1), reader.stored(self._scales).astype(np.int32) - _EXPONENT_BIAS)
        if not np.isfinite(scales).all():
            self.stored.refuse_values(self._suffix, "NaN or infinity")
        whole = None
        if self.stored.transposed:
            whole, scales = reader.stored(self._values).T.copy(), scales.T.copy() if scales.ndim == 2 else scales
        grid = scales.reshape(ceil_div(self.outputs, self._block.outputs), -1) * np.float32(E4M3_STEP)

        def rows_of(rows: slice) -> IntegerRows:
            codes = self._read(self._values, rows) if whole is None else whole[rows]
            if (codes & _NAN).max() == _NAN:
                self.stored.refuse_values("weight", "NaN")
            return IntegerRows(codes, None, grid[np.arange(rows.start, rows.stop) // self._block.outputs])

        return rows_of
