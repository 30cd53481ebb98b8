"""Faults while steps overlap. In float32 a greedy answer is the same in any batch, so streams can be compared."""

import pytest

from outlast import EngineGenerateError, SamplingParams
from tests.support import run_all

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
JOBS = [
    (list(range(100, 130)), SamplingParams(**GREEDY)),
    ([8, 9], SamplingParams(repetition_penalty=1.3, frequency_penalty=1, bad_words=["the"], **GREEDY)),
]


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


@pytest.fixture
def expected(engine):
    return tokens(run_all(engine, JOBS))


@pytest.fixture
def start(new_engine, faults, refuse):
    return lambda: new_engine(device="cuda", dtype="float32", max_num_seqs=4, max_model_len=48, stall_timeout=10)


@pytest.mark.parametrize(
    ("action", "cause"),
    [("SIGKILL", "killed"), ("device assert", "crashed"), ("spin", "stalled"), ("too large", "out_of_memory")],
)
def test_streams_continue(expected, start, faults, on_gpu, action, cause):
    if action != "SIGKILL" and not on_gpu:
        pytest.skip("only on a GPU")
    engine = start()
    faults.add(action, position=35)
    assert tokens(run_all(engine, JOBS)) == expected
    assert {name: count for name, count in engine.stats().restarts.items() if count} == {cause: 1}


@pytest.mark.exhaustive
def test_a_request_that_always_faults_fails_alone(expected, start, faults, on_gpu):
    engine = start()
    faults.add("device assert" if on_gpu else "raise", token=450, position=5, times=100)
    *others, poisoned = run_all(engine, [*JOBS, ([450, 451], SamplingParams(**GREEDY))])
    assert isinstance(poisoned, EngineGenerateError)
    assert tokens(others) == expected
