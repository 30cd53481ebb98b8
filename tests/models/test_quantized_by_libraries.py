"""Checkpoints from GPTQModel, AutoAWQ and ModelOpt, which `make test-all` installs in an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.models.test_families import save
from tests.support.checkpoints import reference_model, save_model
from tests.support.divergence import FLOAT32_LIMIT, divergence, float32_error
from tests.support.quantizers import SHAPE

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gptq", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
        ("gptq", {"bits": 4, "group_size": 64, "desc_act": False, "sym": True}),
        ("gptq", {"bits": 8, "group_size": -1, "desc_act": False, "sym": False, "format": "gptq_v2"}),
        ("awq", {"group_size": 64}),
    ],
    ids=str,
)
def test_a_checkpoint_matches_what_its_library_dequantizes(tmp_path, kind, settings):
    assert divergence(*quantized(tmp_path, kind, settings, save_model(tmp_path / "floats", **SHAPE))) < 5e-4


@pytest.mark.parametrize(
    ("variant", "recipe"),
    [
        ("qwen3", "FP8_DEFAULT_CFG"),
        ("qwen3", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        ("qwen3", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG"),
        ("qwen3_5_moe_text", "FP8_DEFAULT_CFG"),
        ("gemma4_text with experts", "NVFP4_DEFAULT_CFG"),
    ],
)
def test_a_checkpoint_matches_what_modelopt_dequantizes(tmp_path, variant, recipe):
    whole_blocks = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "head_dim": 64}
    source = save(tmp_path / "floats", variant, **SHAPE | whole_blocks)
    assert float32_error(*quantized(tmp_path, "modelopt", recipe, source)) < FLOAT32_LIMIT


def quantized(tmp_path, kind, settings, source):
    """The quantized checkpoint's folder, and its dequantized model."""
    target = tmp_path / "quantized"
    writer = [ROOT / "build/quantizers/bin/python", "-P", ROOT / "tests/support/format_writers.py"]
    environment = os.environ | {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*writer, kind, json.dumps(settings), source, target], check=True, cwd=tmp_path, env=environment)
    return target, reference_model(f"{target}-dequantized")
