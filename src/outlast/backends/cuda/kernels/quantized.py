"""Products with weights of 4 or 8 bits: weight = (value - zero) * scale.

A tile of inputs lies within one group. Its integers become 16-bit floats exactly, and the scale is applied to the
tile's float32 sum. The weights are the product's left side, so they go from registers to the tensor cores, and the
few rows of a decode are its short side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_ROWS = 256  # past this the arithmetic binds, and expanding for cuBLAS costs little beside it
ROW_TILES = (16, 32, 64)
_TILE_OUTPUTS = 64
_PROGRAMS_PER_PROCESSOR, _MOST_SPLITS = 4, 8


@dataclass(frozen=True)
class Packed:
    """At 4 bits, byte i of a tile holds its input i below its input i + tile / 2."""

    values: Tensor  # uint8, [outputs, bytes]
    zeros: Tensor  # uint8, [groups, outputs]
    scales: Tensor  # float32, likewise
    inputs: int
    bits: int
    group: int

    @staticmethod
    def tile_for(inputs: int, group: int) -> int:
        return next(size for size in (128, 64, 32) if group >= inputs or group % size == 0)

    @classmethod
    def empty(cls, outputs: int, inputs: int, bits: int, group: int, device: torch.device) -> "Packed":
        tile = cls.tile_for(inputs, group)
        padded = triton.cdiv(inputs, tile) * tile
        group = padded if group >= inputs else group
        values = torch.empty(outputs, padded * bits // 8, dtype=torch.uint8, device=device)
        zeros = values.new_empty(triton.cdiv(inputs, group), outputs)
        return cls(values, zeros, torch.empty_like(zeros, dtype=torch.float32), inputs, bits, group)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.zeros.nbytes + self.scales.nbytes

    @property
    def constants(self) -> dict[str, int]:
        shape = {"OUTPUTS": len(self.values), "INPUTS": self.inputs, "ROW_BYTES": self.values.shape[1]}
        return shape | {"BITS": self.bits, "GROUP": self.group, "TILE": self.tile_for(self.inputs, self.group)}

    def write(self, first_output: int, values: Tensor, zeros: Tensor, scales: Tensor) -> None:
        """Each has a row for each output."""
        rows, tile = slice(first_output, first_output + len(values)), self.tile_for(self.inputs, self.group)
        values = torch.nn.functional.pad(values, (0, -self.inputs % tile))
        if self.bits == 4:
            low, high = values.reshape(len(values), -1, 2, tile // 2).unbind(2)
            values = (low | high << 4).flatten(1)
        self.values[rows], self.zeros[:, rows], self.scales[:, rows] = values, zeros.T, scales.T


@triton.jit
def _centered(values: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """A conversion instruction is slow. Set as the low bits of a suitable power of two, an integer needs none."""
    if dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4):
        power: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
        raised = (values.to(tl.int16) | power).to(dtype, bitcast=True)
        centered = raised - (zeros.to(tl.int16) | power).to(dtype, bitcast=True)[:, None]
    else:
        wide = (values.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        centered = (wide - (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)[:, None]).to(dtype)
    return centered


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    values: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    """Each split of the inputs writes rows of its own."""
    TILE_BYTES: tl.constexpr = TILE * BITS // 8
    row, split = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(2)
    outputs, within = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_BYTES)
    is_output, is_row = outputs < OUTPUTS, (row < rows)[None, :]
    value_at = values + outputs.to(tl.int64)[:, None] * ROW_BYTES + within[None, :]
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for tile in range(split * SPLIT_TILES, tl.minimum((split + 1) * SPLIT_TILES, ROW_BYTES // TILE_BYTES)):
        stored, group_at = tl.load(value_at + tile * TILE_BYTES, is_output[:, None], 0), tile * TILE // GROUP * OUTPUTS
        zero, inputs = tl.load(zeros + group_at + outputs, is_output, 0), (tile * TILE + within)[:, None]
        x_at = x + row[None, :] * INPUTS + inputs
        right = tl.load(x_at, is_row & (inputs < INPUTS), 0.0)
        part = tl.dot(_centered(stored & 15 if BITS == 4 else stored, zero, right.dtype, BITS), right, None, "ieee")
        if BITS == 4:
            right = tl.load(x_at + TILE_BYTES, is_row & (inputs + TILE_BYTES < INPUTS), 0.0)
            part = tl.dot(_centered(stored >> 4, zero, right.dtype, BITS), right, part, "ieee")
        sums += part * tl.load(scales + group_at + outputs, is_output, 0.0)[:, None]
    out_at = out + (split * rows + row).to(tl.int64)[None, :] * OUT_STRIDE + outputs[:, None]
    tl.store(out_at, sums, is_output[:, None] & is_row)


@triton.jit
def _add_splits(
    parts: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In a fixed order, which atomic adds would not keep."""
    row, outputs = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (split * tl.num_programs(0) + row) * OUTPUTS + outputs, outputs < OUTPUTS, 0.0)
    tl.store(out + row * OUT_STRIDE + outputs, sums, outputs < OUTPUTS)


