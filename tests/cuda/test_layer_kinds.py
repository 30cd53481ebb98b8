"""Latent and sparse attention, convolutions and Mamba-2 on the GPU's path."""

import numpy as np
import pytest

from tests.backends.scenes import LatentScene, StateScene
from tests.cuda.test_kernels import ERROR
from tests.cuda.worker import assert_matches, build_worker
from tests.models import qwen4
from tests.models.layer_kinds import save
from tests.models.test_layer_kinds import FORMATS, save_wide
from tests.support.checkpoints import reference_model

pytestmark = pytest.mark.slow


def assert_close(got, expected, dtype):
    """Each of these is several operations in a row."""
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 3 * ERROR[dtype]


def test_latent_attention(triton_rig, plain, dtype):
    steps = [[(0, 0, 70), (1, 0, 1)], [(0, 70, 71)], [(0, 71, 72), (1, 1, 20)]]
    scenes = (LatentScene(rig, 3, 43, 12, [72, 20]) for rig in (triton_rig(dtype), plain))
    assert_close(*(np.concatenate(list(map(scene.step, steps))) for scene in scenes), dtype)


@pytest.mark.parametrize("kind", StateScene.KINDS)
def test_a_state(triton_rig, plain, dtype, kind):
    assert_close(*(StateScene(rig, kind).in_chunks(10) for rig in (triton_rig(dtype), plain)), dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["deepseek_v3", "deepseek_v3 in GPTQ", "nemotron_h 3 Ultra", "lfm2_moe"])
def test_graphs_with_padding_match_transformers(gpu, tmp_path, variant):
    """Three sequences decode in a graph of four rows."""
    if variant.endswith("GPTQ"):
        reference = FORMATS["gptq"](save_wide(tmp_path, "deepseek_v3"))
    else:
        fewer = {"mamba_num_heads": 4, "n_groups": 2, "num_experts_per_tok": 2} if "nemotron" in variant else {}
        reference = reference_model(save(tmp_path, variant, **fewer))
    check_decoding(gpu, tmp_path, reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantized", [False, True])
def test_qwen4_runs_without_graphs(gpu, tmp_path, monkeypatch, quantized):
    """Only the longest sequence passes the indexer's budget, and only while it decodes."""
    qwen4.break_ties_in_order(monkeypatch)
    small = {"indexer_budget": 16, "indexer_compress_ratio": 2, "linear_num_value_heads": 2, "linear_num_key_heads": 1}
    qwen4.save(tmp_path, "qwen4_exp_text", **(qwen4.WIDE if quantized else {}) | small)
    reference = qwen4.with_fp8_table(tmp_path) if quantized else reference_model(tmp_path)
    monkeypatch.setattr(gpu, "capture", None)
    check_decoding(gpu, tmp_path, reference)


def check_decoding(gpu, tmp_path, reference):
    worker = build_worker(gpu, tmp_path, max_num_seqs=4, max_model_len=32, dtype="float32")
    assert_matches(worker, reference, lengths=(1, 3, 17))
