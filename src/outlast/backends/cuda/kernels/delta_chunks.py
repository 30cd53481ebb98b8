"""The gated delta rule for prompts, a chunk of tokens at a time, so that the tensor cores do the work.

Within a chunk, token i writes u_i = beta_i * (v_i - k_i @ S), where S is the decayed state with the earlier tokens'
writes. That is a triangular system in the u, which one small inverse solves. A chunk ends early where a state is saved.
"""

import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.batch import StateSpec
from outlast.backends.cuda.kernels.recurrence import softplus

_STRIP = 32


@triton.jit
def _times(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="tf32x3")  # as exact as float32, which a long recurrence needs


@triton.jit
def _inverse(lower: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Inverts 1 + `lower`, which is 16 by 16 and strictly lower triangular, in diagonal blocks that double in size."""
    apart = tokens[:, None] ^ tokens[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        inverse -= _times(_times(inverse, tl.where(apart >> level == 1, lower, 0.0)), inverse)
    return inverse


@triton.jit
def _normalized(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(at, inside, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + 1e-6)


@triton.jit
def _delta_chunks(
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
    inside, tokens = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :], tl.arange(0, 16)
    strip = slots + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    source = tl.load(sources + first, first < end, -1).to(tl.int64)
    state = tl.zeros([PADDED_KEY_DIM, STRIP], tl.float32)
    if source >= 0:
        state = tl.load(strip + source * SLOT, inside, 0.0)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    while first < end:
        rows = (first + tokens).to(tl.int64)
        is_last = (tl.load(saves + rows, rows < end, -1) >= 0) | (rows == end - 1)
        count = tl.min(tl.where(is_last, tokens, 15)) + 1
        is_token, starts = tokens < count, (qkv + rows * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM))[:, None]
        in_keys, in_values = (
            is_token[:, None] & (dims < KEY_DIM)[None, :],
            is_token[:, None] & (columns < VALUE_DIM)[None, :],
        )
        query_at = starts + head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
        queries, keys = _normalized(query_at, in_keys), _normalized(query_at + KEY_HEADS * KEY_DIM, in_keys)
        values = tl.load(starts + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns[None, :], in_values, 0.0)
        betas = tl.sigmoid(tl.load(gates + 2 * rows * HEADS + head, is_token, 0.0).to(tl.float32))[:, None]
        dts = tl.load(gates + (2 * rows + 1) * HEADS + head, is_token, 0.0).to(tl.float32) + bias
        logs = tl.where(is_token, -rate * softplus(dts), 0.0)

        # Each decay is a sum of its own, since a difference of running sums would lose a small one after a large one.
        is_later = tokens[:, None] > tokens[None, :]
        after = tl.where(is_later, logs[:, None], 0.0)
        between = tl.where(tokens[:, None] >= tokens[None, :], tl.exp(tl.cumsum(after, 0)), 0.0)
        from_start, to_end = tl.exp(tl.cumsum(logs, 0))[:, None], tl.exp(tl.sum(after, 0))[:, None]
        inverse = _inverse(tl.where(is_later, betas * between * _times(keys, tl.trans(keys)), 0.0), tokens)
        writes = _times(inverse, betas * (values.to(tl.float32) - from_start * _times(keys, state)))
        results = from_start * _times(queries, state) + _times(between * _times(queries, tl.trans(keys)), writes)
        tl.store(
            out + (rows[:, None] * HEADS + head) * VALUE_DIM + columns[None, :], results * KEY_DIM**-0.5, in_values
        )
        state = state * tl.exp(tl.sum(logs)) + _times(tl.trans(keys * to_end), writes)
        first += count
        save = tl.load(saves + first - 1).to(tl.int64)
        if save >= 0:
            tl.store(strip + save * SLOT, state, inside)


def delta_rule_in_chunks(
    inputs: tuple[Tensor, ...], spec: StateSpec, slots: Tensor, step: tuple[Tensor, Tensor, Tensor], sequences: int
) -> Tensor:
    """Takes what `recurrence.delta_rule` does."""
    out = inputs[0].new_empty(len(inputs[0]), spec.value_heads * spec.value_dim)
    _delta_chunks[sequences, spec.value_heads, triton.cdiv(spec.value_dim, _STRIP)](
        *(*inputs, slots, *step, out, spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim),
        PADDED_KEY_DIM=max(triton.next_power_of_2(spec.key_dim), 16),
        SLOT=slots.stride(0),
        STRIP=_STRIP,
    )
    return out
