"""Device functions that read the layout of `packing`. A run's weights are its levels * scale + minimum."""

import triton
import triton.language as tl

from outlast.backends.cuda.kernels.pdl import compiles_for


@triton.jit
def load_tile(words: tl.tensor, within: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Loads the outputs `within` the tile at `words`, as two [outputs, run] words whose fields are the runs.

    The second is used only if the first cannot hold all the runs: with 5 or 6 bits, or with a table's levels.
    """
    first = _load_plane(words, within, LAYOUT.low_bits, LAYOUT.run)
    second = first
    if LAYOUT.bits > LAYOUT.low_bits:
        LOW_WORDS: tl.constexpr = LAYOUT.tile_words // LAYOUT.bits * LAYOUT.low_bits
        high = _load_plane(words + LOW_WORDS, within, LAYOUT.bits - LAYOUT.low_bits, LAYOUT.run)
        if LAYOUT.bits == 3:
            first |= high << 2
        else:
            second = first >> 4 & 0x0F0F | (high >> 4 & 0x0F0F) << 4
            first = first & 0x0F0F | (high & 0x0F0F) << 4
    if LAYOUT.levels == "table":
        levels = _look_up(first.to(tl.int32), LAYOUT)
        first, second = levels.to(tl.int16), (levels >> 16).to(tl.int16)
    return first, second


@triton.jit
def _load_plane(words: tl.tensor, within: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Unfolds a narrow plane with joins. A shift that depends on the column would send it through shared memory."""
    WIDTH: tl.constexpr = RUN if BITS >= 4 else RUN * BITS // 4
    plane = tl.load(words + within * WIDTH + tl.arange(0, WIDTH)[None, :])
    if BITS == 1:
        plane = tl.join(plane, plane >> 1).reshape(plane.shape[0], 2 * WIDTH)
    if BITS < 4:
        plane = concat_columns(plane, plane >> 2) & ((1 << BITS) - 1) * 0x1111
    return plane


@triton.jit
def concat_columns(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _look_up(nibbles: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Replaces four nibbles with their four bytes of the table."""
    zeros = tl.zeros(nibbles.shape, tl.int32)
    low = _permute_bytes(zeros + LAYOUT.table[0], zeros + LAYOUT.table[1], nibbles & 0x7777)
    high = _permute_bytes(zeros + LAYOUT.table[2], zeros + LAYOUT.table[3], nibbles & 0x7777)
    return _permute_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _permute_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Each of the four low nibbles of `choices` picks one of the eight bytes of `low` and `high`."""
    if compiles_for(80):
        chosen = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, is_pure=True, pack=1
        )
    else:
        chosen = 0
        for byte in tl.static_range(4):
            choice = choices >> 4 * byte
            chosen |= (tl.where((choice & 4) == 0, low, high) >> (choice & 3) * 8 & 0xFF) << 8 * byte
    return chosen


@triton.jit
def levels_of(
    stored: tl.tuple, zeros: tl.tensor, RUN: tl.constexpr, LAYOUT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Returns the levels of a tile's run number RUN, which are exact in every dtype.

    Conversions are slow, so each value is moved into the bits of a float.
    """
    FIELD_BITS: tl.constexpr = 8 if LAYOUT.bits > 4 or LAYOUT.levels == "table" else 4
    SHIFT: tl.constexpr = RUN * FIELD_BITS % 16
    words = stored[RUN * FIELD_BITS // 16]
    field = words.to(tl.int32) >> SHIFT
    if LAYOUT.levels == "e4m3":  # the level over 2^17. It would overflow a float16, so the scale takes that factor
        levels = _half((field & 0x7F) << 7 | (field & 0x80) << 8).to(dtype)
    elif compiles_for(80) and (
        dtype == tl.float16 or (dtype == tl.bfloat16 and (LAYOUT.bits < 8 and LAYOUT.levels == "integer"))
    ):
        negative_power: tl.constexpr = 0xE400 if dtype == tl.float16 else 0xC300
        lowering = (zeros | negative_power).to(tl.int16)
        program: tl.constexpr = _centering_ptx(SHIFT, FIELD_BITS, dtype == tl.float16)
        levels = tl.inline_asm_elementwise(program, "=r,r,r", [words, lowering], tl.int16, is_pure=True, pack=2)
        levels = levels.to(dtype, bitcast=True)
    elif LAYOUT.has_zeros:
        levels = (_raised(field & (1 << FIELD_BITS) - 1) - _raised(zeros)).to(dtype)
    else:  # Triton does not fold a constant's bitcast, and would then send the levels through shared memory
        levels = _difference(field & (1 << FIELD_BITS) - 1, LAYOUT.zero).to(dtype)
    return levels


@triton.constexpr_function
def _centering_ptx(shift: int, bits: int, is_half: bool) -> str:
    """PTX for value - zero on both words of a register. Triton would split them, for nearly twice the instructions."""
    kind, power, one = ("f16x2", 0x6400, 0x3C00) if is_half else ("bf16x2", 0x4300, 0x3F80)
    both = 0x10001
    return f"""{{ .reg .b32 value, one;
        shr.u32 value, $1, {shift};
        lop3.b32 value, value, {((1 << bits) - 1) * both}, {power * both}, 0xEA;  // (value & mask) | power
        mov.b32 one, {one * both};
        fma.rn.{kind} $0, value, one, $2; }}"""


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _raised(integers: tl.tensor) -> tl.tensor:
    """Returns 2^23 + a small unsigned integer, as a float32."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _difference(integers: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    return _raised(integers) - (8388608.0 + ZERO)


@triton.jit
def load_group(groups: tl.tensor, tile: tl.tensor, RUN: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """Returns the zero points, scales and minimums of a tile's run number RUN, each as [outputs, 1].

    `groups` points to each output's first word. Runs that share a word compute the same address, so it is loaded once.
    """
    PER_WORD: tl.constexpr = 32 // LAYOUT.record_bits
    first = (tile * LAYOUT.runs + (RUN - RUN % LAYOUT.loaded_together)) * LAYOUT.run
    record = tl.load(groups + first // (LAYOUT.group * PER_WORD) * LAYOUT.tile_outputs)
    if PER_WORD > 1:
        record >>= (tile * LAYOUT.runs + RUN) * LAYOUT.run // LAYOUT.group % PER_WORD * LAYOUT.record_bits
    if LAYOUT.group_words > LAYOUT.record_words:
        super_block = tile // (LAYOUT.super_block // (LAYOUT.runs * LAYOUT.run))
        factors = tl.load(groups + (LAYOUT.record_words + super_block) * LAYOUT.tile_outputs)
    zeros, minimums = tl.full(record.shape, LAYOUT.zero, tl.int32), tl.full(record.shape, 0, tl.float32)
    if LAYOUT.scale == "half":
        scales = _half(record).to(tl.float32)
        if LAYOUT.has_minimums:
            minimums = _half(record >> 16).to(tl.float32)
    elif LAYOUT.has_minimums:
        BITS: tl.constexpr = LAYOUT.record_bits // 2
        scales = _difference(record & (1 << BITS) - 1, 0) * _half(factors).to(tl.float32)
        minimums = _difference(record >> BITS & (1 << BITS) - 1, 0) * _half(factors >> 16).to(tl.float32)
    elif LAYOUT.scale == "integer":
        scales = _difference(record & 0xFF, 128) * factors.to(tl.float32, bitcast=True)
    elif LAYOUT.scale == "fp8":
        scales = _half((record & 0xFF) << 7).to(tl.float32) * (factors.to(tl.float32, bitcast=True) * 256.0)
    elif LAYOUT.scale == "exponent":
        scales = ((record & 0xFF) << 23).to(tl.float32, bitcast=True) * 0.5
    elif LAYOUT.has_zeros:
        zeros, scales = record & 0xFF, (record & -0x100).to(tl.float32, bitcast=True)
    else:
        scales = record.to(tl.float32, bitcast=True)
    if LAYOUT.levels == "e4m3":
        scales *= 131072.0
    return zeros[:, None], scales[:, None], minimums[:, None]
