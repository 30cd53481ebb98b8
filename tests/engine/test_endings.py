"""How an answer ends, and what its text holds."""

import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast import RequestOutputKind, SamplingParams
from tests.support import collect
from tests.support.checkpoints import EOS, IM_END


@pytest.fixture
def only(llm):
    """The answer of a request that can sample one token alone."""

    def run(token_id, **fields):
        params = SamplingParams(**{"logit_bias": {token_id: 100}, "max_tokens": 3} | fields)
        output = llm.generate("A", params, use_tqdm=False)[0].outputs[0]
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    return run


def test_tokens_that_end_an_answer(only, llm):
    x = llm.get_tokenizer().convert_tokens_to_ids("x")
    assert only(EOS) == only(EOS, max_tokens=1) == only(EOS, skip_special_tokens=False) == ("", 1, "stop", None)
    assert only(EOS, ignore_eos=True) == ("", 3, "length", None)
    assert only(EOS, ignore_eos=True, skip_special_tokens=False) == ("</s>" * 3, 3, "length", None)
    assert only(EOS, min_tokens=2)[1:] == (3, "stop", None)
    assert only(IM_END, stop_token_ids=[IM_END, None], ignore_eos=True) == ("", 1, "stop", IM_END)
    assert only(x, stop_token_ids=[x]) == ("", 1, "stop", x)
    assert only(x, stop_token_ids=[x], include_stop_str_in_output=True) == ("x", 1, "stop", x)


def test_strings_that_end_an_answer(only, llm):
    the = llm.get_tokenizer().convert_tokens_to_ids("Ġthe")
    assert only(the, stop="h") == (" t", 1, "stop", "h")
    assert only(the, stop=["the t", "e "]) == (" th", 2, "stop", "e ")
    assert only(the, stop="e t", include_stop_str_in_output=True) == (" the t", 2, "stop", "e t")
    assert only(the, stop="h", min_tokens=2) == (" the the t", 3, "stop", "h")
    assert only(the, stop="the end") == (" the the the", 3, "length", None)
    assert only(IM_END, stop="<|im_end|>") == ("", 3, "length", None)
    assert only(IM_END, stop="<|im_end|>", skip_special_tokens=False) == ("", 1, "stop", "<|im_end|>")
    assert only(the, detokenize=False) == ("", 3, "length", None)


def test_the_context_ends_an_answer(llm):
    results = llm.generate([[5] * 2040, [5] * 2048], SamplingParams(max_tokens=10**30, ignore_eos=True), use_tqdm=False)
    assert [(len(r.outputs[0].token_ids), r.outputs[0].finish_reason) for r in results] == [
        (8, "length"),
        (1, "length"),
    ]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.lists(st.text("aeht ", min_size=1, max_size=3), max_size=3), st.integers(1, 3))
def test_every_output_kind_gives_the_same_answer(engine, seed, stops, n):
    def run(kind):
        params = SamplingParams(seed=seed, stop=stops, n=n, max_tokens=25, logprobs=1, output_kind=kind)
        return asyncio.run(collect(engine.generate("The river", params, "kinds")))

    cumulative, deltas, [final] = map(run, RequestOutputKind)
    assert cumulative[-1].outputs == final.outputs
    assert [output.finished for output in cumulative] == [False] * (len(cumulative) - 1) + [True]
    for choice in final.outputs:
        texts = ["", *(output.outputs[choice.index].text for output in cumulative)]
        assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts))
        assert texts[-2] == choice.text
        parts = [part for output in deltas for part in output.outputs if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [position for part in parts for position in part.logprobs] == choice.logprobs
        assert engine.tokenizer.decode(choice.token_ids, skip_special_tokens=True).startswith(choice.text)
