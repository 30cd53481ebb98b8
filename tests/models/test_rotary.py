"""RoPE scaling against transformers, above all where it depends on a sequence's length."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outlast import LLM, SamplingParams
from outlast.models.config import Config, overridden
from outlast.models.layers.rotary import rotary_of
from tests.models import test_families as families
from tests.support import answer, published
from tests.support.checkpoints import reference_model
from tests.support.divergence import CHUNKED, FLOAT32_LIMIT, PROMPT, SCORED, largest_error

pytestmark = pytest.mark.slow

SHORT = families.VARIANTS["phi3 long"]["original_max_position_embeddings"]
# The answers stay short, end on the last short token, cross, cross at once, and are long from the start.
PROMPTS = [PROMPT[:length] for length in (40, SHORT - 19, SHORT - 10, SHORT, SHORT + 1)]


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("phi"), "phi3 long")


def error_by_length(result, model):
    """transformers scores a prompt in one pass, and each new token by the factors of the sequence so far."""
    short = model.config.original_max_position_embeddings

    def run(input_ids):
        logits = model(input_ids=input_ids).logits
        if len(result.prompt_token_ids) <= short:
            logits[:, :short] = model(input_ids=input_ids[:, :short]).logits
        return SimpleNamespace(logits=logits)

    return largest_error(result, run)


@pytest.mark.parametrize(("backend", "limit"), [("native", 0.1), ("torch", FLOAT32_LIMIT)])
def test_longrope_takes_the_factors_of_each_sequences_length(phi, backend, limit):
    with LLM(phi, backend=backend, num_threads=1, **CHUNKED) as llm:
        results = llm.generate(PROMPTS, SCORED, use_tqdm=False)
    model = reference_model(phi)
    assert max(error_by_length(result, model) for result in results) < limit


def test_longrope_gives_the_same_bits_with_a_shared_prefix_draft_tokens_and_deaths(phi, faults):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=2)
    repeating = SamplingParams(max_tokens=20, allowed_token_ids=[7], logprobs=2)
    jobs = [*((prompt, params) for prompt in PROMPTS), *(([7] * (SHORT - gap), repeating) for gap in (1, 5, 9))]

    def one_by_one(llm):
        return [answer(*llm.generate([prompt], each, use_tqdm=False)) for prompt, each in jobs]

    with LLM(phi, enable_prefix_caching=False, speculation=False) as llm:
        alone = one_by_one(llm)
    with LLM(phi) as llm:
        assert one_by_one(llm) == alone
        assert llm.stats().accepted_tokens
        for position in (SHORT - 1, SHORT, SHORT + 1):
            faults.add("SIGKILL", position=position)
        assert list(map(answer, llm.generate(*map(list, zip(*jobs, strict=True)), use_tqdm=False))) == alone
        assert llm.stats().restarts["killed"] == 3


def test_dynamic_scaling_is_refused_where_it_would_begin(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ValueError, match=r"past 2048 tokens.*dynamic RoPE scaling"):
        LLM(tiny, rope_scaling={"rope_type": "dynamic", "factor": 2.0}, max_model_len=2049)


def test_published_configs_get_the_frequencies_of_transformers_at_any_length():
    kinds = set()
    for path in published.model_configs().glob("*_config.json"):
        saved = json.loads(path.read_text())
        if saved.get("model_type") not in ("llama", "gpt_oss", "qwen3") or not saved.get("rope_scaling"):
            continue
        theirs, config = AutoConfig.for_model(**saved), Config(overridden(saved, {}))
        kinds.add(kind := saved["rope_scaling"]["rope_type"])
        for length in (10, theirs.max_position_embeddings):
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](theirs, "cpu", seq_len=length)
            ours = rotary_of(config, theirs.head_dim, length)
            assert ours.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
            assert (ours.amplitude, ours.short_context) == (pytest.approx(amplitude), 0)
    assert kinds >= {"llama3", "yarn"}
