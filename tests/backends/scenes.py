"""Runs latent and sparse attention and the recurrent layers on any backend's `Rig`, a step at a time."""

import numpy as np

from outlast.backends.batch import NO_STATE, Batch, CacheGroup, CacheLayer, CacheSpec, IndexSpec, StateSpec
from outlast.backends.protocol import Latents, Rotary, Scan
from outlast.backends.weights import Absorbed, Matrix, Norm, Vector

BLOCKS, KEY_DIM, VALUE_DIM = 120, 21, 19


def _run(rig, batch, function, *inputs):
    def in_a_step(ops, *arrays):
        if hasattr(ops, "_step"):  # a GPU reads its own copy of the batch
            from outlast.backends.cuda.step import StepBuffers

            ops._step = StepBuffers(batch, ops._gpu)
            ops._step.upload(len(inputs[0]))
        return function(ops, *arrays)

    return rig.run(in_a_step, *inputs)


class LatentScene:
    """Sequences on scattered blocks, in a pool whose unused slots hold NaN."""

    def __init__(self, rig, heads, rank, rotated, lengths):
        rng, self.rig, self.scale = np.random.default_rng(0), rig, (KEY_DIM + rotated) ** -0.5
        up = Matrix((("up", heads * (KEY_DIM + VALUE_DIM)),), rank, absorbed=Absorbed(heads, KEY_DIM))
        self.rule = Latents(Norm.rms("norm", rank, 1e-6), up, is_interleaved=heads % 2 == 1)
        self.queries = [rng.normal(size=(length, heads * (KEY_DIM + rotated))) for length in lengths]
        self.latents = [rng.normal(size=(length, rank + rotated)) for length in lengths]
        self.tables = rng.permutation(BLOCKS).reshape(3, -1)
        self.rotary = Rotary(tuple(np.logspace(0, -4, rotated // 2)), (0,) * (rotated // 2))
        rig.load({up: rng.normal(size=(up.outputs, rank)) / rank**0.5, self.rule.norm.weight: rng.normal(size=rank)})
        if memory := rig.backend.allocate_cache([CacheGroup(CacheSpec(1, rank, rotated_dim=rotated), 2)], BLOCKS):
            memory.blocks[:] = 0xFF
        else:
            rig.backend._loaded.caches[0][1].fill_(np.nan)

    def whole(self):
        return self.step([(sequence, 0, len(rows)) for sequence, rows in enumerate(self.latents)])

    def step(self, chunks):
        """Each chunk is (sequence, start, end)."""
        rows = sum(end - start for _, start, end in chunks)
        batch = Batch(max_rows=rows, max_sequences=3, max_blocks=BLOCKS // 3, max_logit_rows=1, groups=1)
        for index, (sequence, start, end) in enumerate(chunks):
            first, positions = batch.row_starts[index], np.arange(start, end)
            batch.row_starts[index + 1], batch.context_lengths[index] = first + end - start, end
            batch.block_tables[0, index] = self.tables[sequence]
            batch.rotary_positions[first : first + end - start, 0] = positions
            batch.slots[0, first : first + end - start] = self.tables[sequence][positions // 16] * 16 + positions % 16

        def attend(ops, queries, latents):
            angles = ops.rotary_angles(batch.rotary_positions, self.rotary)
            return ops.latent_attention(queries, latents, angles, self.rule, CacheLayer(0, 1), batch, self.scale)

        inputs = (
            [each[sequence][start:end] for sequence, start, end in chunks] for each in (self.queries, self.latents)
        )
        return _run(self.rig, batch, attend, *map(np.concatenate, inputs))


class SparseScene:
    """Like `LatentScene`. The indexer's RoPE turns nothing, and a group's keys are all equal."""

    HEADS, KV_HEADS, DIM, INDEX_HEADS, INDEX_DIM = 6, 2, 45, 5, 38

    def __init__(self, rig, group_tokens, top_k, lengths, *, ties=True):
        rng, self.rig, self.index = np.random.default_rng(0), rig, IndexSpec(self.INDEX_DIM, group_tokens, top_k)
        self.norm, self.rotary = Norm.rms("norm", self.INDEX_DIM, 1e-6), Rotary((0.0,), (0,))
        self.qkv = [rng.normal(size=(length, (self.HEADS + 2 * self.KV_HEADS) * self.DIM)) for length in lengths]
        self.projected, self.tables = [], rng.permutation(BLOCKS).reshape(3, -1)
        kinds = rng.normal(size=(max(lengths), self.INDEX_DIM))
        for length in lengths:
            keys = kinds[(rng.integers(11, size=length) if ties else np.arange(length)).repeat(group_tokens)[:length]]
            self.projected.append(np.hstack([rng.normal(size=(length, self.INDEX_HEADS * self.INDEX_DIM)), keys]))
        rig.load({self.norm.weight: np.ones(self.INDEX_DIM)})
        spec = CacheSpec(self.KV_HEADS, self.DIM, index=self.index)
        self.memory = rig.backend.allocate_cache([CacheGroup(spec, 2)], BLOCKS)
        if self.memory:
            self.memory.blocks[:] = 0xFF
        else:
            rig.backend._loaded.caches[0][1].fill_(np.nan), rig.backend._loaded.pooled_keys[0].fill_(np.nan)
        states = [StateSpec.of_convolution(7, 2), StateSpec.of_convolution(self.INDEX_DIM + 2, group_tokens)]
        rig.backend.allocate_states(states, [1, 2], 3)

    def step(self, chunks):
        """Each chunk is (sequence, start, end)."""
        rows, layer = sum(end - start for _, start, end in chunks), CacheLayer(0, 1, history=2)
        batch = Batch(max_rows=rows, max_sequences=3, max_blocks=BLOCKS // 3, max_logit_rows=1, groups=1)
        batch.state_saves[:] = NO_STATE
        for index, (sequence, start, end) in enumerate(chunks):
            first, positions, table = batch.row_starts[index], np.arange(start, end), self.tables[sequence]
            own = slice(first, first + end - start)
            batch.row_starts[index + 1], batch.context_lengths[index] = own.stop, end
            batch.block_tables[0, index], batch.positions[own] = table, positions
            batch.slots[0, own] = table[positions // 16] * 16 + positions % 16
            batch.state_sources[first], batch.state_saves[own.stop - 1] = sequence if start else NO_STATE, sequence

        def attend(ops, qkv, projected):
            angles = ops.rotary_angles(batch.rotary_positions, self.rotary)
            queries = ops.rotate_and_store(qkv, None, layer, batch)
            return ops.sparse_attention(queries, projected, angles, (self.norm,) * 2, layer, batch, self.DIM**-0.5)

        inputs = ([each[sequence][start:end] for sequence, start, end in chunks] for each in (self.qkv, self.projected))
        return _run(self.rig, batch, attend, *map(np.concatenate, inputs))

    def seen_by(self, sequence, position):
        """The positions that a row attends to, in float64."""
        size, rows = self.index.group_tokens, self.projected[sequence]
        heads = rows.reshape(len(rows), -1, self.INDEX_DIM)
        heads = heads / np.linalg.norm(heads, axis=2, keepdims=True)
        complete = (position + 1) // size
        scores = np.einsum("hd,gd->hg", heads[position, :-1], heads[: complete * size : size, -1]).clip(0).sum(0)
        best = np.sort(np.argsort(-scores.round(12), kind="stable")[: self.index.top_k])
        return np.r_[(best[:, None] * size + np.arange(size)).ravel(), complete * size : position + 1]

    def expected(self, sequence, position):
        heads = self.qkv[sequence].reshape(-1, self.HEADS + 2 * self.KV_HEADS, self.DIM)
        seen = heads[self.seen_by(sequence, position), self.HEADS :].repeat(self.HEADS // self.KV_HEADS, axis=1)
        keys, values = np.split(seen, 2, axis=1)
        weights = np.exp(np.einsum("hd,thd->ht", heads[position, : self.HEADS], keys) * self.DIM**-0.5)
        return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


class StateScene:
    """One sequence of 30 tokens, whose state moves between slots."""

    KINDS = ("mamba", "short convolution")

    def __init__(self, rig, kind):
        rng, self.rig, self.is_mamba = np.random.default_rng(0), rig, kind == "mamba"
        spec = StateSpec(2, 4, 19, 41, taps=4) if self.is_mamba else StateSpec.of_convolution(301, 3)
        self.taps, self.bias = Vector.of("taps", spec.taps * spec.channels), Vector.of("bias", spec.channels)
        self.scan = Scan(*(Vector.of(name, 4) for name in ("a_log", "dt_bias", "skips")), (0.001, 2))
        self.norm = Norm(Vector.of("norm", 4 * 41), 1e-5, groups=2)
        vectors = self.taps, self.bias, self.scan.a_log, self.scan.dt_bias, self.scan.skips, self.norm.weight
        rig.load({each: rng.standard_normal(each.size) - 2 * (each is self.scan.a_log) for each in vectors})
        rig.backend.allocate_states([spec], [2], 3)
        self.x = rng.standard_normal((30, 4 * 41 + spec.channels + 4 if self.is_mamba else 3 * spec.channels))
        self.x[:, -4:] *= 4  # steps of every size

    def in_chunks(self, size):
        batch, layer = Batch(max_rows=30, max_sequences=1, max_blocks=1, max_logit_rows=1, groups=1), CacheLayer(0, 1)

        def step(ops, x):
            if not self.is_mamba:
                return ops.gated_convolve(x, self.taps, layer, batch, bias=self.bias)
            xbc = ops.convolve(x, self.taps, layer, batch, bias=self.bias, first=4 * 41)
            return ops.add_norm(ops.selective_scan(xbc, x, self.scan, layer, batch), None, self.norm)

        results, source = [], NO_STATE
        for start in range(0, 30, size):
            batch.row_starts[1], batch.state_sources[0], batch.state_saves[:] = size, source, NO_STATE
            batch.state_saves[size // 2] = 2
            batch.state_saves[size - 1] = source = start // size // 2 % 2  # in place every other time
            results.append(_run(self.rig, batch, step, self.x[start : start + size]))
        return np.concatenate(results)