def product(x: Tensor, weights: Packed, out: Tensor, processors: int) -> None:
    """`out` may be some of the columns of a wider tensor."""
    rows, constants = len(x), weights.constants
    if rows > MOST_ROWS:
        torch.mm(x, expand(weights, x.dtype).T, out=out)
        return
    outputs, tiles = len(weights.values), triton.cdiv(weights.inputs, constants["TILE"])
    tile_rows, output_tiles = (
        next(size for size in ROW_TILES if size >= min(rows, ROW_TILES[-1])),
        triton.cdiv(outputs, _TILE_OUTPUTS),
    )
    split_tiles = triton.cdiv(tiles, min(max(_PROGRAMS_PER_PROCESSOR * processors // output_tiles, 1), _MOST_SPLITS))
    splits = triton.cdiv(tiles, split_tiles)
    target = out if splits == 1 else x.new_empty(splits * rows, outputs, dtype=torch.float32)
    _product[triton.cdiv(rows, tile_rows), output_tiles, splits](
        *(x, weights.values, weights.zeros, weights.scales, target, rows),
        **constants,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=_TILE_OUTPUTS,
        SPLIT_TILES=split_tiles,
        OUT_STRIDE=target.stride(0),
        num_stages=4 if x.itemsize == 2 else 2,
    )
    if splits > 1:
        _add_splits[rows, triton.cdiv(outputs, 512)](target, out, outputs, splits, out.stride(0), 512)


@triton.jit(do_not_specialize=["count"])
def _expand(
    values: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    TILE_BYTES: tl.constexpr = TILE * BITS // 8
    rows, tile = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64), tl.program_id(1)
    outputs, is_row, within = rows, rows < count, tl.arange(0, TILE_BYTES)[None, :]
    if chosen is not None:
        outputs = tl.load(chosen + rows, is_row, 0).to(tl.int64)
    stored = tl.load(values + outputs[:, None] * ROW_BYTES + tile * TILE_BYTES + within, is_row[:, None], 0)
    group_at = tile * TILE // GROUP * OUTPUTS + outputs
    zero, scale = tl.load(zeros + group_at, is_row, 0), tl.load(scales + group_at, is_row, 0.0)[:, None]
    for half in tl.static_range(8 // BITS):
        inputs = tile * TILE + half * TILE_BYTES + within
        weight = _centered(stored >> 4 * half & 15 if BITS == 4 else stored, zero, tl.float32, BITS) * scale
        tl.store(out + rows[:, None] * INPUTS + inputs, weight, is_row[:, None] & (inputs < INPUTS))


def expand(weights: Packed, dtype: torch.dtype, chosen: Tensor | None = None) -> Tensor:
    """The weights of all outputs, or of the chosen ones, as floats."""
    count, constants = len(weights.values if chosen is None else chosen), weights.constants
    out = weights.values.new_empty(count, weights.inputs, dtype=dtype)
    _expand[triton.cdiv(count, 32), triton.cdiv(weights.inputs, constants["TILE"])](
        weights.values, weights.zeros, weights.scales, chosen, out, count, **constants, TILE_OUTPUTS=32
    )
    return out
