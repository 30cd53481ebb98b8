"""Each Triton kernel against the plain operation in float32."""

import numpy as np
import pytest
import torch

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, CacheSpec
from outlast.backends.cuda.kernels import attention
from outlast.backends.cuda.kernels.attention import count_splits
from outlast.backends.cuda.ops import TritonOps
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import Rotary
from outlast.backends.weights import Matrix, Norm, Quantized
from outlast.common.cache_geometry import first_block_seen

pytestmark = pytest.mark.slow

ERROR = {"float32": 3e-6, "float16": 1.5e-3, "bfloat16": 1.2e-2}


def assert_close(got, expected, dtype):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < ERROR[dtype]


def compare(rigs, dtype, values, function, *inputs, quantized=None, order=None, rows=None):
    for rig in rigs:
        rig.load(values, quantized, order)
    assert_close(*(rig.run(function, *inputs, rows=rows) for rig in rigs), dtype)


@pytest.mark.parametrize(("kind", "width"), [(Norm.rms, 101), (Norm.layer, 101), (Norm.rms, 4096)])
def test_add_and_norm(triton_rig, plain, dtype, kind, width):
    rng, norm = np.random.default_rng(0), kind("norm", width, 1e-5)
    values = {vector: rng.normal(size=width) for vector in (norm.weight, norm.bias) if vector}

    def norm_twice(ops, residual, update):
        ops.add_norm(residual, update, norm)
        return ops.add_norm(residual, None, norm)  # sees the sum only if it was kept

    compare((triton_rig(dtype), plain), dtype, values, norm_twice, *rng.normal(1, size=(2, 5, width)))


@pytest.mark.parametrize(("width", "gated"), [(101, False), (2202, True)])
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations(triton_rig, plain, dtype, width, gated, kind):
    x = np.random.default_rng(0).normal(size=(4, width)) * np.logspace(-1, 1.5, 4)[:, None]
    compare((triton_rig(dtype), plain), dtype, {}, lambda ops, x: ops.activate(x, kind, gated=gated), x)


def test_a_soft_cap_hides_no_infinity(triton_rig):
    x = np.array([[0, 1e-4, -2.9, 3.1, 40, -1e30, np.inf]])
    got = triton_rig().run(lambda ops, x: ops.soft_cap(x, 30) or x, x)
    np.testing.assert_allclose(got[0], [*30 * np.tanh(x[0, :-1] / 30), np.nan], rtol=3e-6)


