"""The int8 KV cache, on the GPU's kernels and on the torch backend."""

import numpy as np
import pytest

from outlast import InvalidInputError
from outlast.backends.batch import CacheGroup, CacheSpec
from outlast.backends.torch.backend import TorchBackend
from tests.cuda.test_kernels import ERROR, attend
from tests.cuda.worker import ONE_LAYER, assert_matches, build_worker
from tests.models import qwen4
from tests.support.checkpoints import reference_model, save_model
from tests.support.divergence import float32_error
from tests.support.rig import Rig, new_progress

STEPS = [[(0, 35), (0, 1)], [(35, 36), (1, 4)]]


def int8_rig():
    return Rig(TorchBackend(dtype="float32", threads=1, progress=new_progress(), cache_bits=8))


def worst_row(got, expected):
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "rule"), [((4, 2, 128), {}), ((3, 1, 24), {"window": 20})], ids=str)
def test_the_kernels_round_as_their_twins_do(triton_rig, plain, dtype, shape, rule):
    got, twin, exact = (
        attend(rig, shape, STEPS, **rule) for rig in (triton_rig(dtype, cache_bits=8), int8_rig(), plain)
    )
    assert 1e-3 < worst_row(got, exact) < 0.02 + ERROR[dtype]
    assert worst_row(got, twin) < (2e-3 if dtype == "float32" else 0.02)  # a number on the edge may round either way


def test_an_outlier_in_the_keys_costs_little(plain):
    """Without the Hadamard transform, the other dimensions would have a step of 0.3."""
    got, exact = (attend(rig, (4, 2, 128), STEPS, outlier=40, pairs=0) for rig in (int8_rig(), plain))
    assert worst_row(got, exact) < 0.03


def test_it_takes_little_over_half_the_memory():
    groups, halves = (
        [CacheGroup(CacheSpec(8, 128), 32)],
        TorchBackend(dtype="bfloat16", threads=1, progress=new_progress()),
    )
    assert int8_rig().backend.cache_block_bytes(groups) / halves.cache_block_bytes(groups) == 132 / 256


def test_latent_attention_is_refused():
    with pytest.raises(InvalidInputError, match=r"kv_cache_dtype.*latent attention"):
        int8_rig().backend.cache_block_bytes([CacheGroup(CacheSpec(1, 512, rotated_dim=64), 2)])


def test_the_torch_backend_stays_close_to_transformers(tiny, reference):
    assert 1e-3 < float32_error(tiny, reference, kv_cache_dtype="int8") < 0.15


@pytest.mark.exhaustive
def test_sparse_attention_reads_it_too(tmp_path, monkeypatch):
    qwen4.break_ties_in_order(monkeypatch)
    qwen4.save(tmp_path, "qwen4_exp_text", indexer_budget=16, indexer_compress_ratio=2)
    assert 1e-4 < float32_error(tmp_path, reference_model(tmp_path), kv_cache_dtype="int8") < 1


@pytest.mark.exhaustive
def test_the_self_check_passes_it(gpu, tmp_path):
    reference = reference_model(save_model(tmp_path, **ONE_LAYER))
    worker = build_worker(gpu, tmp_path, kv_cache_dtype="fp8", dtype="float32", max_num_seqs=2, max_model_len=24)
    assert "KV cache in int8" in worker.ready.description
    assert_matches(worker, reference, lengths=(17, 2), limit=0.1)
