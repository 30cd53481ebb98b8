import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from outlast import LLM
from outlast.common import machine
from outlast.engine.executors import local_worker
from tests.models import test_families as families
from tests.support.checkpoints import edit_config, edit_tensors, reference_model, save_model
from tests.support.divergence import divergence


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.mark.slow
def test_a_real_head_is_used_although_the_config_says_tied(copy, reference):
    edit_config(copy, tie_word_embeddings=True)
    assert divergence(copy, reference) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "gpt2", "gemma4_text"])
def test_a_tied_embedding_that_is_stored_as_the_head(tmp_path, variant):
    reference = reference_model(families.save(tmp_path, variant))
    name = "transformer.wte.weight" if variant == "gpt2" else "model.embed_tokens.weight"
    edit_tensors(tmp_path, {name: None, "lm_head.weight": reference.lm_head.weight})
    assert divergence(tmp_path, reference) < 2e-5


def quantized_as(**settings):
    return lambda folder: edit_config(folder, quantization_config=settings)


FP6 = {"group_0": {"weights": {"num_bits": 6, "type": "float"}}}
PRESET = {"W4A16": ["Linear"]}
LFS = "version https://git-lfs.github.com/spec/v1\n"
DAMAGE = {
    "lacks tensors.*model.norm.weight": lambda folder: edit_tensors(folder, {"model.norm.weight": None}),
    "lacks tensors.*lm_head": lambda folder: edit_tensors(folder, {"lm_head.weight": None}),
    "lacks tensors.*embed_tokens": lambda folder: edit_tensors(folder, {"model.embed_tokens.weight": None}),
    "unexpected tensors.*extra": lambda folder: edit_tensors(folder, {"extra": torch.ones(1)}),
    r"shape \[102, 200\]": lambda folder: edit_config(folder, intermediate_size=200),
    "vocab_size in config.json must be an integer": lambda folder: edit_config(folder, vocab_size=None),
    "head_dim in config.json must be between 1 and 512": lambda folder: edit_config(folder, head_dim=514),
    "does not describe a Llama": lambda folder: edit_config(folder, layer_types=["full_attention"]),
    "'ntk' RoPE scaling": lambda folder: edit_config(folder, rope_parameters={"rope_type": "ntk"}),
    "weights are damaged": lambda folder: edit_tensors(folder, {"model.norm.weight": torch.full([102], torch.nan)}),
    "'unheard_of'": lambda folder: edit_config(folder, model_type="unheard_of"),
    "quantized with bitsandbytes": quantized_as(quant_method="bitsandbytes"),
    "quantized with 3-bit GPTQ": quantized_as(quant_method="gptq", bits=3),
    "GPTQ in the marlin format": quantized_as(quant_method="gptq", checkpoint_format="marlin"),
    "GPTQ in words of int16": quantized_as(quant_method="gptq", pack_dtype="int16"),
    "a hadamard rotation": quantized_as(quant_method="gptq", rotation="hadamard"),
    "AWQ in the llm-awq layout": quantized_as(quant_method="awq", version="gemm", backend="llm-awq"),
    "the marlin-24 format": quantized_as(quant_method="compressed-tensors", format="marlin-24", config_groups=PRESET),
    "quantized with quark": lambda folder: edit_config(
        folder, text_config={"quantization_config": {"quant_method": "quark"}}
    ),
    "AWQ in the gemv layout": quantized_as(quant_method="awq", version="GEMV"),
    "6-bit float values": quantized_as(quant_method="compressed-tensors", config_groups=FP6),
    "cut short.*download it again": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "cut short or damaged": lambda folder: os.truncate(folder / "model.safetensors", 0),
    "safetensors is a Git LFS pointer.*git lfs pull": lambda folder: (folder / "model.safetensors").write_text(LFS),
    "tokenizer.json is a Git LFS pointer": lambda folder: (folder / "tokenizer.json").write_text(LFS),
    "config.json cannot be read": lambda folder: (folder / "config.json").write_text("{"),
    "it is a LoRA adapter": lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"),
    "is tokenizer.json or tokenizer.model missing": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.slow
def test_a_damaged_model_is_refused_with_the_cause(copy, message):
    DAMAGE[message](copy)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


def test_a_missing_shard_is_named(tmp_path):
    shard = max(Path(save_model(tmp_path, max_shard_size="100KB")).glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"lacks {shard.name}"):
        LLM(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": ["a"]}')
    with pytest.raises(ValueError, match="has no weight_map"):
        LLM(tmp_path)


def test_an_index_left_from_an_earlier_save_is_ignored(copy):
    (copy / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    with LLM(copy) as llm:
        assert llm.generate("A")[0].finished


def test_a_wrong_path_is_named():
    with pytest.raises(ValueError, match="'/no/such/model' is not a folder"):
        LLM("/no/such/model")


def test_a_model_that_is_too_large(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 50 << 20)
    with pytest.raises(ValueError, match=r"needs 0\.1\d GiB.*0\.0\d GiB is available.*4-bit checkpoint"):
        LLM(tiny)


def test_loading_shows_its_progress(tiny, monkeypatch, caplog):
    monkeypatch.setattr(local_worker, "_LOADING_LOG_S", 0)
    caplog.set_level("INFO", "outlast")
    LLM(tiny).shutdown()
    percents = [record.args[0] for record in caplog.records if record.msg.startswith("Loading the weights")]
    assert len(percents) > 5
    assert (percents, percents[-1]) == (sorted(percents), 100)


@pytest.mark.slow
def test_loading_needs_no_torch(tiny):
    script = (
        "import sys; sys.modules['torch'] = None; import outlast; print(len(outlast.LLM(sys.argv[1]).generate('A')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny], text=True) == "1\n"
