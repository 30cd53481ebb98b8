"""Unpacks ggml's quantized blocks into their own integers and scales, with no rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats
from outlast.backends.weights import MXFP4, NVFP4, SUPER_BLOCK, IntegerRows, Quantized, e4m3_floats
from outlast.common.sizes import ceil_div

Bytes: TypeAlias = NDArray[np.uint8]
Parts: TypeAlias = dict[str, NDArray[Any]]  # fields of `IntegerRows`, with a row for each block

_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    quantized: Quantized
    inputs: int  # in one block
    size_bytes: int
    parts: Callable[[Bytes], Parts]
    is_expanded: bool = False  # it takes more memory here than in the file

    def unpack(self, rows: Bytes) -> IntegerRows:
        """`rows` holds whole rows of a matrix, as the file stores them."""
        parts = self.parts(np.ascontiguousarray(rows).reshape(-1, self.size_bytes))
        values = parts.pop("values").reshape(len(rows), -1)
        terms = {name: np.ascontiguousarray(part, np.float32).reshape(len(rows), -1) for name, part in parts.items()}
        if self.quantized == NVFP4:  # its tensor's own scale is stored apart. The table is doubled
            terms["scale_factors"] = np.full((len(rows), ceil_div(values.shape[1], SUPER_BLOCK)), 0.5, np.float32)
        return IntegerRows(values, None, **terms)


def _at(blocks: Bytes, start: int, size: int, dtype: str = "u1") -> NDArray[Any]:
    """Copies one field of every block. As one item of `size` bytes, it copies far faster than byte by byte."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(dtype)


def _half(blocks: Bytes, start: int) -> Floats:
    return _at(blocks, start, 2, "<f2").astype(np.float32)


