"""The recurrent layers. Each program takes some channels of one sequence, and goes through its rows in order."""

import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.batch import StateSpec

_CHANNELS, _ROWS, _STRIP = 256, 32, 32


@triton.jit
def _input(
    x: tl.tensor,
    state: tl.tensor,
    channels: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Loads one row of the convolution's input. Rows before the sequence's first come from the state."""
    in_state, in_step = tl.where((row < first) & (source >= 0), CHANNELS, 0), tl.where(row < first, 0, CHANNELS)
    earlier = tl.load(state + (row - first + TAPS - 1) * CHANNELS + channels, channels < in_state, 0.0)
    return earlier + tl.load(x + row.to(tl.int64) * STRIDE + channels, channels < in_step, 0.0).to(tl.float32)


@triton.jit
def _save(
    x: tl.tensor,
    state: tl.tensor,
    channels: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    slots: tl.tensor,
    saves: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT: tl.constexpr,
) -> None:
    """Saves the inputs up to `row`, if that row has a slot to save them in."""
    save = tl.load(saves + row).to(tl.int64)
    if save >= 0:
        for kept in tl.static_range(TAPS - 1):
            value = _input(x, state, channels, row + 2 - TAPS + kept, first, source, CHANNELS, TAPS, STRIDE)
            tl.debug_barrier()  # the slot may be the source
            tl.store(slots + save * SLOT + kept * CHANNELS + channels, value, channels < CHANNELS)


@triton.jit
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    row_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATES: tl.constexpr,
    DILATION: tl.constexpr,
    SLOT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows. Only a sequence's first program reads its state, so that one overwrites it too."""
    first, end = tl.load(row_starts + tl.program_id(0)), tl.load(row_starts + tl.program_id(0) + 1)
    channels, source = (
        tl.program_id(1) * TILE + tl.arange(0, TILE),
        tl.load(sources + first, first < end, -1).to(tl.int64),
    )
    inside, state = channels < CHANNELS, slots + source * SLOT
    start = first + tl.program_id(2) * ROWS
    for index in range(tl.minimum(end - start, ROWS)):
        row, total = start + index, tl.zeros([TILE], tl.float32)
        for tap in tl.static_range(0, TAPS, DILATION):
            value = _input(x, state, channels, row + 1 - TAPS + tap, first, source, CHANNELS, TAPS, STRIDE)
            total += value * tl.load(weights + tap // DILATION * CHANNELS + channels, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
        if ACTIVATES:
            total *= tl.sigmoid(total)
        tl.store(out + row.to(tl.int64) * CHANNELS + channels, total, inside)
        if row < end - 1:
            _save(x, state, channels, row, first, source, slots, saves, CHANNELS, TAPS, STRIDE, SLOT)
    if (start == first) & (first < end):
        _save(x, state, channels, end - 1, first, source, slots, saves, CHANNELS, TAPS, STRIDE, SLOT)


def convolve(
    inputs: tuple[Tensor, Tensor, Tensor | None],
    slots: Tensor,
    step: tuple[Tensor, Tensor, Tensor],
    sequences: int,
    *,
    activates: bool,
    dilation: int,
    longest_chunk: int,
) -> Tensor:
    """`inputs` is (x, weights, bias), and `step` is the batch's (row_starts, state_sources, state_saves)."""
    x = inputs[0]
    out, channels, span = x.new_empty(x.shape), x.shape[1], slots.shape[1] + 1
    rows = max(_ROWS, span)
    _convolve[sequences, triton.cdiv(channels, _CHANNELS), triton.cdiv(longest_chunk, rows)](
        *inputs, slots, *step, out, channels, span, _CHANNELS, x.stride(0), activates, dilation, slots.stride(0), rows
    )
    return out


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Uses the logarithm's series for small steps, whose digits adding 1 would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _normalized(start: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(start, inside, 0.0).to(tl.float32)
    return (values * tl.rsqrt(tl.sum(values * values) + 1e-6))[:, None]


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    slots: tl.tensor,
    row_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    SLOT: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    first, end = tl.load(row_starts + tl.program_id(0)), tl.load(row_starts + tl.program_id(0) + 1)
    head, dims, columns = tl.program_id(1), tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    inside = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    strip = slots + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    source = tl.load(sources + first, first < end, -1).to(tl.int64)
    state = tl.zeros([PADDED_KEY_DIM, STRIP], tl.float32)
    if source >= 0:
        state = tl.load(strip + source * SLOT, inside, 0.0)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    for index in range(end - first):
        row = (first + index).to(tl.int64)
        start = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        query_at = start + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
        query = _normalized(query_at, dims < KEY_DIM)
        key = _normalized(query_at + KEY_HEADS * KEY_DIM, dims < KEY_DIM)
        value = tl.load(start + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
        beta = tl.sigmoid(tl.load(gates + 2 * row * HEADS + head).to(tl.float32))
        dt = tl.load(gates + (2 * row + 1) * HEADS + head).to(tl.float32) + bias
        state *= tl.exp(-rate * softplus(dt))
        state += key * (beta * (value.to(tl.float32) - tl.sum(state * key, 0)))[None, :]
        result = tl.sum(state * query, 0) * KEY_DIM**-0.5
        tl.store(out + (row * HEADS + head) * VALUE_DIM + columns, result, columns < VALUE_DIM)
        save = tl.load(saves + row).to(tl.int64)
        if save >= 0:
            tl.store(strip + save * SLOT, state, inside)


def delta_rule(
    inputs: tuple[Tensor, ...], spec: StateSpec, slots: Tensor, step: tuple[Tensor, Tensor, Tensor], sequences: int
) -> Tensor:
    """`inputs` is (qkv, gates, a_log, dt_bias), as in `Ops.delta_rule`."""
    out = inputs[0].new_empty(len(inputs[0]), spec.value_heads * spec.value_dim)
    _delta_rule[sequences, spec.value_heads, triton.cdiv(spec.value_dim, _STRIP)](
        *(*inputs, slots, *step, out, spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim),
        SLOT=slots.stride(0),
        PADDED_KEY_DIM=triton.next_power_of_2(spec.key_dim),
        STRIP=_STRIP,
    )
    return out


@triton.jit
def _selective_scan(
    xbc: tl.tensor,
    projected: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skips: tl.tensor,
    slots: tl.tensor,
    row_starts: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    least_step: tl.tensor,
    largest_step: tl.tensor,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    STATE_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PROJECTED: tl.constexpr,
    PADDED_STATE_DIM: tl.constexpr,
    SLOT: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    first, end = tl.load(row_starts + tl.program_id(0)), tl.load(row_starts + tl.program_id(0) + 1)
    head, dims = tl.program_id(1), tl.arange(0, PADDED_STATE_DIM)
    columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    inside = (dims < STATE_DIM)[:, None] & (columns < HEAD_DIM)[None, :]
    strip = slots + (head * STATE_DIM + dims[:, None]) * HEAD_DIM + columns[None, :]
    source = tl.load(sources + first, first < end, -1).to(tl.int64)
    state = tl.zeros([PADDED_STATE_DIM, STRIP], tl.float32)
    if source >= 0:
        state = tl.load(strip + source * SLOT, inside, 0.0)
    rate, bias, skip = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(skips + head)
    for index in range(end - first):
        row, at = (first + index).to(tl.int64), head * HEAD_DIM + columns
        start = xbc + row * (HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM)
        x = tl.load(start + at, columns < HEAD_DIM, 0.0).to(tl.float32)
        b_at = start + HEADS * HEAD_DIM + head // (HEADS // GROUPS) * STATE_DIM + dims
        written = tl.load(b_at, dims < STATE_DIM, 0.0).to(tl.float32)
        read = tl.load(b_at + GROUPS * STATE_DIM, dims < STATE_DIM, 0.0).to(tl.float32)
        step = softplus(tl.load(projected + (row + 1) * PROJECTED - HEADS + head).to(tl.float32) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > largest_step, largest_step, step))
        state = state * tl.exp(-rate * step) + written[:, None] * (step * x)[None, :]
        gate = tl.load(projected + row * PROJECTED + at, columns < HEAD_DIM, 0.0).to(tl.float32)
        result = (tl.sum(state * read[:, None], 0) + skip * x) * gate * tl.sigmoid(gate)
        tl.store(out + row * (HEADS * HEAD_DIM) + at, result, columns < HEAD_DIM)
        save = tl.load(saves + row).to(tl.int64)
        if save >= 0:
            tl.store(strip + save * SLOT, state, inside)


def selective_scan(
    inputs: tuple[Tensor, ...],
    step_range: tuple[float, float],
    spec: StateSpec,
    slots: Tensor,
    step: tuple[Tensor, Tensor, Tensor],
    sequences: int,
) -> Tensor:
    """`inputs` is (xbc, projected, a_log, dt_bias, skips), as in `Ops.selective_scan`."""
    out = inputs[0].new_empty(len(inputs[0]), spec.value_heads * spec.value_dim)
    _selective_scan[sequences, spec.value_heads, triton.cdiv(spec.value_dim, _STRIP)](
        *(*inputs, slots, *step, out, *step_range, spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim),
        PROJECTED=inputs[1].shape[1],
        SLOT=slots.stride(0),
        PADDED_STATE_DIM=triton.next_power_of_2(spec.key_dim),
        STRIP=_STRIP,
    )
    return out
