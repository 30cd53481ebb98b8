"""Matmuls with 4-bit or 8-bit weights: weight = (value - zero) * scale.

The integers convert exactly to 16-bit floats, and the scale is applied to their float32 sum. The weights are the left
operand, so they go from registers to the tensor cores, and a decode's few rows are the short side.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.cuda.kernels.pdl import await_inputs, compiles_for, prefetch, uses_pdl
from outlast.backends.weights import MXFP4 as MXFP4_FORMAT
from outlast.backends.weights import Quantized

MAX_ROWS = 256  # above this a matmul is compute-bound, so dequantizing for cuBLAS costs little
ROW_TILES = (16, 32, 64)
_RUN, _TILE_OUTPUTS = 32, 64
_COLUMNS = 512  # per program, in the row-wise kernels
_PROGRAMS_PER_SM, _MAX_SPLITS = 4, 8  # split-K until there are this many programs
_STAGES, _PREFETCHED_TILES = 4, 4


@dataclass(frozen=True)
class Packed:
    """A quantized matrix in tiles of 64 outputs by 32 words. Bit field j of a tile's words is run j of 32 inputs.

    So one shift and one mask give a run in the order that the tensor cores want, and a run lies within a group.
    """

    words: Tensor  # int16, [tiles of outputs, tiles of inputs, 64, 32]
    groups: Tensor  # int32, [tiles of outputs, groups, 64]: a float32 scale with the zero point in its low byte
    outputs: int
    inputs: int
    bits: int
    group: int
    table: tuple[int, ...]

    @classmethod
    def empty(cls, outputs: int, inputs: int, quantized: Quantized, device: torch.device) -> "Packed":
        bits, group, *_, table, _ = quantized
        tile, output_tiles = _RUN * 16 // bits, triton.cdiv(outputs, _TILE_OUTPUTS)
        tiles = triton.cdiv(inputs, tile)
        group = tiles * tile if group >= inputs else group
        words = torch.zeros(output_tiles, tiles, _TILE_OUTPUTS, _RUN, dtype=torch.int16, device=device)
        groups = words.new_zeros(output_tiles, triton.cdiv(tiles * tile, group), _TILE_OUTPUTS, dtype=torch.int32)
        return cls(words, groups, outputs, inputs, bits, group, table)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.groups.nbytes

    @property
    def constants(self) -> dict[str, int]:
        shape = {"INPUTS": self.inputs, "TILES": self.words.shape[1], "GROUPS": self.groups.shape[1]}
        form = {"BITS": self.bits, "GROUP": self.group, "MXFP4": {(): False, MXFP4_FORMAT.table: True}[self.table]}
        return shape | form | {"RUN": _RUN, "TILE_OUTPUTS": _TILE_OUTPUTS}

    @property
    def scaled_together(self) -> int:
        """The number of consecutive runs that share a scale."""
        return math.gcd(self.group // _RUN, 16 // self.bits)

    def write(self, first_output: int, values: Tensor, zeros: Tensor, scales: Tensor) -> None:
        """Packs some outputs. `values`, `zeros` and `scales` each have one row per output."""
        outputs = torch.arange(first_output, first_output + len(values), device=values.device)
        tile, within, fields = outputs // _TILE_OUTPUTS, outputs % _TILE_OUTPUTS, 16 // self.bits
        padded = torch.nn.functional.pad(values, (0, -self.inputs % (fields * _RUN)))
        runs = padded.reshape(len(values), -1, fields, _RUN).short().unbind(2)
        self.words[tile, :, within] = sum((run << self.bits * field for field, run in enumerate(runs[1:], 1)), runs[0])
        self.groups[tile, : scales.shape[1], within] = (scales.float().view(torch.int32) + 0x80) & -0x100 | zeros


@triton.jit
def _centered(
    words: tl.tensor,
    group: tl.tensor,
    FIELD: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns value - zero as floats. Conversions are slow, so each integer is ORed into a power of two's mantissa."""
    zeros = (group & 0xFF)[:, None]
    if MXFP4:  # moved into a float16, its sign, exponent and mantissa make the doubled value over 2^15
        field = words.to(tl.int32) >> FIELD * BITS
        centered = (((field & 7) << 9 | (field & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True) * 32768.0).to(
            dtype
        )
    elif compiles_for(80) and (dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4)):
        negative_power: tl.constexpr = 0xE400 if dtype == tl.float16 else 0xC300
        lowering = (zeros | negative_power).to(tl.int16)
        program: tl.constexpr = _centering_ptx(FIELD, BITS, dtype == tl.float16)
        centered = tl.inline_asm_elementwise(program, "=r,r,r", [words, lowering], tl.int16, is_pure=True, pack=2)
        centered = centered.to(dtype, bitcast=True)
    else:
        raised = (words.to(tl.int32) >> FIELD * BITS & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True)
        centered = (raised - (zeros | 0x4B000000).to(tl.float32, bitcast=True)).to(dtype)
    return centered


