"""Samples a slice of logits on the device. Nothing here waits for it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.backends.cuda.kernels.choice import NONE_ALLOWED, NOT_FINITE, Choice, choose
from outlast.backends.protocol import Sampled, SamplingFailure, SamplingRow
from outlast.backends.torch.device import Device
from outlast.common.ipc.sequence_params import Sampling, Score

_FAILURES = {NOT_FINITE: SamplingFailure.NON_FINITE_LOGITS, NONE_ALLOWED: SamplingFailure.NO_TOKEN_ALLOWED}
_LARGEST = 1e38
_SCORED_AT_ONCE = 32


def sample(device: Device, logits: Tensor, draws: list[SamplingRow], token_ids: Tensor) -> Iterator[Sampled]:
    """Leaves the tokens in `token_ids` too, with 0 for a failure."""
    changed = [row for row, draw in enumerate(draws) if _changes_logits(draw)]
    adjusted = _adjusted(device, logits, changed, draws) if changed else logits.new_empty(1, dtype=torch.float32)
    places = {row: place for place, row in enumerate(changed)}
    settings = np.array([_choice(draw, places.get(row, -1)) for row, draw in enumerate(draws)], np.float64)
    chosen = torch.empty_like(token_ids)
    choose(logits, adjusted, device.upload(settings), chosen)
    torch.clamp(chosen, min=0, out=token_ids)

    scored = [row for row, draw in enumerate(draws) if draw.logprobs is not None]
    scores: list[Tensor] = []
    for start in range(0, len(scored), _SCORED_AT_ONCE):
        rows = scored[start : start + _SCORED_AT_ONCE]
        indexes = device.upload(np.array(rows))
        values = logits.index_select(0, indexes).float()
        for at, row in enumerate(rows):
            if draws[row].settings.scores_adjusted and row in places:
                values[at] = adjusted[places[row]]
        scores += _scores(device, values, token_ids.index_select(0, indexes), [draws[row] for row in rows])
    fetch = device.download(chosen, *scores)

    def read() -> Iterator[Sampled]:
        tokens, *columns = fetch()
        found = (each for at in range(0, len(columns), 4) for each in zip(*columns[at : at + 4], strict=True))
        for token_id, draw in zip(tokens, draws, strict=True):
            score = None
            if draw.logprobs is not None:
                count = len(draw.scored_token_ids) or draw.logprobs
                logprob, rank, top_ids, top_logprobs = next(found)
                score = Score(logprob, rank, top_ids[:count], top_logprobs[:count])
            yield _FAILURES.get(token_id) or (token_id, score)

    return read()


def _has_penalties(settings: Sampling) -> bool:
    return bool(settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty)


def _changes_logits(draw: SamplingRow) -> bool:
    settings = draw.settings
    is_limited = settings.allowed_token_ids or draw.banned_token_ids or draw.mask
    return bool(settings.logit_bias or is_limited or _has_penalties(settings))


def _choice(draw: SamplingRow, adjusted_row: int) -> Choice:
    settings = draw.settings
    return Choice(
        adjusted_row,
        -1 if draw.given_token_id is None else draw.given_token_id,
        settings.temperature and _within_float32(1 / settings.temperature),
        math.log(settings.min_p) if settings.min_p else -math.inf,
        settings.top_k,
        settings.top_p,
        draw.uniform,
    )


def _within_float32(factor: float) -> float:
    return min(max(factor, 1e-37), _LARGEST)


def _adjusted(device: Device, logits: Tensor, rows: list[int], all_draws: list[SamplingRow]) -> Tensor:
    """These rows after bias, penalties and masks. Where a token comes twice, both write the same value."""
    out = logits.index_select(0, device.upload(np.array(rows))).float()
    flat, draws = out.view(-1), [all_draws[row] for row in rows]
    settings = [draw.settings for draw in draws]

    def places(token_ids: list[Sequence[int]]) -> Tensor | None:
        """In `flat`, from a list for each row."""
        parts = [np.array(ids, np.int64) + row * out.shape[1] for row, ids in enumerate(token_ids) if len(ids)]
        return device.upload(np.concatenate(parts)) if parts else None

    def floats(values: list[float]) -> Tensor:
        return device.upload(np.array(values, np.float32))

    def of_row(values: list[Any], at: Tensor) -> Tensor:
        return floats(values)[at // out.shape[1]]

    if (at := places([list(each.logit_bias) for each in settings])) is not None:
        flat.index_add_(0, at, floats([bias for each in settings for bias in each.logit_bias.values()]))
    if (at := places([draw.history if draw.settings.repetition_penalty != 1 else () for draw in draws])) is not None:
        seen, penalty = flat[at], of_row([_within_float32(each.repetition_penalty) for each in settings], at)
        flat.scatter_(0, at, torch.where(seen > 0, seen / penalty, seen * penalty).clamp(-_LARGEST, _LARGEST))
    counts = [each.frequency_penalty or each.presence_penalty for each in settings]
    outputs = [draw.history[draw.prompt_length :] if wanted else () for draw, wanted in zip(draws, counts, strict=True)]
    if (at := places(outputs)) is not None:
        flat.scatter_(0, at, flat[at] - of_row([each.presence_penalty for each in settings], at))
        flat.index_add_(0, at, of_row([-each.frequency_penalty for each in settings], at))
    if (at := places([each.allowed_token_ids for each in settings])) is not None:
        kept = flat[at]
        out.masked_fill_(floats([bool(each.allowed_token_ids) for each in settings])[:, None] > 0, -math.inf)
        flat.scatter_(0, at, kept)
    if (at := places([draw.banned_token_ids for draw in draws])) is not None:
        flat.scatter_(0, at, -math.inf)
    if size := max(len(draw.mask or b"") for draw in draws):
        masks = np.frombuffer(bytearray().join(draw.mask or b"\xff" * size for draw in draws), np.uint8)
        bits = device.upload(masks).view(len(draws), size, 1) & device.upload(1 << np.arange(8, dtype=np.uint8))
        out.masked_fill_(bits.flatten(1)[:, : out.shape[1]] == 0, -math.inf)
    return out


def _scores(device: Device, logits: Tensor, token_ids: Tensor, draws: list[SamplingRow]) -> list[Tensor]:
    """The fields of `Score`. Logits of 16 bits often tie, so each is ranked by a key that ends with its id."""
    bits, vocab = (logits + 0.0).view(torch.int32), logits.shape[1]  # the sum turns -0 into 0
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() * vocab - torch.arange(vocab, device=logits.device)
    count = max(len(draw.scored_token_ids) or draw.logprobs or 0 for draw in draws)
    logprobs, chosen, top = logits.log_softmax(1), token_ids.long()[:, None], keys.topk(count).indices
    if any(draw.scored_token_ids for draw in draws):
        padded = [[*draw.scored_token_ids, *[-1] * (count - len(draw.scored_token_ids))] for draw in draws]
        asked = device.upload(np.array(padded, np.int64))
        top = torch.where(asked < 0, top, asked)
    return [logprobs.gather(1, chosen)[:, 0], (keys >= keys.gather(1, chosen)).sum(1), top, logprobs.gather(1, top)]
