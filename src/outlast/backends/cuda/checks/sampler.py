"""Compares the sampling kernel with the plain sampler, at the model's vocabulary size."""

import dataclasses
import random
from array import array

import numpy as np
import torch
from torch import Tensor

from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.sampling import sample
from outlast.backends.protocol import Sampled, SamplingFailure, SamplingRow
from outlast.backends.torch.sampling import sample_row
from outlast.common.ipc.sequence_params import Sampling

_LOGPROB_LIMIT = 1e-3
_MARGIN = 1e-4  # of probability, far more than float32 loses in its sums


def check_sampler(gpu: Gpu, parts: Parts, vocab: int, dtype: torch.dtype) -> None:
    rng, settings = random.Random(0), _settings(vocab)
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 5, (2 * len(settings) + 1, vocab))).to(dtype)
    likely = logits.float().topk(min(vocab, 2)).indices.tolist()
    rows = [
        SamplingRow(each, history=array("i", history), logprobs=min(vocab, 2))
        for each, history in zip(2 * settings, likely, strict=False)
    ]
    rows[-1].mask = b"\x55" * (vocab // 8 + 1)
    for values, row in zip(logits, rows, strict=False):
        row.uniform = _clear_draw(values, row, rng)
    rows.append(SamplingRow(Sampling()))
    logits[-1, -1] = torch.nan
    expected = list(map(sample_row, logits, rows))
    with parts.trying("sample"):
        token_ids = torch.zeros(len(rows), dtype=torch.int32, device=gpu.place)
        for pair in zip(sample(gpu, logits.to(gpu.place), rows, token_ids), expected, strict=True):
            parts.judge("sample", _error(*pair), _LOGPROB_LIMIT)


def _clear_draw(logits: Tensor, row: SamplingRow, rng: random.Random) -> float:
    """A random number so far from the border between two tokens that rounding cannot move it across."""
    while True:
        uniform = rng.uniform(_MARGIN, 1 - _MARGIN)
        below, above = (dataclasses.replace(row, uniform=uniform + by, logprobs=None) for by in (-_MARGIN, _MARGIN))
        if not row.settings.temperature or sample_row(logits, below) == sample_row(logits, above):
            return uniform


def _settings(vocab: int) -> list[Sampling]:
    return [
        Sampling(),
        Sampling(temperature=1),
        Sampling(temperature=0.7, top_k=20),
        Sampling(temperature=1, top_p=0.9),
        Sampling(temperature=1, min_p=0.05),
        Sampling(temperature=1, repetition_penalty=2, frequency_penalty=1, logit_bias={vocab - 1: 15}),
    ]


def _error(got: Sampled, expected: Sampled) -> float:
    if isinstance(got, SamplingFailure) or isinstance(expected, SamplingFailure):
        return float(got != expected)
    (token_id, score), (expected_id, expected_score) = got, expected
    if not (score and expected_score and token_id == expected_id and score.top_ids == expected_score.top_ids):
        return 1.0
    return abs(score.logprob - expected_score.logprob)
