"""MoE routing, experts and the recurrent layers in each instruction set, against plain PyTorch."""

import numpy as np
import pytest

from outlast.backends.batch import NO_STATE, Batch, CacheLayer, StateSpec
from outlast.backends.protocol import ClampedGate, Experts
from outlast.backends.weights import MXFP4, Matrix, Vector

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("top_k", "renormalizes"), [(1, True), (3, True), (3, False), (37, False)])
def test_routing(native, plain, top_k, renormalizes):
    logits, scales, routes = 3 * RNG.standard_normal((50, 37)), Vector.of("scales", 37), []
    for rig in (native(), plain):
        rig.load({scales: np.linspace(1, 2, 37)})
        routes.append(rig.run(lambda ops, x: ops.route(x, top_k, renormalizes=renormalizes, scales=scales), logits))
    np.testing.assert_allclose(*routes, rtol=1e-5)


def test_logits_that_are_not_numbers_choose_real_experts(native):
    (rig := native()).load({})
    routes = rig.run(lambda ops, x: ops.route(x, 2, renormalizes=True), [[1, np.nan, 2, 0], [np.nan] * 4])
    assert (np.isnan(routes[1, :2]).all(), set(routes[:, 2:].ravel()) <= {0, 1, 2, 3}) == (True, True)


@pytest.mark.parametrize(("activation", "quantized"), [("silu", None), ("relu2", None), (ClampedGate(1.7, 1.5), MXFP4)])
@pytest.mark.parametrize("inner", [96, 45], ids=["fused", "apart"])
def test_experts_in_any_batch(native, plain, activation, quantized, inner):
    def stack(name, outputs, inputs):
        return tuple(Matrix.of({f"{name}{at}": outputs}, inputs, bias=True) for at in range(5))

    def values_of(matrix):
        shape, groups = (matrix.outputs, matrix.inputs), (matrix.outputs, -(-matrix.inputs // 32))
        scales = np.ldexp(np.float32(1), RNG.integers(-8, -4, groups))
        packed = RNG.integers(16, size=shape, dtype=np.uint8), np.zeros(groups, np.uint8), scales
        return packed if quantized else 0.1 * RNG.standard_normal(shape)

    experts = Experts(
        stack("up", inner if activation == "relu2" else 2 * inner, 160), activation, stack("down", 160, inner), top_k=2
    )
    values = {each: values_of(each) for each in experts.up + experts.down}
    values |= {each.bias: RNG.standard_normal(each.outputs) for each in values}
    x, logits = RNG.standard_normal((200, 160)), RNG.standard_normal((200, 5)) + np.array([2, 0, 0, -2, -9])

    def moe(ops, x, logits):
        return ops.experts(x, ops.route(logits, 2, renormalizes=True), experts)

    for each in (rig := native(threads=3), plain):
        each.load(values, quantized)
    got, expected = (each.run(moe, x, logits) for each in (rig, plain))
    assert abs(got - expected).max() < (0.02 if quantized else 1e-3) * abs(expected).max()
    for rows in (1, 3, 20):
        assert (rig.run(moe, x, logits, rows=rows)[:rows] == got[:rows]).all()


def test_the_recurrence_in_any_chunks(native, plain):
    spec, layer = StateSpec(2, 4, 19, 41, taps=4), CacheLayer(0, 1)
    taps, a_log, dt_bias = Vector.of("taps", 4 * spec.channels), Vector.of("rates", 4), Vector.of("biases", 4)
    values = {each: RNG.standard_normal(each.size) - 2 * (each is a_log) for each in (taps, a_log, dt_bias)}
    x, gates = RNG.standard_normal((24, spec.channels)), RNG.standard_normal((24, 8))

    def in_chunks(rig, size):
        batch, results = Batch(max_rows=24, max_sequences=1, max_blocks=1, max_logit_rows=1, groups=1), []

        def step(ops, x, gates):
            return ops.delta_rule(ops.convolve(x, taps, layer, batch), gates, a_log, dt_bias, layer, batch)

        rig.load(values)
        rig.backend.allocate_states([spec], [2], 3)
        source = NO_STATE
        for start in range(0, 24, size):
            batch.row_starts[1], batch.state_sources[0], batch.state_saves[:] = size, source, NO_STATE
            batch.state_saves[0] = 2
            batch.state_saves[size - 1] = source = start // size // 2 % 2  # in place every other time
            results.append(rig.run(step, x[start : start + size], gates[start : start + size]))
        return np.concatenate(results)

    whole = in_chunks(native(), 24)
    np.testing.assert_allclose(whole, in_chunks(plain, 6), atol=1e-5)
    for size in (1, 2, 6):
        assert (in_chunks(native(threads=3), size) == whole).all()
