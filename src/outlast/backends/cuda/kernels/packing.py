"""How a quantized matrix is stored on the GPU, in one layout for every format. `unpacking` reads it.

A tile is 64 outputs by four runs of inputs, or two runs of 8-bit values. A run is 32 inputs, or 16 where the groups
are that small, so it lies within a group.

Values are bit fields of 16-bit words. Word i of an output holds input i of every run, so one shift and one mask give a
run in the order that the tensor cores want. Values of 3, 5 or 6 bits are split into a low and a high plane. A plane of
1 or 2 bits would leave gaps in each nibble, so its second half is folded into the gaps of its first half. With 1 bit,
each odd word is then folded into the even one before it.

Each group has a record of 8, 16 or 32 bits with its scale, and any zero point or minimum. Records are packed into
32-bit words, the narrowest that Triton loads ahead. After them come any super-blocks' factors, a word each.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from outlast.backends.torch.device import Allocate
from outlast.backends.weights import E4M3, SUPER_BLOCK, Quantized
from outlast.common.sizes import ceil_div

TILE_OUTPUTS = 64

Levels: TypeAlias = Literal["integer", "e4m3", "table"]
_LEVELS: dict[tuple[int, ...], Levels] = {(): "integer", E4M3: "e4m3"}


@dataclass(frozen=True)
class Layout:
    """A matrix's compile-time constants. Triton's cache knows it by its fields, so kernels must use no property."""

    inputs: int
    tiles: int  # of inputs
    tile_outputs: int
    tile_words: int
    run: int
    runs: int  # in a tile

    bits: int
    low_bits: int
    levels: Levels
    table: tuple[int, ...]  # 16 bytes of level + 128, as four int32
    zero: int
    has_zeros: bool  # each record has its own zero point

    group: int
    scale: str
    has_minimums: bool
    record_bits: int
    record_words: int  # for each output
    group_words: int  # the same, with the factors
    super_block: int
    scaled_together: int  # consecutive runs that share a record
    loaded_together: int  # consecutive runs whose records share a word

    @classmethod
    def of(cls, inputs: int, quantized: Quantized) -> "Layout":
        if quantized.scale == "short":  # stored as any float is
            quantized = quantized._replace(scale="float")
        bits, levels, table, zero = quantized.bits, _LEVELS.get(quantized.table, "table"), (), quantized.zero
        if levels == "table":
            assert bits <= 4
            raised = np.array([level + 128 for level in quantized.table], np.uint8)
            table, zero = tuple(np.resize(raised, 16).view("<i4").tolist()), 128
        run, runs = 16 if quantized.group == 16 else 32, 2 if bits == 8 else 4
        tiles, record_bits = ceil_div(inputs, runs * run), _record_bits(quantized)
        padded = tiles * runs * run
        group = padded if quantized.group >= inputs else quantized.group
        record_words = ceil_div(ceil_div(padded, group) * record_bits, 32)
        factor_words = ceil_div(padded, SUPER_BLOCK) if quantized.scale in ("integer", "fp8") else 0
        return cls(
            inputs=inputs,
            tiles=tiles,
            tile_outputs=TILE_OUTPUTS,
            tile_words=TILE_OUTPUTS * runs * run * bits // 16,
            run=run,
            runs=runs,
            bits=bits,
            low_bits=1 << bits.bit_length() - 1,
            levels=levels,
            table=table,
            zero=zero,
            has_zeros=quantized.scale == "float" and not quantized.table,
            group=group,
            scale=quantized.scale,
            has_minimums=quantized.has_minimums,
            record_bits=record_bits,
            record_words=record_words,
            group_words=record_words + factor_words,
            super_block=SUPER_BLOCK,
            scaled_together=math.gcd(group // run, runs),
            loaded_together=math.gcd(group // run * 32 // record_bits, runs),
        )


def _record_bits(quantized: Quantized) -> int:
    if not quantized.has_minimums:
        return {"float": 32, "half": 16, "exponent": 8, "integer": 8, "fp8": 8}[quantized.scale]
    return {"half": 32, "integer": 8 if quantized.bits == 2 else 16}[quantized.scale]  # Q2_K's have 4 bits each


class Terms(NamedTuple):
    """The fields of `IntegerRows` after its values, on the GPU."""

    zeros: Tensor | None
    scales: Tensor
    minimums: Tensor | None = None
    scale_factors: Tensor | None = None
    minimum_factors: Tensor | None = None


@dataclass(frozen=True)
class Packed:
    words: Tensor  # int16, [tiles of outputs, tiles of inputs, words of a tile]
    groups: Tensor  # int32, [tiles of outputs, words of records and factors, 64]
    outputs: int
    layout: Layout

    @classmethod
    def empty(cls, outputs: int, inputs: int, quantized: Quantized, zeros: Allocate) -> "Packed":
        layout, output_tiles = Layout.of(inputs, quantized), ceil_div(outputs, TILE_OUTPUTS)
        words = zeros([output_tiles, layout.tiles, layout.tile_words], torch.int16)
        groups = zeros([output_tiles, layout.group_words, TILE_OUTPUTS], torch.int32)
        return cls(words, groups, outputs, layout)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.groups.nbytes

    def narrow(self, first_output: int, outputs: int) -> "Packed":
        """A view of some outputs, from the start of a tile."""
        tiles = slice(first_output // TILE_OUTPUTS, ceil_div(first_output + outputs, TILE_OUTPUTS))
        return Packed(self.words[tiles], self.groups[tiles], outputs, self.layout)

    def write(self, first_output: int, values: Tensor, terms: Terms) -> None:
        """Packs some outputs. `values` and the terms each have one row per output."""
        outputs, layout = torch.arange(first_output, first_output + len(values), device=values.device), self.layout
        tile, within, start = outputs // TILE_OUTPUTS, outputs % TILE_OUTPUTS, 0
        for plane in _planes(values, layout):
            size = TILE_OUTPUTS * plane.shape[2]
            torch.unflatten(self.words.narrow(2, start, size), 2, (TILE_OUTPUTS, -1))[tile, :, within] = plane
            start += size
        records = _records(terms, layout).flatten().view(torch.uint8).view(len(values), -1)
        records = pad(records, (0, 4 * layout.record_words - records.shape[1])).view(torch.int32)
        self.groups[tile, : layout.record_words, within] = records
        if terms.scale_factors is not None:
            self.groups[tile, layout.record_words :, within] = _factors(terms.scale_factors, terms.minimum_factors)


def _planes(values: Tensor, layout: Layout) -> list[Tensor]:
    """Returns the low plane and any high one, each as [outputs, tiles, words]."""
    padded = pad(values, (0, layout.tiles * layout.runs * layout.run - layout.inputs))
    runs = padded.reshape(len(values), layout.tiles, layout.runs, layout.run).short()
    if layout.bits == layout.low_bits:
        return [_plane(runs, layout.bits)]
    if layout.bits > 4:  # the kernel joins the planes' even nibbles into one word, and their odd ones into the next
        runs = torch.unflatten(runs, 2, (2, 2)).transpose(2, 3).flatten(2, 3)
    low, high = runs & (1 << layout.low_bits) - 1, runs >> layout.low_bits
    return [_plane(low, layout.low_bits), _plane(high, layout.bits - layout.low_bits)]


def _plane(runs: Tensor, bits: int) -> Tensor:
    words = _as_fields(runs, max(bits, 4))
    if bits < 4:
        words = _as_fields(torch.unflatten(words, 2, (2, -1)), 2)
    if bits == 1:
        words = words[..., ::2] | words[..., 1::2] << 1
    return words


def _as_fields(parts: Tensor, bits: int) -> Tensor:
    """Joins the slices of axis 2, each `bits` above the one before."""
    first, *others = parts.unbind(2)
    return sum((part << bits * field for field, part in enumerate(others, 1)), first)


def _records(terms: Terms, layout: Layout) -> Tensor:
    """Returns each group's record. Only a float32 scale that shares its word with a zero point is rounded."""
    scales = terms.scales.float()
    if terms.minimums is not None:
        if layout.record_bits == 8:
            return (scales + 16 * terms.minimums).byte()
        return torch.stack([scales, terms.minimums], 2).to(torch.float16 if layout.scale == "half" else torch.uint8)
    if layout.scale == "half":
        return scales.half()
    if layout.scale == "integer":
        return (scales + 128).byte()
    if layout.scale == "exponent":  # of twice the scale, as the checkpoint has it
        return ((2 * scales).view(torch.int32) >> 23).byte()
    if layout.scale == "fp8":
        return ((scales / 256).half().view(torch.int16) >> 7).byte()
    if not layout.has_zeros:
        return scales
    return (scales.view(torch.int32) + 0x80) & -0x100 | (layout.zero if terms.zeros is None else terms.zeros)


def _factors(of_scales: Tensor, of_minimums: Tensor | None) -> Tensor:
    if of_minimums is None:
        return of_scales.view(torch.int32)
    return torch.stack([of_scales, of_minimums], 2).half().view(torch.int32)[..., 0]