@triton.constexpr_function
def _centering_ptx(field: int, bits: int, is_half: bool) -> str:
    """PTX for `_centered` on both words of a register. Triton would split them, for nearly twice the instructions."""
    kind, power, one = ("f16x2", 0x6400, 0x3C00) if is_half else ("bf16x2", 0x4300, 0x3F80)
    both = 0x10001
    return f"""{{ .reg .b32 value, one;
        shr.u32 value, $1, {field * bits};
        lop3.b32 value, value, {((1 << bits) - 1) * both}, {power * both}, 0xEA;  // (value & mask) | power
        mov.b32 one, {one * both};
        fma.rn.{kind} $0, value, one, $2; }}"""


@triton.jit
def _concat_columns(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _centered_runs(
    words: tl.tensor,
    group: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    runs = _centered(words, group, FIRST, BITS, MXFP4, dtype)
    if COUNT >= 2:
        runs = _concat_columns(runs, _centered(words, group, FIRST + 1, BITS, MXFP4, dtype))
    if COUNT == 4:
        third, fourth = _centered(words, group, 2, BITS, MXFP4, dtype), _centered(words, group, 3, BITS, MXFP4, dtype)
        runs = _concat_columns(runs, _concat_columns(third, fourth))
    return runs


@triton.jit
def _scale(group: tl.tensor) -> tl.tensor:
    return (group & -0x100).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def tile_matmul(
    sums: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    tile: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    SCALED_TOGETHER: tl.constexpr,
) -> tl.tensor:
    """Adds one tile of inputs to the [outputs, rows] sums. `rows` has pointers to the start of each row."""
    FIELDS: tl.constexpr = 16 // BITS
    OUTPUTS: tl.constexpr = sums.shape[0]
    within = tl.arange(0, OUTPUTS)
    stored = tl.load(words + (tile * OUTPUTS + within[:, None]) * RUN + tl.arange(0, RUN)[None, :])
    for span in tl.static_range(0, FIELDS, SCALED_TOGETHER):
        group = tl.load(groups + (tile * FIELDS + span) * RUN // GROUP * OUTPUTS + within)
        inputs = ((tile * FIELDS + span) * RUN + tl.arange(0, SCALED_TOGETHER * RUN))[:, None]
        sources = inputs if order is None else tl.load(order + inputs, inputs < INPUTS, 0)
        right = tl.load(rows + sources, is_row & (inputs < INPUTS), 0.0)
        if input_scales is not None:
            right = (right * tl.load(input_scales + inputs, inputs < INPUTS, 0.0)).to(right.dtype)
        left = _centered_runs(stored, group, span, SCALED_TOGETHER, BITS, MXFP4, right.dtype)
        sums += tl.dot(left, right, None, "ieee") * _scale(group)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SCALED_TOGETHER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """With split-K, each split writes its partial sums to its own rows of `out`."""
    TILE_WORDS: tl.constexpr = TILE_OUTPUTS * RUN
    row, split = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(2)
    starts, is_row = x + row[None, :] * INPUTS, (row < rows)[None, :]
    words += tl.program_id(1).to(tl.int64) * (TILES * TILE_WORDS)
    groups += tl.program_id(1) * (GROUPS * TILE_OUTPUTS)
    first, end = split * SPLIT_TILES, tl.minimum((split + 1) * SPLIT_TILES, TILES)
    prefetch(words + first * TILE_WORDS, tl.minimum(end - first, AHEAD) * (2 * TILE_WORDS))
    await_inputs()
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for tile in tl.range(first, end, num_stages=STAGES):
        sums = tile_matmul(
            sums, starts, is_row, None, None, words, groups, tile, INPUTS, BITS, GROUP, MXFP4, RUN, SCALED_TOGETHER
        )
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    tl.store(
        out + (split * rows + row).to(tl.int64)[None, :] * OUT_STRIDE + outputs, sums, (outputs < OUTPUTS) & is_row
    )


@triton.jit
def _add_splits(
    parts: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the split-K partials in a fixed order, which atomic adds would not keep."""
    row, outputs = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    await_inputs()
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (split * tl.num_programs(0) + row) * OUTPUTS + outputs, outputs < OUTPUTS, 0.0)
    tl.store(out + row * OUT_STRIDE + outputs, sums, outputs < OUTPUTS)


def matmul(x: Tensor, weights: Packed, out: Tensor, sm_count: int) -> None:
    """Writes x @ weights.T to `out`, which may be a slice of a wider tensor's columns."""
    rows, outputs, (output_tiles, tiles) = len(x), weights.outputs, weights.words.shape[:2]
    if rows > MAX_ROWS:
        torch.mm(x, dequantize(weights, x.dtype).T, out=out)
        return
    tile_rows = next(size for size in ROW_TILES if size >= min(rows, ROW_TILES[-1]))
    split_tiles = triton.cdiv(tiles, min(max(_PROGRAMS_PER_SM * sm_count // output_tiles, 1), _MAX_SPLITS))
    splits = triton.cdiv(tiles, split_tiles)
    target = out if splits == 1 else x.new_empty(splits * rows, outputs, dtype=torch.float32)
    _matmul[triton.cdiv(rows, tile_rows), output_tiles, splits](
        *(x, weights.words, weights.groups, target, rows),
        **weights.constants,
        OUTPUTS=outputs,
        SCALED_TOGETHER=weights.scaled_together,
        TILE_ROWS=tile_rows,
        SPLIT_TILES=split_tiles,
        OUT_STRIDE=target.stride(0),
        STAGES=_STAGES if x.itemsize == 2 else 2,
        AHEAD=_PREFETCHED_TILES,
        launch_pdl=uses_pdl(),
    )
    if splits > 1:
        _add_splits[rows, triton.cdiv(outputs, _COLUMNS)](
            target, out, outputs, splits, out.stride(0), _COLUMNS, launch_pdl=uses_pdl()
        )


@triton.jit
def _arrange(
    x: tl.tensor, order: tl.tensor, scales: tl.tensor, out: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row_at, inputs = tl.program_id(0).to(tl.int64) * INPUTS, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sources, factors, inside = inputs, 1.0, inputs < INPUTS
    if order is not None:
        sources = tl.load(order + inputs, inside, 0)
    if scales is not None:
        factors = tl.load(scales + inputs, inside, 0.0)
    await_inputs()
    tl.store(out + row_at + inputs, tl.load(x + row_at + sources, inside, 0.0).to(tl.float32) * factors, inside)


def arrange(x: Tensor, order: Tensor | None, scales: Tensor | None) -> Tensor:
    """Permutes the columns of `x` into the weights' order, and then scales them."""
    if order is None and scales is None:
        return x
    out, (rows, inputs) = torch.empty_like(x), x.shape
    _arrange[rows, triton.cdiv(inputs, _COLUMNS)](x, order, scales, out, inputs, _COLUMNS, launch_pdl=uses_pdl())
    return out


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    words: tl.tensor,
    groups: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    rows, tile = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64), tl.program_id(0)
    outputs, is_row, run = rows, rows < count, tl.arange(0, RUN)[None, :]
    if chosen is not None:
        outputs = tl.load(chosen + rows, is_row, 0).to(tl.int64)
    output_tile, within = outputs // TILE_OUTPUTS, outputs % TILE_OUTPUTS
    stored = tl.load(words + ((output_tile * TILES + tile) * TILE_OUTPUTS + within)[:, None] * RUN + run)
    for field in tl.static_range(16 // BITS):
        start = (tile * (16 // BITS) + field) * RUN
        group = tl.load(groups + (output_tile * GROUPS + start // GROUP) * TILE_OUTPUTS + within)
        weight = _centered(stored, group, field, BITS, MXFP4, tl.float32) * _scale(group)
        tl.store(out + rows[:, None] * INPUTS + start + run, weight, is_row[:, None] & (start + run < INPUTS))


def dequantize(weights: Packed, dtype: torch.dtype, chosen: Tensor | None = None) -> Tensor:
    """Returns the weights as floats: all rows, or the `chosen` ones."""
    count = weights.outputs if chosen is None else len(chosen)
    out = weights.words.new_empty(count, weights.inputs, dtype=dtype)
    _dequantize[weights.words.shape[1], triton.cdiv(count, _TILE_OUTPUTS)](
        weights.words, weights.groups, chosen, out, count, **weights.constants
    )
    return out
