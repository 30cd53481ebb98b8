import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.accuracy import mean_kl
from outlast import LLM, SamplingParams
from tests.support.checkpoints import VOCAB_SIZE, reference_logprobs, reference_model, save_llama

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "tied, sharded": {"tie_word_embeddings": True, "max_shard_size": "100KB", "dtype": torch.float16},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64}, "rope_theta": 5e5},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "num_key_value_heads": 6},
}


def divergence(folder, model=None, **args):
    """From transformers in float32, over a chunked prefill and then decode."""
    prompt = np.random.default_rng(0).integers(0, VOCAB_SIZE, 290).tolist()
    params = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False)
    with LLM(folder, max_logprobs=-1, max_num_batched_tokens=100, **args) as llm:
        [result] = llm.generate([prompt], params, use_tqdm=False)
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    got = np.array([[position[token].logprob for token in range(VOCAB_SIZE)] for position in positions])
    expected = reference_logprobs(model or reference_model(folder), prompt + result.outputs[0].token_ids[:-1])
    return mean_kl(expected.numpy(), got)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    assert divergence(save_llama(tmp_path, **VARIANTS[variant])) < 1e-5


@pytest.mark.slow
def test_int8_is_close(tiny):
    assert 1e-5 < divergence(tiny, quantization="int8") < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float32, 0, 1e-10), ("bfloat16", 1e-6, 2e-3)])
def test_the_torch_backend_keeps_to_its_dtype(tiny, dtype, low, high):
    """A float16 cache alone would put float32 past 1e-8."""
    assert low <= divergence(tiny, backend="torch", dtype=dtype) < high


@pytest.mark.slow
def test_rope_can_be_overridden_in_the_older_spelling(tiny, tmp_path):
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 500.0}
    assert divergence(tiny, reference_model(save_llama(tmp_path, **rope)), **rope) < 1e-5


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


@pytest.mark.slow
def test_a_real_head_is_used_although_the_config_says_tied(copy, reference):
    edit_config(copy, tie_word_embeddings=True)
    assert divergence(copy, reference) < 1e-5


DAMAGE = {
    "lacks tensors.*model.norm.weight": lambda folder: edit_tensors(folder, {"model.norm.weight": None}),
    "unexpected tensors.*extra": lambda folder: edit_tensors(folder, {"extra": torch.ones(1)}),
    r"shape \[200, 102\]": lambda folder: edit_config(folder, intermediate_size=200),
    "vocab_size in config.json must be an integer": lambda folder: edit_config(folder, vocab_size=None),
    "weights are damaged": lambda folder: edit_tensors(folder, {"model.norm.weight": torch.full([102], torch.nan)}),
    "'mamba', which Outlast does not support": lambda folder: edit_config(folder, model_type="mamba"),
    "checkpoint is quantized": lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}),
    "cannot be read as safetensors": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs"
    ),
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "config.json cannot be read": lambda folder: (folder / "config.json").write_text("{"),
    "tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.slow
def test_a_damaged_model_is_refused_with_the_cause(copy, message):
    DAMAGE[message](copy)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


def test_an_unknown_model_is_named():
    with pytest.raises(ValueError, match="'/no/such/model' is not a folder"):
        LLM("/no/such/model")


def test_a_sparse_config_gets_the_defaults_of_transformers(tmp_path):
    folder = Path(save_llama(tmp_path, hidden_size=108, head_dim=18, num_key_value_heads=6))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = json.loads((folder / "config.json").read_text())
    kept = {name: config[name] for name in ("model_type", "max_position_embeddings", *sizes)}
    (folder / "config.json").write_text(json.dumps(kept))
    assert divergence(folder) < 1e-5
