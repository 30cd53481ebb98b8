"""Paged attention, with an online softmax.

Each program takes one KV head and a tile of the queries that share it: their heads side by side, for one token in
decode and for many in prefill. A decode's keys are also split among programs (as in FlashDecoding), and a second kernel
merges the parts. The host deals out the splits by the sequences' lengths, so that a long context gets many.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outlast.backends.batch import Indices
from outlast.backends.cuda.kernels.int8 import hadamard
from outlast.backends.cuda.kernels.pdl import await_inputs, uses_pdl
from outlast.backends.cuda.kernels.rowwise import tanh
from outlast.backends.torch.int8_cache import Cache, hadamard_block, stored_parts
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.sizes import ceil_div

_LEAST_SPLIT_KEYS, _MERGED_AT_ONCE = 64, 16


class Sequences(NamedTuple):
    """The sequences of a step, on the device."""

    row_starts: Tensor
    context_lengths: Tensor
    order: Tensor  # the sequences' indices, decodes first
    decodes: int  # the number of sequences with one row
    prefills: int  # the number with more. In a graph, both also count sequences without rows
    longest_chunk: int
    split_starts: Tensor  # each decode's first split, and then their end
    split_owners: Tensor  # each split's place in `order`, or -1. Its length depends only on the number of decodes


def count_splits(lengths: Indices, spare: int) -> Indices:
    """Gives each decode one split, and deals out at most `spare` more, so that all have about as many keys."""
    keys = max(ceil_div(int(lengths.sum()), spare), _LEAST_SPLIT_KEYS)
    counts: Indices = np.maximum(-(-lengths // keys), 1)
    return counts


@triton.jit(do_not_specialize=["first_in_order"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    row_starts: tl.tensor,
    context_lengths: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    visible_ends: tl.tensor,
    first_in_order: tl.tensor,
    split_starts: tl.tensor,
    split_owners: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_ROTATED: tl.constexpr,
    HADAMARD: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """If `log_sums` is given, `out` is float32 and receives this split's partial result.

    With ROTATED the cache is latent: a query and a key have that many more dimensions, and a value is the key's others.
    """
    kv_head, tile, place, split = tl.program_id(0), tl.program_id(1), tl.program_id(2), 0
    if log_sums is not None:
        owner = tl.load(split_owners + place)
        place = tl.maximum(owner, 0)
        first_split = tl.load(split_starts + place)
        split, splits = tl.program_id(2) - first_split, tl.load(split_starts + place + 1) - first_split
    sequence = tl.load(order + first_in_order + place)
    first_row = tl.load(row_starts + sequence)
    rows, length = tl.load(row_starts + sequence + 1) - first_row, tl.load(context_lengths + sequence)
    if log_sums is not None:
        rows = tl.where(owner < 0, 0, rows)
    await_inputs()  # the sequences were uploaded before the first kernel
    if tile * TILE_QUERIES >= rows * GROUP:
        return
    members = tile * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    tokens, dims = members // GROUP, tl.arange(0, PADDED_DIM)
    positions = length - rows + tokens
    heads = ((first_row + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + members % GROUP
    inside = (tokens < rows)[:, None] & (dims < DIM)[None, :]
    query_at = queries + heads[:, None] * (DIM + ROTATED)
    query = tl.load(query_at + dims[None, :], inside, 0.0)
    if scales is not None:
        query = hadamard(query.to(tl.float32), HADAMARD).to(query.dtype)
    if ROTATED:
        more = tl.arange(0, PADDED_ROTATED)[None, :]
        rotated = tl.load(query_at + DIM + more, (tokens < rows)[:, None] & (more < ROTATED), 0.0)

    # Nothing outside [begin, end) is read: blocks behind a window are gone, and unused slots may hold NaN.
    begin, end = 0, tl.minimum(length - rows + ((tile + 1) * TILE_QUERIES - 1) // GROUP + 1, length)
    last_seen = positions
    if visible_ends is not None:
        last_seen = tl.load(visible_ends + first_row + tokens, tokens < rows, 0) - 1
        end = tl.max(last_seen) + 1
    if WINDOW:
        begin = tl.maximum(length - rows + tile * TILE_QUERIES // GROUP + 1 - WINDOW, 0)
    if log_sums is not None:
        share = tl.cdiv(end - begin, splits * TILE_KEYS) * TILE_KEYS
        begin += split * share
        end = tl.minimum(begin + share, end)

    best = tl.full([TILE_QUERIES], -1e30, tl.float32)
    total = tl.zeros([TILE_QUERIES], tl.float32)
    if sinks is not None:
        has_sink = tokens < tl.where(split == 0, rows, 0)
        best, total = tl.load(sinks + kv_head * GROUP + members % GROUP, has_sink, -1e30), has_sink.to(tl.float32)
    mixed = tl.zeros([TILE_QUERIES, PADDED_DIM], tl.float32)
    for start in range(begin, end, TILE_KEYS):
        places = start + tl.arange(0, TILE_KEYS)
        blocks = tl.load(tables + sequence.to(tl.int64) * TABLE_STRIDE + places // BLOCK_TOKENS, places < end, 0)
        token_at = blocks.to(tl.int64) * BLOCK_STRIDE + (places % BLOCK_TOKENS * KV_HEADS + kv_head) * (DIM + ROTATED)
        key_at, held = cache + token_at[:, None] + dims[None, :], (places < end)[:, None] & (dims < DIM)[None, :]
        keys = tl.load(key_at, held, 0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if scales is not None:
            scale_at = scales + blocks.to(tl.int64) * (BLOCK_STRIDE // 4) + places % BLOCK_TOKENS * KV_HEADS + kv_head
            scores *= tl.load(scale_at, places < end, 0.0)[None, :]
        if ROTATED:
            rest = tl.load(cache + token_at[:, None] + DIM + more, (places < end)[:, None] & (more < ROTATED), 0.0)
            scores = tl.dot(rotated, tl.trans(rest), scores, input_precision="ieee")
        scores *= scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * tanh(scores * (1 / SOFT_CAP))
        visible = (places[None, :] <= last_seen[:, None]) & (places < end)[None, :]
        if WINDOW:
            visible &= positions[:, None] - places[None, :] < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        values = keys if ROTATED else tl.load(key_at + BLOCK_TOKENS * KV_HEADS * DIM, held, 0)
        if scales is not None:
            values = (values * tl.load(scale_at + BLOCK_TOKENS * KV_HEADS, places < end, 0.0)[:, None]).to(query.dtype)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
        best, total = new_best, total * rescale + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # padding, or a split with no keys
    if log_sums is not None:
        heads = ((tl.program_id(2) * KV_HEADS + kv_head) * GROUP + members).to(tl.int64)
        tl.store(log_sums + heads, best + tl.log(total), tokens < rows)
    tl.store(out + heads[:, None] * DIM + dims[None, :], mixed / total[:, None], inside)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    row_starts: tl.tensor,
    order: tl.tensor,
    split_starts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    decode, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_DIM)
    first, end = tl.load(split_starts + decode), tl.load(split_starts + decode + 1)
    row = tl.load(row_starts + tl.load(order + decode)).to(tl.int64)
    await_inputs()
    best, total, mixed = tl.full([], -1e30, tl.float32), tl.full([], 0, tl.float32), tl.zeros([PADDED_DIM], tl.float32)
    for start in range(first, end, AT_ONCE):
        splits = start + tl.arange(0, AT_ONCE)
        at, inside = splits.to(tl.int64) * HEADS + head, splits < end
        log_sum = tl.load(log_sums + at, inside, -float("inf"))
        part = tl.load(parts + at[:, None] * DIM + dims[None, :], inside[:, None] & (dims < DIM)[None, :], 0.0)
        new_best = tl.maximum(best, tl.max(log_sum))
        weights, rescale = tl.exp(log_sum - new_best), tl.exp(best - new_best)
        best, total = new_best, total * rescale + tl.sum(weights)
        mixed = mixed * rescale + tl.sum(part * weights[:, None], 0)
    tl.store(out + (row * HEADS + head) * DIM + dims, mixed / total, dims < tl.where(first < end, DIM, 0))


def _tiling(head_bytes: int, group: int, *, decode: bool) -> dict[str, int]:
    """Chooses tile sizes that fit the 99 KiB of shared memory that sm_86 and sm_89 have."""
    keys = min(max(16384 // head_bytes, 16), 64)
    queries = min(max(32768 // head_bytes, 16), 128)
    if decode:
        queries = min(max(triton.next_power_of_2(group), 16), queries)
    warps = 8 if queries * head_bytes >= 32768 else 4
    return {
        "TILE_QUERIES": queries,
        "TILE_KEYS": keys,
        "num_warps": warps,
        "num_stages": 3 if head_bytes <= 1024 else 1,
    }


def attention(
    queries: Tensor,
    stored: Cache,
    tables: Tensor,
    sequences: Sequences,
    *,
    scale: float,
    soft_cap: float,
    window: int,
    rotated_dim: int,
    sinks: Tensor | None,
    visible_ends: Tensor | None,
) -> Tensor:
    """`stored` is one layer's [keys and values, blocks, tokens, kv_heads, head_dim]."""
    cache, scales = stored_parts(stored)
    kv_heads, dim = cache.shape[-2], cache.shape[-1] - rotated_dim
    heads, padded = queries.shape[1] // cache.shape[-1], max(triton.next_power_of_2(dim), 16)
    row_starts, lengths, order, decodes, prefills, longest_chunk, split_starts, split_owners = sequences
    out, group = queries.new_empty(len(queries), heads * dim), heads // kv_heads

    def launch(first: int, count: int, rows: int, target: Tensor, log_sums: Tensor | None) -> None:
        tiling = _tiling(padded * queries.itemsize, group, decode=rows == 1)
        _attend[kv_heads, triton.cdiv(rows * group, tiling["TILE_QUERIES"]), count](
            *(queries, cache, scales, tables, row_starts, lengths, order, target, log_sums, sinks, visible_ends),
            *(first, split_starts, split_owners, float(scale)),
            SOFT_CAP=float(soft_cap),
            WINDOW=window,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PADDED_DIM=padded,
            ROTATED=rotated_dim,
            PADDED_ROTATED=max(triton.next_power_of_2(rotated_dim), 16),
            HADAMARD=hadamard_block(dim),
            BLOCK_STRIDE=cache.stride(1),
            TABLE_STRIDE=tables.stride(0),
            BLOCK_TOKENS=BLOCK_TOKENS,
            launch_pdl=uses_pdl(),
            **tiling,
        )

    if prefills:
        launch(decodes, prefills, longest_chunk, out, None)
    if decodes:
        parts = queries.new_empty(len(split_owners), heads, dim, dtype=torch.float32)
        launch(0, len(parts), 1, parts, log_sums := parts.new_empty(len(parts), heads))
        _merge[decodes, heads](
            *(parts, log_sums, row_starts, order, split_starts, out, heads, dim, padded, _MERGED_AT_ONCE),
            launch_pdl=uses_pdl(),
        )
    return out
