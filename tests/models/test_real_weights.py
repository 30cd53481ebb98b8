import pytest

from benchmarks.accuracy import mean_kl, native_logits, reference_logits
from outlast import EngineArgs
from outlast.api.args import DEFAULT_MODEL
from tests.support import PROSE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    return reference_logits(DEFAULT_MODEL, PROSE)


@pytest.mark.parametrize(("quantization", "limit"), [(None, 1e-4), ("int8", 7e-3)])
def test_the_default_model_is_close_to_float32(expected, quantization, limit):
    token_ids, logits = expected
    assert mean_kl(logits, native_logits(token_ids, EngineArgs(quantization=quantization))) < limit


@pytest.mark.exhaustive
def test_gpt2_is_close_to_float32():
    token_ids, logits = reference_logits("openai-community/gpt2", PROSE)
    assert mean_kl(logits, native_logits(token_ids, EngineArgs("openai-community/gpt2"))) < 2e-4
