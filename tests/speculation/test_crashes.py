"""A crash in drafting fails no innocent request, and one in a grammar fails only its own."""

import pytest

from outlast import LLM, EngineGenerateError, SamplingParams, StructuredOutputsParams
from tests.speculation.test_same_answers import FREE
from tests.support import answer, run_all

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("at", ["guess", "drafts"])
def test_a_request_whose_drafts_always_crash_is_answered_without_them(tiny, llm, eager, at):
    eager.add("raise", at=at, times=9)
    with LLM(tiny, draft_model=tiny) as drafting:
        got, expected = (answer(each.generate("The ferry", FREE, use_tqdm=False)[0]) for each in (drafting, llm))
    assert (got, eager.fired) == (expected, 1)


def test_a_grammar_that_crashes_is_traced_to_its_request(engine, new_engine, faults):
    constrained = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-z]{9}"))
    faults.add("raise", at="grammar", times=9)
    failure, innocent = run_all(new_engine(), [([5], constrained), ([6], FREE)])
    assert isinstance(failure, EngineGenerateError)
    assert answer(innocent) == answer(run_all(engine, [([6], FREE)])[0])
