"""Latent and sparse attention, convolutions and Mamba-2 on the GPU's path."""

import numpy as np
import pytest
import torch

from outlast.backends.batch import NO_STATE, Batch, CacheLayer, StateSpec
from outlast.backends.cuda.checks.kernels import relative_error
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.weights import Vector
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


@pytest.mark.parametrize("repeats_a_key", [False, True])
def test_a_prompts_delta_rule_in_chunks(triton_rig, plain, dtype, repeats_a_key):
    """Two steps, the second in a graph's form. States are saved within chunks, and in place, and are then compared."""
    rng, spec, layer = np.random.default_rng(0), StateSpec(1, 2, 21, 19, taps=4), CacheLayer(0, 0)
    taps, a_log, dt_bias = Vector.of("taps", 4 * spec.channels), Vector.of("a_log", 2), Vector.of("dt_bias", 2)
    weights = {taps: rng.normal(size=taps.size), a_log: np.array([-6, 3]), dt_bias: rng.normal(size=2)}
    x, gates = rng.normal(size=(44, spec.channels)), rng.normal(size=(44, 4)) * 3
    if repeats_a_key:  # each token then undoes the last one's write, which is the worst case for the inverse
        x[:, :42], gates[:, :2] = x[0, :42], 9
    batch, found = Batch(max_rows=48, max_sequences=3, max_blocks=1, max_logit_rows=1, groups=1), []
    batch.row_starts[:], batch.state_saves[:] = [0, 41, 42, 44], NO_STATE
    batch.state_saves[[4, 34, 40, 41]] = 2, 3, 0, 1

    def step(ops, x, gates):
        if hasattr(ops, "_step"):
            ops._step = StepBuffers(batch, ops._gpu)
            ops._step.upload(44) if len(x) == 44 else ops._step.upload_mixed(44, 48)
        return ops.delta_rule(ops.convolve(x, taps, layer, batch), gates, a_log, dt_bias, layer, batch)

    for rig, padding in ((triton_rig(dtype), 4), (plain, 0)):
        rig.load(weights)
        rig.backend.allocate_states([spec], [1], 4)
        batch.state_sources[:] = NO_STATE
        first = rig.run(step, x, gates)
        batch.state_sources[[0, 41]] = 0, 1
        second = rig.run(step, *(np.pad(each, ((0, padding), (0, 0))) for each in (x, gates)))[:44]
        found.append([first, second, *(rig.values(each.flatten(1)) for each in rig.backend._loaded.states[0][1:])])
    for got, expected in zip(*found, strict=True):
        assert relative_error(torch.tensor(got), torch.tensor(expected)) < 5 * ERROR[dtype]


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
    assert_matches(worker, reference, lengths=(5, 1, 2))  # this prefill fits a graph
