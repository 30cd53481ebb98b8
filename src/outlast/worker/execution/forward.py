"""A model's recorded forward pass and output head, with the buffers that they read."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Generic

import numpy as np

from outlast.backends.batch import NO_STATE, Batch, Floats, Indices
from outlast.backends.protocol import Array, Backend, Sampled, SamplingRow
from outlast.common.cache_geometry import blocks_for
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.plan import Chunk


def step_rows(model: Decoder, config: WorkerConfig) -> int:
    """The most tokens in a step. An encoder's sequence cannot be cut, however long it is."""
    return max(config.max_step_tokens, config.max_model_len) if model.is_encoder else config.max_step_tokens


class ForwardPass(Generic[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig) -> None:
        self._backend, self._rows = backend, 0
        self.batch = batch = Batch(
            max_rows=step_rows(model, config),
            max_sequences=config.max_sequences,
            max_blocks=blocks_for(config.max_model_len),
            max_logit_rows=backend.traits.logit_rows,
            groups=len(model.cache_layout.groups),
            image_width=model.feature_width,
            image_depth=model.tower_depth,
        )
        slots, logit_slots = (batch.adapter_slots, batch.logit_adapter_slots) if config.max_adapters else (None, None)
        self._has_adapters, self._has_long_rope = bool(config.max_adapters), bool(model.short_context)
        self._has_images, self._has_states = bool(model.tower or model.is_bidirectional), bool(model.cache_layout.state)
        defers = backend.traits.defers_last_mlp and model.ends_with_mlp
        cached = None if model.is_encoder else batch
        self.body = body = backend.record(lambda ops: model.hidden_states(ops, batch, defers_mlp=defers), slots, cached)
        self.head = backend.record(lambda ops: model.logits(ops, body.output, batch, defers_mlp=defers), logit_slots)

    def write(self, chunks: Sequence[Chunk]) -> None:
        """Writes the chunks into the batch, as text."""
        batch = self.batch
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        for index, chunk in enumerate(chunks):
            token_ids += chunk.token_ids
            positions += range(chunk.start, end := chunk.end)
            owners += [index] * len(chunk.token_ids)
            batch.row_starts[index + 1], batch.context_lengths[index] = len(token_ids), end
            for group, table in enumerate(chunk.block_tables):
                batch.block_tables[group, index, : len(table) // 4] = np.frombuffer(table, np.int32)
        self._rows = rows = len(token_ids)
        batch.token_ids[:rows], batch.positions[:rows] = token_ids, positions
        blocks, offsets = np.divmod(batch.positions[:rows], BLOCK_TOKENS)
        batch.slots[:, :rows] = batch.block_tables[:, owners, blocks] * BLOCK_TOKENS + offsets
        batch.rotary_positions[:rows] = batch.positions[:rows, None]
        # This runs while the other threads wait, so what the model never reads is not written.
        if self._has_images:
            batch.is_image[:rows], batch.visible_ends[:rows] = 0, batch.positions[:rows] + 1
        if self._has_adapters:
            batch.adapter_slots[:rows] = [chunks[owner].adapter_slot for owner in owners]
        if self._has_long_rope:
            batch.is_long[:rows] = [chunks[owner].is_long for owner in owners]
        if self._has_states:
            batch.state_sources[:rows] = batch.state_saves[:rows] = NO_STATE
            for chunk, first_row in zip(chunks, batch.row_starts[: len(chunks)].tolist(), strict=True):
                batch.state_sources[first_row] = chunk.state_source
                for position, slot in chunk.state_saves:
                    batch.state_saves[first_row + position - 1 - chunk.start] = slot

    def run(self) -> None:
        self.body.run(self._rows)

    def hidden_states(self, rows: Indices | None = None) -> Floats:
        """A copy of the last `run`'s output, or of these rows of it."""
        ops = self._backend.encoder_ops()
        return ops.values(ops.gather(self.body.output, np.arange(self._rows, dtype=np.int32) if rows is None else rows))

    def compute(self, chunks: list[Chunk], rows: list[int], wanted: list[SamplingRow]) -> Iterator[Sampled]:
        self.write(chunks)
        self.run()
        return self.sample(rows, wanted)

    def sample(self, rows: list[int], wanted: list[SamplingRow]) -> Iterator[Sampled]:
        """Starts the head and the sampler on these rows of the last `run`. Reading may wait for the device."""
        batch, results = self.batch, []
        most = len(batch.logit_rows)
        for start in range(0, len(rows), most):
            part = slice(start, start + most)
            count = len(rows[part])
            batch.logit_rows[:count] = rows[part]
            if self._has_adapters:
                batch.logit_adapter_slots[:count] = batch.adapter_slots[rows[part]]
            self.head.run(count)
            results.append(self._backend.sample(self.head.output, wanted[part], start))
        return itertools.chain.from_iterable(results)
