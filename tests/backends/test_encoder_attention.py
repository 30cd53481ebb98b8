"""An encoder's kernels against PyTorch, on every instruction set."""

import numpy as np
import pytest

from outlast.backends.batch import Batch
from outlast.backends.protocol import Bidirectional, RelativeBias
from outlast.backends.weights import Matrix, Norm, Vector

LENGTHS = [1, 150, 16, 17, 64, 3, 49, 65]


def attend(rig, qkv, angles, rule, lengths):
    batch = Batch(max_rows=len(qkv), max_sequences=len(lengths), max_blocks=1, max_logit_rows=1, groups=0)
    batch.row_starts[1:] = np.cumsum(lengths)
    if angles is None:
        return rig.run(lambda ops, x: ops.encoder_attention(x, None, rule, batch), qkv)
    return rig.run(lambda ops, x, table: ops.encoder_attention(x, table, rule, batch), qkv, angles)


@pytest.mark.parametrize(
    ("kv_heads", "dim", "reach", "has_bias", "rotates"),
    [(4, 32, 0, False, False), (4, 64, 0, True, False), (1, 22, 5, False, True), (2, 7, 70, True, False)],
)
def test_attention_is_right_and_has_the_same_bits_anywhere(native, plain, kv_heads, dim, reach, has_bias, rotates):
    random, rows = np.random.default_rng(0), sum(LENGTHS)
    norms = (Norm.rms("q", dim, 1e-6), Norm.rms("k", dim, 1e-6)) if rotates else ()
    table = Vector.of("bias", 4 * 9)
    bias = RelativeBias(table, tuple(random.integers(0, 9, 2 * max(LENGTHS) - 1).tolist())) if has_bias else None
    weights = {each: random.normal(1, 1, each.size) for each in (table, *(norm.weight for norm in norms))}
    rule = Bidirectional(kv_heads=kv_heads, head_dim=dim, scale=0.3, reach=reach, norms=norms, bias=bias)
    qkv, turns = random.normal(size=(rows, (4 + 2 * kv_heads) * dim)), random.uniform(0, 6, (rows, dim // 2))
    angles = np.hstack([np.cos(turns), np.sin(turns)]) if rotates else None
    rig, alone = native(threads=3), native(threads=1)
    for each in (rig, alone, plain):
        each.load(weights)
    ours = attend(rig, qkv, angles, rule, LENGTHS)
    np.testing.assert_allclose(ours, attend(plain, qkv, angles, rule, LENGTHS), atol=5e-5)
    assert np.array_equal(
        ours[1:151], attend(alone, qkv[1:151], None if angles is None else angles[1:151], rule, [150])
    )


@pytest.mark.parametrize("rows", [1, 70])
def test_a_matmul_applies_an_activation_with_the_same_bits(native, rows):
    random, rig, matrix = np.random.default_rng(0), native(), Matrix.of({"up": 203}, 102, bias=True)
    rig.load({matrix: random.normal(size=(203, 102)) / 8, matrix.bias: random.normal(size=203)})
    x = random.normal(size=(rows, 102))
    apart = rig.run(lambda ops, x: ops.activate(ops.linear(x, matrix), "gelu"), x)
    assert np.array_equal(rig.run(lambda ops, x: ops.activated_linear(x, matrix, "gelu"), x), apart)
