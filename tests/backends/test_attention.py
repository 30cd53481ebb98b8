import itertools

import numpy as np
import pytest

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, CacheSpec
from outlast.backends.protocol import Rotary
from outlast.common.cache_geometry import first_block_seen

BLOCKS = 200


class Scene:
    """Sequences on scattered blocks, in a pool whose unused slots hold NaN."""

    def __init__(self, rig, heads, kv_heads, head_dim, lengths, magnitude=1, window=0, soft_cap=0, **rotary):
        rng = np.random.default_rng(0)
        self.rig, self.scale, self.soft_cap, self.window = rig, head_dim**-0.5, soft_cap, window
        self.qkv = [magnitude * rng.normal(size=(length, (heads + 2 * kv_heads) * head_dim)) for length in lengths]
        self.tables = rng.permutation(BLOCKS).reshape(4, -1)
        self.rotary = Rotary(tuple(np.logspace(0, -4, head_dim // 2)), (0,) * (head_dim // 2), **rotary)
        rig.load({})
        groups = [CacheGroup(CacheSpec(1, 2), 1), CacheGroup(CacheSpec(kv_heads, head_dim, window), 2)]
        if memory := rig.backend.allocate_cache(groups, BLOCKS):
            memory.blocks[:] = 0xFF

    def step(self, chunks):
        """Each chunk is (sequence, start, end)."""
        batch = Batch(
            max_rows=sum(end - start for _, start, end in chunks),
            max_sequences=4,
            max_blocks=BLOCKS // 4,
            max_logit_rows=1,
            groups=2,
        )
        for index, (sequence, start, end) in enumerate(chunks):
            first, positions = batch.row_starts[index], np.arange(start, end)
            batch.row_starts[index + 1], batch.context_lengths[index] = first + end - start, end
            batch.block_tables[1, index] = self.tables[sequence]
            batch.block_tables[1, index, : first_block_seen(self.window, start)] = -(2**30)  # freed, so never read
            batch.rotary_positions[first : first + end - start, 0] = positions
            batch.slots[1, first : first + end - start] = self.tables[sequence][positions // 16] * 16 + positions % 16

        def attend(ops, qkv):
            layer, angles = CacheLayer(1, 1), ops.rotary_angles(batch.rotary_positions, self.rotary)
            return ops.attention(
                ops.rotate_and_store(qkv, angles, layer, batch), layer, batch, self.scale, self.soft_cap
            )

        return self.rig.run(attend, np.concatenate([self.qkv[sequence][start:end] for sequence, start, end in chunks]))


@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        *((shape, {}) for shape in [(1, 1, 2), (6, 2, 24), (15, 5, 64), (13, 1, 80), (4, 4, 128), (50, 1, 32)]),
        ((2, 1, 512), {"window": 100}),
        ((6, 2, 24), {"window": 23, "soft_cap": 1.5}),
        ((6, 2, 24), {"window": 257}),
        ((6, 2, 24), {"query_growth": 0.1, "query_period": 16}),
    ],
)
def test_attention_matches_pytorch(native, plain, shape, rule):
    lengths = [1, 17, 300, 530]
    chunks = [(sequence, 0, length) for sequence, length in enumerate(lengths)]
    got, expected = (Scene(rig, *shape, lengths, **rule).step(chunks) for rig in (native(), plain))
    np.testing.assert_allclose(got, expected, atol=4e-3)
    assert abs(got - expected).mean() < 2e-4


@pytest.mark.parametrize("shape", [(6, 2, 24), (13, 1, 80), (4, 2, 256)])
def test_an_int8_cache_stays_close_beside_an_outlier_dimension(native, plain, shape):
    """Rounded as they are, such keys and values would leave the other dimensions four levels on each side."""
    scenes = [Scene(rig, *shape, [300]) for rig in (native(cache_bits=8), plain)]
    for scene in scenes:
        heads, _, dim = shape
        scene.qkv[0][:, heads * dim + dim - 1 :: dim] += 30
        scene.qkv[0][:, dim // 2 - 1 : heads * dim : dim // 2] = 0  # so that the softmax stays spread
    got, expected = (scene.step([(0, 0, 300)]) for scene in scenes)
    unrotated = 30 / 127 / np.sqrt(12) * np.sqrt(2 / np.pi)  # a value's mean error, which the first token shows whole
    assert abs(got - expected)[0].mean() < unrotated / 2
    assert abs(got - expected).mean() < 0.01


def test_an_int8_cache_takes_about_half(native):
    groups = [CacheGroup(CacheSpec(8, 128), 4)]
    small, large = (native(cache_bits=bits).backend.cache_block_bytes(groups) for bits in (8, 16))
    assert small / large == 132 / 260


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("threads", "window"), [(1, 0), (2, 0), (5, 0), (2, 29), (5, 300), (13, 255)])
def test_bits_do_not_depend_on_chunks_neighbours_or_threads(native, threads, window, bits):
    whole = Scene(native(threads=1, cache_bits=bits), 6, 2, 24, [790, 40], window=window).step([(0, 0, 790)])
    scene = Scene(native(threads=threads, cache_bits=bits), 6, 2, 24, [790, 40], window=window)
    cuts = [0, 1, 2, 15, 33, 250, 255, 256, 257, 258, 300, 507, 513, 514, 515, 530, 764, 770, 788, 789, 790]
    for turn, (start, end) in enumerate(itertools.pairwise(cuts)):
        neighbour = [(1, turn // 2, turn // 2 + 1)] * (turn % 2)
        assert (scene.step([(0, start, end), *neighbour])[: end - start] == whole[start:end]).all()


@pytest.mark.parametrize("window", [0, 300])
def test_bits_stay_when_many_threads_split_a_group_of_heads(native, window):
    whole = Scene(native(threads=1), 26, 2, 24, [530], window=window).step([(0, 0, 530)])
    scene = Scene(native(threads=31), 26, 2, 24, [530], window=window)
    for start, end in itertools.pairwise([0, 1, 4, 509, 510, 514, 529, 530]):
        assert (scene.step([(0, start, end)]) == whole[start:end]).all()


def test_values_past_the_range_of_float16(native):
    assert np.isfinite(Scene(native(), 2, 1, 32, [40], magnitude=1e6).step([(0, 0, 40)])).all()


def test_sums_do_not_overflow_where_every_number_is_the_largest(native):
    scene = Scene(native(), 2, 1, 512, [300])
    scene.qkv[0][:] = -7
    np.testing.assert_allclose(scene.step([(0, 0, 300)]), -7, rtol=5e-3)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_nan_reaches_no_earlier_token(native, bits):
    """Otherwise a rejected draft token could spoil the tokens before it."""
    scene = Scene(native(cache_bits=bits), 6, 2, 24, [40])
    clean = scene.step([(0, 0, 40)]).copy()
    scene.qkv[0][37] = np.nan
    spoiled = scene.step([(0, 0, 40)])
    assert (spoiled[:37] == clean[:37]).all()
    assert np.isnan(spoiled[37:]).all()


def test_dense_attention_keeps_to_its_spans(native, plain):
    spans, rng = [1, 300, 16, 45], np.random.default_rng(0)
    qkv, positions = rng.normal(size=(sum(spans), 3 * 3 * 20)), rng.integers(0, 30, (sum(spans), 3), np.int32)
    results = []
    for rig in (native(), plain):
        rig.load({})
        ops = rig.backend.encoder_ops()
        angles = ops.rotary_angles(positions, Rotary((1, 0.3, 0.1, 1, 0.3, 0.1), (1, 1, 1, 2, 2, 2)))
        results.append(ops.values(ops.dense_attention(ops.array(qkv), angles, 3, spans)))
    np.testing.assert_allclose(*results, atol=4e-3)
