import numpy as np
import pytest

from outlast.backends.rounding import Int4Reader, Rounding
from outlast.backends.weights import Matrix


def rounded(rig, weights, bits=4):
    """Returns the weights after int4 rounding, as the rig's backend multiplies them."""
    matrix = Matrix.of({"m": len(weights)}, weights.shape[1])
    rig.hold({matrix: weights})
    rig.backend.load_weights([matrix], Int4Reader(rig, rig, {matrix: Rounding(bits)}, rig.rounder))
    return rig.run(lambda ops, x: ops.linear(x, matrix), np.eye(matrix.inputs)).T


@pytest.fixture
def rigs(native, plain):
    rig = native()
    rig.rounder = plain.rounder = rig.backend._device
    return rig, plain


@pytest.mark.parametrize("inputs", [50, 200, 256])
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_it_beats_rounding_to_the_range_even_beside_large_columns(rigs, inputs, bits):
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(inputs) % 40, 1, 8)
    weights = rng.normal(size=(300, inputs)) * sizes
    got, expected = (rounded(rig, weights, bits) for rig in rigs)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
    # 64 normal values span about 4.7 deviations, and an error is uniform within a step.
    assert np.mean(((got - weights) / sizes) ** 2) < (4.7 / (2**bits - 1)) ** 2 / 12


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_zeros_one_sided_groups_and_damage(rigs, native, bits):
    weights = np.zeros((40, 130))
    weights[1, :64], weights[2, :64] = 3, -3
    np.testing.assert_allclose(rounded(rigs[0], weights, bits), weights, rtol=2**-7)  # a scale has 7 bits
    weights[5, 7] = np.nan
    assert np.isnan(rounded(rigs[1], weights, bits)[5]).all()
    fresh = native()  # the first has sealed its weights
    fresh.rounder = rigs[0].rounder
    assert np.isnan(rounded(fresh, weights, bits)[5]).all()


@pytest.mark.parametrize("alternates", [False, True])
def test_the_column_of_a_massive_neuron_is_kept_in_any_order_of_loading(plain, native, alternates):
    rng, neuron = np.random.default_rng(0), 70
    up, down = Matrix.of({"up": 512}, 64), Matrix.of({"down": 200}, 256)
    weights = {up: rng.normal(size=(512, 64)), down: rng.normal(size=(200, 256))}
    weights[up][[2 * neuron, 2 * neuron + 1] if alternates else [neuron, 256 + neuron]] *= 5
    plain.hold(weights)
    results = []
    for order in ([up, down], [down, up]):
        roundings = {up: Rounding(4), down: Rounding(4, up=up, alternates=alternates)}
        plain.backend.load_weights(order, Int4Reader(plain, plain, roundings, native().backend._device))
        results.append(plain.run(lambda ops, x: ops.linear(x, down), np.eye(256)).T)
    assert (results[0] == results[1]).all()
    errors = np.square(results[0] - weights[down]).mean(0)
    assert errors[neuron] < np.median(errors) / 10
