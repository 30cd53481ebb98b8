"""Samples a slice of logits on the device, without making the host wait for the device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.backends.cuda.kernels.sampling import NONE_ALLOWED, NOT_FINITE, KernelSettings, sample_tokens
from outlast.backends.protocol import Sampled, SamplingFailure, SamplingRow
from outlast.backends.torch.device import Device
from outlast.common.ipc.sequence_params import Score

_FAILURES = {NOT_FINITE: SamplingFailure.NON_FINITE_LOGITS, NONE_ALLOWED: SamplingFailure.NO_TOKEN_ALLOWED}
_LARGEST = 1e38
_SCORED_AT_ONCE = 32


def sample(device: Device, logits: Tensor, rows: list[SamplingRow], token_ids: Tensor) -> Iterator[Sampled]:
    """Launches the sampler, which also writes the tokens to `token_ids`, with 0 for a failure."""
    changed = [index for index, row in enumerate(rows) if _changes_logits(row)]
    adjusted = _adjusted(device, logits, changed, rows) if changed else logits.new_empty(1, dtype=torch.float32)
    places = {index: place for place, index in enumerate(changed)}
    settings = np.array([_kernel_settings(row, places.get(index, -1)) for index, row in enumerate(rows)], np.float64)
    chosen = torch.empty_like(token_ids)
    sample_tokens(logits, adjusted, device.upload(settings), chosen)
    torch.clamp(chosen, min=0, out=token_ids)

    scored = [index for index, row in enumerate(rows) if row.logprobs is not None]
    scores: list[Tensor] = []
    for start in range(0, len(scored), _SCORED_AT_ONCE):
        indices = scored[start : start + _SCORED_AT_ONCE]
        on_device = device.upload(np.array(indices))
        values = logits.index_select(0, on_device).float()
        for at, index in enumerate(indices):
            if rows[index].settings.scores_adjusted and index in places:
                values[at] = adjusted[places[index]]
        scores += _scores(device, values, token_ids.index_select(0, on_device), [rows[index] for index in indices])
    fetch = device.download(chosen, *scores)

    def read() -> Iterator[Sampled]:
        tokens, *columns = fetch()
        found = (each for at in range(0, len(columns), 4) for each in zip(*columns[at : at + 4], strict=True))
        for token_id, row in zip(tokens, rows, strict=True):
            score = None
            if row.logprobs is not None:
                count = len(row.scored_token_ids) or row.logprobs
                logprob, rank, top_ids, top_logprobs = next(found)
                score = Score(logprob, rank, top_ids[:count], top_logprobs[:count])
            yield _FAILURES.get(token_id) or (token_id, score)

    return read()


def _changes_logits(row: SamplingRow) -> bool:
    settings = row.settings
    is_limited = settings.allowed_token_ids or row.banned_token_ids or row.mask
    is_penalized = settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
    return bool(settings.logit_bias or is_limited or is_penalized)


def _kernel_settings(row: SamplingRow, adjusted_row: int) -> KernelSettings:
    settings = row.settings
    return KernelSettings(
        adjusted_row,
        -1 if row.given_token_id is None else row.given_token_id,
        settings.temperature and _within_float32(1 / settings.temperature),
        math.log(settings.min_p) if settings.min_p else -math.inf,
        settings.top_k,
        settings.top_p,
        row.uniform,
    )


def _within_float32(factor: float) -> float:
    return min(max(factor, 1e-37), _LARGEST)


def _adjusted(device: Device, logits: Tensor, indices: list[int], all_rows: list[SamplingRow]) -> Tensor:
    """Returns these rows' logits after bias, penalties and masks. A repeated token writes the same value twice."""
    out = logits.index_select(0, device.upload(np.array(indices))).float()
    flat, rows = out.view(-1), [all_rows[index] for index in indices]
    settings = [row.settings for row in rows]

    def places(token_ids: list[Sequence[int]]) -> Tensor | None:
        """Turns one list of token ids per row into indices into `flat`."""
        parts = [np.array(ids, np.int64) + index * out.shape[1] for index, ids in enumerate(token_ids) if len(ids)]
        return device.upload(np.concatenate(parts)) if parts else None

    def floats(values: list[float]) -> Tensor:
        return device.upload(np.array(values, np.float32))

    def of_row(values: list[Any], at: Tensor) -> Tensor:
        return floats(values)[at // out.shape[1]]

    if (at := places([list(each.logit_bias) for each in settings])) is not None:
        flat.index_add_(0, at, floats([bias for each in settings for bias in each.logit_bias.values()]))
    if (at := places([row.history if row.settings.repetition_penalty != 1 else () for row in rows])) is not None:
        seen, penalty = flat[at], of_row([_within_float32(each.repetition_penalty) for each in settings], at)
        flat.scatter_(0, at, torch.where(seen > 0, seen / penalty, seen * penalty).clamp(-_LARGEST, _LARGEST))
    counts = [each.frequency_penalty or each.presence_penalty for each in settings]
    outputs = [row.history[row.prompt_length :] if wanted else () for row, wanted in zip(rows, counts, strict=True)]
    if (at := places(outputs)) is not None:
        flat.scatter_(0, at, flat[at] - of_row([each.presence_penalty for each in settings], at))
        flat.index_add_(0, at, of_row([-each.frequency_penalty for each in settings], at))
    if (at := places([each.allowed_token_ids for each in settings])) is not None:
        kept = flat[at]
        out.masked_fill_(floats([bool(each.allowed_token_ids) for each in settings])[:, None] > 0, -math.inf)
        flat.scatter_(0, at, kept)
    if (at := places([row.banned_token_ids for row in rows])) is not None:
        flat.scatter_(0, at, -math.inf)
    if size := max(len(row.mask or b"") for row in rows):
        masks = np.frombuffer(bytearray().join(row.mask or b"\xff" * size for row in rows), np.uint8)
        bits = device.upload(masks).view(len(rows), size, 1) & device.upload(1 << np.arange(8, dtype=np.uint8))
        out.masked_fill_(bits.flatten(1)[:, : out.shape[1]] == 0, -math.inf)
    return out


def _scores(device: Device, logits: Tensor, token_ids: Tensor, rows: list[SamplingRow]) -> list[Tensor]:
    """Returns the fields of `Score`. 16-bit logits often tie, so the ranking breaks ties by token id."""
    bits, vocab = (logits + 0.0).view(torch.int32), logits.shape[1]  # the sum turns -0 into 0
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() * vocab - torch.arange(vocab, device=logits.device)
    count = max(len(row.scored_token_ids) or row.logprobs or 0 for row in rows)
    logprobs, chosen, top = logits.log_softmax(1), token_ids.long()[:, None], keys.topk(count).indices
    if any(row.scored_token_ids for row in rows):
        padded = [[*row.scored_token_ids, *[-1] * (count - len(row.scored_token_ids))] for row in rows]
        asked = device.upload(np.array(padded, np.int64))
        top = torch.where(asked < 0, top, asked)
    return [logprobs.gather(1, chosen)[:, 0], (keys >= keys.gather(1, chosen)).sum(1), top, logprobs.gather(1, top)]
