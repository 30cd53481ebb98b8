from array import array

import numpy as np
import pytest
import torch
import transformers

from outlast.backends.protocol import SamplingFailure, SamplingRow
from outlast.common.ipc.sequence_params import Sampling

VOCAB = 1003
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32) * 3
BEST = np.argsort(-LOGITS).tolist()


def sample(rig, rows, logits=LOGITS):
    return rig.backend.sample(rig.array([logits] * len(rows)), rows)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 1.5, "min_p": 0.01, "top_k": 40, "top_p": 0.7},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1, "repetition_penalty": 1.7},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(native, plain, settings):
    history = [*BEST[:3], BEST[-1]]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(float(settings["temperature"])),
            transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
            transformers.TopKLogitsWarper(settings.get("top_k", VOCAB)),
            transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
        ]
    )
    expected = processors(torch.tensor([history]), torch.tensor(LOGITS)[None]).softmax(-1)[0].numpy()
    # With evenly spaced uniforms, each token's count is within one of its share.
    rows = [SamplingRow(Sampling(**settings), (at + 0.5) / 400, array("i", history), 4) for at in range(400)]
    for rig in (native(), plain):
        counts = np.bincount([token for token, _ in sample(rig, rows)], minlength=VOCAB)
        assert abs(counts - 400 * expected).max() <= 1.01
        assert not counts[expected == 0].any()


def test_a_mask_comes_before_top_k(native, plain):
    allowed = [BEST[20], BEST[30], VOCAB - 1]
    mask = np.packbits(np.isin(range(VOCAB), allowed), bitorder="little").tobytes()
    rows = [SamplingRow(Sampling(temperature=1e3, top_k=3), at / 9, mask=mask) for at in range(9)]
    for rig in (native(), plain):
        assert {token for token, _ in sample(rig, rows)} == set(allowed)


def test_frequency_and_presence_count_the_output_only(native, plain):
    logits = np.array([3, 2.9, 2.8, 0], np.float32)
    history = array("i", [2, 2, 2, 0, 0, 1])  # a prompt of three, then the output
    settings = Sampling(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={3: 1.0}, scores_adjusted=True)
    expected = torch.tensor([3 - 1.25, 2.9 - 0.75, 2.8, 1]).log_softmax(0)[[2, 1, 0, 3]]
    for rig in (native(), plain):
        [(token, score)] = sample(rig, [SamplingRow(settings, 0, history, 3, logprobs=4)], logits)
        assert (token, score.top_ids) == (2, [2, 1, 0, 3])
        np.testing.assert_allclose(score.top_logprobs, expected, atol=1e-6)


def test_scores_are_of_the_raw_logits(native, plain):
    settings = Sampling(temperature=0.5, allowed_token_ids=(BEST[9], BEST[2]))
    rows = [
        SamplingRow(settings, banned_token_ids=[BEST[2]], logprobs=5),
        SamplingRow(settings, logprobs=0, given_token_id=BEST[-1]),
    ]
    logprobs = torch.tensor(LOGITS).double().log_softmax(0).numpy()
    for rig in (native(), plain):
        (token, score), (_, given) = sample(rig, rows)
        assert (token, score.rank, score.top_ids, given.rank) == (BEST[9], 10, BEST[:5], VOCAB)
        got = [score.logprob, given.logprob, *score.top_logprobs]
        np.testing.assert_allclose(got, logprobs[[BEST[9], BEST[-1], *BEST[:5]]], atol=3e-6)


def test_ties_are_kept_by_top_k_and_ranked_by_id(native, plain):
    logits = np.array([1, 5, 5, 0, 5], np.float32)
    rows = [SamplingRow(Sampling(temperature=1, top_k=1), uniform, logprobs=2) for uniform in (0, 0.5, 1 - 2**-53)]
    for rig in (native(), plain):
        got = [(token, score.rank, score.top_ids) for token, score in sample(rig, rows, logits)]
        assert got == [(1, 1, [1, 2]), (2, 2, [1, 2]), (4, 3, [1, 2])]


@pytest.mark.parametrize("temperature", [1e-4, 1e-30, 5e-324])
def test_a_falling_temperature_approaches_greedy(native, plain, temperature):
    rows = [SamplingRow(Sampling(temperature=temperature), uniform) for uniform in (0, 0.5, 1 - 2**-53)]
    for rig in (native(), plain):
        assert sample(rig, rows) == [(BEST[0], None)] * 3


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_settings_still_sample_an_allowed_token(native, plain, penalty):
    allowed = (BEST[0], BEST[-1])
    settings = Sampling(temperature=1e300, repetition_penalty=penalty, allowed_token_ids=allowed, top_p=0.5)
    for rig in (native(), plain):
        assert sample(rig, [SamplingRow(settings, 0.7, array("i", allowed), 1)])[0][0] in allowed


def test_failures_are_reported_for_their_own_row(native, plain):
    logits = np.array([LOGITS] * 4)
    logits[0, -1], logits[1, 0] = np.nan, np.inf
    masked = SamplingRow(Sampling(allowed_token_ids=(5,)), banned_token_ids=[5])
    for rig in (native(), plain):
        got = rig.backend.sample(
            rig.array(logits), [SamplingRow(Sampling()), SamplingRow(Sampling()), masked, SamplingRow(Sampling())]
        )
        assert got == [*[SamplingFailure.NON_FINITE_LOGITS] * 2, SamplingFailure.NO_TOKEN_ALLOWED, (BEST[0], None)]


def test_chosen_tokens_are_scored_as_the_model_gave_them(native, plain):
    asked, expected = [BEST[500], BEST[0], VOCAB - 1], torch.tensor(LOGITS).double().log_softmax(0)
    row = SamplingRow(Sampling(allowed_token_ids=(7,), logit_bias={BEST[0]: 5.0}), logprobs=0, scored_token_ids=asked)
    for rig in (native(), plain):
        [(token, score)] = sample(rig, [row])
        assert (token, score.top_ids) == (7, asked)
        np.testing.assert_allclose(score.top_logprobs, expected[asked], atol=1e-5)
