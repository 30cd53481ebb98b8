"""Matmuls with quantized weights: weight = level * scale + minimum.

The levels convert exactly to 16-bit floats, and the scale is applied to their float32 sum, so no weight is rounded.
The weights are the left operand, so they go from registers to the tensor cores, and a decode's few rows are the short
side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.cuda.kernels.packing import TILE_OUTPUTS, Packed
from outlast.backends.cuda.kernels.pdl import await_inputs, prefetch, uses_pdl
from outlast.backends.cuda.kernels.unpacking import concat_columns, levels_of, load_group, load_tile

MAX_ROWS = 256  # above this a matmul is compute-bound, so dequantizing for cuBLAS costs little
ROW_TILES = (16, 32, 64)
_COLUMNS = 512  # per program, in the row-wise kernels
_PROGRAMS_PER_SM, _MAX_SPLITS = 4, 8  # split-K until there are this many programs
_STAGES, _PREFETCHED_TILES = 4, 4


@triton.jit
def _levels_of_group(
    stored: tl.tuple,
    zeros: tl.tensor,
    FIRST: tl.constexpr,
    LAYOUT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """The levels of the runs from FIRST on that share a scale."""
    runs = levels_of(stored, zeros, FIRST, LAYOUT, dtype)
    if LAYOUT.scaled_together >= 2:
        runs = concat_columns(runs, levels_of(stored, zeros, FIRST + 1, LAYOUT, dtype))
    if LAYOUT.scaled_together == 4:
        third, fourth = levels_of(stored, zeros, 2, LAYOUT, dtype), levels_of(stored, zeros, 3, LAYOUT, dtype)
        runs = concat_columns(runs, concat_columns(third, fourth))
    return runs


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
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Adds one tile of inputs to the [outputs, rows] sums. `rows` has pointers to the start of each row."""
    RUNS: tl.constexpr = LAYOUT.runs
    TOGETHER: tl.constexpr = LAYOUT.scaled_together
    within = tl.arange(0, LAYOUT.tile_outputs)
    stored = load_tile(words + tile * LAYOUT.tile_words, within[:, None], LAYOUT)
    for first in tl.static_range(0, RUNS, TOGETHER):
        zeros, scales, minimums = load_group(groups + within, tile, first, LAYOUT)
        inputs = ((tile * RUNS + first) * LAYOUT.run + tl.arange(0, TOGETHER * LAYOUT.run))[:, None]
        is_input = inputs < LAYOUT.inputs
        sources = inputs if order is None else tl.load(order + inputs, is_input, 0)
        right = tl.load(rows + sources, is_row & is_input, 0.0)
        if input_scales is not None:
            right = (right * tl.load(input_scales + inputs, is_input, 0.0)).to(right.dtype)
        left = _levels_of_group(stored, zeros, first, LAYOUT, right.dtype)
        sums += tl.dot(left, right, None, "ieee") * scales
        if LAYOUT.has_minimums:  # the tensor cores sum the inputs, which takes no exchange between threads
            sums += tl.dot(tl.full(left.shape, 1, left.dtype), right, None, "ieee") * minimums
    return sums


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """With split-K, each split writes its partial sums to its own rows of `out`."""
    TILE_OUTPUTS: tl.constexpr = LAYOUT.tile_outputs
    row, split = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(2)
    starts, is_row = x + row[None, :] * LAYOUT.inputs, (row < rows)[None, :]
    words += tl.program_id(1).to(tl.int64) * (LAYOUT.tiles * LAYOUT.tile_words)
    groups += tl.program_id(1) * (LAYOUT.group_words * TILE_OUTPUTS)
    first, end = split * SPLIT_TILES, tl.minimum((split + 1) * SPLIT_TILES, LAYOUT.tiles)
    prefetch(words + first * LAYOUT.tile_words, tl.minimum(end - first, AHEAD) * (2 * LAYOUT.tile_words))
    await_inputs()
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for tile in tl.range(first, end, num_stages=STAGES):
        sums = tile_matmul(sums, starts, is_row, None, None, words, groups, tile, LAYOUT)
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
    tile_rows = next(size for size in ROW_TILES if size >= min(rows, ROW_TILES[-1]))
    split_tiles = triton.cdiv(tiles, min(max(_PROGRAMS_PER_SM * sm_count // output_tiles, 1), _MAX_SPLITS))
    splits = triton.cdiv(tiles, split_tiles)
    target = out if splits == 1 else x.new_empty(splits * rows, outputs, dtype=torch.float32)
    _matmul[triton.cdiv(rows, tile_rows), output_tiles, splits](
        *(x, weights.words, weights.groups, target, rows),
        LAYOUT=weights.layout,
        OUTPUTS=outputs,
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
    words: tl.tensor, groups: tl.tensor, chosen: tl.tensor, out: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    TILE_OUTPUTS: tl.constexpr = LAYOUT.tile_outputs
    RUNS: tl.constexpr = LAYOUT.runs
    rows, tile = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64), tl.program_id(0)
    outputs, is_row = rows, rows < count
    if chosen is not None:
        outputs = tl.load(chosen + rows, is_row, 0).to(tl.int64)
    output_tile, within = outputs // TILE_OUTPUTS, outputs % TILE_OUTPUTS
    tiles = words + (output_tile * LAYOUT.tiles + tile)[:, None] * LAYOUT.tile_words
    stored = load_tile(tiles, within[:, None], LAYOUT)
    own_groups = groups + output_tile * (LAYOUT.group_words * TILE_OUTPUTS) + within
    for run in tl.static_range(RUNS):
        zeros, scales, minimums = load_group(own_groups, tile, run, LAYOUT)
        weights = levels_of(stored, zeros, run, LAYOUT, tl.float32) * scales
        if LAYOUT.has_minimums:
            weights += minimums
        inputs = (tile * RUNS + run) * LAYOUT.run + tl.arange(0, LAYOUT.run)[None, :]
        tl.store(out + rows[:, None] * LAYOUT.inputs + inputs, weights, is_row[:, None] & (inputs < LAYOUT.inputs))


def dequantize(weights: Packed, dtype: torch.dtype, chosen: Tensor | None = None) -> Tensor:
    """Returns the weights as floats: all rows, or the `chosen` ones."""
    count, layout = weights.outputs if chosen is None else len(chosen), weights.layout
    out = weights.words.new_empty(count, layout.inputs, dtype=dtype)
    _dequantize[layout.tiles, triton.cdiv(count, TILE_OUTPUTS)](
        weights.words, weights.groups, chosen, out, count, layout
    )
    return out
