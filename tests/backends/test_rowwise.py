import numpy as np
import pytest

from outlast.backends.protocol import Rotary
from outlast.backends.weights import Norm


def on_both(native, plain, values, function, *inputs, rows=None):
    results = []
    for rig in (native(), plain):
        rig.load(values)
        results.append(rig.run(function, *inputs, rows=rows))
    return results


@pytest.mark.parametrize("width", [1, 7, 64, 101])
@pytest.mark.parametrize("kind", [Norm.rms, Norm.layer])
def test_norms_match_pytorch(native, plain, width, kind):
    rng, norm = np.random.default_rng(0), kind("norm", width, 1e-5)
    values = {vector: rng.normal(size=width) for vector in (norm.weight, norm.bias) if vector}

    def norm_twice(ops, residual, update):
        ops.add_norm(residual, update, norm)
        return ops.add_norm(residual, None, norm)  # sees the sum only if it was kept

    results = on_both(native, plain, values, norm_twice, *rng.normal(2, size=(2, 150, width)))
    np.testing.assert_allclose(*results, rtol=2e-6, atol=5e-6 * norm.centered)


@pytest.mark.parametrize(("width", "gated"), [(2, True), (101, False), (202, True)])
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_match_pytorch(native, plain, width, gated, kind):
    size = np.logspace(-3, 3, 150)[:, None]
    x = np.random.default_rng(0).normal(size=(150, width)) * size
    got, expected = on_both(native, plain, {}, lambda ops, x: ops.activate(x, kind, gated=gated), x)
    assert (abs(got - expected) <= 3e-6 * (abs(expected) + size ** (1 + gated))).all()


def test_a_soft_cap_hides_no_infinity(native, plain):
    def cap(ops, x):
        ops.soft_cap(x, 30)
        return x

    x = np.array([[0, 1e-4, -3, 40, -1e30, np.inf]])
    for got in on_both(native, plain, {}, cap, x):
        np.testing.assert_allclose(got[0], [*30 * np.tanh(x[0, :-1] / 30), np.nan], rtol=2e-6, atol=4e-6)


def test_rotary_angles_hold_at_long_contexts(native, plain):
    positions = np.array([[0, 1, 2], [4097, 5, 131071]], np.int32)
    rotary = Rotary(tuple(np.logspace(0, -5, 12)), (0, 1, 2) * 4, 1.2)
    results = on_both(native, plain, {}, lambda ops: ops.rotary_angles(positions, rotary), rows=2)
    np.testing.assert_allclose(*results, atol=3e-7)
