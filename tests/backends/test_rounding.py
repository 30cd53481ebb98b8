import numpy as np
import pytest

from outlast.backends.rounding import Int4Reader
from outlast.backends.weights import Matrix


def rounded(rig, weights):
    """Returns the weights after int4 rounding, as the rig's backend multiplies them."""
    matrix = Matrix.of({"m": len(weights)}, weights.shape[1])
    rig.hold({matrix: weights})
    rig.backend.load_weights([matrix], Int4Reader(rig, rig, [matrix], rig.rounder))
    return rig.run(lambda ops, x: ops.linear(x, matrix), np.eye(matrix.inputs)).T


@pytest.fixture
def rigs(native, plain):
    rig = native()
    rig.rounder = plain.rounder = rig.backend._device
    return rig, plain


@pytest.mark.parametrize("inputs", [50, 200, 256])
def test_it_beats_rounding_to_the_range_even_beside_large_columns(rigs, inputs):
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(inputs) % 40, 1, 8)
    weights = rng.normal(size=(300, inputs)) * sizes
    got, expected = (rounded(rig, weights) for rig in rigs)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
    # 64 normal values span about 4.7 deviations, and an error is uniform within a step.
    assert np.mean(((got - weights) / sizes) ** 2) < (4.7 / 15) ** 2 / 12


def test_zeros_one_sided_groups_and_damage(rigs):
    weights = np.zeros((40, 130))
    weights[1, :64], weights[2, :64] = 3, -3
    np.testing.assert_allclose(rounded(rigs[0], weights), weights, rtol=1e-4)
    weights[5, 7] = np.nan
    assert np.isnan(rounded(rigs[1], weights)[5]).all()
