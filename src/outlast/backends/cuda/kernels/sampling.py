"""Samples a token from each row of logits, without sorting.

Top-k and top-p each reduce to a logit threshold, which is found by bisection. The token is the one at which the kept
probability mass, summed in token order, passes the row's uniform random number. The other backends do the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

NOT_FINITE, NONE_ALLOWED = -1, -2  # returned in place of a token id
_COLUMNS = 8192


class KernelSettings(NamedTuple):
    """One row of the kernel's float64 settings."""

    adjusted_row: int  # the row among the logits with bias, penalties and masks applied; -1 if none apply
    given_token_id: int  # -1 to sample one
    inverse_temperature: float  # 0 for greedy
    log_min_p: float
    top_k: int  # 0 for all
    top_p: float
    uniform: float


@triton.jit
def _read(source: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    raw, adjusted, is_adjusted = source
    ids = start + tl.arange(0, COLUMNS)
    if is_adjusted:
        logits = tl.load(adjusted + ids, ids < VOCAB, -float("inf"))
    else:
        logits = tl.load(raw + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    return logits


@triton.jit
def _weights(logits: tl.tensor, least: tl.tensor, best: tl.tensor, inv_temp: tl.tensor) -> tl.tensor:
    return tl.where(logits >= least, tl.exp(tl.maximum(logits - best, -3e38) * inv_temp), 0.0)


@triton.jit
def _threshold(
    source: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    inv_temp: tl.tensor,
    needed: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The largest threshold, from `low` up, such that the logits at or above it have a total weight of `needed`.

    Each pass moves a bound to an actual logit, so the number of passes is about log2 of the number of candidates.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        weight = tl.zeros([COLUMNS], tl.float32)
        above, below = tl.full([COLUMNS], float("inf"), tl.float32), tl.full([COLUMNS], -float("inf"), tl.float32)
        for start in range(0, VOCAB, COLUMNS):
            logits = _read(source, start, VOCAB, COLUMNS)
            weight += _weights(logits, middle, best, inv_temp)
            above = tl.where(logits >= middle, tl.minimum(above, logits), above)
            below = tl.where(logits < middle, tl.maximum(below, logits), below)
        if tl.sum(weight) >= needed:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _block_weights(
    source: tl.tensor,
    least: tl.tensor,
    best: tl.tensor,
    inv_temp: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([BLOCKS], tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        weight = tl.sum(_weights(_read(source, start, VOCAB, COLUMNS), least, best, inv_temp))
        sums = tl.where(tl.arange(0, BLOCKS) == start // COLUMNS, weight, sums)
    return sums


@triton.jit
def _search_cumsum(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The index at which the running sum passes `target`. Rounding never selects an index with zero weight."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > target), places, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    adjusted: tl.tensor,
    settings: tl.tensor,
    chosen: tl.tensor,
    FIELDS: tl.constexpr,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    NONE_ALLOWED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    settings += row * FIELDS
    adjusted_row, given = tl.load(settings).to(tl.int64), tl.load(settings + 1).to(tl.int32)
    inv_temp, log_min_p = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3).to(tl.float32)
    top_k, top_p = tl.load(settings + 4).to(tl.float32), tl.load(settings + 5).to(tl.float32)
    raw = logits + row * VOCAB
    source = (raw, adjusted + adjusted_row * VOCAB, adjusted_row >= 0)

    faults, best_starts = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.int32)
    bests, worsts = tl.full([COLUMNS], -float("inf"), tl.float32), tl.full([COLUMNS], float("inf"), tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)
        faults += tl.where(tl.abs(tl.load(raw + ids, ids < VOCAB, 0.0).to(tl.float32)) < float("inf"), 0.0, 1.0)
        part = _read(source, start, VOCAB, COLUMNS)
        best_starts, bests = tl.where(part > bests, start, best_starts), tl.maximum(bests, part)
        worsts = tl.where(part > -float("inf"), tl.minimum(worsts, part), worsts)
    best = tl.max(bests)
    token = tl.min(tl.where(bests == best, best_starts + tl.arange(0, COLUMNS), VOCAB))

    if tl.sum(faults) > 0:
        token = tl.full([], NOT_FINITE, tl.int32)
    elif given >= 0:
        token = given
    elif best == -float("inf"):
        token = tl.full([], NONE_ALLOWED, tl.int32)
    elif inv_temp > 0:
        least = tl.maximum(tl.min(worsts), best + log_min_p / inv_temp)
        if top_k > 0:
            least = _threshold(source, least, best, 0.0, top_k, VOCAB, COLUMNS)  # each token weighs 1
        sums = _block_weights(source, least, best, inv_temp, VOCAB, COLUMNS, BLOCKS)
        if top_p < 1:
            least = _threshold(source, least, best, inv_temp, top_p * tl.sum(sums), VOCAB, COLUMNS)
            sums = _block_weights(source, least, best, inv_temp, VOCAB, COLUMNS, BLOCKS)
        wide = sums.to(tl.float64)  # so that the random number keeps the bits that reach rare tokens
        target = tl.load(settings + 6) * tl.sum(wide)
        block = _search_cumsum(wide, target, BLOCKS)
        target -= tl.sum(tl.where(tl.arange(0, BLOCKS) < block, wide, 0.0))
        weights = _weights(_read(source, block * COLUMNS, VOCAB, COLUMNS), least, best, inv_temp)
        token = block * COLUMNS + _search_cumsum(weights, target.to(tl.float32), COLUMNS)
    tl.store(chosen + row, token)


def sample_tokens(logits: Tensor, adjusted: Tensor, settings: Tensor, chosen: Tensor) -> None:
    vocab = logits.shape[1]
    columns = min(triton.next_power_of_2(vocab), _COLUMNS)
    _sample[(len(logits),)](
        *(logits, adjusted, settings, chosen, len(KernelSettings._fields), vocab, columns),
        BLOCKS=max(triton.next_power_of_2(triton.cdiv(vocab, columns)), 2),
        NOT_FINITE=NOT_FINITE,
        NONE_ALLOWED=NONE_ALLOWED,
        num_warps=max(columns // 512, 1),
    )
