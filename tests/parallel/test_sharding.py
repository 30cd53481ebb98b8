"""Sharded ranks against transformers in float32, and what each rank holds and reads."""

import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from outlast import EngineArgs, InvalidInputError
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.models.loading import checkpoint
from outlast.models.loading.dummy import reader_of
from outlast.models.loading.lora import identify_adapter
from outlast.models.loading.quantized import module
from outlast.models.loading.tensor_files import TensorReader
from outlast.models.registry import describe
from outlast.models.sharding.model import shard
from outlast.models.sharding.reader import ShardReader
from outlast.worker import startup
from tests.cuda.worker import answer
from tests.models import layer_kinds, qwen4
from tests.models import test_families as families
from tests.models.gguf import test_text_families as gguf_families
from tests.parallel.threads import ranks_as_threads
from tests.support import published, quantizers
from tests.support.adapters import save_adapter
from tests.support.checkpoints import reference_logprobs, reference_model, save_model
from tests.support.converter import convert
from tests.support.divergence import PROMPT, float32_error
from tests.support.encoders import TEXTS, InProcess, save_pooling_model
from tests.support.rig import new_progress

pytestmark = pytest.mark.slow

LIMIT = 1e-3
# Two KV heads and two key heads, or even one, so that four ranks outnumber them.
FOR_FOUR = {"hidden_size": 96, "num_attention_heads": 4}
CHANGES = {
    "linear_num_value_heads": {"linear_num_value_heads": 4},
    "mamba_n_heads": {"mamba_n_heads": 4},
    "kv_lora_rank": {"num_key_value_heads": 4},
    "partial_rotary_factor": {"hidden_size": 64},
}
SOURCES = {name: source for source in (families, layer_kinds, qwen4) for name in source.VARIANTS}
OFTEN = ("qwen3_next", "gpt_oss", "olmo3", "granitemoehybrid dense", "deepseek_v3")


def cases(names, often):
    return [pytest.param(name, marks=() if name in often else pytest.mark.exhaustive) for name in names]


def for_four(entries):
    changes = FOR_FOUR | {
        key: value for sign in entries.keys() & CHANGES.keys() for key, value in CHANGES[sign].items()
    }
    return changes | ({"num_key_value_heads": 4} if entries.get("num_key_value_heads") == 6 else {})


def error_of(model, reference, ranks):
    with ranks_as_threads():
        return float32_error(str(model), reference, tensor_parallel_size=ranks)


@pytest.mark.parametrize("variant", cases(SOURCES, OFTEN))
def test_each_family_matches_transformers(tmp_path, monkeypatch, variant):
    if (source := SOURCES[variant]) is qwen4:
        qwen4.break_ties_in_order(monkeypatch)
    reference = reference_model(source.save(tmp_path, variant, **for_four(source.VARIANTS[variant])))
    for ranks in (2, 4):
        assert error_of(tmp_path, reference, ranks) < LIMIT


# With two ranks, groups of 64 are whole in each share. With four, the heads' shares are half a group.
SHAPE = quantizers.SHAPE | {"num_attention_heads": 4}
FORMATS = {
    "GPTQ": ("llama with biases", partial(quantizers.as_gptq, sym=False)),
    "GPTQ in act-order": ("llama with biases", partial(quantizers.as_gptq, desc_act=True)),
    "GPTQ by channel": ("qwen3", partial(quantizers.as_gptq, group_size=-1)),
    "AWQ": ("qwen3", quantizers.as_awq),
    "FP8 in blocks": ("qwen3", quantizers.as_fp8),
    "NVFP4": ("qwen3", partial(quantizers.as_preset, name="NVFP4")),
    "FP8 experts": ("qwen3_moe", partial(quantizers.as_fp8, block=(64, 64), stacked=True)),
    "MXFP4 experts": ("gpt_oss", quantizers.as_mxfp4),
}


def save_quantized(folder, name):
    variant, quantize = FORMATS[name]
    sizes = {"moe_intermediate_size": 320} if variant == "qwen3_moe" else {}
    return quantize(families.save(folder, variant, **SHAPE | sizes))


@pytest.mark.parametrize("name", cases(FORMATS, ("GPTQ", "GPTQ in act-order")))
def test_each_format_matches_its_dequantized_reference(tmp_path, monkeypatch, name):
    monkeypatch.setattr(module, "_SLICE_ELEMENTS", 1)  # so that slices begin and end within a rank's rows
    reference = save_quantized(tmp_path, name)
    for ranks in (2, 4):
        assert error_of(tmp_path, reference, ranks) < LIMIT


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["llama with biases", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "gpt2"])
def test_gguf(tmp_path, variant):
    folder = gguf_families.save(tmp_path / "model", variant)
    assert error_of(convert(folder, tmp_path / "m.gguf", "Q8_0"), reference_model(folder), 2) < LIMIT


