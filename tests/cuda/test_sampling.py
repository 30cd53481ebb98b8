"""The sampler on the device against the plain one, which is tested against transformers."""

import random
from array import array

import numpy as np
import pytest

from outlast.backends.protocol import SamplingFailure, SamplingRow
from outlast.common.ipc.sequence_params import Sampling

pytestmark = pytest.mark.slow


def random_row(rng, likely, vocab):
    def sometimes(*choices, otherwise):
        return rng.choice(choices) if rng.random() < 0.35 else otherwise

    settings = Sampling(
        temperature=rng.choice([0, 1e-30, 0.5, 1, 2]),
        top_k=sometimes(1, 7, 500, 10**6, otherwise=0),
        top_p=sometimes(1e-9, 0.5, 0.95, otherwise=1),
        min_p=sometimes(0.01, 0.3, 1, otherwise=0),
        repetition_penalty=sometimes(0.5, 2, otherwise=1),
        frequency_penalty=sometimes(-0.5, 1, otherwise=0),
        presence_penalty=sometimes(0.25, otherwise=0),
        allowed_token_ids=sometimes(tuple(rng.sample(likely, 5)), otherwise=()),
        logit_bias=sometimes(dict.fromkeys(rng.sample(likely, 3), 2.0), otherwise={}),
    )
    if rng.random() < 0.1:
        return SamplingRow(Sampling(), logprobs=2, given_token_id=rng.choice(likely))
    history, banned = array("i", rng.choices(likely, k=12)), sometimes(rng.sample(likely, 2), otherwise=[])
    mask = None if settings.allowed_token_ids else sometimes(rng.randbytes(vocab // 8 + 5), otherwise=None)
    top = sometimes(0, 5, otherwise=None)
    scored = rng.sample(range(vocab), rng.choice([0, 2, 9])) if top == 0 else ()
    return SamplingRow(settings, rng.random(), history, 5, banned, top, mask=mask, scored_token_ids=scored)


@pytest.mark.parametrize("vocab", [1003, 20011])
def test_the_same_uniforms_sample_the_same_tokens(triton_rig, plain, dtype, vocab):
    """The logits are sixteenths, which every dtype holds exactly, and many of them tie."""
    rng, logits = random.Random(0), np.round(np.random.default_rng(0).normal(size=(120, vocab)) * 32) / 16
    rows = [random_row(rng, np.argsort(-row)[:10].tolist(), vocab) for row in logits]
    for got, expected in zip(triton_rig(dtype).sample(logits, rows), plain.sample(logits, rows), strict=True):
        (token, score), (expected_token, expected_score) = got, expected
        assert (token, bool(score)) == (expected_token, bool(expected_score))
        if score:
            assert (score.rank, score.top_ids) == (expected_score.rank, expected_score.top_ids)
            logprobs = ([each.logprob, *each.top_logprobs] for each in (score, expected_score))
            np.testing.assert_allclose(*logprobs, atol=1e-5)


def test_scores_can_follow_the_adjustments(triton_rig):
    settings = Sampling(logit_bias={3: 9.0}, allowed_token_ids=(1, 3), scores_adjusted=True)
    [(token, score)] = triton_rig().sample([[5, 9, 5, 0]], [SamplingRow(settings, logprobs=2)])
    assert (token, score.top_ids, score.top_logprobs) == (1, [1, 3], pytest.approx([np.log(0.5)] * 2))


def test_extreme_settings_still_sample_an_allowed_token(triton_rig):
    rows = [
        SamplingRow(
            Sampling(temperature, 1, 0.5, 1e-300, penalty, allowed_token_ids=(1, 3)), uniform, array("i", [1, 3]), 1
        )
        for temperature in (5e-324, 1e300)
        for penalty in (1e-300, 1e300)
        for uniform in (0, 1 - 2**-53)
    ]
    assert {token for token, _ in triton_rig().sample([[9, 4, 9, -4]] * len(rows), rows)} <= {1, 3}


def test_failures_are_reported_for_their_own_row(triton_rig):
    logits = [[0, 1, np.nan], [np.inf, 1, 2], [0, 1, 2], [0, 1, 2]]
    masked = SamplingRow(Sampling(allowed_token_ids=(1,)), banned_token_ids=[1])
    rows = [SamplingRow(Sampling(temperature=1, top_p=0.5), logprobs=1), masked, masked, SamplingRow(Sampling())]
    expected = [*[SamplingFailure.NON_FINITE_LOGITS] * 2, SamplingFailure.NO_TOKEN_ALLOWED, (2, None)]
    assert triton_rig().sample(logits, rows) == expected
