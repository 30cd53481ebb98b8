import itertools

import numpy as np
import pytest

from tests.backends.scenes import SparseScene

# The tokens in a group, and the groups chosen. The first spans two segments.
SHAPES = [(4, 70), (2, 5), (8, 3), (16, 1)]
LENGTHS = [330, 90, 37]
WHOLE = [(sequence, 0, length) for sequence, length in enumerate(LENGTHS)]


def errors_of(scene):
    expected = np.array([scene.expected(sequence, at) for sequence, _, end in WHOLE for at in range(end)])
    return np.linalg.norm(scene.step(WHOLE) - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_matches_float64(plain, shape):
    """In PyTorch's matmul, equal keys may get unequal scores."""
    assert errors_of(SparseScene(plain, *shape, LENGTHS, ties=False)).max() < 1e-5


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bits", "limit"), [(16, 3e-3), (8, 3e-2)])
@pytest.mark.slow
def test_the_kernel_matches_float64(native, shape, bits, limit):
    assert errors_of(SparseScene(native(cache_bits=bits), *shape, LENGTHS)).max() < limit


@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize(("size", "threads"), [(1, 3), (7, 2), (101, 1)])
def test_a_row_has_the_same_bits_in_any_chunk_and_on_any_threads(native, shape, size, threads):
    expected = SparseScene(native(), *shape, LENGTHS).step(WHOLE)[: LENGTHS[0]]
    scene, cuts = SparseScene(native(threads=threads), *shape, LENGTHS), [0, *range(270, LENGTHS[0], size), LENGTHS[0]]
    got = [scene.step([(0, start, end)]) for start, end in itertools.pairwise(cuts)]
    assert (np.concatenate(got) == expected).all()


def test_keys_and_values_that_are_not_chosen_are_not_read(native):
    scene = SparseScene(native(), 4, 6, [600])
    expected, kept = scene.step([(0, 0, 600)])[-1], scene.tables[0][scene.seen_by(0, 599) // 16]
    scene.step([(0, 0, 599)])
    others = np.setdiff1d(scene.tables[0], [*kept, scene.tables[0][599 // 16]])
    scene.rig.backend._loaded.caches[0].units[others] = -1  # their scales are then NaN
    assert len(others) > 30
    assert (scene.step([(0, 599, 600)])[0] == expected).all()


def test_the_best_groups_are_found_far_into_a_long_context(native, monkeypatch):
    """More groups than one task scores."""
    monkeypatch.setattr("tests.backends.scenes.BLOCKS", 240)
    scene = SparseScene(native(), 2, 130, [1250])
    expected = np.array([scene.expected(0, at) for at in range(1240, 1250)])
    assert abs(scene.step([(0, 0, 1250)])[1240:] - expected).max() < 2e-3
