"""How this path is chosen, what it does with options, and how it treats a checkpoint's files."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from outlast import InvalidInputError
from tests.fallback.tiny import (
    build,
    largest_error,
    needs_transformers_5,
    reference_of,
    resolve,
    save_tiny,
    tiny_config,
)
from tests.support.checkpoints import edit_config, edit_tensors
from tests.support.divergence import FLOAT32_LIMIT

pytestmark = [pytest.mark.slow, needs_transformers_5]


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def test_a_family_comes_first_and_the_slower_path_is_announced(copy, caplog):
    caplog.set_level("INFO", "outlast")
    assert resolve(copy, model_impl="auto").backend == "native"
    assert "slower" not in caplog.text
    edit_config(copy, model_type="arcee")
    assert resolve(copy, model_impl="auto").backend == "torch"
    assert caplog.text.count("since Outlast has no family for 'arcee'. That path is slower") == 1
    with pytest.raises(InvalidInputError, match="'arcee', which Outlast does not support: pick one of"):
        resolve(copy, model_impl="vllm")


@pytest.mark.parametrize(("outer", "inner"), [("mistral3", "mistral4"), ("llava", "cohere")])
def test_a_vision_family_over_a_text_model_without_one_runs_on_text(tmp_path, caplog, outer, inner):
    caplog.set_level("INFO", "outlast")
    config = tiny_config(outer, text_config=tiny_config(inner).to_dict() | {"head_dim": 16})
    reference = save_tiny(tmp_path, config, AutoModelForImageTextToText)
    assert largest_error(build(resolve(tmp_path, model_impl="auto")), reference) < FLOAT32_LIMIT
    assert f"no family for {inner!r}" in caplog.text


def test_missing_packages_are_named(tiny, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")
    with pytest.raises(InvalidInputError, match=r"needs transformers 5\.\d+ or later, and 4\.57\.6 is installed"):
        resolve(tiny)
    monkeypatch.setattr(sys, "path", [at for at in sys.path if not Path(at, "torch").exists()])
    with pytest.raises(InvalidInputError, match="`pip install torch`"):
        resolve(tiny)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backend", "native"),
        ("instruction_set", "portable"),
        ("quantization", "int8"),
        ("kv_cache_dtype", "int8"),
        ("enable_lora", True),
        ("model_family", "outlast.models:Family"),
        ("model_impl", "terratorch"),
    ],
)
def test_an_option_that_cannot_work_is_refused(tiny, name, value):
    with pytest.raises(InvalidInputError, match=name) as refusal:
        resolve(tiny, **{name: value})
    assert refusal.value.parameter == name


def test_a_quantized_checkpoint_is_refused(tiny):
    with pytest.raises(InvalidInputError, match="quantized with fp8"):
        resolve(tiny, hf_overrides={"quantization_config": {"quant_method": "fp8"}})


LONGROPE = {"short_factor": [1.0] * 12, "long_factor": [3.0] * 12, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(("kind", "more", "longest"), [("longrope", LONGROPE, 64), ("dynamic", {}, 2048)])
def test_rope_that_follows_the_batch_limits_the_length(tiny, monkeypatch, kind, more, longest):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    scaling = {"rope_type": kind, "factor": 32.0, **more}
    config = resolve(tiny, rope_scaling=scaling)
    assert config.max_model_len == longest
    reference = reference_of(tiny, rope_parameters=scaling | {"rope_theta": 1e4})
    assert largest_error(build(config), reference) < FLOAT32_LIMIT
    with pytest.raises(InvalidInputError, match=f"at most {longest} .*{kind} RoPE"):
        resolve(tiny, rope_scaling=scaling, max_model_len=longest + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks tensors.*model.norm.weight"),
        ({"score.weight": torch.ones(2, 102)}, "unexpected tensors.*score.weight"),
        ({"model.norm.weight": torch.ones(3)}, "misshapen tensors.*model.norm.weight"),
        ({"model.norm.weight": torch.ones(102).to(torch.float8_e4m3fn)}, "model.norm.weight is F8_E4M3"),
        ({"model.norm.weight": torch.full([102], torch.nan)}, "weights are damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(copy, changes, message):
    edit_tensors(copy, changes)
    with pytest.raises(InvalidInputError, match=message):
        build(resolve(copy))


def test_a_new_worker_has_the_first_ones_weights_or_does_not_start(copy):
    path = copy / "model.safetensors"
    with path.open("r+b") as held:
        config = replace(resolve(copy), weight_files={str(path): held.fileno()})
        config = replace(config, identity=build(config).ready.identity)
        shutil.rmtree(copy)
        assert build(config).ready.identity == config.identity
        os.pwrite(held.fileno(), b"\1\2", os.fstat(held.fileno()).st_size - 2)
        with pytest.raises(InvalidInputError, match="have changed since the start"):
            build(config)


@pytest.mark.parametrize("args", [{"dtype": "bfloat16"}, {"max_model_len": 2}, {"load_format": "dummy"}])
def test_workers_agree_on_the_identity(tiny, args):
    config = resolve(tiny, **args)
    assert build(config).ready.identity == build(config).ready.identity


@pytest.mark.exhaustive
def test_a_pickle_loads(copy, reference):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    assert largest_error(build(resolve(copy)), reference) < FLOAT32_LIMIT
