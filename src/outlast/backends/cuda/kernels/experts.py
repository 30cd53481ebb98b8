"""The grouped matmuls of an MoE layer. The grid does not depend on the routing, so a CUDA graph can capture them.

A pair is a row with one of its experts. Each program takes a tile of one expert's pairs, and finds the expert's weights
in a table of addresses, so experts are loaded like any other matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.cuda.kernels.packing import TILE_OUTPUTS, Packed
from outlast.backends.cuda.kernels.quantized import tile_matmul

_NARROW_PAIRS, _WIDE_PAIRS, _TILE_INPUTS = 16, 64, 64


class Sorted(NamedTuple):
    pairs: Tensor  # sorted by expert
    starts: Tensor  # where each expert's pairs start, and finally their end


class Stack(NamedTuple):
    """One segment of outputs, across the matrices of all experts."""

    outputs: slice
    first: Packed | Tensor
    addresses: Tensor  # a row each for the weights, groups, order, input scales and bias
    has: tuple[bool, ...]  # whether there are an order, input scales and a bias

    @classmethod
    def of(cls, outputs: slice, experts: Sequence[Sequence[Packed | Tensor | None]]) -> "Stack":
        """Builds the address table from each expert's (weights, order, input scales, bias)."""
        columns = [
            [*((weights.words, weights.groups) if isinstance(weights, Packed) else (weights, None)), *others]
            for weights, *others in experts
        ]
        numbers = [[each.data_ptr() if isinstance(each, Tensor) else 0 for each in column] for column in columns]
        first, sample = experts[0][0], columns[0][0]
        assert first is not None
        assert isinstance(sample, Tensor)
        addresses = torch.tensor(numbers, device=sample.device).T.contiguous()
        return cls(outputs, first, addresses, tuple(each is not None for each in experts[0][1:]))


def rows_for_wide_tiles(experts: int, top_k: int) -> int:
    """From this many rows on, an expert's pairs overflow a narrow tile on average. Each tile reads the weights anew."""
    return _NARROW_PAIRS * experts // top_k + 1


def sort_pairs(chosen: Tensor, experts: int) -> Sorted:
    numbers, pairs = chosen.flatten().sort(stable=True)
    return Sorted(
        pairs, torch.searchsorted(numbers, torch.arange(experts + 1, dtype=numbers.dtype, device=pairs.device))
    )


@triton.jit
def _address(table: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    HAS_SCALES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Without a LAYOUT, the weights are unquantized."""
    every = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(starts + every + 1, every < EXPERTS, 0) - tl.load(starts + every, every < EXPERTS, 0)
    tiles = tl.cdiv(counts, TILE_PAIRS)
    is_past = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_past.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(is_past, tiles, 0))
    places = tl.load(starts + expert) + tile * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
    is_pair = (places < tl.load(starts + expert + 1))[None, :]
    pair = tl.load(pairs + places[None, :], is_pair, 0)
    rows, table = x + pair // PAIRS_PER_ROW * INPUTS, addresses + expert
    dtype: tl.constexpr = x.dtype.element_ty
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    sums = tl.zeros([TILE_OUTPUTS, TILE_PAIRS], tl.float32)
    if LAYOUT is not None:
        words = _address(table, tl.int16) + tl.program_id(1) * (LAYOUT.tiles * LAYOUT.tile_words)
        groups = _address(table + EXPERTS, tl.int32) + tl.program_id(1) * (LAYOUT.group_words * TILE_OUTPUTS)
        order = _address(table + 2 * EXPERTS, tl.int32) if HAS_ORDER else None
        scales = _address(table + 3 * EXPERTS, tl.float32) if HAS_SCALES else None
        for at in range(LAYOUT.tiles):
            sums = tile_matmul(sums, rows, is_pair, order, scales, words, groups, at, LAYOUT)
    else:
        weights = _address(table, dtype) + outputs * INPUTS
        for start in range(0, INPUTS, TILE_INPUTS):
            inputs = start + tl.arange(0, TILE_INPUTS)
            left = tl.load(weights + inputs[None, :], (outputs < OUTPUTS) & (inputs < INPUTS)[None, :], 0.0)
            right = tl.load(rows + inputs[:, None], is_pair & (inputs < INPUTS)[:, None], 0.0)
            sums = tl.dot(left, right, sums, "ieee")
    if HAS_BIAS:
        sums += tl.load(_address(table + 4 * EXPERTS, dtype) + FIRST_OUTPUT + outputs, outputs < OUTPUTS, 0.0)
    tl.store(out + pair * OUT_STRIDE + FIRST_OUTPUT + outputs, sums, (outputs < OUTPUTS) & is_pair)


def grouped_matmul(x: Tensor, stacks: Sequence[Stack], by_expert: Sorted) -> Tensor:
    """Returns one row per (row, expert) pair. `x` has either one row per pair or one per token."""
    pairs, experts = len(by_expert.pairs), len(by_expert.starts) - 1
    out = x.new_empty(pairs, stacks[-1].outputs.stop)
    tile_pairs = _WIDE_PAIRS if pairs > _NARROW_PAIRS * experts else _NARROW_PAIRS
    for outputs, first, addresses, has in stacks:
        width = outputs.stop - outputs.start
        _grouped_matmul[pairs // tile_pairs + min(experts, pairs), triton.cdiv(width, TILE_OUTPUTS)](
            *(x, *by_expert, addresses, out, experts, triton.next_power_of_2(experts), pairs // len(x)),
            INPUTS=x.shape[1],
            OUTPUTS=width,
            FIRST_OUTPUT=outputs.start,
            OUT_STRIDE=out.shape[1],
            TILE_PAIRS=tile_pairs,
            num_stages=3 if x.itemsize == 2 else 2,
            TILE_OUTPUTS=TILE_OUTPUTS,
            TILE_INPUTS=_TILE_INPUTS,
            **dict(zip(("HAS_ORDER", "HAS_SCALES", "HAS_BIAS"), has, strict=True)),
            LAYOUT=first.layout if isinstance(first, Packed) else None,
        )
    return out
