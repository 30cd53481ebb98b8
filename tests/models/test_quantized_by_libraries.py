"""Checkpoints from GPTQModel and AutoAWQ, which `make test-all` installs in an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import reference_model, save_model
from tests.support.divergence import divergence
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
    source, target = save_model(tmp_path / "floats", **SHAPE), tmp_path / "quantized"
    writer = [ROOT / "build/quantizers/bin/python", "-P", ROOT / "tests/support/format_writers.py"]
    environment = os.environ | {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*writer, kind, json.dumps(settings), source, target], check=True, cwd=tmp_path, env=environment)
    assert divergence(target, reference_model(f"{target}-dequantized")) < 5e-4
