import pytest

from benchmarks.accuracy import mean_kl, native_logits, reference_logits
from outlast import EngineArgs
from outlast.api.args import DEFAULT_MODEL
from tests.support import PROSE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    return reference_logits(DEFAULT_MODEL, [PROSE])


@pytest.mark.parametrize(
    ("args", "limit"),
    [
        ({}, 1e-4),
        ({"quantization": "int8"}, 7e-3),
        pytest.param({"quantization": "int4"}, 0.09, marks=pytest.mark.exhaustive),
        pytest.param({"kv_cache_dtype": "int8"}, 1e-3, marks=pytest.mark.exhaustive),
    ],
)
def test_the_default_model_is_close_to_float32(expected, args, limit):
    prompts, logits = expected
    assert mean_kl(logits, native_logits(prompts, EngineArgs(**args))) < limit


@pytest.mark.exhaustive
def test_gpt2_is_close_to_float32():
    prompts, logits = reference_logits("openai-community/gpt2", [PROSE])
    assert mean_kl(logits, native_logits(prompts, EngineArgs("openai-community/gpt2"))) < 2e-4
    assert mean_kl(logits, native_logits(prompts, EngineArgs("openai-community/gpt2", quantization="int4"))) < 0.09
