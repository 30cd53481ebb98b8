"""Reads the layout of `packing` in plain PyTorch. It is slow, and shares no code with the kernels."""

import numpy as np
import torch
from torch import Tensor

from outlast.backends.cuda.kernels.packing import TILE_OUTPUTS, Layout, Packed
from outlast.backends.weights import E4M3, SUPER_BLOCK
from outlast.common.sizes import ceil_div


def floats_of(weights: Packed, chosen: Tensor | None = None) -> Tensor:
    """Returns the weights in float32: all rows, or the `chosen` ones."""
    layout, device = weights.layout, weights.words.device
    outputs = torch.arange(weights.outputs, device=device) if chosen is None else chosen.long()
    tile, within, inputs = outputs // TILE_OUTPUTS, outputs % TILE_OUTPUTS, torch.arange(layout.inputs, device=device)
    zeros, scales, minimums = _terms(weights.groups[tile, :, within], layout)
    levels = _values(weights.words, tile, within, layout)[:, : layout.inputs].int()
    if layout.levels != "integer":
        table = np.array(layout.table, "<i4").view(np.uint8) if layout.table else np.array(E4M3)
        levels = torch.from_numpy(table.astype(np.int32)).to(device)[levels]
    groups = inputs // layout.group
    floats = (levels - zeros[:, groups]) * scales[:, groups]
    return floats + minimums[:, groups] if layout.has_minimums else floats


def _values(words: Tensor, tile: Tensor, within: Tensor, layout: Layout) -> Tensor:
    low_words, high_bits = layout.tile_words // layout.bits * layout.low_bits, layout.bits - layout.low_bits

    def plane(part: Tensor, bits: int) -> Tensor:
        return _runs(torch.unflatten(part, 2, (TILE_OUTPUTS, -1))[tile, :, within], bits)

    runs = plane(words[..., :low_words], layout.low_bits)
    if high_bits:
        runs |= plane(words[..., low_words:], high_bits) << layout.low_bits
    if high_bits and layout.bits > 4:
        runs = torch.unflatten(runs, 2, (2, 2)).transpose(2, 3)
    return runs.flatten(1)


def _runs(words: Tensor, bits: int) -> Tensor:
    """Turns a plane's [outputs, tiles, words] into [outputs, tiles, runs, run]."""
    if bits == 1:
        words = torch.stack([words, words >> 1], 3).flatten(2)
    if bits < 4:
        words = torch.cat([words, words >> 2], 2)
    return torch.stack([words >> shift for shift in range(0, 16, max(bits, 4))], 2) & (1 << bits) - 1


def _terms(words: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the zero points, scales and minimums, each as [outputs, groups], from each output's words."""
    size = layout.record_bits
    records = torch.stack([words[:, : layout.record_words] >> shift for shift in range(0, 32, size)], 2).flatten(1)
    records = records[:, : ceil_div(layout.inputs, layout.group)]
    factors = words[:, layout.record_words :]
    if factors.shape[1]:
        factors = factors[:, torch.arange(records.shape[1], device=words.device) * layout.group // SUPER_BLOCK]
    zeros, minimums = torch.full_like(records, layout.zero), records
    if layout.scale == "half":
        scales, minimums = _half(records), _half(records >> 16)
    elif layout.has_minimums:
        mask = (1 << size // 2) - 1
        scales, minimums = (records & mask) * _half(factors), (records >> size // 2 & mask) * _half(factors >> 16)
    elif layout.scale == "integer":
        scales = ((records & 0xFF) - 128) * _float(factors)
    elif layout.scale == "fp8":
        scales = _half((records & 0xFF) << 7) * 256 * _float(factors)
    elif layout.scale == "exponent":
        scales = _float((records & 0xFF) << 23) / 2
    elif layout.has_zeros:
        zeros, scales = records & 0xFF, _float(records & -0x100)
    else:
        scales = _float(records)
    return zeros, scales, minimums


def _half(bits: Tensor) -> Tensor:
    return bits.short().view(torch.float16).float()


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)
