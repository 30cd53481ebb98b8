"""Whole engines on the GPU's path, against transformers."""

import pytest
import torch

from benchmarks.accuracy import mean_kl
from outlast import LLM, SamplingParams
from tests.models import test_experts as experts
from tests.models import test_families as families
from tests.models import test_vision_families as vision
from tests.models.gguf.test_mixed_types import save_mixed
from tests.models.test_rotary import error_by_length
from tests.support.adapters import save_adapter
from tests.support.checkpoints import reference_logprobs, reference_model, save_model
from tests.support.divergence import FLOAT32_LIMIT, PROMPT, SCORED, divergence_of
from tests.support.quantizers import SHAPE, as_awq, as_gptq
from tests.support.vision import FAMILIES, save_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

ARGS = {"device": "cuda", "max_num_seqs": 4}
INTERPRETED = ("qwen3", "gemma2", "phi3 long", "gpt2", "qwen2_vl")  # the interpreter takes too long for all
INTERPRETED += ("qwen3_5_moe_text", "gemma4_text", "gpt_oss", "gemma4", "olmo3", "qwen3_next", "mistral3")
BRIEF = SamplingParams(**{name: getattr(SCORED, name) for name in ("logprobs", "prompt_logprobs")}, max_tokens=6)


def scored(folder, prompts=1, dtype="float32", lora_request=None, **args):
    """The prompt passes Gemma's window, in two chunks."""
    with LLM(folder, dtype=dtype, max_logprobs=-1, max_num_batched_tokens=32, max_model_len=64, **ARGS, **args) as llm:
        return llm.generate([PROMPT[:45]] * prompts, BRIEF, lora_request=lora_request, use_tqdm=False)


def needs_time(name, on_gpu):
    if name not in INTERPRETED and not on_gpu:
        pytest.skip("only on a GPU")


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=() if name == "gemma2" else pytest.mark.exhaustive) for name in families.VARIANTS],
)
def test_each_family_in_float32(tmp_path, variant, on_gpu):
    needs_time(variant, on_gpu)
    [result] = scored(families.save(tmp_path, variant))
    assert divergence_of(result, reference_model(tmp_path)) < 1e-8


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", families.VARIANTS)
def test_each_family_within_the_error_of_its_16_bit_type(tmp_path, variant, on_gpu):
    """The baseline is transformers in the same dtype. The interpreter has only float16."""
    needs_time(variant if variant == "qwen3" else None, on_gpu)
    dtype = "bfloat16" if on_gpu else "float16"
    [result], model = scored(families.save(tmp_path, variant), dtype=dtype), reference_model(tmp_path)
    error, ids = divergence_of(result, model), result.prompt_token_ids + result.outputs[0].token_ids[:-1]
    exact = reference_logprobs(model, ids).numpy()
    assert error < 2 * mean_kl(exact, reference_logprobs(model.to(getattr(torch, dtype)), ids).numpy())


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_vision_family(tmp_path, model_type, on_gpu):
    needs_time(model_type, on_gpu)
    folder = save_vision_model(tmp_path, model_type)
    for dtype, limit in [("float32", 1e-8), ("bfloat16", 3e-3)][: 1 + on_gpu]:
        assert vision.divergence(folder, model_type, dtype=dtype, **ARGS) < limit


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gptq", "mxfp4"])
def test_quantized_experts(tmp_path, name):
    reference = experts.FORMATS[name](tmp_path)
    assert divergence_of(*scored(tmp_path), reference) < 1e-8


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_gguf_file_that_mixes_block_types(tmp_path):
    folder, file = save_mixed(tmp_path, "llama 3.1")
    assert divergence_of(*scored(file), reference_model(folder)) < 1e-8


@pytest.mark.exhaustive
def test_an_answer_that_crosses_into_the_long_rotary_factors(tmp_path):
    [result] = scored(families.save(tmp_path, "phi3 long", original_max_position_embeddings=47))
    assert error_by_length(result, reference_model(tmp_path)) < FLOAT32_LIMIT


@pytest.mark.exhaustive
def test_awq(tmp_path):
    reference = as_awq(save_model(tmp_path, **SHAPE))
    assert divergence_of(*scored(tmp_path), reference) < 1e-8


@pytest.mark.exhaustive
def test_an_adapter_beside_its_base_in_mixed_gptq(tmp_path):
    mixed = {"+:.*k_proj": {"bits": 8, "group_size": 32}, "-:.*up_proj": {}, "+:.*o_proj": {"desc_act": True}}
    base = as_gptq(save_model(tmp_path, **SHAPE), dynamic=mixed)
    request, adapted = save_adapter(tmp_path / "lora", base, target_modules=r".*(_proj|embed_tokens)")
    results = scored(tmp_path, 2, lora_request=[request, None], enable_lora=True)
    assert max(map(divergence_of, results, (adapted, base))) < 1e-8


@pytest.mark.exhaustive
def test_floats_rounded_to_int8_as_they_load(tiny, reference):
    assert 1e-6 < divergence_of(*scored(tiny, quantization="int8"), reference) < 7e-3


@pytest.mark.exhaustive
def test_int4_costs_what_it_does_on_the_native_backend(tiny, reference):
    """Both backends round to the same integers."""
    with LLM(tiny, device="cpu", quantization="int4", max_logprobs=-1) as llm:
        native = divergence_of(*llm.generate([PROMPT[:45]], BRIEF, use_tqdm=False), reference)
    assert divergence_of(*scored(tiny, quantization="int4"), reference) == pytest.approx(native, rel=0.1)
