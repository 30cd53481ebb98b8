import numpy as np
import pytest

from outlast.backends.weights import Matrix, Quantized
from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from tests.support import formats

LEVELS = {None: (2047, 16383), "int8": (127, 127)}  # of weights and of activations, at their coarsest


def load_matrix(rig, weights, bias=None):
    matrix = Matrix.of({"m": len(weights)}, weights.shape[1], bias is not None)
    rig.load({matrix: weights} | ({} if bias is None else {matrix.bias: bias}))
    return matrix


@pytest.mark.parametrize("quantization", LEVELS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (3, 64, 32), (8, 65, 33), (13, 200, 77), (261, 130, 100)]
)
def test_linear_is_within_its_rounding_error(native, quantization, rows, inputs, outputs):
    rng = np.random.default_rng(0)
    x, weights, bias = rng.normal(size=(rows, inputs)), rng.normal(size=(outputs, inputs)), rng.normal(size=outputs)
    rig = native(quantization)
    matrix = load_matrix(rig, weights, bias)
    got = rig.run(lambda ops, x: ops.linear(x, matrix), x)

    # Each side's rounding is uniform within half a step, and the errors add like independent ones.
    weight_levels, input_levels = LEVELS[quantization]
    variance = (x**2).sum(1)[:, None] * (abs(weights).max(1) / weight_levels) ** 2
    variance += (abs(x).max(1)[:, None] / input_levels) ** 2 * (weights**2).sum(1)
    assert (abs(got - x @ weights.T - bias) <= 6 * np.sqrt(variance / 12) + 1e-6).all()


@pytest.mark.parametrize("quantization", LEVELS)
def test_sums_do_not_saturate_at_the_extremes(native, quantization):
    signs = np.array([[1] * 128, [-1] * 128, [1, -1] * 64, np.arange(128) % 64 == 0], float)  # the last, if rotated
    rig = native(quantization)
    matrix = load_matrix(rig, signs * 3)
    got = rig.run(lambda ops, x: ops.linear(x, matrix), signs * 1e6)
    np.testing.assert_allclose(got, 3e6 * signs @ signs.T, rtol=1.2e-2, atol=1)