def attend(rig, shape, steps, *, outlier=0, window=0, soft_cap=0, pairs=None, norm=None, **growth):
    """Sequences on scattered blocks, in a pool whose unused slots hold NaN. A step's chunks are (start, end)."""
    (heads, kv_heads, dim), rng = shape, np.random.default_rng(0)
    norms = (norm("q", dim, 1e-3), norm("k", dim, 1e-3)) if norm else ()
    rig.load({vector: rng.normal(size=dim) for each in norms for vector in (each.weight, each.bias) if vector})
    rig.backend.allocate_cache([CacheGroup(CacheSpec(1, 2), 1), CacheGroup(CacheSpec(kv_heads, dim, window), 2)], 100)
    cache = rig.backend._loaded.caches[1][1]
    getattr(cache, "scales", cache).fill_(torch.nan)
    tables, pairs = rng.permutation(100).reshape(4, -1), dim // 2 if pairs is None else pairs
    rotary, layer, results = Rotary(tuple(np.logspace(0, -4, pairs)), (0,) * pairs, **growth), CacheLayer(1, 1), []
    for chunks in steps:
        batch = Batch(max_rows=400, max_sequences=4, max_blocks=25, max_logit_rows=1, groups=2)
        for index, (start, end) in enumerate(chunks):
            positions = np.arange(start, end)
            rows = batch.row_starts[index] + positions - start
            batch.row_starts[index + 1], batch.context_lengths[index] = rows[-1] + 1, end
            batch.block_tables[1, index] = tables[index]
            batch.block_tables[1, index, : first_block_seen(window, start)] = -(2**30)  # freed, so never read
            batch.rotary_positions[rows, 0] = positions
            batch.slots[1, rows] = tables[index][positions // 16] * 16 + positions % 16

        def function(ops, qkv, batch=batch):
            if isinstance(ops, TritonOps):
                ops._step = StepBuffers(batch, ops._gpu)
                ops._step.upload(len(qkv))
            angles = ops.rotary_angles(batch.rotary_positions, rotary) if pairs else None
            queries = ops.rotate_and_store(qkv, angles, layer, batch, norms)
            return ops.attention(queries, layer, batch, dim**-0.5, soft_cap)

        qkv = rng.normal(size=(rows[-1] + 1, heads + 2 * kv_heads, dim))
        qkv[:, heads : heads + kv_heads, -1] += outlier
        results.append(rig.run(function, qkv.reshape(len(qkv), -1)))
    return np.concatenate(results)


STEPS = [
    [(0, 150), (0, 1), (0, 17)],
    [(150, 151)],  # its keys are split
    [(151, 152), (1, 40), (17, 18), (0, 2)],
    [(152, 153), (40, 41), (18, 19), (2, 3)],
]


@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        pytest.param((8, 2, 128), {}, marks=pytest.mark.exhaustive),
        ((7, 1, 64), {"norm": Norm.rms}),
        ((3, 3, 80), {"pairs": 12, "norm": Norm.layer}),
        ((20, 1, 24), {"pairs": 0}),
        ((2, 1, 24), {"query_growth": 0.1, "query_period": 16}),
        ((4, 2, 256), {"window": 37, "soft_cap": 1.5}),
        pytest.param((2, 1, 512), {"window": 100}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_rotation_and_paged_attention(triton_rig, plain, dtype, shape, rule):
    got, expected = (attend(rig, shape, STEPS, **rule) for rig in (triton_rig(dtype), plain))
    assert_close(got, expected, dtype)


def test_a_long_context_among_short_ones_gets_most_of_the_splits():
    lengths = np.array([100_000, *[200] * 255, 0], np.int32)
    splits = count_splits(lengths, 132)
    assert (splits[1:].tolist(), splits.sum() <= len(lengths) + 132) == ([1] * 256, True)
    assert lengths[0] / splits[0] <= lengths.sum() / 132 + 1


def test_more_splits_than_are_merged_at_once(triton_rig, plain, gpu, monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_SPLIT_KEYS", 1)
    monkeypatch.setattr(gpu, "sm_count", 21)
    steps = [[(0, 70), (0, 2)], [(70, 71), (2, 3)]]
    assert_close(*(attend(rig, (2, 1, 16), steps, window=66) for rig in (triton_rig(), plain)), "float32")


@pytest.mark.parametrize(
    ("quantized", "outputs", "inputs"),
    [
        (Quantized(4, 128, False), 70, 1100),
        (Quantized(4, 32, True), 130, 192),
        (Quantized(4, 96, False), 1100, 192),
        (Quantized(8, 64, False), 70, 192),
        (Quantized(8, 200, True), 70, 200),
    ],
    ids=str,
)
def test_quantized_matmuls_and_embeddings(triton_rig, plain, dtype, quantized, outputs, inputs):
    rng, matrix = np.random.default_rng(0), Matrix.of({"m": outputs}, inputs, bias=True)
    top, groups = 2**quantized.bits, (outputs, -(-inputs // quantized.group))
    integers = rng.integers(0, top, (outputs, inputs), np.uint8), rng.integers(0, top, groups, np.uint8)
    values = {
        matrix: (*integers, rng.normal(size=groups).astype(np.float16).astype(np.float32) / top),
        matrix.bias: rng.normal(size=outputs),
    }
    rigs, order = (triton_rig(dtype), plain), rng.permutation(inputs).astype(np.int32)
    for rig in rigs:
        rig.load(values, quantized, order)
    for rows in (1, 19, 70, 300):
        x = rng.normal(size=(rows, inputs))
        assert_close(*(rig.run(lambda ops, x: ops.linear(x, matrix), x) for rig in rigs), dtype)
    ids = np.array([69, 0, 5], np.int32)
    assert_close(*(rig.run(lambda ops: ops.embed(matrix, ids), rows=3) for rig in rigs), dtype)


def test_floats_that_are_quantized_as_they_load(triton_rig, plain):
    rng, matrix = np.random.default_rng(0), Matrix.of({"m": 70}, 101)
    weights, x = rng.normal(size=(70, 101)), rng.normal(size=(3, 101))
    weights[5] = 0
    rig = triton_rig(quantization="int8")
    rig.load({matrix: weights})
    error = np.linalg.norm(rig.run(lambda ops, x: ops.linear(x, matrix), x) - x @ weights.T)
    assert 1e-3 < error / np.linalg.norm(x @ weights.T) < 8e-3
