"""Fused row-wise kernels: norms, activations and RoPE. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.cuda.kernels.int8 import hadamard, quantize
from outlast.backends.cuda.kernels.pdl import await_inputs, uses_pdl
from outlast.backends.protocol import Activation
from outlast.backends.torch.int8_cache import Cache, hadamard_block, stored_parts
from outlast.common.ipc.messages import BLOCK_TOKENS

_COLUMNS = 1024  # per program


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Uses the Taylor series near zero, where the exponential form loses precision to cancellation."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - decay) / (1 + decay)
    return tl.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), tl.where(x < 0, -far, far))


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTERED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    in_weight = tl.program_id(0) % GROUPS * WIDTH + columns
    gains = tl.load(weight + in_weight, inside)
    await_inputs()
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    if bias is not None:
        normed += tl.load(bias + in_weight, inside)
    tl.store(out + at, normed, inside)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    centered: bool,
    groups: int,
) -> Tensor:
    width = len(weight) // groups
    out, padded = torch.empty_like(residual), triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    _add_norm[(residual.numel() // width,)](
        residual,
        update,
        weight,
        bias,
        out,
        float(eps),
        width,
        padded,
        centered,
        groups,
        num_warps=warps,
        launch_pdl=uses_pdl(),
    )
    return out


@triton.jit
def _pointwise(
    source: tl.tensor,
    out: tl.tensor,
    cap: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, at = columns < WIDTH, source + row * (2 * WIDTH if GATED else WIDTH) + columns
    await_inputs()
    x = tl.load(at, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    elif KIND == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    elif KIND == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    elif KIND == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    else:
        tl.static_assert(KIND == "soft_cap")
        y = cap * tanh(x / cap) + (x - x)  # an infinity is a fault, and the sampler must still see one
    if GATED:
        y *= tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


def activate(x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
    out = x.new_empty(len(x), width := x.shape[1] // (1 + gated))
    _pointwise[len(x), triton.cdiv(width, _COLUMNS)](x, out, 0.0, kind, gated, width, _COLUMNS, launch_pdl=uses_pdl())
    return out


def soft_cap(x: Tensor, cap: float) -> None:
    _pointwise[len(x), triton.cdiv(x.shape[1], _COLUMNS)](x, x, float(cap), "soft_cap", False, x.shape[1], _COLUMNS)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    value_gains: tl.tensor,
    NORMED_HEADS: tl.constexpr,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    SCALES_QUERIES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    HADAMARD: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, dims = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None], tl.arange(0, PADDED_DIM)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    head_at = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM
    is_first, rotates = dims < PAIRS, (dims < 2 * PAIRS) & inside & ~is_value
    partners = tl.where(is_first, dims + PAIRS, dims - PAIRS)
    await_inputs()
    x, partner = tl.load(head_at + dims, inside, 0.0).to(tl.float32), tl.load(head_at + partners, rotates, 0.0)
    partner = partner.to(tl.float32)
    if query_gains is not None:
        gains = tl.where(is_query, query_gains, tl.where(is_value, value_gains, key_gains))
        is_normed = heads < NORMED_HEADS
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x = tl.where(is_normed, x * inv_rms * tl.load(gains + dims, inside, 0.0), x)
        partner = tl.where(is_normed, partner * inv_rms * tl.load(gains + partners, rotates, 0.0), partner)
    if angles is not None:
        table = angles + row * (2 * PAIRS + SCALES_QUERIES)
        cosines = table + tl.where(is_first, dims, dims - PAIRS)
        cos, sin = tl.load(cosines, dims < 2 * PAIRS, 0.0), tl.load(cosines + PAIRS, dims < 2 * PAIRS, 0.0)
        x = tl.where(rotates, x * cos + partner * tl.where(is_first, -sin, sin), x)
        if SCALES_QUERIES:
            x *= tl.where(is_query, tl.load(table + 2 * PAIRS), 1.0)
    tl.store(queries + (row * HEADS + heads) * DIM + dims, x, inside & is_query)
    slot = tl.load(slots + row)  # negative in a row of padding
    token_at = cache + (slot // BLOCK_TOKENS).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_TOKENS * (KV_HEADS * DIM)
    kv_heads = tl.where(is_value, heads - (HEADS + KV_HEADS) + BLOCK_TOKENS * KV_HEADS, heads - HEADS)
    is_stored = tl.where(is_query, -1, slot) >= 0
    if scales is not None:
        x, row_scales = quantize(tl.where(is_value, x, hadamard(x, HADAMARD)))
        scales += (slot // BLOCK_TOKENS).to(tl.int64) * (BLOCK_STRIDE // 4) + slot % BLOCK_TOKENS * KV_HEADS
        tl.store(scales + kv_heads, row_scales, is_stored & (heads < HEADS + 2 * KV_HEADS))
    tl.store(token_at + kv_heads * DIM + dims, x, inside & is_stored)


def rotate_and_store(
    qkv: Tensor, angles: Tensor | None, gains: list[Tensor], eps: float, slots: Tensor, stored: Cache, kv_heads: int
) -> Tensor:
    """`stored` is one layer's [keys and values, blocks, tokens, kv_heads, head_dim]. `gains` are RMSNorm weights."""
    cache, scales = stored_parts(stored)
    dim = cache.shape[-1]
    all_heads, padded = qkv.shape[1] // dim, triton.next_power_of_2(dim)
    heads, tile_heads = all_heads - 2 * kv_heads, max(_COLUMNS // padded, 1)
    queries = qkv.new_empty(len(qkv), heads * dim)
    qkv_gains = (3 * gains)[:3] or (None, None, None)  # a missing norm borrows a pointer, and its heads are skipped
    normed_heads = heads + (len(gains) - 1) * kv_heads
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, tile_heads)](
        *(qkv, angles, *qkv_gains, normed_heads, slots, queries, cache, scales, float(eps)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PADDED_DIM=padded,
        PAIRS=0 if angles is None else angles.shape[1] // 2,
        SCALES_QUERIES=0 if angles is None else angles.shape[1] % 2,
        TILE_HEADS=tile_heads,
        HADAMARD=hadamard_block(dim),
        BLOCK_STRIDE=cache.stride(1),
        BLOCK_TOKENS=BLOCK_TOKENS,
        launch_pdl=uses_pdl(),
    )
    return queries


@triton.jit
def _store_latents(
    latents: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    slot = tl.load(slots + row)  # negative in a row of padding
    if slot >= 0:
        token_at = cache + (slot // BLOCK_TOKENS).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_TOKENS * WIDTH
        tl.store(token_at + columns, tl.load(latents + row * WIDTH + columns, columns < WIDTH), columns < WIDTH)


def store_latents(latents: Tensor, slots: Tensor, cache: Tensor) -> None:
    """`cache` is one layer's [1, blocks, tokens, 1, width]."""
    rows, width = latents.shape
    _store_latents[(rows,)](latents, slots, cache, width, triton.next_power_of_2(width), cache.stride(1), BLOCK_TOKENS)
