import numpy as np
import pytest

from outlast.backends.weights import Vector


@pytest.mark.parametrize("width", [1, 7, 64, 101])
def test_norm_and_activation_match_pytorch(native, plain, width):
    rng = np.random.default_rng(0)
    weight = Vector.of("norm", width)
    values = {weight: rng.normal(size=width)}
    residual, update = rng.normal(size=(2, 150, width))
    gate_up = rng.normal(size=(150, 2 * width)) * np.logspace(-3, 3, 150)[:, None]

    def norm_twice(ops, residual, update):
        ops.add_rms_norm(residual, update, weight, 1e-5)
        return ops.add_rms_norm(residual, None, weight, 1e-5)  # sees the sum only if it was kept

    results = []
    for rig in (native(), plain):
        rig.load(values)
        results.append([rig.run(norm_twice, residual, update), rig.run(lambda ops, x: ops.gated_silu(x), gate_up)])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-20)


def test_rotary_angles_hold_at_long_contexts(native, plain):
    positions = np.array([0, 1, 4097, 131071], np.int32)
    frequencies = np.logspace(0, -5, 12, dtype=np.float32)
    results = []
    for rig in (native(), plain):
        rig.load({})
        results.append(rig.run(lambda ops: ops.rotary_angles(positions, frequencies), rows=4))
    np.testing.assert_allclose(*results, atol=3e-7)
