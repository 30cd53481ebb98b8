"""Sampling in plain PyTorch, one row at a time and in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from outlast.backends.protocol import Sampled, SamplingFailure, SamplingRow
from outlast.common.ipc.sequence_params import Sampling, Score

_LARGEST = torch.finfo(torch.float32).max


def sample_row(logits: Tensor, row: SamplingRow) -> Sampled:
    if not logits.isfinite().all():
        return SamplingFailure.NON_FINITE_LOGITS
    token_id = row.given_token_id
    if token_id is None:
        adjusted = _adjust(logits.to(torch.float64, copy=True), row)
        if adjusted.max() == -math.inf:
            return SamplingFailure.NO_TOKEN_ALLOWED
        token_id = _sample_token(adjusted, row.settings, row.uniform)
        if row.settings.scores_adjusted:
            logits = adjusted
    return token_id, None if row.logprobs is None else _score(logits, token_id, row)


def _adjust(logits: Tensor, row: SamplingRow) -> Tensor:
    settings = row.settings
    logits[list(settings.logit_bias)] += logits.new_tensor(list(settings.logit_bias.values()))

    history = torch.tensor(list(row.history), dtype=torch.long)
    seen, penalty = logits[history], settings.repetition_penalty
    logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty).clamp(-_LARGEST, _LARGEST)
    counts = history[row.prompt_length :].bincount(minlength=len(logits))
    logits -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)

    allowed = torch.full_like(logits, not settings.allowed_token_ids, dtype=torch.bool)
    allowed[list(settings.allowed_token_ids)] = True
    allowed[list(row.banned_token_ids)] = False
    if row.mask:
        allowed &= torch.from_numpy(np.unpackbits(np.frombuffer(row.mask, np.uint8), None, len(logits), "little")) > 0
    return logits.masked_fill(~allowed, -math.inf)


def _sample_token(logits: Tensor, settings: Sampling, uniform: float) -> int:
    if settings.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / settings.temperature).exp()
    weights[weights < settings.min_p] = 0
    if 0 < settings.top_k < len(logits):
        weights[logits < logits.topk(settings.top_k).values[-1]] = 0
    if settings.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, settings.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, uniform * mass[-1], right=True))


def _score(logits: Tensor, token_id: int, row: SamplingRow) -> Score:
    logprobs = logits.float().log_softmax(0)
    order = logits.argsort(descending=True, stable=True)
    rank = int((order == token_id).nonzero()) + 1
    top = list(row.scored_token_ids) or order[: row.logprobs].tolist()
    return Score(float(logprobs[token_id]), rank, top, logprobs[top].tolist())