def _fields(blocks: Bytes, start: int, size: int, bits: int, run: int) -> Bytes:
    """Unpacks `size` bytes of each block. Every `run` bytes give all their lowest fields, and then the next ones."""
    word = f"<u{min(run, 8)}"
    packed, mask = _at(blocks, start, size, word).ravel(), np.full(8, 2**bits - 1, np.uint8).view(word)[0]
    runs = np.empty((len(blocks) * size // run, 8 // bits), f"V{run}")
    for field in range(8 // bits):
        runs[:, field] = (packed >> field * bits & mask).view(f"V{run}")
    return runs.view(np.uint8).reshape(len(blocks), -1)


def _joined(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    low.view("<u8")[:] |= high.view("<u8") << low_bits
    return low


def _legacy(bits: int, *, has_minimums: bool = False) -> Callable[[Bytes], Parts]:
    """Q4_0 to Q5_1, and IQ4_NL: a scale, perhaps a minimum, perhaps the fifth bits, and then the nibbles."""

    def parts(blocks: Bytes) -> Parts:
        values = _fields(blocks, blocks.shape[1] - 16, 16, 4, 16)
        if bits == 5:
            values = _joined(values, np.unpackbits(_at(blocks, 2 + 2 * has_minimums, 4), 1, bitorder="little"), 4)
        minimums = {"minimums": _half(blocks, 2)} if has_minimums else {}
        return {"values": values, "scales": _half(blocks, 0), **minimums}

    return parts


def _q8_0(blocks: Bytes) -> Parts:
    return {"values": _at(blocks, 2, 32) ^ np.uint8(128), "scales": _half(blocks, 0)}


def _q2_k(blocks: Bytes) -> Parts:
    both = _at(blocks, 0, 16)
    factors = {"scale_factors": _half(blocks, 80), "minimum_factors": -_half(blocks, 82)}
    return {"values": _fields(blocks, 16, 64, 2, 32), "scales": both & 15, "minimums": both >> 4, **factors}


def _q3_k(blocks: Bytes) -> Parts:
    values = _joined(_fields(blocks, 32, 64, 2, 32), _fields(blocks, 0, 32, 1, 32), 2)
    scales = _joined(_fields(blocks, 96, 8, 4, 8), _fields(blocks, 104, 4, 2, 4), 4)
    return {"values": values, "scales": scales.view(np.int8) - 32, "scale_factors": _half(blocks, 108)}


def _q4_k(blocks: Bytes) -> Parts:
    """Also Q5_K, which has its fifth bits before the nibbles."""
    values = _fields(blocks, blocks.shape[1] - 128, 128, 4, 32)
    if blocks.shape[1] > 144:
        values = _joined(values, _fields(blocks, 16, 32, 1, 32), 4)
    # The first four scales and minimums have a byte each. The other four take a nibble and those bytes' top bits.
    scales, minimums, nibbles = _at(blocks, 4, 12, "<u4").T

    def six_bits(own: NDArray[Any], shift: int) -> Bytes:
        return np.stack([own & 0x3F3F3F3F, nibbles >> shift & 0x0F0F0F0F | own >> 2 & 0x30303030], 1).view(np.uint8)

    factors = {"scale_factors": _half(blocks, 0), "minimum_factors": -_half(blocks, 2)}
    return {"values": values, "scales": six_bits(scales, 0), "minimums": six_bits(minimums, 4), **factors}


def _q6_k(blocks: Bytes) -> Parts:
    values = _joined(_fields(blocks, 0, 128, 4, 64), _fields(blocks, 128, 64, 2, 32), 4)
    return {"values": values, "scales": _at(blocks, 192, 16, "i1"), "scale_factors": _half(blocks, 208)}


def _iq4_xs(blocks: Bytes) -> Parts:
    scales = _joined(_fields(blocks, 4, 4, 4, 1), _fields(blocks, 2, 2, 2, 1), 4).view(np.int8) - 32
    return {"values": _fields(blocks, 8, 128, 4, 16), "scales": scales, "scale_factors": _half(blocks, 0)}


def _mxfp4(blocks: Bytes) -> Parts:
    scales = np.left_shift(_at(blocks, 0, 1), 23, dtype=np.uint32).view(np.float32) / np.float32(2)
    return {"values": _fields(blocks, 1, 16, 4, 16), "scales": scales}


def _nvfp4(blocks: Bytes) -> Parts:
    codes = _at(blocks, 0, 4)
    return {"values": _fields(blocks, 4, 32, 4, 8), "scales": e4m3_floats(np.where(codes == 0x7F, 0, codes & 0x7F))}


def _dequantized(name: str, blocks: Bytes) -> Floats:
    import gguf  # slow to import, and only the rarer types need it

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def _ternary(name: str, size_bytes: int) -> BlockType:
    def parts(blocks: Bytes) -> Parts:
        factors, ones = _half(blocks, size_bytes - 2), np.ones((len(blocks), 16), np.float32)
        values = (np.sign(_dequantized(name, blocks)) * np.sign(factors) + 1).astype(np.uint8)
        return {
            "values": values,
            "scales": ones,
            "minimums": ones,
            "scale_factors": factors,
            "minimum_factors": -factors,
        }

    return BlockType(Quantized(2, 16, scale="integer", has_minimums=True), SUPER_BLOCK, size_bytes, parts, True)


def _grid(
    name: str,
    size_bytes: int,
    group: int,
    magnitudes: tuple[int, ...],
    divisor: int,
    scale_codes: Callable[[Bytes], NDArray[Any]],
    factor: Callable[[Bytes], Floats] = lambda blocks: _half(blocks, 0),
) -> BlockType:
    """An IQ type: weight = ±magnitude * (2 * code + 1) * factor / divisor. So a table of 16 levels holds it exactly."""
    levels = sorted((*magnitudes, *(-each for each in magnitudes)))
    value_of = np.zeros(256, np.uint8)
    value_of[np.array(levels, np.int8).view(np.uint8)] = range(len(levels))

    def parts(blocks: Bytes) -> Parts:
        scales, factors = 2 * scale_codes(blocks).astype(np.float32) + 1, factor(blocks) / np.float32(divisor)
        steps = (scales * np.where(factors == 0, 1, factors))[..., None]
        with np.errstate(invalid="ignore"):  # a damaged factor stays NaN, and fails the start
            found = np.rint(_dequantized(name, blocks).reshape(len(blocks), -1, group) / steps).astype(np.int8)
        return {"values": value_of[found.view(np.uint8)], "scales": scales, "scale_factors": factors}

    table = (*levels, *[0] * (16 - len(levels)))
    return BlockType(Quantized(4, group, scale="integer", table=table), SUPER_BLOCK, size_bytes, parts, True)


def _iq1_m_codes(blocks: Bytes) -> NDArray[Any]:
    codes: NDArray[Any] = _at(blocks, 48, 8, "<u2")[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7
    return codes.reshape(len(blocks), -1)


def _iq1_m_factor(blocks: Bytes) -> Floats:
    """The float16 is spread over the top nibbles of four words."""
    nibbles = _at(blocks, 48, 8, "<u2") >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    factors: Floats = nibbles.sum(1, np.uint16, keepdims=True).view(np.float16).astype(np.float32)
    return factors


_IQ1, _IQ2, _IQ3_XXS = (1, 7, 9), (8, 25, 43), (4, 12, 20, 28, 36, 44, 52, 62)

BLOCK_TYPES = {
    "Q4_0": BlockType(Quantized(4, 32, scale="half"), 32, 18, _legacy(4)),
    "Q4_1": BlockType(Quantized(4, 32, scale="half", has_minimums=True), 32, 20, _legacy(4, has_minimums=True)),
    "Q5_0": BlockType(Quantized(5, 32, scale="half"), 32, 22, _legacy(5)),
    "Q5_1": BlockType(Quantized(5, 32, scale="half", has_minimums=True), 32, 24, _legacy(5, has_minimums=True)),
    "Q8_0": BlockType(Quantized(8, 32, scale="half"), 32, 34, _q8_0),
    "Q2_K": BlockType(Quantized(2, 16, scale="integer", has_minimums=True), 256, 84, _q2_k),
    "Q3_K": BlockType(Quantized(3, 16, scale="integer"), 256, 110, _q3_k),
    "Q4_K": BlockType(Quantized(4, 32, scale="integer", has_minimums=True), 256, 144, _q4_k),
    "Q5_K": BlockType(Quantized(5, 32, scale="integer", has_minimums=True), 256, 176, _q4_k),
    "Q6_K": BlockType(Quantized(6, 16, scale="integer"), 256, 210, _q6_k),
    "IQ4_NL": BlockType(Quantized(4, 32, scale="half", table=_IQ4_TABLE), 32, 18, _legacy(4)),
    "IQ4_XS": BlockType(Quantized(4, 32, scale="integer", table=_IQ4_TABLE), 256, 136, _iq4_xs),
    "MXFP4": BlockType(MXFP4, 32, 17, _mxfp4),
    "NVFP4": BlockType(NVFP4, 64, 36, _nvfp4),
    "TQ1_0": _ternary("TQ1_0", 54),
    "TQ2_0": _ternary("TQ2_0", 66),
    "IQ1_S": _grid("IQ1_S", 50, 32, _IQ1, 8, lambda blocks: _at(blocks, 34, 16, "<u2") >> 12 & 7),
    "IQ1_M": _grid("IQ1_M", 56, 16, _IQ1, 8, _iq1_m_codes, _iq1_m_factor),
    "IQ2_XXS": _grid("IQ2_XXS", 66, 32, _IQ2, 8, lambda blocks: _at(blocks, 2, 64, "<u4")[:, 1::2] >> 28),
    "IQ2_XS": _grid("IQ2_XS", 74, 16, _IQ2, 8, lambda blocks: _fields(blocks, 66, 8, 4, 1)),
    "IQ2_S": _grid("IQ2_S", 82, 16, _IQ2, 8, lambda blocks: _fields(blocks, 74, 8, 4, 1)),
    "IQ3_XXS": _grid("IQ3_XXS", 98, 32, _IQ3_XXS, 4, lambda blocks: _at(blocks, 66, 32, "<u4") >> 28),
    "IQ3_S": _grid("IQ3_S", 110, 32, tuple(range(1, 16, 2)), 1, lambda blocks: _fields(blocks, 106, 4, 4, 1)),
}
"""By ggml's name for the type."""