@pytest.mark.parametrize(
    "model_type", cases(["mpnet", "bert", "roberta", "nomic_bert", "modernbert", "gemma3_text", "qwen3"], ["mpnet"])
)
def test_pooling_matches_one_rank(tmp_path, model_type):
    folder = save_pooling_model(tmp_path, model_type, **FOR_FOUR)
    expected = InProcess(folder, "torch", runner="pooling").encode(TEXTS)
    with ranks_as_threads():
        got = InProcess(folder, "torch", runner="pooling", tensor_parallel_size=4).encode(TEXTS)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("variant", cases(["qwen3_5_text", "phi3", "llama with biases"], ["qwen3_5_text"]))
def test_lora(tmp_path, variant):
    """The three cut their fused matrices in different ways."""
    folder = families.save(tmp_path / "model", variant)
    targets = r".*(proj\w*|lm_head|embed_tokens)"
    request, adapted = save_adapter(tmp_path / "adapter", reference_model(folder), target_modules=targets)
    config = settings.resolve(EngineArgs(folder, enable_lora=True, backend="torch", tensor_parallel_size=2)).worker
    params = SequenceParams(
        prompt_length=20, max_length=21, logprobs=9, adapter=identify_adapter(Path(request.lora_path))
    )
    with ranks_as_threads():
        parts = startup.build(config, new_progress(), -1, -1, lambda share: None)
        [score] = [score for update in answer(parts, [Add(1, PROMPT[:20], params)]) for score in update.scores]
    expected = reference_logprobs(adapted, PROMPT[:20])[-1, score.top_ids]
    assert score.top_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def described(folder, **args):
    source = settings.resolve(EngineArgs(str(folder), **args), "torch").worker.model
    return source, describe(source)[1]


def published_config(folder, name):
    shutil.copy(published.config_files()[name], folder / "config.json")
    return folder


def test_a_rank_reads_only_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_STORED_SLICE_ELEMENTS", 1)
    source, whole = described(save_model(tmp_path, **FOR_FOUR))
    reader = reader_of(source, whole, lambda share: None, tensors := TensorReader())
    own = shard(whole, 3, 4, reader.segments)
    with mock.patch.object(tensors, "stored", wraps=tensors.stored) as stored:
        for matrix in (own.layers[0].attention.qkv, own.layers[0].mlp.up, own.embedding):
            stored.reset_mock()
            list(ShardReader(reader, own, lambda share: None).read_stored(matrix))
            assert sum(call.args[2] for call in stored.call_args_list) == matrix.outputs < matrix.whole.outputs


def test_ranks_can_read_through_one_descriptor(tiny):
    """They inherit it with one position, which another rank may move between a seek and a read."""
    tensor = described(tiny)[0].tensors["model.norm.weight"]
    with open(tensor.path, "rb", buffering=0) as shared:
        values = TensorReader({tensor.path: shared.fileno()}).stored(tensor)
        assert shared.tell() == 0
    assert (values == TensorReader().stored(tensor)).all()


@pytest.mark.parametrize(
    "name", cases(["meta-llama--Meta-Llama-3.1-70B", "openai--gpt-oss-20b"], ["openai--gpt-oss-20b"])
)
def test_the_ranks_of_a_published_model_hold_even_shares(tmp_path, name):
    source, whole = described(published_config(tmp_path, name), load_format="dummy")
    segments = reader_of(source, whole, lambda share: None).segments
    sizes = [sum(each.size for each in shard(whole, rank, 4, segments).layer_matrices()) for rank in range(4)]
    assert sizes == pytest.approx([sum(each.size for each in whole.layer_matrices()) / 4] * 4, rel=0.005)


def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tiny):
    with pytest.raises(InvalidInputError, match=r"size=4 .* has 6 attention heads\. These sizes do: 1, 2, 6\.$"):
        described(tiny, tensor_parallel_size=4)
    with pytest.raises(InvalidInputError, match="has 2 KV heads"):
        described(tiny, tensor_parallel_size=3)


def test_experts_in_act_order_are_refused(tmp_path):
    folder = families.save(tmp_path, "qwen3_moe", **SHAPE, moe_intermediate_size=128)
    settings_ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}
    with pytest.raises(InvalidInputError, match=r"act-order.* do: 1\.$"):
        described(folder, load_format="dummy", hf_overrides={"quantization_config": settings_}, tensor_parallel_size=2)