@pytest.mark.parametrize("quantization", LEVELS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(native, quantization):
    rng = np.random.default_rng(1)
    x, weights = rng.normal(size=(140, 333)), rng.normal(size=(90, 333))
    results = []
    for threads, rows in [(1, 140), (3, 140), *((2, rows) for rows in range(1, 19))]:
        rig = native(quantization, threads)
        matrix = load_matrix(rig, weights)
        results.append(rig.run(lambda ops, x, matrix=matrix: ops.linear(x, matrix), x[-rows:]))
    for result in results:
        assert (result == results[0][-len(result) :]).all()


@pytest.mark.parametrize("inner", [32, 45, 416])
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
def test_a_fused_gate_changes_no_bit(native, inner, kind):
    rng, rig = np.random.default_rng(0), native(threads=3)
    matrix = load_matrix(rig, rng.normal(size=(2 * inner, 100)), rng.normal(size=2 * inner))
    x = rng.normal(size=(140, 100))
    apart = rig.run(lambda ops, x: ops.activate(ops.linear(x, matrix), kind, gated=True), x)
    for rows in (1, 4, 9, 140):
        assert (rig.run(lambda ops, x: ops.gated_linear(x, matrix, kind), x[:rows]) == apart[:rows]).all()


@pytest.mark.parametrize("quantization", LEVELS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_own_row_only(native, quantization, poison):
    x = np.ones((3, 100))
    x[0], x[1, 70] = 0, poison
    rig = native(quantization)
    matrix = load_matrix(rig, np.ones((40, 100)))
    got = rig.run(lambda ops, x: ops.linear(x, matrix), x)
    assert (got[0] == 0).all()
    assert not np.isfinite(got[1]).any()
    np.testing.assert_allclose(got[2], 100, rtol=5e-3)


@pytest.mark.parametrize("quantization", LEVELS)
def test_embedding_reads_the_packed_rows_back(native, quantization):
    table = np.random.default_rng(2).normal(size=(75, 100))
    ids = np.array([74, 0, 31, 32, 17], np.int32)
    rig = native(quantization)
    matrix = load_matrix(rig, table)
    got = rig.run(lambda ops: ops.embed(matrix, ids), rows=len(ids))
    assert abs(got - table[ids]).max() <= abs(table).max() / LEVELS[quantization][0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("inputs", "group", "permuted"), [(96, 32, True), (200, 64, False), (384, 128, True), (50, 50, False)]
)
def test_a_checkpoints_integers_are_multiplied_exactly(native, plain, bits, inputs, group, permuted):
    """Inputs that quantize without loss leave no room for an error in values, zeros, scales or order."""
    rng, groups = np.random.default_rng(0), -(-inputs // group)
    values, zeros = (rng.integers(0, 2**bits, (77, width), np.uint8) for width in (inputs, groups))
    values[0], values[1], zeros[:2] = 0, 2**bits - 1, [[2**bits - 1], [0]]
    scales = rng.normal(size=(77, groups)).astype(np.float16).astype(np.float32)
    order = rng.permutation(inputs).astype(np.int32) if permuted else np.arange(inputs)
    x = rng.choice([-1, 0, 1], (21, inputs))
    x[0] = 1
    of_input = np.argsort(order) // group
    weights = (values - zeros[:, of_input].astype(float)) * scales[:, of_input]
    matrix, ids = Matrix.of({"m": 77}, inputs), np.array([76, 0, 33], np.int32)
    for rig in (native(), plain):
        rig.load({matrix: (values, zeros, scales)}, Quantized(bits, group, permuted), order)
        many, few = (rig.run(lambda ops, x: ops.linear(x, matrix), rows) for rows in (x, x[:2]))
        np.testing.assert_allclose(many, x @ weights.T, atol=2**bits * 1e-4, rtol=1e-5)
        assert rig is plain or (few == many[:2]).all()
        np.testing.assert_allclose(rig.run(lambda ops: ops.embed(matrix, ids), rows=3), weights[ids], rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_short_scales_hold_every_zero_point_and_no_sum_overflows(native, bits):
    """Without VNNI, these sums run in 16 bits. The first two outputs and inputs make them as large as they can be."""
    rng, middle = np.random.default_rng(0), 2 ** (bits - 1)
    values = rng.integers(0, 2**bits, (77, 128), np.uint8)
    values[0], values[1] = 0, 2**bits - 1
    zeros = np.resize(np.arange(max(middle - 16, 0), min(middle + 16, 2**bits), dtype=np.uint8), (77, 2))
    scales = (rng.integers(1, 0x5000, (77, 2), np.uint16) & 0x7FF0).view(np.float16).astype(np.float32)
    weights = (values - zeros.repeat(64, 1).astype(float)) * scales.repeat(64, 1)
    x = np.array([[1] * 128, [-1] * 128, *rng.choice([-1, 1], (19, 128))])
    matrix, rig = Matrix.of({"m": 77}, 128), native()
    rig.load({matrix: (values, zeros, scales)}, Quantized(bits, 64, scale="short"))
    many, few = (rig.run(lambda ops, x: ops.linear(x, matrix), rows) for rows in (x, x[:2]))
    assert (abs(many - x @ weights.T) <= 0.02 * abs(weights).sum(1)).all()
    assert (few == many[:2]).all()
    assert (rig.run(lambda ops: ops.embed(matrix, np.arange(77, dtype=np.int32)), rows=77) == weights).all()


@pytest.mark.parametrize("name", formats.NAMES)
def test_every_format_is_multiplied_exactly(native, name):
    """The inputs quantize without loss, also where the sum of two neighbours is limited."""
    rng, inputs = np.random.default_rng(0), 512 + 64 * (name == "NVFP4") + 8 * name.startswith("FP8")
    quantized, rows, weights = formats.random_matrix(name, 77, inputs)
    x = rng.choice([-1, 1], (21, inputs)) * np.resize([0, 1, 1, 0], inputs)
    x[0] = abs(x[0])
    order = rng.permutation(inputs).astype(np.int32) if name == "Q4_K" else None
    if order is not None:
        places = np.argsort(order)
        x, weights, rows = x[:, places], weights[:, places], rows._replace(values=rows.values[:, places])
    matrix, ids, rig = Matrix.of({"m": 77}, inputs), np.array([76, 0, 33], np.int32), native()
    rig.load({matrix: rows}, quantized._replace(permuted=order is not None), order)
    many, few = (rig.run(lambda ops, x: ops.linear(x, matrix), part) for part in (x, x[:2]))
    step = abs(weights).max() * (1 / 2048 if name.startswith("FP8") else 1e-6)  # its smallest weights are rounded
    np.testing.assert_allclose(many, x @ weights.T.astype(float), atol=30 * step, rtol=2e-5)
    assert (few == many[:2]).all()
    np.testing.assert_allclose(rig.run(lambda ops: ops.embed(matrix, ids), rows=3), weights[ids], atol=step, rtol=2e-5)


@pytest.mark.parametrize("name", formats.NAMES)
@pytest.mark.slow
def test_every_format_takes_about_its_size_in_the_file(native, name):
    quantized, kind = formats.random_matrix(name, 1, 256)[0], BLOCK_TYPES.get(name)
    matrix, rig = Matrix.of({"m": 1 << 16}, 4096), native()
    rig.hold({}, quantized)
    stored_bits = 8 if not kind else 4.25 if kind.is_expanded else 8 * kind.size_bytes / kind.inputs
    assert 8 * rig.backend.weight_bytes([matrix], rig) / matrix.size < 1.11 * stored_bits
