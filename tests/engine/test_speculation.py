from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast import LLM, SamplingParams
from outlast.worker.scheduling.drafts import propose_ngram
from tests.support import answer
from tests.support.checkpoints import save_model

FEW = {"allowed_token_ids": [40, 41, 42], "max_tokens": 120, "logprobs": 2}  # so that the text repeats itself
PARAMS = [
    SamplingParams(temperature=0, **FEW),
    SamplingParams(seed=1, top_p=0.9, n=2, **FEW),
    SamplingParams(seed=2, frequency_penalty=0.05, repetition_penalty=1.1, prompt_logprobs=1, **FEW),
    SamplingParams(seed=3, min_tokens=70, stop_token_ids=[42], **FEW),
]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 7))
def test_a_draft_continues_the_latest_of_the_longest_matches(tokens, most):
    matches = [
        (length, end)
        for length in range(2, most + 2)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(1, 0))
    assert propose_ngram(array("i", tokens), most) == (tokens[end:] * most)[: length - 1]


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_answers_are_the_same_with_it_and_without(tiny, tmp_path, model_type):
    folder = tiny if model_type == "llama" else save_model(tmp_path, model_type, sliding_window=20)
    answers, stats = [], []
    for speculation in (False, True):
        with LLM(folder, speculation=speculation) as llm:
            alone = [llm.generate("The ferry", params, use_tqdm=False)[0] for params in PARAMS]
            together = llm.generate(["The ferry"] * len(PARAMS), PARAMS, use_tqdm=False)
            answers.append(list(map(answer, alone + together)))
            stats.append(llm.stats())
    assert answers[0] == answers[1]
    assert stats[0].drafted_tokens == 0
    assert 100 < stats[1].accepted_tokens < stats[1].drafted_tokens
