"""Chooses a token from each row of logits, with no sort.

Top-k and top-p each come down to a least logit, which is found by bisection. The token is then the one at which the
kept mass, in token order, passes the draw's uniform number. That is how the other backends draw too.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

NOT_FINITE, NONE_ALLOWED = -1, -2  # in place of a token
_COLUMNS = 8192


class Choice(NamedTuple):
    """A row of the kernel's settings, which are float64."""

    adjusted_row: int  # of the logits after bias, penalties and masks; -1 where there are none
    given_token_id: int  # -1 to draw one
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
def _weights(logits: tl.tensor, least: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where(logits >= least, tl.exp(tl.maximum(logits - best, -3e38) * sharpness), 0.0)


@triton.jit
def _least_kept(
    source: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    needed: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The largest logit, from `low` up, at which the weight of those as large reaches `needed`.

    Each pass moves a bound to a logit that exists, so the passes are about the logarithm of the candidates.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        weight = tl.zeros([COLUMNS], tl.float32)
        above, below = tl.full([COLUMNS], float("inf"), tl.float32), tl.full([COLUMNS], -float("inf"), tl.float32)
        for start in range(0, VOCAB, COLUMNS):
            logits = _read(source, start, VOCAB, COLUMNS)
            weight += _weights(logits, middle, best, sharpness)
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
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([BLOCKS], tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        weight = tl.sum(_weights(_read(source, start, VOCAB, COLUMNS), least, best, sharpness))
        sums = tl.where(tl.arange(0, BLOCKS) == start // COLUMNS, weight, sums)
    return sums


@triton.jit
def _passing(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where the running sum passes `target`. Rounding never leads to a place without weight."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > target), places, last))


@triton.jit
def _choose(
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
    sharpness, log_min_p = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3).to(tl.float32)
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
    elif sharpness > 0:
        least = tl.maximum(tl.min(worsts), best + log_min_p / sharpness)
        if top_k > 0:
            least = _least_kept(source, least, best, 0.0, top_k, VOCAB, COLUMNS)  # each token weighs 1
        sums = _block_weights(source, least, best, sharpness, VOCAB, COLUMNS, BLOCKS)
        if top_p < 1:
            least = _least_kept(source, least, best, sharpness, top_p * tl.sum(sums), VOCAB, COLUMNS)
            sums = _block_weights(source, least, best, sharpness, VOCAB, COLUMNS, BLOCKS)
        wide = sums.to(tl.float64)  # so that a draw keeps the bits that reach rare tokens
        target = tl.load(settings + 6) * tl.sum(wide)
        block = _passing(wide, target, BLOCKS)
        target -= tl.sum(tl.where(tl.arange(0, BLOCKS) < block, wide, 0.0))
        weights = _weights(_read(source, block * COLUMNS, VOCAB, COLUMNS), least, best, sharpness)
        token = block * COLUMNS + _passing(weights, target.to(tl.float32), COLUMNS)
    tl.store(chosen + row, token)


def choose(logits: Tensor, adjusted: Tensor, settings: Tensor, chosen: Tensor) -> None:
    vocab = logits.shape[1]
    columns = min(triton.next_power_of_2(vocab), _COLUMNS)
    _choose[(len(logits),)](
        *(logits, adjusted, settings, chosen, len(Choice._fields), vocab, columns),
        BLOCKS=max(triton.next_power_of_2(triton.cdiv(vocab, columns)), 2),
        NOT_FINITE=NOT_FINITE,
        NONE_ALLOWED=NONE_ALLOWED,
        num_warps=max(columns // 512, 1),
    )
