"""Every weight format on the GPU's kernels, against the weights that the format's makers decode."""

import numpy as np
import pytest
import torch

from outlast.backends.cuda import plain
from outlast.backends.cuda.kernels.plain_unpacking import floats_of
from outlast.backends.protocol import Experts
from outlast.backends.weights import Matrix
from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from tests.cuda.formats import Formats
from tests.cuda.test_kernels import assert_close
from tests.support.formats import NAMES

pytestmark = pytest.mark.slow


def cases(every, representative):
    return [pytest.param(each, marks=() if each in representative else pytest.mark.exhaustive) for each in every]


def width_of(name):
    """More than one super-block, and a last tile that is not full where the format allows that."""
    block = BLOCK_TYPES[name].inputs if name in BLOCK_TYPES else 37
    return (256 // block + 1) * block


def loaded(rig, reader, *weights):
    rig.backend.load_weights(weights, reader)
    return rig


def check_linear(rig, matrix, weights, dtype, rows):
    x = np.random.default_rng(rows).normal(size=(rows, matrix.inputs))
    assert_close(rig.run(lambda ops, x: ops.linear(x, matrix), x), x @ weights.T, dtype)


@pytest.mark.parametrize("name", cases(NAMES, ("Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "NVFP4", "FP8 in blocks")))
def test_matmuls_and_embeddings(triton_rig, dtype, on_gpu, name):
    matrix, reader = Matrix.of({"m": 70}, width_of(name)), Formats({"m": name})
    rig, weights = loaded(triton_rig(dtype), reader, matrix), reader.floats(matrix)
    for rows in (1, 19, 70, 300) if on_gpu else (3, 300):
        check_linear(rig, matrix, weights, dtype, rows)
    ids = np.array([69, 0, 5], np.int32)
    rounded = torch.tensor(weights[ids]).to(getattr(torch, dtype)).float().numpy()
    got = rig.run(lambda ops: ops.embed(matrix, ids), rows=3)
    if dtype == "float32":  # a second rounding of a scale would show
        np.testing.assert_allclose(got, rounded, rtol=2e-7)
    assert_close(got, rounded, dtype)


@pytest.mark.parametrize("name", NAMES)
def test_the_plain_twin_unpacks_every_format(triton_rig, name):
    matrix, reader = Matrix.of({"m": 70}, width_of(name)), Formats({"m": name})
    [part] = loaded(triton_rig(), reader, matrix).backend._on_gpu.packed[matrix]
    np.testing.assert_allclose(floats_of(part.weights).cpu(), reader.floats(matrix), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("name", cases(("Q2_K", "Q5_1", "IQ4_XS", "NVFP4", "FP8 in blocks"), ("Q5_1",)))
def test_permuted_inputs(triton_rig, dtype, name):
    matrix, reader = Matrix.of({"m": 20}, width_of(name)), Formats({"m": name}, permuted=["m"])
    rig, weights = loaded(triton_rig(dtype), reader, matrix), reader.floats(matrix)
    for rows in (3, 300):
        check_linear(rig, matrix, weights, dtype, rows)
    assert_close(rig.run(lambda ops: ops.embed(matrix, np.array([7], np.int32)), rows=1), weights[[7]], dtype)


@pytest.mark.parametrize("is_shared", [True, False])
def test_modules_with_one_permutation_run_as_one(triton_rig, is_shared):
    matrix, reader = Matrix.of({"q": 128, "k": 64}, 64), Formats({"q": "Q4_0", "k": "Q4_0"}, permuted=["q", "k"])
    if is_shared:
        reader.input_order = lambda matrix: np.roll(np.arange(64, dtype=np.int32), 5)
    rig = loaded(triton_rig(), reader, matrix)
    assert len(rig.backend._on_gpu.packed[matrix]) == (1 if is_shared else 2)
    check_linear(rig, matrix, reader.floats(matrix), "float32", 3)


def test_a_large_matrix_is_dequantized_in_pieces(triton_rig, monkeypatch):
    monkeypatch.setattr(plain, "_MAX_DEQUANTIZED", 64 * 64)
    matrix, reader = Matrix.of({"q": 5, "k": 150}, 64), Formats({"q": "Q4_0", "k": "Q8_0"})
    check_linear(loaded(triton_rig(), reader, matrix), matrix, reader.floats(matrix), "float32", 300)


MIXES = [tuple(NAMES[(first + n) % len(NAMES)] for n in range(3)) for first in range(0, len(NAMES), 3)]
USUAL_MIX = ("Q4_K", "IQ4_NL", "Q6_K")


@pytest.mark.parametrize("names", cases([USUAL_MIX, *MIXES], [USUAL_MIX]), ids=", ".join)
def test_experts_whose_gate_up_and_down_differ(triton_rig, dtype, names):
    formats = {f"{part}{n}": name for n in range(2) for part, name in zip(("gate", "up", "down"), names, strict=True)}
    up = tuple(Matrix.of({f"gate{n}": 256, f"up{n}": 256}, 256) for n in range(2))
    down = tuple(Matrix.of({f"down{n}": 70}, 256) for n in range(2))
    reader, chosen = Formats(formats, permuted=["down0", "down1"]), [1, 0, 1]
    x = np.random.default_rng(0).normal(size=(3, 256)) / np.sqrt(abs(reader.floats(up[0])).max()) / 16

    def expected(row, expert):
        gates, values = np.split(reader.floats(up[expert]) @ row, 2)
        return reader.floats(down[expert]) @ (gates / (1 + np.exp(-gates)) * values)

    def moe(ops, x, logits):
        return ops.experts(x, ops.route(logits, 1, renormalizes=True), Experts(up, "silu", down, top_k=1))

    got = loaded(triton_rig(dtype), reader, *up, *down).run(moe, x, np.eye(2)[chosen])
    assert_close(got, np.array([*map(expected, x, chosen)]), dtype)


@pytest.mark.parametrize("name", NAMES)
def test_weights_take_what_was_planned_and_little_more_than_their_file(triton_rig, name):
    kind = BLOCK_TYPES.get(name)
    matrix, reader, rig = Matrix.of({"m": 64}, 768), Formats({"m": name}, permuted=["m"]), triton_rig()
    planned = rig.backend.weight_bytes([matrix], reader)
    [(_, packed, order, _)] = loaded(rig, reader, matrix).backend._on_gpu.packed[matrix]
    held = packed.words.nbytes + packed.groups.nbytes
    file_bits = 8 if not kind else 4.25 if kind.is_expanded else 8 * kind.size_bytes / kind.inputs
    assert planned == held + order.nbytes
    assert 8 * held / matrix.size <= 1.15 * file_bits
