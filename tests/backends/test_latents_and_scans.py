"""Latent attention, the sigmoid router and Mamba-2 in each instruction set, against plain PyTorch."""

import itertools

import numpy as np
import pytest

from outlast.backends.batch import CacheGroup, CacheSpec
from outlast.backends.protocol import SigmoidRouting
from outlast.backends.weights import Vector
from tests.backends.scenes import LatentScene, StateScene


@pytest.mark.parametrize("shape", [(1, 2, 2), (7, 43, 12), (20, 512, 64), (100, 64, 34)], ids=str)
@pytest.mark.slow
def test_latent_attention_matches_pytorch(native, plain, shape):
    got, expected = (LatentScene(rig, *shape, [1, 17, 270]).whole() for rig in (native(), plain))
    assert abs(got - expected).max() < 5e-3 * abs(expected).max()
    assert abs(got - expected).mean() < 2e-3 * abs(expected).mean()


@pytest.mark.parametrize(("bits", "limit"), [(16, 2e-3), (8, 2e-2)])
def test_a_large_rotated_key_leaves_the_latent_vector_its_precision(native, plain, bits, limit):
    scenes = [LatentScene(rig, 3, 96, 32, [40]) for rig in (native(cache_bits=bits), plain)]
    for scene in scenes:
        scene.latents[0][:, 96:] *= 1000
        scene.queries[0].reshape(40, 3, -1)[..., -32:] /= 1000
    got, expected = (scene.whole() for scene in scenes)
    assert abs(got - expected).mean() < limit * abs(expected).mean()


def test_a_latent_vector_is_cached_once(native, plain):
    groups = [CacheGroup(CacheSpec(1, 512, rotated_dim=64), 1)]
    assert native().backend.cache_block_bytes(groups) == 16 * (576 * 2 + 8)
    assert plain.backend.cache_block_bytes(groups) == 16 * 576 * 4


@pytest.mark.parametrize(("threads", "bits"), [(1, 16), (2, 8), (13, 16)])
def test_latent_bits_do_not_depend_on_chunks_neighbours_or_threads(native, threads, bits):
    whole = LatentScene(native(threads=1, cache_bits=bits), 7, 43, 12, [530, 40]).step([(0, 0, 530)])
    scene = LatentScene(native(threads=threads, cache_bits=bits), 7, 43, 12, [530, 40])
    for turn, (start, end) in enumerate(itertools.pairwise([0, 1, 15, 254, 258, 259, 260, 510, 515, 528, 529, 530])):
        neighbour = [(1, turn // 2, turn // 2 + 1)] * (turn % 2)
        assert (scene.step([(0, start, end), *neighbour])[: end - start] == whole[start:end]).all()


@pytest.mark.parametrize(("groups", "top_groups", "renormalizes"), [(1, 1, True), (4, 2, True), (18, 3, False)])
def test_sigmoid_routing(native, plain, groups, top_groups, renormalizes):
    rng, bias, routes = np.random.default_rng(0), Vector.of("bias", 36), []
    rule = SigmoidRouting(bias=bias, renormalizes=renormalizes, scale=2.5, groups=groups, top_groups=top_groups)
    logits, values = 2 * rng.standard_normal((50, 36)), {bias: rng.normal(-1, 0.3, 36)}
    logits[-1] = np.nan
    for rig in (native(), plain):
        rig.load(values)
        routes.append(rig.run(lambda ops, x: ops.route_by_sigmoid(x, 5, rule), logits))
    np.testing.assert_allclose(routes[0][:-1], routes[1][:-1], rtol=1e-5)
    assert (np.isnan(routes[0][-1, :5]).all(), set(routes[0][-1, 5:]) <= set(range(36))) == (True, True)


@pytest.mark.parametrize("kind", StateScene.KINDS)
def test_a_state_in_any_chunks(native, plain, kind):
    whole = StateScene(native(), kind).in_chunks(30)
    np.testing.assert_allclose(whole, StateScene(plain, kind).in_chunks(6), rtol=2e-5, atol=2e-5)
    for size in (1, 2, 5, 10):
        assert (StateScene(native(threads=3), kind).in_chunks(size) == whole).all()
